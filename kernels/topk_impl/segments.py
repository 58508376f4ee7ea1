"""The `groups` algorithm: each program selects within one segment of a row, and a merge follows.

Column c of a segment belongs to group c % GROUPS. Whatever the data, the segment's best k values lie in the k
groups with the best maxima. So the segment is read once, at one `max` an element, and only the maxima and the
members of those k groups go through a sorting network. With one member in each group, that is the whole
segment.
"""

import triton
import triton.language as tl

from veritune.kernels.common.launch import cdiv, ceil_pow2, grid_size
from veritune.kernels.common.ranks import (
    EMPTY,
    EMPTY_PAIR,
    HIGHEST,
    LOW_HALF,
    index_in,
    pack,
    pack_short,
    rank_of,
    store_pairs,
)
from veritune.kernels.topk_impl.rows import Results, Rows, result_offsets, row_starts
from veritune.kernels.topk_impl.sorting import best_descending, best_run, merge_runs

MAX_SEGMENT = 2**15  # So that a column within a segment fits in a short pair, and is never all ones.


def select_by_segments(
    source: Rows,
    results: Results,
    largest: bool,
    *,
    groups: int,
    members: int = 1,
    block_rows: int = 1,
    warps: int = 4,
) -> None:
    """Selects in segments of `groups * members` columns. With several members, k must not exceed `groups`."""
    segment = groups * members
    parts, kept = cdiv(source.n, segment), min(results.width, segment)
    runs = results if parts == 1 else Results.pairs(source.rows, parts * kept, source.data)
    segments_kernel[(grid_size(cdiv(source.rows, block_rows) * parts),)](
        *source.operands,
        source.rows,
        source.n,
        parts,
        *runs,
        kept,
        LARGEST=largest,
        BLOCK_ROWS=block_rows,
        GROUPS=groups,
        MEMBERS=members,
        SLOTS=ceil_pow2(kept),
        num_warps=warps,
    )
    if parts > 1:
        merge_runs(runs.values, source.n, None, segment, results, largest)


@triton.jit(do_not_specialize=["count"])
def segments_kernel(
    x: tl.tensor,
    layout: tl.tuple,
    stride: tl.tensor,
    count: tl.tensor,
    n: tl.tensor,
    parts: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    width: tl.tensor,
    result_inner: tl.tensor,
    kept: tl.tensor,
    LARGEST: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """For a block of rows, writes the best `kept` of one segment of each, in order."""
    IS_NARROW: tl.constexpr = x.dtype.element_ty.primitive_bitwidth == 16
    part = (tl.program_id(0) % parts).to(tl.int64)
    rows = (tl.program_id(0) // parts).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    first = part * (GROUPS * MEMBERS)
    starts = row_starts(x, layout, rows) + first * stride
    length = tl.minimum(tl.where(rows < count, n - first, 0), GROUPS * MEMBERS).to(tl.int32)

    columns = tl.arange(0, GROUPS)[None, :]
    if MEMBERS > 1:
        maxima = _group_maxima(starts, stride, length, LARGEST, GROUPS, MEMBERS)
        chosen = best_run(_keys(maxima, columns, columns < length, IS_NARROW), SLOTS)
        # An empty key gives a column of all ones, which is past the segment's end.
        firsts = tl.minimum(_column_in(chosen) & HIGHEST, GROUPS * MEMBERS)
        columns = firsts[:, None, :] + (tl.arange(0, MEMBERS) * GROUPS)[None, :, None]
        columns = tl.reshape(columns, (BLOCK_ROWS, MEMBERS * SLOTS))

    found = tl.load(starts + columns.to(tl.int64) * stride, columns < length)
    keys = best_descending(_keys(rank_of(found, LARGEST), columns, columns < length, IS_NARROW), SLOTS)
    ranks = keys | LOW_HALF if IS_NARROW else (keys >> 32).to(tl.int32)
    pairs = pack(ranks, first + _column_in(keys))
    slots = tl.arange(0, SLOTS)[None, :]
    offsets = result_offsets(width, result_inner, rows, part * kept + slots)
    store_pairs(values, indices, offsets, pairs, (rows < count) & (slots < kept), LARGEST)


@triton.jit
def _group_maxima(
    starts: tl.tensor,
    stride: tl.tensor,
    length: tl.tensor,
    LARGEST: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> tl.tensor:
    """The best rank in each group of a segment."""
    best = tl.full((starts.shape[0], GROUPS), float("-inf"), tl.float32)
    if not LARGEST:
        best = tl.full(best.shape, EMPTY, tl.int32)
    for member in range(MEMBERS):  # LLVM unrolls this. tl.static_range would take seconds to compile.
        columns = member * GROUPS + tl.arange(0, GROUPS)[None, :]
        pointers = starts + columns.to(tl.int64) * stride
        if LARGEST:  # Comparing the floats is cheaper than converting each to a rank.
            found = tl.load(pointers, columns < length, other=float("-inf"))
            best = tl.maximum(best, found.to(tl.float32), propagate_nan=tl.PropagateNan.ALL)
        else:
            found = tl.load(pointers, columns < length, other=float("nan"))
            best = tl.maximum(best, rank_of(found, False))
    return rank_of(best.to(starts.dtype.element_ty)) if LARGEST else best


@triton.jit
def _keys(ranks: tl.tensor, columns: tl.tensor, mask: tl.tensor, IS_NARROW: tl.constexpr) -> tl.tensor:
    """Packs ranks with their columns within a segment. 16-bit floats (IS_NARROW) give short pairs."""
    if IS_NARROW:
        keys = tl.where(mask, pack_short(ranks, columns), EMPTY)
    else:
        keys = tl.where(mask, pack(ranks, columns), EMPTY_PAIR)
    return keys


@triton.jit
def _column_in(keys: tl.tensor) -> tl.tensor:
    return (keys ^ -1) & LOW_HALF if keys.dtype == tl.int32 else index_in(keys).to(tl.int32)
