"""Changing Triton's Autotuner class in place, which reaches its subclasses too. This imports nothing."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any


def take_over(
    module: ModuleType, adapt: Callable[[Any, Any], Any], benchmarks: Callable[[Any], None]
) -> None:
    """`adapt` gets an autotuner and Triton's own `run`, and gives its adapter, or None to leave it alone.

    `benchmarks` is told of an autotuner that times configs by itself without having met `adapt`.
    """
    kind = module.Autotuner
    original, prune = kind.run, kind.prune_configs

    def adapter_of(self: Any) -> Any:
        held = self.__dict__.get("_veritune")
        if held is None or held.owner is not self:
            held = self._veritune = _Held(self, adapt(self, original))
        return held.adapter

    @functools.wraps(original)
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (adapter := adapter_of(self)) is None or "grid" not in kwargs:
            return original(self, *args, **kwargs)
        grid, warmup = kwargs.pop("grid"), kwargs.pop("warmup", False)
        return (adapter.compile if warmup else adapter.launch)(grid, *args, **kwargs)

    def watched(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def watch(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not {"_veritune", "_adapter"} & vars(self).keys() and type(self).run is not kind.run:
                benchmarks(self)
            return method(self, *args, **kwargs)

        return watch

    kind.run, kind._bench, kind.prune_configs = run, watched(kind._bench), watched(prune)
    kind.veritune_adapter, kind.use_cuda_graph = adapter_of, TracerHook()


class TracerHook:
    """Stands for `use_cuda_graph`, which torch's tracer reads before it traces a launch.

    Hooking the tracer any earlier would mean importing it into programs that never compile.
    """

    def __get__(self, tuner: Any, _: type) -> Any:
        from veritune.tuner.autotune import torch_graphs

        torch_graphs.hook_tracer()
        return self if tuner is None else vars(tuner).get("use_cuda_graph", False)

    def __set__(self, tuner: Any, value: bool) -> None:
        vars(tuner)["use_cuda_graph"] = value


class _Held:
    """An autotuner's adapter. A copy or a pickle of the autotuner gets one of its own."""

    def __init__(self, owner: Any, adapter: Any) -> None:
        self.owner, self.adapter = owner, adapter

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, (None, None)
