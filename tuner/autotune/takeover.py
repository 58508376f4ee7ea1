"""Gives every `triton.autotune` kernel in a process an adapter, for `veritune run`.

This runs in the middle of Triton's own import, so it imports nothing slow until a kernel is launched.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from veritune.tuner.autotune import event_log
from veritune.tuner.autotune.torch_compile import TracerHook


def install(module: ModuleType) -> None:
    """Patches the `Autotuner` class of Triton's `module` in place, which reaches its subclasses too."""
    kind = module.Autotuner
    triton_run = kind.run

    def adapter_of(self: Any) -> Any:
        attached = self.__dict__.get("_veritune")
        if attached is None or attached.owner is not self:
            attached = self._veritune = _AttachedAdapter(self, _make_adapter(self, triton_run))
        return attached.adapter

    @functools.wraps(triton_run)
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (adapter := adapter_of(self)) is None or "grid" not in kwargs:
            return triton_run(self, *args, **kwargs)
        grid, warmup = kwargs.pop("grid"), kwargs.pop("warmup", False)
        return (adapter.compile if warmup else adapter.launch)(grid, *args, **kwargs)

    def reporting(method: Callable[..., Any]) -> Callable[..., Any]:
        """Reports a subclass that tunes by itself: it calls `method`, but has never called our `run`."""

        @functools.wraps(method)
        def report_and_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not {"_veritune", "_adapter"} & vars(self).keys() and type(self).run is not kind.run:
                why = f"its class, {type(self).__name__}, has a run of its own"
                event_log.record(self.base_fn.__name__, "left", why)
            return method(self, *args, **kwargs)

        return report_and_call

    kind.run, kind._bench, kind.prune_configs = run, reporting(kind._bench), reporting(kind.prune_configs)
    kind.veritune_adapter, kind.use_cuda_graph = adapter_of, TracerHook()


def _make_adapter(tuner: Any, triton_run: Callable[..., Any]) -> Any:
    """Returns None if the kernel has to be left to Triton."""
    try:
        from veritune.tuner.autotune.adapter import Adapter
        from veritune.tuner.autotune.autotuner import why_unsupported
        from veritune.tuner.autotune.kernel import KernelOptions
    except ImportError as error:
        why: str | None = f"veritune cannot be loaded beside this Triton ({error})"
    else:
        if (why := why_unsupported(tuner.fn)) is None:
            return Adapter(tuner, KernelOptions(), triton_run)
    event_log.record(tuner.base_fn.__name__, "left", str(why))
    return None


class _AttachedAdapter:
    """An adapter with the autotuner that owns it, so that a copy or a pickle of that gets a new adapter."""

    def __init__(self, owner: Any, adapter: Any) -> None:
        self.owner, self.adapter = owner, adapter

    def __reduce__(self) -> tuple[Any, ...]:
        return _AttachedAdapter, (None, None)
