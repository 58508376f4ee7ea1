"""Makes more arguments to check a config on: other values for the tuned call, and calls of other shapes.

All of them must stay in the scope of the tuned call, so they keep its dtypes, layouts and options.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from veritune.storage.bucket import Bucket, is_size
from veritune.storage.values import Shape, key_of
from veritune.tuner.checking.copies import (
    as_dtype,
    bits_of,
    copy_arguments,
    dense_tensors,
    is_float,
    map_tensors,
    same_bits,
    without_repeats,
)
from veritune.tuner.declare.call import Arguments, Path, leaves, map_leaves
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.scope.arguments import Layout
from veritune.tuner.scope.tensors import inner_tensors

# How to change the rank of each tensor: the number of leading axes of size 1 to add, then the number of axes
# into which each of its own is split. A count of 0 drops an axis. (0, 2, 1) turns [6, 5] into [2, 3, 5].
AxisSplit = dict[Path, tuple[int, ...]]

_CORNERS = 16  # A bucket with more corners than this has only a sample of them checked.
# The limits of each way in which `shapes_towards` moves a size.
_STEPS, _DIVISORS_UP_TO, _HALVINGS = 4, 8192, 8


def seed_everything(seed: int) -> None:
    """Seeds every global generator from which a kernel's `inputs` function may draw."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**63)


# Other values for the tuned call


def vary_values(arguments: Arguments, declaration: Declaration, turn: int) -> Arguments:
    """A copy with its values rotated and scaled, differently for each `turn`, for when `inputs` makes none.

    A kernel may rely on the signs, the order or the zeros of its inputs, so those are kept.
    """
    copies = copy_arguments(arguments)
    tensors = [without_repeats(t.detach()) for t in _read_by_kernel(copies, declaration) if t.numel()]
    floats = list(filter(is_float, tensors))
    has_variety = not all(map(_is_constant, floats))
    for tensor in floats or tensors:  # If there are floats, the integers are indices or lengths, and stay.
        if Layout.of(tensor).density == "overlapping":
            continue
        values = tensor.float() if floats and tensor.itemsize == 1 else tensor
        if tensor.dim() and _can_rotate(values, has_floats=bool(floats)):
            values = values.roll([turn] * tensor.dim(), list(range(tensor.dim())))
        # Floats that are all whole numbers may be counts or a mask, which scaling would break.
        is_scaled = floats and not ((has_variety or values.numel() == 1) and _is_whole(values))
        tensor.copy_(values * (1 - turn % 8 / 16) if is_scaled else values)
    return copies


def same_values(one: Arguments, other: Arguments, declaration: Declaration) -> bool:
    """Whether the tensors that a kernel reads are the same in both calls, bit for bit."""
    ones, others = (_read_by_kernel(arguments, declaration) for arguments in (one, other))
    return len(ones) == len(others) and all(map(same_bits, ones, others))


def _read_by_kernel(arguments: Arguments, declaration: Declaration) -> list[torch.Tensor]:
    return [tensor for path, tensor in dense_tensors(arguments) if path[0] not in declaration.unread]


def _can_rotate(values: torch.Tensor, *, has_floats: bool) -> bool:
    """Whether the positions of the values seem not to matter: they are not sorted, masked or sparse."""
    if values.is_complex() or (
        has_floats and not (values.isfinite().all() and values.count_nonzero() > 0.9 * values.numel())
    ):
        return False
    ahead, behind = values[..., 1:], values[..., :-1]
    return values.shape[-1] == 1 or not ((ahead >= behind).all() or (ahead <= behind).all())


def _is_constant(tensor: torch.Tensor) -> bool:
    bits = bits_of(tensor)
    return bool((bits == bits[(0,) * tensor.dim()]).all())


def _is_whole(values: torch.Tensor) -> bool:
    return not values.is_complex() and bool((values == values.round()).all())


# The other shapes on which a winner is checked, so that it can be served across its whole bucket


