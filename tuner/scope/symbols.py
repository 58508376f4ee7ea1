"""Fake tensors and symbolic sizes, which torch.compile and torch.export pass in place of real ones.

Comparing a symbol adds a guard to the graph, and converting it to an int pins the graph to that one value.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import is_fake

_F = TypeVar("_F", bound=Callable[..., Any])
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def is_traced(value: object) -> bool:
    """Whether a value is a fake tensor or a symbol."""
    if isinstance(value, torch.Tensor):
        return type(value) is not torch.Tensor and is_fake(value)
    return isinstance(value, SYMBOLS)


def hint(value: Any) -> Any:
    """A symbol's value in the call that is being traced. This adds no guard."""
    return value.node.pytype(value.node.hint) if isinstance(value, SYMBOLS) else value


def pinned(value: Any) -> Any:
    """A symbol's value. The graph is then guarded to that value alone."""
    return value.node.pytype(value) if isinstance(value, SYMBOLS) else value


def never_trace(function: _F) -> _F:
    """Keeps Dynamo out of a function and all that it calls, which it would trace after a graph break.

    `torch.compiler.disable` does the same, but imports Dynamo, which is slow.
    """
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
