"""For any k: the scores are written out, a slab of queries at a time, and topk's kernels select from them."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from veritune.kernels.arguments import Config
from veritune.kernels.scores.problem import Problem
from veritune.kernels.scores.tiles import head_offset, hold_queries, locate, score_tile
from veritune.kernels.selection import space as topk_space
from veritune.kernels.selection.algorithms import ALGORITHMS
from veritune.kernels.selection.rows import Results, Rows
from veritune.kernels.sizes import cdiv, grid_size

SLAB = 2**26  # Scores at a time, unless one query's of every head are more.


def by_written_scores(problem: Problem, config: Config) -> None:
    B, L, S, H, D, k = problem.sizes
    pitch = cdiv(S, 16) * 16
    # One selection for every slab, so that a last, smaller one needs no compile of its own.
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
        del scores  # Or two slabs' would be held at once.


def _slabs(problem: Problem, positions: int) -> Iterator[Problem]:
    """Parts with up to that many of the B * L positions, whose results are contiguous."""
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
