"""Device code for the arithmetic of each op of reduce.

A partial result is called a state. It has a float32 `value`, and an `extra` that argmax and logsumexp use.

    sum, mean, prod   the total or the product
    amax, amin        the largest element, or for amin the largest negated one
    argmax            the largest element, and its first index
    logsumexp         the largest element, and the sum of exp(element - value). The value is clamped to finite
                      numbers, so that no difference is NaN: infinities and NaN show in the sum.
"""

import triton
import triton.language as tl

from veritune.kernels.common.ranks import HIGHEST, flip_negatives, value_of

_FLOAT32_MAX = tl.constexpr(3.4028234663852886e38)


@triton.jit
def padding(OP: tl.constexpr) -> float:
    """The element that changes no result."""
    if OP == "sum" or OP == "mean":
        element: tl.constexpr = 0.0
    elif OP == "prod":
        element: tl.constexpr = 1.0  # type: ignore[no-redef]
    else:
        element: tl.constexpr = float("inf") if OP == "amin" else float("-inf")  # type: ignore[no-redef]
    return element  # type: ignore[no-any-return]


@triton.jit
def empty(SHAPE: tl.constexpr, OP: tl.constexpr, WIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The state of no elements. Index 0 is right for argmax too: it survives only if all are -inf."""
    value = tl.full(
        SHAPE, -_FLOAT32_MAX if OP == "logsumexp" else padding("amax" if OP == "amin" else OP), tl.float32
    )
    return value, tl.full(SHAPE, 0, tl.float32 if OP != "argmax" else tl.int64 if WIDE else tl.int32)


@triton.jit
def absorb(
    value: tl.tensor,
    extra: tl.tensor,
    tiles: tl.tuple,
    indices: tl.tuple,
    OP: tl.constexpr,
    IS_LATER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Adds one element of each tile to each state. Only argmax reads `indices`."""
    if OP == "logsumexp":
        # Find the largest element first, so that the sum is rescaled once for all the tiles.
        top = value
        for i in tl.static_range(len(tiles)):
            top = tl.maximum(top, tiles[i].to(tl.float32))
        top = tl.minimum(top, _FLOAT32_MAX)
        value, extra = top, extra * _exp(value - top)
        for i in tl.static_range(len(tiles)):
            extra += _exp(tiles[i].to(tl.float32) - top)
    else:
        for i in tl.static_range(len(tiles)):
            element = tiles[i].to(tl.float32)
            if OP == "amin":
                element *= -1.0
            value, extra = combine(
                value, extra, element, indices[i] if OP == "argmax" else extra, OP, IS_LATER
            )
    return value, extra


@triton.jit
def combine(
    value: tl.tensor,
    extra: tl.tensor,
    other: tl.tensor,
    other_extra: tl.tensor,
    OP: tl.constexpr,
    IS_LATER: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """Combines two states. IS_LATER promises that the other's index is the higher."""
    if OP == "sum" or OP == "mean":
        value += other
    elif OP == "prod":
        value *= other
    elif OP == "argmax":
        wins = ~(other <= value) & (value == value)  # NaN beats every number.
        if not IS_LATER:
            is_tie = (other == value) | ((other != other) & (value != value))
            wins |= is_tie & (other_extra < extra)
        value, extra = tl.where(wins, other, value), tl.where(wins, other_extra, extra)
    elif OP == "logsumexp":
        scale = _exp(-tl.abs(value - other))
        extra = tl.where(other > value, extra * scale + other_extra, other_extra * scale + extra)
        value = tl.maximum(value, other)
    else:
        value = tl.maximum(value, other, propagate_nan=tl.PropagateNan.ALL)
    return value, extra


@triton.jit
def collapse(
    value: tl.tensor, extra: tl.tensor, AXIS: tl.constexpr, OP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Combines the states along an axis of a tile."""
    if OP == "sum" or OP == "mean":
        value = tl.sum(value, AXIS)
        extra = value
    elif OP == "prod":
        value = tl.reduce(value, AXIS, _times)
        extra = value
    elif OP == "logsumexp":
        top = tl.max(value, AXIS)
        value, extra = top, tl.sum(extra * _exp(value - tl.expand_dims(top, AXIS)), AXIS)
    else:
        rank = rank_for(value, OP)
        top = tl.max(rank, AXIS)
        value = value_of(top, tl.float32)
        if OP == "argmax":
            extra = tl.min(
                tl.where(rank == tl.expand_dims(top, AXIS), extra, extra.dtype.get_int_max_value()), AXIS
            )
        else:
            extra = value
    return value, extra


@triton.jit
def finish(value: tl.tensor, extra: tl.tensor, length: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    """The result for a state that holds all `length` elements."""
    if OP == "mean":
        value = tl.div_rn(value, length)
    elif OP == "amin":
        value *= -1.0
    elif OP == "argmax":
        value = extra
    elif OP == "logsumexp":
        value += tl.log(extra)
    return value


@triton.jit
def rank_for(value: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    """The rank of a state's value. NaN is above all, and for argmax -0 ties with 0."""
    if OP == "argmax":
        value = tl.where(value == 0, 0.0, value)
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(value != value, HIGHEST, flip_negatives(bits))


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)  # Half the instructions of tl.exp, which handles subnormals.


@triton.jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b
