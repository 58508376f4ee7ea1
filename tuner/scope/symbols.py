"""Fake tensors and symbolic sizes, which torch.compile and torch.export pass in place of real ones.

Comparing a symbol adds a guard to the graph, and converting it to an int pins the graph to that one value.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import is_fake

Box = Sequence[tuple[Any, int, int | None]]  # Each size, with its lowest and highest value.
_F = TypeVar("_F", bound=Callable[..., Any])
_MOST_BOXES = 24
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


def in_any(boxes: Sequence[Box]) -> bool:
    """Whether all the sizes of some box lie in their ranges. It adds one guard, whichever box that is.

    It uses arithmetic, because SymPy takes seconds to simplify even two boxes joined by `and` and `or`.
    """
    if len(boxes) > _MOST_BOXES:
        return _in_any_by_edges(boxes)
    least: Any = 1
    for box in boxes:
        gaps = [low - size for size, low, _ in box] + [size - top for size, _, top in box if top is not None]
        least = torch.sym_min(least, functools.reduce(torch.sym_max, gaps, 0))
    return bool(least <= 0)


def _in_any_by_edges(boxes: Sequence[Box]) -> bool:
    """Guards each size between the nearest edges of any box. That needs more graphs, but is quick."""
    for spans in zip(*boxes, strict=True):
        size = spans[0][0]
        starts = {low for _, low, _ in spans} | {top + 1 for _, _, top in spans if top is not None}
        if below := [start for start in starts if start <= hint(size)]:
            bool(size >= max(below))
        if above := [start for start in starts if start > hint(size)]:
            bool(size < min(above))
    return any(
        all(low <= hint(n) and (top is None or hint(n) <= top) for n, low, top in box) for box in boxes
    )


def never_trace(function: _F) -> _F:
    """Keeps Dynamo out of a function and all that it calls, which it would trace after a graph break.

    `torch.compiler.disable` does the same, but imports Dynamo, which is slow.
    """
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
