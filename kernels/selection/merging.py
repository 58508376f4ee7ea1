"""Merging sorted runs of pairs. A pair's place is the number of larger ones, which a binary search of each
run gives: so every pair finds its own, and no program waits for another."""

import torch
import triton
import triton.language as tl

from veritune.kernels.ranks import empty_of, store_pairs
from veritune.kernels.selection.rows import Results, result_offsets
from veritune.kernels.sizes import cdiv, ceil_pow2, clamp, grid_size

_TILE = 1024
# Up to this many searches take less time than another launch.
_FEW_SEARCHES = 2**19


def merge_runs(
    runs: torch.Tensor,
    n: int,
    lengths: torch.Tensor | None,
    span: int,
    results: Results,
    largest: bool = True,
) -> None:
    """Each row of `runs` has a run for every `span` of its n columns: their best k, or all, descending."""
    rows, k = runs.shape[0], results.width
    while True:
        parts, kept = cdiv(n, span), min(k, span)
        ways = min(ceil_pow2(parts), 64 if runs.numel() * min(parts, 64) <= _FEW_SEARCHES else 8)
        merges, merged_kept = cdiv(parts, ways), min(k, span * ways)
        merged = results if merges == 1 else Results.pairs(rows, merges * merged_kept, runs)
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
) -> None:
    """Places one block of a run's pairs in the run that it makes with its neighbours, WAYS in all."""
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
