"""Serves autotuned kernels under torch.compile, which reads an autotuner's configs and never calls its `run`.

Inductor would time all the configs, unchecked. So when a call has a winner, torch's tracer is shown that
config alone. `veritune run` loads this module as Triton is imported, so torch is imported only where used.
"""

import copy
import functools
import logging
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from veritune.storage.errors import VerituneError

log = logging.getLogger("veritune")

_TRACER = "torch._higher_order_ops.triton_kernel_wrap"
_is_in_tracer = ContextVar("is in the tracer", default=False)


class TracerHook:
    """Replaces an autotuner's `use_cuda_graph`, which torch's tracer reads just before it traces a launch.

    That read is the moment to patch the tracer. Doing so any earlier would mean importing it into programs
    that never compile.
    """

    def __get__(self, tuner: Any, _: type) -> Any:
        _patch_tracer()
        return self if tuner is None else vars(tuner).get("use_cuda_graph", False)

    def __set__(self, tuner: Any, value: bool) -> None:
        vars(tuner)["use_cuda_graph"] = value


def _patch_tracer() -> None:
    """Makes torch's tracer, if it is loaded, ask each autotuner's adapter for its winner."""
    tracer: Any = getattr(sys.modules.get(_TRACER), "TritonHOPifier", None)
    if tracer is None or hasattr(tracer.call_triton_kernel, "__wrapped__"):
        return
    original = tracer.call_triton_kernel

    @functools.wraps(original)
    def call(self: Any, variable: Any, args: Any, kwargs: Any, *rest: Any, **more: Any) -> Any:
        try:
            variable = variable if _is_in_tracer.get() else _with_winner_alone(self, variable, args, kwargs)
        except VerituneError:
            raise
        except Exception as error:  # What torch can compile without veritune must still compile.
            log.info("torch.compile is given all of a kernel's configs: %r", error)
        # The tracer may rewrite an autotuner into another, and call this again with that.
        token = _is_in_tracer.set(True)
        try:
            return original(self, variable, args, kwargs, *rest, **more)
        finally:
            _is_in_tracer.reset(token)

    tracer.call_triton_kernel = call


def _with_winner_alone(tracer: Any, variable: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A copy of the tracer's `variable` whose only config is the winner. With no winner, it is `variable`."""
    from torch.utils._python_dispatch import _disable_current_modes
    from triton.runtime.autotuner import autotune

    tuner = variable.kernel
    adapter_of: Callable[[], Any] | None = getattr(tuner, "veritune_adapter", None)
    if adapter_of is None or len(tuner.configs) == 1 or (adapter := adapter_of()) is None:
        return variable
    given = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
    traced = {name: _traced_value(value) for name, value in given.items()}
    with _disable_current_modes():
        named = {name: _real_example(value) for name, value in traced.items()}
        found = adapter.winner(tuple(named.values())[: len(args)], {name: named[name] for name in kwargs})
    if found is None:
        return variable
    config, bucket = found
    if not all(_guard_to(traced.get(name), span) for name, span in bucket.items()):
        return variable
    narrowed = copy.copy(variable)
    tracer.init_variable(narrowed, autotune([config], [])(tuner.fn), None, variable.grid)
    return narrowed


def _traced_value(value: Any) -> Any:
    """The constant, fake tensor or symbol inside one of Dynamo's variables."""
    if not hasattr(value, "as_python_constant"):
        return value
    if value.is_python_constant():
        return value.as_python_constant()
    return value.as_proxy().node.meta["example_value"]


def _real_example(value: Any) -> Any:
    """A real value like the one that is being traced. Making it adds no guard to the graph."""
    import torch

    from veritune.tuner.scope.symbols import hint

    if not isinstance(value, torch.Tensor):
        return hint(value)
    sizes, strides = (list(map(hint, each)) for each in (value.shape, value.stride()))
    offset = hint(value.storage_offset()) % 16
    extent = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
    return torch.empty(extent, dtype=value.dtype, device=value.device).as_strided(sizes, strides, offset)


def _guard_to(value: Any, span: Any) -> bool:
    """Guards a dynamic size to its span of the winner's bucket, and returns whether the winner may be used.

    A span of one value is refused, because each size would then compile a graph of its own.
    """
    import torch

    if not isinstance(value, torch.SymInt | torch.SymFloat) or value.node.expr.is_number:
        return True
    if not isinstance(span, tuple) or span[0] == span[1]:
        return False
    return bool(value >= span[0]) and (span[1] is None or bool(value <= span[1]))
