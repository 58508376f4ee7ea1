"""Which axes a call reduces, and the fewest axes with which their memory can be walked."""

import functools
import math
from typing import NamedTuple

import torch

from veritune.kernels import arguments


class Axis(NamedTuple):
    size: int
    stride: int
    place: int  # What a step adds to a result's place in the output, or to argmax's index.


class Walk(NamedTuple):
    """A tensor's axes, innermost in memory first. Neither tuple is empty."""

    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    results: int
    length: int  # elements of each result
    inner: int  # results that lie between two of those elements


def reduced_axes(x: torch.Tensor, dim: object) -> tuple[int, ...]:
    """The axes that `dim` names. As in torch, None or an empty list is all, and a scalar has one to name."""
    given = () if dim is None else dim if isinstance(dim, tuple | list) else (dim,)
    axes = [arguments.as_axis("reduce", x, each) for each in given]
    if len(set(axes)) < len(axes):
        twice = max(axes, key=axes.count)
        raise arguments.AxisError(f"reduce got dim={dim}, which names axis {twice} twice. Name it once.")
    return tuple(axes if axes and x.ndim else range(x.ndim))


def _depth(axis: Axis) -> float:
    return axis.stride or math.inf  # A broadcast axis moves nowhere, so it goes outermost.


def _merged(axes: list[tuple[int, int]], has_places: bool) -> tuple[Axis, ...]:
    placed, place = [], int(has_places)
    for size, stride in reversed(axes):
        if size != 1:
            placed.append(Axis(size, stride, place))
            place *= size
    merged: list[Axis] = []
    for axis in sorted(placed, key=_depth):
        if merged and axis[1:] == (merged[-1].size * merged[-1].stride, merged[-1].size * merged[-1].place):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * axis.size)
        else:
            merged.append(axis)
    return tuple(merged) or (Axis(1, 0, 1),)


@functools.lru_cache(maxsize=4096)
def walk(sizes: tuple[int, ...], strides: tuple[int, ...], axes: tuple[int, ...], is_indexed: bool) -> Walk:
    """Only an op that `is_indexed` cares in which order the reduced axes come."""
    pairs = list(zip(sizes, strides, strict=True))
    kept = _merged([pair for axis, pair in enumerate(pairs) if axis not in axes], True)
    reduced = _merged([pair for axis, pair in enumerate(pairs) if axis in axes], is_indexed)
    return Walk(
        kept,
        reduced,
        results=math.prod(axis.size for axis in kept),
        length=math.prod(axis.size for axis in reduced),
        inner=math.prod(axis.size for axis in kept if _depth(axis) < _depth(reduced[0])),
    )


def problem_sizes(x: torch.Tensor, axes: tuple[int, ...]) -> tuple[int, int, int]:
    """The (outer, n, inner) of a row-major tensor that lies in memory as x does."""
    n = math.prod(x.shape[axis] for axis in axes)
    if x.is_contiguous() and (n <= 1 or x.numel() == 0):  # Strides say nothing of where such an axis lies.
        last = max(axes, default=0)
        outer = math.prod(size for axis, size in enumerate(x.shape[:last]) if axis not in axes)
        return outer, n, math.prod(x.shape[last + 1 :])
    found = walk(x.shape, x.stride(), axes, False)
    return found.results // found.inner, n, found.inner