def sample_shapes(
    shape: Shape, bucket: Bucket, seed: int, realise: Callable[[Shape], dict[str, Any] | None]
) -> list[dict[str, Any]]:
    """Shapes of the bucket other than the tuned `shape`: first with one size changed, then the corners.

    `realise` returns the shape that a call made for some sizes really has, or None if there is no such call.
    A shape that it refuses is replaced by the nearest one that it accepts.
    """
    rng = random.Random(seed)
    edges = {name: (span[0], _upper_edge(span, shape[name])) for name, span in bucket.spans.items()}
    alone = [{name: size} for name, (low, high) in edges.items() for size in _sizes_to_check(low, high, rng)]
    if 2 ** len(edges) <= _CORNERS:
        corners: Iterable[Iterable[int]] = itertools.product(*edges.values())
    else:
        mixed = ([rng.choice(pair) for pair in edges.values()] for _ in range(_CORNERS - 2))
        corners = [*zip(*edges.values(), strict=True), *mixed]
    found = {key_of(shape): dict(shape)}
    for moved in [*alone, *(dict(zip(edges, corner, strict=True)) for corner in corners)]:
        for candidate in shapes_towards({**shape, **moved}, shape):
            if real := found.get(key_of(candidate)) or realise(candidate):
                found.setdefault(key_of(real), real)
                break
    return list(found.values())[1:]


def shapes_towards(start: Shape, tuned: Shape) -> Iterator[dict[str, Any]]:
    """Yields `start`, then shapes between it and the `tuned` one, for a kernel that may decline `start`.

    A kernel's condition on a size is usually a bound or a divisor, and the tuned size meets it. So each size
    takes a few small steps, is rounded to each divisor of the tuned size, and then halves its distance to it.
    """

    def rounded(name: str, divisor: int) -> int:
        size: int = start[name]
        return size + -size % divisor if size < tuned[name] else size - size % divisor

    def stepped(name: str, step: int) -> int:
        return int(start[name] + max(-step, min(step, tuned[name] - start[name])))

    moved = [name for name in start if start[name] != tuned[name] and is_size(start[name])]
    # This is a generator, as finding the divisors takes milliseconds and `start` is nearly always accepted.
    divisors = (d for d in range(2, _DIVISORS_UP_TO) if any(tuned[name] % d == 0 for name in moved))
    changes = itertools.chain(
        ({name: stepped(name, step) for name in moved} for step in range(_STEPS + 1)),
        ({name: rounded(name, math.gcd(d, tuned[name])) for name in moved} for d in divisors),
        (
            {name: tuned[name] + (start[name] - tuned[name] >> n) for name in moved}
            for n in range(1, _HALVINGS)
        ),
    )
    seen = {key_of(tuned)}
    for shape in ({**start, **change} for change in changes):
        if key_of(shape) not in seen:
            seen.add(key_of(shape))
            yield shape


def _upper_edge(span: Any, tuned: int) -> int:
    """The largest size to check. A span with no top is checked up to four times the tuned size."""
    return int(span[1]) if span[1] is not None else max(4 * tuned, span[0] + 16)


