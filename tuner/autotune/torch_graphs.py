"""Autotuned kernels under torch.compile, which reads an autotuner's configs and never calls its `run`.

Inductor would time them all, unchecked. So where a call has a winner, the tracer is shown that config alone.
"""

import copy
import functools
import logging
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from veritune.storage.errors import VerituneError
from veritune.tuner.scope.symbols import hint

log = logging.getLogger("veritune")

_TRACER = "torch._higher_order_ops.triton_kernel_wrap"
_inside = ContextVar("inside the tracer", default=False)


def hook_tracer() -> None:
    """Has torch's tracer, if it is loaded, ask each autotuner's adapter for its winner."""
    tracer: Any = getattr(sys.modules.get(_TRACER), "TritonHOPifier", None)
    if tracer is None or hasattr(tracer.call_triton_kernel, "__wrapped__"):
        return
    original = tracer.call_triton_kernel

    @functools.wraps(original)
    def call(self: Any, variable: Any, args: Any, kwargs: Any, *rest: Any, **more: Any) -> Any:
        try:
            variable = variable if _inside.get() else _narrowed(self, variable, args, kwargs)
        except VerituneError:
            raise
        except Exception as error:  # Whatever torch could compile without veritune, it still must.
            log.info("torch.compile is given all of a kernel's configs: %r", error)
        # The tracer may rewrite an autotuner into another, and come here again with that.
        token = _inside.set(True)
        try:
            return original(self, variable, args, kwargs, *rest, **more)
        finally:
            _inside.reset(token)

    tracer.call_triton_kernel = call


def _narrowed(tracer: Any, variable: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    from triton.runtime.autotuner import autotune

    tuner = variable.kernel
    adapter_of: Callable[[], Any] | None = getattr(tuner, "veritune_adapter", None)
    if adapter_of is None or len(tuner.configs) == 1 or (adapter := adapter_of()) is None:
        return variable
    given = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
    traced = {name: _traced(value) for name, value in given.items()}
    with _disable_current_modes():
        named = {name: _example(value) for name, value in traced.items()}
        found = adapter.winner(tuple(named.values())[: len(args)], {name: named[name] for name in kwargs})
    if found is None or not all(_holds(traced.get(name), part) for name, part in found[1].items()):
        return variable
    narrowed = copy.copy(variable)
    tracer.init_variable(narrowed, autotune([found[0]], [])(tuner.fn), None, variable.grid)
    return narrowed


def _traced(value: Any) -> Any:
    """A constant, a fake tensor or a symbol, out of Dynamo's variable for it."""
    if not hasattr(value, "as_python_constant"):
        return value
    if value.is_python_constant():
        return value.as_python_constant()
    return value.as_proxy().node.meta["example_value"]


def _example(value: Any) -> Any:
    """A real value like the one being traced. No symbol is pinned to it."""
    if not isinstance(value, torch.Tensor):
        return hint(value)
    sizes, strides = (list(map(hint, each)) for each in (value.shape, value.stride()))
    offset = hint(value.storage_offset()) % 16
    extent = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
    return torch.empty(extent, dtype=value.dtype, device=value.device).as_strided(sizes, strides, offset)


def _holds(value: Any, part: Any) -> bool:
    """Comparing a symbol guards the graph. For a single size it is not done: each would compile anew."""
    if not isinstance(value, torch.SymInt | torch.SymFloat) or value.node.expr.is_number:
        return True
    if not isinstance(part, tuple) or part[0] == part[1]:
        return False
    return bool(value >= part[0]) and (part[1] is None or bool(value <= part[1]))
