"""How a program of reduce finds and reads its elements.

`plan` works out the arguments on the host, once for each layout and config. `reduce_part` and `place_results`
are the device code that takes them.

Every load is an aligned vector of VECTOR elements. With ACROSS, a vector's lanes belong to neighbouring
results, and otherwise all to one result. `groups` counts the results and `steps` the elements of each; the
side that is read in vectors is counted in vectors. x starts `skew` elements past its pointer. Two techniques
keep vectors wide where rows of `width` elements do not start on a 16-byte boundary:

SHIFTED  Each row is read from a boundary of its own. With ACROSS, that is the boundary before the row, and
         lanes outside the row are dropped. Every vector holds an element of x, so none reaches another page.
         Without ACROSS, it is the first boundary within the row, and the row's two ends are read separately.
FOLDED   `fold` adjacent rows of `inner` results are read as one row, and `last_width` elements are left over
         at the end. Each result then has `fold` states, which the strategy must merge.
"""

import functools
import math
from typing import NamedTuple

import triton
import triton.language as tl

from veritune.kernels.common.launch import INT32_MAX, cdiv, floor_pow2, grid_size
from veritune.kernels.reduce_impl import ops
from veritune.kernels.reduce_impl.axes import Axis, Walk

VECTOR_BYTES = 16
# With fewer rows than this for each state, writing the states costs more than wide loads save.
_ROWS_FOR_A_FOLD = 16
# With fewer vectors than this in a row, shifting costs more than wide loads save.
_VECTORS_FOR_A_SHIFT = 8


class Tiling(NamedTuple):
    """The parameters of a config, apart from its strategy."""

    block_out: int
    block_n: int
    split: int
    unroll: int
    stages: int
    warps: int


class Arguments(NamedTuple):
    """The last parameters of reduce_kernel, in order, because a launch with keywords takes longer."""

    kept: tuple[tuple[int, ...], ...]
    reduced: tuple[tuple[int, ...], ...]
    results: int
    length: float
    groups: int
    steps: int
    width: int
    last_width: int
    inner: int
    fold: int
    skew: int
    VECTOR: int
    ACROSS: bool
    SHIFTED: bool
    FOLDED: bool
    IN_ORDER: bool  # Whether states come in the order of the output.
    WIDE: bool  # Whether offsets need 64 bits.
    BLOCK_OUT: int
    BLOCK_N: int
    UNROLL: int
    STAGES: int  # The launch option num_stages pipelines only loops with a tl.dot.
    MERGE_ROWS: int


class Plan(NamedTuple):
    """One launch of reduce_kernel."""

    grid: tuple[int, int]
    rows: int  # The number of partial states of each result.
    arguments: Arguments


