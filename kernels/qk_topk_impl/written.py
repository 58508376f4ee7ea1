"""The `written` algorithm, for any k: writes the scores to memory, and selects from them with topk's kernels.

It takes one slab of queries at a time, which bounds the memory for the scores.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from veritune.kernels.common.arguments import Config
from veritune.kernels.common.launch import cdiv, grid_size
from veritune.kernels.qk_topk_impl.scoring import Problem, head_offset, hold_queries, locate, score_tile
from veritune.kernels.topk_impl import space as topk_space
from veritune.kernels.topk_impl.rows import Results, Rows
from veritune.kernels.topk_impl.topk import ALGORITHMS

SLAB = 2**26  # The most scores in a slab. It holds at least one position's, for all heads.


def by_written_scores(problem: Problem, config: Config) -> None:
    B, L, S, H, D, k = problem.sizes
    pitch = cdiv(S, 16) * 16
    # All slabs use the same config of topk, so that a smaller last slab needs no compile of its own.
    selection = topk_space.default({"rows": min(B * L * H, max(SLAB // pitch, H)), "cols": S, "k": k})
    select = ALGORITHMS[selection["algorithm"]]
    for slab in _slabs(problem, max(SLAB // (H * pitch), 1)):
        scores = slab.keys.new_empty((slab.values.numel() // k, pitch), dtype=torch.float32)
        tiles = cdiv(S, config["BLOCK_S"])
        scores_kernel[(grid_size(slab.blocks(config["BLOCK_L"]) * tiles),)](
            *slab.operands,
            scores,
            pitch,
            tiles,
            D=D,
            BLOCK_L=config["BLOCK_L"],
            BLOCK_S=config["BLOCK_S"],
            num_warps=config["num_warps"],
        )
        select(Rows.of(scores[:, :S]), Results(slab.values, slab.indices, k), True, selection)
        del scores  # Free this slab's scores before the next slab's are allocated.


def _slabs(problem: Problem, positions: int) -> Iterator[Problem]:
    """Cuts a problem into slabs of up to `positions` of its B * L positions, each with contiguous results."""
    B, L = problem.queries.shape[:2]
    if positions >= B * L:
        yield problem
        return
    batches = max(positions // L, 1)
    for b in range(0, B, batches):
        queries, keys, values, indices = (tensor[b : b + batches] for tensor in problem)
        for first in range(0, L, positions):
            part = slice(first, first + positions)
            yield Problem(queries[:, part], keys, values[:, part], indices[:, part])


@triton.jit(do_not_specialize=["L", "S", "H", "tiles"])
def scores_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    L: tl.tensor,
    S: tl.tensor,
    H: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    scores: tl.tensor,
    pitch: tl.tensor,
    tiles: tl.tensor,
    D: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    batch, head, first = locate(tl.program_id(0) // tiles, L, H, BLOCK_L)
    rows, columns = first + tl.arange(0, BLOCK_L), tl.program_id(0) % tiles * BLOCK_S + tl.arange(0, BLOCK_S)
    queries += head_offset(query_strides, batch, head) + rows * query_strides[1]
    keys += head_offset(key_strides, batch, head) + columns.to(tl.int64) * key_strides[1]
    held = hold_queries(queries, rows < L, query_strides[3], D)
    tile = score_tile(held, queries, rows < L, query_strides[3], keys, columns < S, key_strides[3], D)
    starts = scores + ((batch * L + rows) * H + head) * pitch
    tl.store(starts[:, None] + columns[None, :], tile, (rows < L)[:, None] & (columns < pitch)[None, :])
