"""Device code of reduce: finding a program's elements, and reducing them. plan.py explains the arguments.

A tile's first axis runs along memory: it is (results, elements) if ACROSS, and else (elements, results). All
addressing is in whole vectors, to which a lane is added last, so the compiler can see that loads are wide.
"""

import triton
import triton.language as tl

from veritune.kernels.reduction import ops


@triton.jit
def _decode(number: tl.tensor) -> tl.tensor:
    return (number >> 1) + 1  # Adding first would overflow for 2^30.


@triton.jit
def _locate(index: tl.tensor, axes: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a flat index is on the first axis; its offset in memory; and its place on the other axes."""
    first = index % _decode(axes[0][0]) if len(axes) > 1 else index
    offset, place = first * _decode(axes[0][1]), index * 0
    for i in tl.static_range(1, len(axes)):
        index //= _decode(axes[i - 1][0])
        step = index % _decode(axes[i][0]) if i < len(axes) - 1 else index
        offset += step * _decode(axes[i][1])
        place += step * _decode(axes[i][2])
    return first, offset, place


@triton.jit
def place_results(
    block: tl.tensor,
    kept: tl.tuple,
    groups: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    skew: tl.tensor,
    VECTOR: tl.constexpr,
    ACROSS: tl.constexpr,
    SHIFTED: tl.constexpr,
    FOLDED: tl.constexpr,
    IN_ORDER: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each state of a block: its place in the output, its row within a fold, and whether it exists."""
    LANES: tl.constexpr = VECTOR if ACROSS else 1
    place = block * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    exists, phase = place < groups * LANES, 0
    if not IN_ORDER:
        group, offset, outer = _locate(place // LANES, kept)
        column = group * LANES + place % LANES
        if ACROSS and SHIFTED:
            column -= (offset + skew) % VECTOR
            exists &= (column >= 0) & (column < width)
        if FOLDED:
            phase, column = column // inner, column % inner
        place = outer + column * _decode(kept[0][2])
    return place, phase, exists


@triton.jit
def reduce_part(
    x: tl.tensor,
    block: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    kept: tl.tuple,
    reduced: tl.tuple,
    groups: tl.tensor,
    steps: tl.tensor,
    width: tl.tensor,
    last_width: tl.tensor,
    skew: tl.tensor,
    OP: tl.constexpr,
    VECTOR: tl.constexpr,
    ACROSS: tl.constexpr,
    SHIFTED: tl.constexpr,
    FOLDED: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The states of a block of results, over one part of their elements."""
    NEAR: tl.constexpr = BLOCK_OUT if ACROSS else BLOCK_N
    FAR: tl.constexpr = BLOCK_N if ACROSS else BLOCK_OUT
    STEPS: tl.constexpr = FAR if ACROSS else NEAR // VECTOR
    near, far = tl.arange(0, NEAR)[:, None], tl.arange(0, FAR)[None, :]
    near, lane = near // VECTOR, near % VECTOR
    if WIDE:
        near, far = near.to(tl.int64), far.to(tl.int64)
    group = block * (NEAR // VECTOR) + near if ACROSS else block * FAR + far
    column, base, _ = _locate(group, kept)
    base += skew
    shift = base % VECTOR if SHIFTED else 0
    is_group, limit, head = group < groups, steps, 0
    if ACROSS:
        column = column * VECTOR - shift
        if SHIFTED:
            is_group &= column < width
    elif SHIFTED:
        head = (VECTOR - shift) % VECTOR
        limit = (width - head) // VECTOR
    aligned = (base + head) // VECTOR * VECTOR  # Even with no shift, this shows the compiler what divides it.

    # What does not fill a vector is read apart, by the first part, to keep the loop free of tests on lanes.
    if FOLDED:
        is_rest = is_group & (column + lane >= 0) & (column + lane < tl.where(part == 0, last_width, 0))
        rest_at = aligned + steps * _decode(reduced[0][1]) * VECTOR + lane
        rest_index = steps
    elif SHIFTED and not ACROSS:
        edge = tl.arange(0, 2 * VECTOR)[:, None]
        rest_index = tl.where(edge < VECTOR, edge, head + (limit - 1) * VECTOR + edge)
        is_rest = is_group & (rest_index < tl.where(edge < VECTOR, head, width) * tl.where(part == 0, 1, 0))
        rest_at = base + rest_index
    if FOLDED or (SHIFTED and not ACROSS):
        rest = tl.load(x + rest_at, is_rest, other=ops.padding(OP))

    value, extra = ops.empty((NEAR, FAR), OP, WIDE)
    # Parts take turns along the axis, so programs that run together read neighbouring memory.
    for start in tl.range(part * (UNROLL * STEPS), steps, parts * (UNROLL * STEPS), num_stages=STAGES):
        elements, indices = (), ()
        for i in tl.static_range(UNROLL):
            step = (far if ACROSS else near) + start + i * STEPS
            index, offset, outer = _locate(step, reduced)
            at = x + (aligned + offset * VECTOR + lane)
            tile = tl.load(at, is_group & (step < limit), other=ops.padding(OP))
            elements += (tile,)  # type: ignore[assignment]
            if OP == "argmax":
                index = index if ACROSS else head + index * VECTOR + lane
                indices += (outer + index * _decode(reduced[0][2]),)  # type: ignore[assignment]
        value, extra = ops.absorb(value, extra, elements, indices, OP, len(reduced) == 1)
    value, extra = ops.collapse(value, extra, 1 if ACROSS else 0, OP)

    if FOLDED or (SHIFTED and not ACROSS):
        other, other_extra = ops.empty(rest.shape, OP, WIDE)
        rest_index *= _decode(reduced[0][2])
        other, other_extra = ops.absorb(other, other_extra, (rest,), (rest_index,), OP, True)
        other, other_extra = ops.collapse(other, other_extra, 1 if ACROSS else 0, OP)
        value, extra = ops.combine(value, extra, other, other_extra, OP)
    return value, extra