@functools.lru_cache(maxsize=4096)
def plan(walk: Walk, tiling: Tiling, itemsize: int, skew: int | None, may_fold: bool) -> Plan:
    """Plans the launch for a layout and a config.

    `skew` is how many elements x starts past a 16-byte boundary, or None if that boundary lies before the
    start of x's storage.
    """
    kept, reduced = list(walk.kept), list(walk.reduced)
    is_across, inner = walk.inner > 1, kept[0].size
    widest = 1 if skew is None else VECTOR_BYTES // itemsize
    fold = _fold(walk, tiling, widest) if may_fold and is_across else 1
    if fold > 1:
        kept[0] = kept[0]._replace(size=fold * inner)
        reduced[0] = Axis(walk.length // fold, fold * inner, fold * reduced[0].place)

    # `side` is read in vectors along its first axis. Alignment may make `vector` less than `most`.
    side, other = (kept, reduced) if is_across else (reduced, kept)
    width, stride, place = side[0]
    most = min(widest, tiling.block_out if is_across else tiling.block_n) if stride == 1 else 1
    vector = math.gcd(most, width, skew or 0, *(axis.stride for axis in side[1:] + other))
    # A shift is the same at every step, so the steps themselves must be aligned.
    may_shift = all(axis.stride % most == 0 for axis in reduced) if is_across else len(reduced) == 1
    is_narrow = vector < most and vector * itemsize < 8
    is_shifted = may_shift and is_narrow and width >= _VECTORS_FOR_A_SHIFT * most
    vector = most if is_shifted else vector
    is_padded = is_shifted and is_across
    side[0] = Axis(cdiv(width + vector - 1, vector) if is_padded else width // vector, stride * vector, place)

    groups, steps = (math.prod(axis.size for axis in axes) for axes in (kept, reduced))
    states, elements = (groups * vector, steps) if is_across else (groups, steps * vector)
    trip = tiling.unroll * tiling.block_n
    parts = min(max(tiling.split // fold, 1), cdiv(elements, trip))
    extent = sum((axis.size - 1) * axis.stride for axis in walk.kept + walk.reduced)
    # The largest offset includes masked lanes, and the iterations that a pipeline loads ahead.
    largest = max(extent, walk.length + tiling.stages * parts * trip * fold, parts * states)
    places = [axis.place for axis in walk.kept]
    arguments = Arguments(
        kept=_encoded(kept),
        reduced=_encoded([axis._replace(stride=axis.stride // vector) for axis in reduced]),
        results=walk.results,
        length=float(walk.length),
        groups=groups,
        steps=steps,
        width=width,
        last_width=walk.length % fold * inner,
        inner=inner,
        fold=fold,
        skew=skew or 0,
        VECTOR=vector,
        ACROSS=is_across,
        SHIFTED=is_shifted,
        FOLDED=fold > 1,
        IN_ORDER=fold == 1 and not is_padded and places == sorted(places),
        WIDE=largest > INT32_MAX // 2,
        BLOCK_OUT=tiling.block_out,
        BLOCK_N=tiling.block_n,
        UNROLL=tiling.unroll,
        STAGES=tiling.stages,
        MERGE_ROWS=max(16 * 32 * tiling.warps // tiling.block_out, 1),  # 16 states for each thread
    )
    return Plan((grid_size(cdiv(states, tiling.block_out)), parts), parts * fold, arguments)


def _fold(walk: Walk, tiling: Tiling, widest: int) -> int:
    """How many rows to read as one: enough to align them, and to fill whole blocks if the split allows."""
    [columns, *_], [rows, *others] = walk.kept, walk.reduced
    if others or columns.stride != 1 or rows.stride != columns.size:
        return 1
    aligns, fills = (size // math.gcd(size, columns.size) for size in (widest, tiling.block_out))
    most = floor_pow2(rows.size // _ROWS_FOR_A_FOLD)
    return max(aligns, min(fills, floor_pow2(tiling.split), most)) if aligns <= most else 1


def _encoded(axes: list[Axis]) -> tuple[tuple[int, ...], ...]:
    """Encodes each number n of the axes as 2n - 1, which `_decode` undoes.

    Triton specializes on multiples of 16 inside a tuple, whatever `do_not_specialize` says. Odd numbers avoid
    those extra compiles, and 1 is still compiled in as a constant.
    """
    return tuple(tuple(2 * number - 1 for number in axis) for axis in axes)


@triton.jit
def _decode(number: tl.tensor) -> tl.tensor:
    return (number >> 1) + 1  # Adding first would overflow for 2^30.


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
    """Reduces one part of the elements of a block of results, and returns their states.

    A tile's first axis runs along memory: it is (results, elements) with ACROSS, and otherwise
    (elements, results). Addresses are computed in whole vectors, and the lane is added last, so that the
    compiler can see that loads are wide.
    """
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

    # The first part reads the elements that do not fill a vector, so that the loop needs no mask on lanes.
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
def _locate(index: tl.tensor, axes: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a flat index: its index on the first axis, its offset in memory, and its place on the others."""
    first = index % _decode(axes[0][0]) if len(axes) > 1 else index
    offset, place = first * _decode(axes[0][1]), index * 0
    for i in tl.static_range(1, len(axes)):
        index //= _decode(axes[i - 1][0])
        step = index % _decode(axes[i][0]) if i < len(axes) - 1 else index
        offset += step * _decode(axes[i][1])
        place += step * _decode(axes[i][2])
    return first, offset, place
