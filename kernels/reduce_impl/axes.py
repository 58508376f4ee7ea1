"""Finds which axes a call reduces, and merges axes that one stride can walk, so that few are left."""

import functools
import math
from typing import NamedTuple

import torch

from veritune.kernels.common import arguments


class Axis(NamedTuple):
    """One axis of x, or several that were merged."""

    size: int
    stride: int
    place: int  # The axis's stride in the output if it is kept, or in argmax's index if it is reduced.


class Walk(NamedTuple):
    """A tensor's kept and reduced axes, each innermost in memory first. Neither tuple is empty."""

    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    results: int
    length: int  # The number of elements of each result.
    inner: int  # The number of results that lie between two of those elements in memory.


def reduced_axes(x: torch.Tensor, dim: object) -> tuple[int, ...]:
    """The axes that `dim` names. As in torch, None or an empty list means all, and a scalar takes dim=0."""
    given = () if dim is None else dim if isinstance(dim, tuple | list) else (dim,)
    axes = [arguments.as_axis("reduce", x, each) for each in given]
    if len(set(axes)) < len(axes):
        twice = max(axes, key=axes.count)
        raise arguments.AxisError(f"reduce got dim={dim}, which names axis {twice} twice. Name it once.")
    return tuple(axes if axes and x.ndim else range(x.ndim))


def problem_sizes(x: torch.Tensor, axes: tuple[int, ...]) -> tuple[int, int, int]:
    """The (outer, n, inner) of a row-major tensor that lies in memory as x does."""
    n = math.prod(x.shape[axis] for axis in axes)
    if x.is_contiguous() and (n <= 1 or x.numel() == 0):  # Strides cannot place an axis of size 0 or 1.
        last = max(axes, default=0)
        outer = math.prod(size for axis, size in enumerate(x.shape[:last]) if axis not in axes)
        return outer, n, math.prod(x.shape[last + 1 :])
    found = walk(x.shape, x.stride(), axes, False)
    return found.results // found.inner, n, found.inner


@functools.lru_cache(maxsize=4096)
def walk(sizes: tuple[int, ...], strides: tuple[int, ...], axes: tuple[int, ...], is_indexed: bool) -> Walk:
    """Orders and merges the axes. With `is_indexed`, as for argmax, each element must keep its index."""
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


def _merged(axes: list[tuple[int, int]], has_places: bool) -> tuple[Axis, ...]:
    """Sorts (size, stride) axes by stride, drops those of size 1, and merges those that one stride walks."""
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


def _depth(axis: Axis) -> float:
    return axis.stride or math.inf  # A broadcast axis moves nowhere, so it goes outermost.
