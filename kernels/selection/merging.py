"""Merging sorted runs of pairs. A pair's place is the number of larger ones, which a binary search of each
run gives: so every pair finds its own, and no program waits for another."""

import torch
import triton
import triton.language as tl

from veritune.kernels.selection.ranks import EMPTY_PAIR, store_pairs
from veritune.kernels.selection.rows import Results, result_offsets
from veritune.kernels.sizes import cdiv, ceil_pow2, grid_size

_TILE = 512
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
        merged = results if merges == 1 else Results.pairs(rows, merges * merged_kept, runs.device)
        block = _TILE // ways
        blocks = cdiv(min(parts, ways) * kept, block)
        merge_kernel[(grid_size(rows * merges * blocks),)](
            runs,
            lengths,
            n,
            span,
            parts,
            kept,
            kept.bit_length(),
            merges,
            blocks,
            *merged,
            merged_kept,
            LARGEST=largest,
            WAYS=ways,
            BLOCK=block,
        )
        if merges == 1:
            return
        runs, span = merged.values, span * ways


@triton.jit(
    do_not_specialize=["n", "span", "parts", "kept", "steps", "merges", "blocks", "width", "merged_kept"]
)
def merge_kernel(
    runs: tl.tensor,
    lengths: tl.tensor,
    n: tl.tensor,
    span: tl.tensor,
    parts: tl.tensor,
    kept: tl.tensor,
    steps: tl.tensor,
    merges: tl.tensor,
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
    """Places one block of the pairs of WAYS neighbouring runs in the run that they make together."""
    block, merge = tl.program_id(0) % blocks, (tl.program_id(0) // blocks % merges).to(tl.int64)
    row = (tl.program_id(0) // blocks // merges).to(tl.int64)
    columns = n.to(tl.int64) if lengths is None else tl.minimum(tl.load(lengths + row), n)
    columns -= merge * WAYS * span
    runs += (row * parts + merge * WAYS) * kept

    own = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_pair = (own < WAYS * kept.to(tl.int64)) & (own % kept < columns - own // kept * span)
    pairs = tl.load(runs + own, is_pair, other=EMPTY_PAIR)

    ways = tl.arange(0, WAYS)[:, None].to(tl.int64)
    sizes = tl.minimum(tl.maximum(columns - ways * span, 0), kept).to(kept.dtype)
    before_runs = runs + (ways * kept - 1)
    larger = tl.zeros((WAYS, BLOCK), kept.dtype)
    step = tl.full((), 1, kept.dtype) << (steps - 1)
    for _ in range(steps):
        is_inside = step <= sizes - larger
        other = tl.load(before_runs + (larger + step), is_inside, other=EMPTY_PAIR)
        larger = tl.where(other > pairs[None, :], larger + step, larger)
        step >>= 1
    places = tl.sum(larger.to(tl.int64), 0)
    offsets = result_offsets(width, result_inner, row, merge * merged_kept + places)
    store_pairs(values, indices, offsets, pairs, is_pair & (places < merged_kept), LARGEST)
