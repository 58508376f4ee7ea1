"""Arguments for other sizes, and other values, that stay in the scope of the call being tuned."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from veritune.tuner.checking.copies import bits_of, copy_arguments, same_bits, without_repeats
from veritune.tuner.checking.reference import Output
from veritune.tuner.declare.call import Arguments, Path, leaves, map_leaves, tensors_in
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.scope.layout import Layout


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**63)


def differing_scalars(made: Arguments, real: Arguments) -> dict[Path, Any]:
    """The arguments of a real call, other than tensors, for which `inputs` makes another value."""
    usual = dict(leaves(made))

    def departs(path: Path, value: Any) -> bool:
        other = usual.get(path, value)
        return isinstance(other, torch.Tensor) or type(other) is not type(value) or bool(other != value)

    return {
        p: value for p, value in leaves(real) if not isinstance(value, torch.Tensor) and departs(p, value)
    }


def conform(made: Arguments, model: Arguments, replacements: dict[Path, Any]) -> Arguments:
    """`made`, with the dtypes and layouts of `model`, of which `inputs` knows nothing."""
    wanted = dict(leaves(model))

    def leaf(path: Path, value: Any) -> Any:
        if isinstance(like := wanted.get(path), torch.Tensor) and isinstance(value, torch.Tensor):
            return _laid_out(value, like)
        return replacements.get(path, value)

    return map_leaves(leaf, made)  # type: ignore[no-any-return]


def _laid_out(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    layout, rank = Layout.of(like), values.dim()
    if values.dtype == like.dtype and Layout.of(values).words() == layout.words():
        return values
    if (layout.order or layout.broadcast) and rank != like.dim():
        return values
    strides, step = [0] * rank, 2 if layout.density == "strided" else 1
    gap = 16 if layout.density == "padded" else 0
    for axis in reversed(layout.order or range(rank)):
        if axis not in layout.broadcast:
            strides[axis] = step
            step *= max(values.shape[axis], 1)
            if values.shape[axis] > 1:
                step, gap = step + gap, 0
    # An offset too where the model has one, with NaN around: a kernel that ignores it must not be right.
    offset = (16 if like.storage_offset() else 0) + (not layout.aligned)
    flat = torch.full(((offset + step) * like.itemsize,), 0xFF, dtype=torch.uint8, device=values.device)
    view = flat.view(like.dtype).as_strided(values.shape, strides, offset)
    target = without_repeats(view)
    target.copy_(values.detach()[tuple(slice(size) for size in target.shape)])
    return view


def same_values(one: Arguments, other: Arguments, declaration: Declaration) -> bool:
    ones, others = (read_by_kernel(arguments, declaration) for arguments in (one, other))
    return len(ones) == len(others) and all(map(same_bits, ones, others))


def read_by_kernel(arguments: Arguments, declaration: Declaration) -> list[torch.Tensor]:
    unread = (*declaration.outputs, *declaration.scratch)
    tensors = tensors_in([value for name, value in arguments.items() if name not in unread])
    return [tensor for tensor in tensors if tensor.layout is torch.strided]


def vary_values(arguments: Arguments, declaration: Declaration, turn: int) -> Arguments:
    """Other values, where nothing can make them. A kernel may rely on sign, order and zeros: those stay."""
    copies = copy_arguments(arguments)
    tensors = [
        without_repeats(tensor.detach()) for tensor in read_by_kernel(copies, declaration) if tensor.numel()
    ]
    floats = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    has_variety = not all(map(is_constant, floats))
    for tensor in floats or tensors:  # Integers beside floats are indices or lengths, and stay.
        if Layout.of(tensor).density == "overlapping":
            continue
        values = tensor.float() if floats and tensor.itemsize == 1 else tensor
        if tensor.dim() and _has_no_pattern(values, is_float=bool(floats)):
            values = values.roll([turn] * tensor.dim(), list(range(tensor.dim())))
        is_scaled = floats and not (has_variety and _is_whole(values))
        tensor.copy_(values * (1 - turn % 8 / 16) if is_scaled else values)
    return copies


def is_constant(tensor: torch.Tensor) -> bool:
    bits = bits_of(tensor)
    return bool((bits == bits[(0,) * tensor.dim()]).all())


def _has_no_pattern(values: torch.Tensor, *, is_float: bool) -> bool:
    if values.is_complex() or (
        is_float and not (values.isfinite().all() and values.count_nonzero() > 0.9 * values.numel())
    ):
        return False
    ahead, behind = values[..., 1:], values[..., :-1]
    return values.shape[-1] == 1 or not ((ahead >= behind).all() or (ahead <= behind).all())


def _is_whole(values: torch.Tensor) -> bool:
    """Floats that hold counts or a mask, which scaling would spoil."""
    return not values.is_complex() and bool((values == values.round()).all())


# By tensor: how many axes of size 1 go first, then how many each of its own becomes. 0 drops it.
AxisSplit = dict[Path, tuple[int, ...]]


def axis_splits(made: Arguments, model: Arguments) -> list[AxisSplit]:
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
    by_product: AxisSplit = {}
    by_first: AxisSplit = {}
    by_ones: AxisSplit = {}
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


def split_axes(made: Arguments, grouping: AxisSplit) -> Arguments:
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


def is_constant_batch(arguments: Arguments, declaration: Declaration, answer: Output) -> bool:
    """Whether constant inputs make every row of the answer the same. A mask beside real data does not."""
    parts = (part.squeeze() for part in answer.parts().values() if isinstance(part, torch.Tensor))
    rows = (bits_of(part) for part in parts if part.numel() > 1)
    return bool(_constants(arguments, declaration)) and all(bool((each == each[0]).all()) for each in rows)


def randomise_constants(arguments: Arguments, declaration: Declaration, turn: int) -> Arguments:
    """With differing values in each constant input. Zeros and NaN become zeros and ones."""
    copies = copy_arguments(arguments)
    for number, tensor in enumerate(_constants(copies, declaration)):
        generator = torch.Generator(tensor.device).manual_seed(1000 * turn + number)
        noise = torch.empty_like(tensor, dtype=torch.bfloat16).uniform_(0.5, 1, generator=generator)
        value = float(tensor[(0,) * tensor.dim()])
        tensor.copy_(noise.mul_(value) if abs(value) > 0 else noise.lt_(0.75))
    return copies


def _constants(arguments: Arguments, declaration: Declaration) -> list[torch.Tensor]:
    """Not those that are updated in place: an accumulator may have to start as it is."""
    inputs = {name: value for name, value in arguments.items() if name not in declaration.mutates}
    views = (without_repeats(tensor.detach()) for tensor in read_by_kernel(inputs, declaration))
    floats = (view for view in views if view.is_floating_point() and view.numel() > 1)
    return [view for view in floats if Layout.of(view).density != "overlapping" and is_constant(view)]
