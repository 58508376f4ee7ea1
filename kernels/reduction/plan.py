"""How a config's programs read a tensor: the arguments of the device code, worked out once for each layout.

Loads are aligned vectors of VECTOR elements. If ACROSS, a vector's lanes belong to neighbouring results, and
otherwise to one. `groups` counts results, and `steps` the elements of each, in vectors on whichever side has
them. x starts `skew` elements past its pointer. Two things keep vectors wide where rows of `width` elements
do not start on 16 bytes:

SHIFTED  Each row finds its own boundary. If ACROSS, that is the one before it, and lanes outside the row are
         dropped; every vector holds an element of x, so none reaches another page. Otherwise it is the first
         within it, and the row's two ends are read apart.
FOLDED   `fold` rows of `inner` results, with no gaps between them, are read as one, and `last_width` elements
         are left over. Each result then has `fold` states, which the strategy must merge.
"""

import functools
import math
from typing import NamedTuple

from veritune.kernels.reduction.axes import Axis, Walk
from veritune.kernels.sizes import INT32_MAX, cdiv, floor_pow2, grid_size

VECTOR_BYTES = 16
# With fewer rows than this for each state, writing the states costs more than wide loads save.
_ROWS_FOR_A_FOLD = 16
# Likewise the vectors in a row, for a shift.
_VECTORS_FOR_A_SHIFT = 8


class Tiling(NamedTuple):
    """A config, less its strategy."""

    block_out: int
    block_n: int
    split: int
    unroll: int
    stages: int
    warps: int


class Arguments(NamedTuple):
    """The last parameters of reduce_kernel, in its order: a launch with keywords takes longer."""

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
    grid: tuple[int, int]
    rows: int  # states of each result
    arguments: Arguments


@functools.lru_cache(maxsize=4096)
def plan(walk: Walk, tiling: Tiling, itemsize: int, skew: int | None, may_fold: bool) -> Plan:
    """`skew` is how many elements x starts past a 16-byte boundary, or None if its storage lacks that one."""
    kept, reduced = list(walk.kept), list(walk.reduced)
    is_across, inner = walk.inner > 1, kept[0].size
    widest = 1 if skew is None else VECTOR_BYTES // itemsize
    fold = _fold(walk, tiling, widest) if may_fold and is_across else 1
    if fold > 1:
        kept[0] = kept[0]._replace(size=fold * inner)
        reduced[0] = Axis(walk.length // fold, fold * inner, fold * reduced[0].place)

    # The side whose first axis is read in vectors: the widest that they could be, and that they align to.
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
    # Lanes that are masked count too, and a pipeline looks some trips ahead.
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
    """Enough rows to fill whole blocks, as far as the split allows; and at least enough to align them."""
    [columns, *_], [rows, *others] = walk.kept, walk.reduced
    if others or columns.stride != 1 or rows.stride != columns.size:
        return 1
    aligns, fills = (size // math.gcd(size, columns.size) for size in (widest, tiling.block_out))
    most = floor_pow2(rows.size // _ROWS_FOR_A_FOLD)
    return max(aligns, min(fills, floor_pow2(tiling.split), most)) if aligns <= most else 1


def _encoded(axes: list[Axis]) -> tuple[tuple[int, ...], ...]:
    # In a tuple, the JIT always compiles apart for multiples of 16. These are odd, and 1 stays 1.
    return tuple(tuple(2 * number - 1 for number in axis) for axis in axes)
