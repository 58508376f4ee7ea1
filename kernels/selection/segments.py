"""Selection within segments of a row, a program each, and the merge of what they found.

A segment is dealt into groups, column c to group c % GROUPS. Its best k lie in the k groups with the best
maxima, whatever the data. So it is read once at one `max` an element, and only the maxima and the members of
those k groups go through a sorting network. With one member in a group, the whole segment does.
"""

import triton
import triton.language as tl

from veritune.kernels.ranks import (
    EMPTY,
    EMPTY_PAIR,
    HIGHEST,
    LOW_HALF,
    empty_of,
    index_in,
    pack,
    pack_short,
    rank_of,
    store_pairs,
)
from veritune.kernels.selection.bitonic import best_descending, best_run
from veritune.kernels.selection.merging import merge_runs
from veritune.kernels.selection.rows import Results, Rows, result_offsets, row_starts
from veritune.kernels.sizes import cdiv, ceil_pow2, grid_size

MAX_SEGMENT = 2**15  # A column within a segment fits beside a 16-bit rank, and is never all ones.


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
    """Segments have `groups * members` columns. With several members, k is at most `groups`."""
    segment = groups * members
    parts, kept = cdiv(source.n, segment), min(results.width, segment)
    runs = results if parts == 1 else Results.pairs(source.rows, parts * kept, source.data)
    segments_kernel[(grid_size(cdiv(source.rows, block_rows) * parts),)](
        *source.operands,
        source.lengths,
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
        EACH=max(groups // (32 * warps), 1),
        num_warps=warps,
    )
    if parts > 1:
        merge_runs(runs.values, source.n, source.lengths, segment, results, largest)


def sort_rows(source: Rows, results: Results, largest: bool, run: int, warps: int) -> None:
    """For any k: sorts runs of up to `run` columns, and merges them."""
    groups = min(run, ceil_pow2(source.n))
    block_rows = min(run // groups, ceil_pow2(source.rows))
    select_by_segments(source, results, largest, groups=groups, block_rows=block_rows, warps=warps)


@triton.jit
def _keys(ranks: tl.tensor, columns: tl.tensor, mask: tl.tensor, IS_NARROW: tl.constexpr) -> tl.tensor:
    """Pairs within a segment, which for 16-bit floats are short."""
    if IS_NARROW:
        keys = tl.where(mask, pack_short(ranks, columns), EMPTY)
    else:
        keys = tl.where(mask, pack(ranks, columns), EMPTY_PAIR)
    return keys


@triton.jit
def _column_in(keys: tl.tensor) -> tl.tensor:
    return (keys ^ -1) & LOW_HALF if keys.dtype == tl.int32 else index_in(keys).to(tl.int32)


@triton.jit
def _by_thread(pairs: tl.tensor, EACH: tl.constexpr) -> tl.tensor:
    """Makes neighbours of the pairs that a thread loaded: most exchanges are then its own."""
    VECTOR: tl.constexpr = 128 // pairs.dtype.primitive_bitwidth
    if EACH > VECTOR:
        loads = tl.reshape(pairs, (pairs.shape[0], EACH // VECTOR, pairs.shape[1] // EACH, VECTOR))
        pairs = tl.reshape(tl.permute(loads, (0, 2, 1, 3)), pairs.shape)
    return pairs


@triton.jit
def _group_maxima(
    starts: tl.tensor,
    stride: tl.tensor,
    length: tl.tensor,
    LARGEST: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> tl.tensor:
    best = tl.full((starts.shape[0], GROUPS), float("-inf"), tl.float32)
    if not LARGEST:
        best = tl.full(best.shape, EMPTY, tl.int32)
    for member in range(MEMBERS):  # LLVM unrolls it. Unrolled any earlier, it takes seconds to compile.
        columns = member * GROUPS + tl.arange(0, GROUPS)[None, :]
        pointers = starts + columns.to(tl.int64) * stride
        if LARGEST:  # Floats are cheaper to compare than ranks are to make.
            found = tl.load(pointers, columns < length, other=float("-inf"))
            best = tl.maximum(best, found.to(tl.float32), propagate_nan=tl.PropagateNan.ALL)
        else:
            found = tl.load(pointers, columns < length, other=float("nan"))
            best = tl.maximum(best, rank_of(found, False))
    return rank_of(best.to(starts.dtype.element_ty)) if LARGEST else best


@triton.jit(do_not_specialize=["count"])
def segments_kernel(
    x: tl.tensor,
    layout: tl.tuple,
    stride: tl.tensor,
    lengths: tl.tensor,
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
    EACH: tl.constexpr,
) -> None:
    """Writes the best `kept` of one segment of each of a block of rows, in order."""
    IS_NARROW: tl.constexpr = x.dtype.element_ty.primitive_bitwidth == 16
    part = (tl.program_id(0) % parts).to(tl.int64)
    rows = (tl.program_id(0) // parts).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    first = part * (GROUPS * MEMBERS)
    starts = row_starts(x, layout, rows) + first * stride
    length = tl.where(rows < count, n - first, 0)
    if lengths is not None:
        length = tl.minimum(length, tl.load(lengths + rows, rows < count, other=0) - first)
        if tl.max(length) <= 0:
            return
    length = tl.minimum(length, GROUPS * MEMBERS).to(tl.int32)

    columns = tl.arange(0, GROUPS)[None, :]
    if MEMBERS > 1:
        maxima = _group_maxima(starts, stride, length, LARGEST, GROUPS, MEMBERS)
        chosen = best_run(_keys(maxima, columns, columns < length, IS_NARROW), SLOTS)
        # An empty key gives a column of all ones, which is past the segment's end.
        firsts = tl.minimum(_column_in(chosen) & HIGHEST, GROUPS * MEMBERS)
        columns = firsts[:, None, :] + (tl.arange(0, MEMBERS) * GROUPS)[None, :, None]
        columns = tl.reshape(columns, (BLOCK_ROWS, MEMBERS * SLOTS))

    found = tl.load(starts + columns.to(tl.int64) * stride, columns < length)
    if found.dtype.is_int():
        found = tl.where(columns < length, found, empty_of(found.dtype))
        pairs = best_descending(_by_thread(found, EACH), SLOTS)
    else:
        keys = best_descending(_keys(rank_of(found, LARGEST), columns, columns < length, IS_NARROW), SLOTS)
        ranks = keys | LOW_HALF if IS_NARROW else (keys >> 32).to(tl.int32)
        pairs = pack(ranks, first + _column_in(keys))
    slots = tl.arange(0, SLOTS)[None, :]
    offsets = result_offsets(width, result_inner, rows, part * kept + slots)
    store_pairs(values, indices, offsets, pairs, (rows < count) & (slots < kept), LARGEST)
