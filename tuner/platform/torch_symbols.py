"""Values that torch is tracing. Comparing a symbol guards the graph, and `int` pins it to one value."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def is_traced(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return type(value) is not torch.Tensor and is_fake(value)
    return isinstance(value, SYMBOLS)


def hint(value: Any) -> Any:
    """What a symbol stands for in the call that is being traced. This guards nothing."""
    return value.node.pytype(value.node.hint) if isinstance(value, SYMBOLS) else value


def pinned(value: Any) -> Any:
    return value.node.pytype(value) if isinstance(value, SYMBOLS) else value


def in_any(boxes: Iterable[Sequence[tuple[Any, int, int | None]]]) -> bool:
    """Whether all the sizes of some box lie in their ranges. It makes one guard, whichever box that is.

    By arithmetic: SymPy takes seconds to simplify even two boxes that are joined by `and` and `or`.
    """
    least: Any = 1
    for box in boxes:
        gaps = [low - size for size, low, _ in box] + [size - top for size, _, top in box if top is not None]
        if all(gap <= 0 for gap in gaps if isinstance(gap, int)):
            gap = functools.reduce(torch.sym_max, gaps, 0)
            least = torch.sym_min(least, gap)
    return bool(least <= 0)
