"""Sorts pairs: across programs by merging sorted runs, and within a program by a bitonic network.

In a merge, a pair's position is the number of larger pairs, which a binary search of each run gives. Every
pair finds its position alone, so no program waits for another.

The network takes the place of `tl.topk`, which fails for k = 1 on Triton 3.6, and which the interpreter runs
element by element.
"""

import torch
import triton
import triton.language as tl

from veritune.kernels.common.launch import can_launch_early, cdiv, ceil_pow2, clamp, early_launch, grid_size
from veritune.kernels.common.ranks import empty_of, store_pairs
from veritune.kernels.topk_impl.rows import Results, result_offsets

_TILE = 1024
# Up to this many binary searches cost less than another launch, so more runs are merged at once.
_FEW_SEARCHES = 2**19


def merge_runs(
    runs: torch.Tensor,
    n: int,
    lengths: torch.Tensor | None,
    span: int,
    results: Results,
    largest: bool = True,
) -> None:
    """Merges each row's sorted runs into its best k results, in as many launches as that takes.

    A row of `runs` has one run for every `span` of the n original columns. A run holds the best k pairs of
    those columns, or all of them if they are fewer, in descending order.
    """
    rows, k = runs.shape[0], results.width
    while True:
        parts, kept = cdiv(n, span), min(k, span)
        ways = min(ceil_pow2(parts), 64 if runs.numel() * min(parts, 64) <= _FEW_SEARCHES else 8)
        merges, merged_kept = cdiv(parts, ways), min(k, span * ways)
        merged = results if merges == 1 else Results.pairs(rows, merges * merged_kept, runs, runs.dtype)
        block = min(_TILE // ways, 128, ceil_pow2(kept))
        blocks = cdiv(kept, block)
        merge_kernel[(grid_size(rows * parts * blocks),)](
            runs,
            lengths,
            n,
            span,
            parts,
            kept,
            kept.bit_length(),
            blocks,
            *merged,
            merged_kept,
            LARGEST=largest,
            WAYS=ways,
            BLOCK=block,
            num_warps=clamp(ways * block // 64, 1, 4),
            **early_launch(can_launch_early(runs.device)),
        )
        if merges == 1:
            return
        runs, span = merged.values, span * ways


@triton.jit(do_not_specialize=["n", "span", "parts", "kept", "steps", "blocks", "width", "merged_kept"])
def merge_kernel(
    runs: tl.tensor,
    lengths: tl.tensor,
    n: tl.tensor,
    span: tl.tensor,
    parts: tl.tensor,
    kept: tl.tensor,
    steps: tl.tensor,
    blocks: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    width: tl.tensor,
    result_inner: tl.tensor,
    merged_kept: tl.tensor,
    LARGEST: tl.constexpr,
    WAYS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Merges WAYS neighbouring runs into one. A program places one block of the pairs of one run."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
    first, part = (tl.program_id(0) % blocks).to(kept.dtype) * BLOCK, tl.program_id(0) // blocks % parts
    row, merge = (tl.program_id(0) // blocks // parts).to(tl.int64), (part // WAYS).to(tl.int64)
    columns = n.to(tl.int64) if lengths is None else tl.minimum(tl.load(lengths + row), n)
    size = tl.minimum(columns - part.to(tl.int64) * span, kept)
    if first >= size:
        return
    runs += (row * parts + merge * WAYS) * kept

    # One axis, with a search for each pair and run: neighbouring threads then read neighbouring pairs.
    ways, own = tl.arange(0, WAYS * BLOCK) // BLOCK, first + tl.arange(0, WAYS * BLOCK) % BLOCK
    mine = runs + (part % WAYS).to(tl.int64) * kept
    pairs = tl.load(mine + own, own < size, other=empty_of(runs.dtype.element_ty))
    sizes = tl.minimum(tl.maximum(columns - (merge * WAYS + ways) * span, 0), kept).to(kept.dtype)
    sizes = tl.where(ways == part % WAYS, 0, sizes)
    before_runs = runs + (ways.to(tl.int64) * kept - 1)
    larger = tl.zeros((WAYS * BLOCK,), kept.dtype)
    step = tl.full((), 1, kept.dtype) << (steps - 1)
    for _ in range(steps):
        further = larger + step
        other = tl.load(before_runs + further, further <= sizes, other=empty_of(runs.dtype.element_ty))
        larger, step = tl.where(other > pairs, further, larger), step >> 1

    own = first + tl.arange(0, BLOCK)
    places = own + tl.sum(tl.reshape(larger, (WAYS, BLOCK)).to(tl.int64), 0)
    offsets = result_offsets(width, result_inner, row, merge * merged_kept + places)
    is_kept = (own < size) & (places < merged_kept)
    store_pairs(values, indices, offsets, tl.load(mine + own, is_kept), is_kept, LARGEST)


@triton.jit
def best_descending(keys: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    """The SLOTS largest keys of each row, in descending order."""
    return _sort_runs(best_run(keys, SLOTS), SLOTS, SLOTS, True)


@triton.jit
def merge_tile(kept: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Merges a tile into the descending rows `kept`, and keeps the best. The tile is at least as wide."""
    SLOTS: tl.constexpr = kept.shape[1]
    ascending = _sort_runs(best_run(tile, SLOTS), SLOTS, SLOTS, False)
    return _sort_runs(tl.maximum(kept, ascending), SLOTS, SLOTS, True)


@triton.jit
def best_run(keys: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    """The SLOTS largest of each row, as a bitonic run: rising and then falling, or a rotation of that."""
    for log_run in tl.static_range(1, log2(SLOTS)):
        keys = _sort_runs(keys, 1 << log_run, 1 << log_run, False)
    for _ in tl.static_range(log2(keys.shape[1] // SLOTS)):
        # Compare the two halves of the row, not neighbouring runs: one thread often holds both keys.
        keys = _sort_runs(keys, SLOTS, keys.shape[1] // 2, False)
        keys = tl.max(tl.reshape(keys, (keys.shape[0], 2, keys.shape[1] // 2)), 1)
    return keys


@triton.jit
def _sort_runs(
    keys: tl.tensor, RUN: tl.constexpr, TURN: tl.constexpr, FIRST_DESCENDS: tl.constexpr
) -> tl.tensor:
    """Sorts bitonic runs of RUN columns. Their direction changes every TURN columns."""
    descending = ((tl.arange(0, keys.shape[1])[None, :] & TURN) != 0) != FIRST_DESCENDS
    for step in tl.static_range(log2(RUN)):
        keys = _exchange(keys, descending, RUN >> (step + 1))
    return keys


@triton.jit
def _exchange(keys: tl.tensor, descending: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Compares each key with the one DISTANCE columns away, and swaps the two if they are out of order."""
    ROWS: tl.constexpr = keys.shape[0]
    COLUMNS: tl.constexpr = keys.shape[1]
    couples = tl.reshape(keys, (ROWS, COLUMNS // (2 * DISTANCE), 2, DISTANCE))
    # Integers wrap around, so the sum of a couple minus one key is exactly the other key.
    other = tl.reshape(tl.sum(couples, 2, keep_dims=True) - couples, (ROWS, COLUMNS))
    wants_larger = ((tl.arange(0, COLUMNS)[None, :] & DISTANCE) != 0) != descending
    return tl.where((other > keys) == wants_larger, other, keys)


@triton.constexpr_function
def log2(size: int) -> int:
    return size.bit_length() - 1
