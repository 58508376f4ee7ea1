"""Giving what `inputs` makes the rank of a real call's tensors, without which it cannot have their layout."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from veritune.tuner.declare.call import Path, leaves, map_leaves
from veritune.tuner.declare.signature import Arguments
from veritune.tuner.scope.layout import Layout

# By tensor: how many axes of size 1 go first, then how many each of its own becomes. 0 drops it.
Grouping = dict[Path, tuple[int, ...]]


def groupings(made: Arguments, model: Arguments) -> list[Grouping]:
    """The ways worth trying, likeliest first, for arguments made at the model's shape. The last is none."""
    wanted = dict(leaves(model))
    pairs = {
        path: (value.shape, like)
        for path, value in leaves(made)
        if isinstance(like := wanted.get(path), torch.Tensor)
        and isinstance(value, torch.Tensor)
        and 0 < value.dim() != like.dim()
    }
    layouts = [Layout.of(like) for _, like in pairs.values()]
    if not any(layout.order or layout.broadcast for layout in layouts):
        return [{}]
    by_product: Grouping = {}
    by_first: Grouping = {}
    by_ones: Grouping = {}
    for path, (sizes, like) in pairs.items():
        if counts := _by_product(sizes, like.shape):
            by_product[path] = (0, *counts)
        if (more := like.dim() - len(sizes)) > 0:
            rest = (1,) * (len(sizes) - 1)
            by_first[path], by_ones[path] = (0, more + 1, *rest), (more, 1, *rest)
    found = [by_product, by_first, by_ones, {}]
    return [grouping for at, grouping in enumerate(found) if grouping not in found[at + 1 :]]


def _by_product(sizes: Sequence[int], wanted: Sequence[int]) -> tuple[int, ...] | None:
    """Runs of `wanted` whose products are `sizes`, if there are such."""
    if len(sizes) == 1:
        return (len(wanted),) if math.prod(wanted) == sizes[0] else None
    for count in reversed(range(len(wanted) + 1)):
        if math.prod(wanted[:count]) == sizes[0] and (rest := _by_product(sizes[1:], wanted[count:])):
            return count, *rest
    return None


def regrouped(made: Arguments, grouping: Grouping) -> Arguments:
    def leaf(path: Path, value: Any) -> Any:
        counts = grouping.get(path)
        if counts is None or len(counts) != 1 + value.dim():
            return value
        sizes = [factor for pair in zip((1, *value.shape), counts, strict=True) for factor in _factors(*pair)]
        return value.reshape(sizes) if math.prod(sizes) == value.numel() else value

    return map_leaves(leaf, made)  # type: ignore[no-any-return]


def _factors(size: int, count: int) -> list[int]:
    """`count` sizes with this product. As few as can be are 1, since such an axis has no place in memory."""
    if count <= 1:
        return [size] * count
    first = next((d for d in range(2, math.isqrt(size) + 1) if size % d == 0), 1)
    return [first, *_factors(size // first, count - 1)]