def _sizes_to_check(low: int, high: int, rng: random.Random) -> list[int]:
    """Both edges, 1 and 2, and sizes that are odd, even and multiples of 16, which compile differently."""
    if high - low < 4:
        return list(range(low, high + 1))
    middle = rng.randint(low, high)
    sizes = [low, high, 1, 2, high - 1, middle // 4 * 4 + 2, -(-low // 16) * 16, high // 16 * 16]
    if high > 4 * low:  # A wide bucket crosses several block sizes, so check between its edges too.
        sizes += [(high >> shift) | 1 for shift in range(1, high.bit_length(), 2)]
    return [size for size in dict.fromkeys(sizes) if low <= size <= high]


# Calls of those shapes. `made` is what the kernel's `inputs` function returned, and `real` is the tuned call.


def conform(made: Arguments, real: Arguments, replacements: dict[Path, Any]) -> Arguments:
    """`made`, with its tensors in the dtypes and layouts of `real`, and `replacements` for other values."""
    wanted = dict(leaves(real))

    def leaf(path: Path, value: Any) -> Any:
        if isinstance(like := wanted.get(path), torch.Tensor) and isinstance(value, torch.Tensor):
            # A wrapper subclass has no memory to lay out, so `inputs` must make it as it is wanted.
            is_wrapper = inner_tensors(like) or inner_tensors(value)
            return value if is_wrapper else _of_class(_laid_out_like(value, like), like)
        return replacements.get(path, value)

    return map_leaves(leaf, made)  # type: ignore[no-any-return]


def differing_scalars(made: Arguments, real: Arguments) -> dict[Path, Any]:
    """The values in `real`, other than tensors, for which `made` has a different one."""
    usual = dict(leaves(made))

    def differs(path: Path, value: Any) -> bool:
        other = usual.get(path, value)
        return isinstance(other, torch.Tensor) or type(other) is not type(value) or bool(other != value)

    return {path: v for path, v in leaves(real) if not isinstance(v, torch.Tensor) and differs(path, v)}


def axis_splits(made: Arguments, real: Arguments) -> list[AxisSplit]:
    """Ways to give tensors that were made at the real call's shape its ranks, the likeliest first.

    A tensor needs the real one's rank to take on its permuted or broadcast layout. The last way is to change
    nothing.
    """
    wanted = dict(leaves(real))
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
    split_first: AxisSplit = {}
    leading_ones: AxisSplit = {}
    for path, (sizes, like) in pairs.items():
        if counts := _split_by_product(sizes, like.shape):
            by_product[path] = (0, *counts)
        if (more := like.dim() - len(sizes)) > 0:
            rest = (1,) * (len(sizes) - 1)
            split_first[path], leading_ones[path] = (0, more + 1, *rest), (more, 1, *rest)
    found = [by_product, split_first, leading_ones, {}]
    return [split for at, split in enumerate(found) if split not in found[at + 1 :]]


def split_axes(made: Arguments, split: AxisSplit) -> Arguments:
    """`made`, with its tensors reshaped as `split` says. A tensor that it does not fit stays as it is."""

    def leaf(path: Path, value: Any) -> Any:
        counts = split.get(path)
        if counts is None or len(counts) != 1 + value.dim():
            return value
        sizes = [factor for pair in zip((1, *value.shape), counts, strict=True) for factor in _factors(*pair)]
        return value.reshape(sizes) if math.prod(sizes) == value.numel() else value

    return map_leaves(leaf, made)  # type: ignore[no-any-return]


def _of_class(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`tensor` with the class and the attributes of `like`, unless it has some of its own."""
    is_plain = (type(each) is torch.Tensor and not vars(each) for each in (tensor, like))
    return map_tensors(like, lambda _: tensor.detach(), ()) if tuple(is_plain) == (True, False) else tensor


def _laid_out_like(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`values` in the dtype of `like`, with the same order of axes, broadcasts, gaps and alignment."""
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
    # Add an offset if `like` has one, and put NaN in the gaps, so that a kernel which ignores either fails.
    offset = (16 if like.storage_offset() else 0) + (not layout.aligned)
    flat = torch.full(((offset + step) * like.itemsize,), 0xFF, dtype=torch.uint8, device=values.device)
    view = flat.view(like.dtype).as_strided(values.shape, strides, offset)
    target = without_repeats(view)
    target.copy_(as_dtype(values.detach()[tuple(slice(size) for size in target.shape)], like.dtype))
    return view


def _split_by_product(sizes: Sequence[int], wanted: Sequence[int]) -> tuple[int, ...] | None:
    """How many consecutive sizes of `wanted` multiply to each of `sizes`, or None if they do not."""
    if len(sizes) == 1:
        return (len(wanted),) if math.prod(wanted) == sizes[0] else None
    for count in reversed(range(len(wanted) + 1)):
        if math.prod(wanted[:count]) == sizes[0] and (rest := _split_by_product(sizes[1:], wanted[count:])):
            return count, *rest
    return None


def _factors(size: int, count: int) -> list[int]:
    """`count` factors of `size`. As few as possible are 1, since an axis of size 1 shows no layout."""
    if count <= 1:
        return [size] * count
    first = next((d for d in range(2, math.isqrt(size) + 1) if size % d == 0), 1)
    return [first, *_factors(size // first, count - 1)]
