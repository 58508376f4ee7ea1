"""The `written` algorithm, for any k: writes the scores to memory, and selects from them with topk's kernels.

It takes one slab of queries at a time, which bounds the memory for the scores.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from veritune.kernels.common.arguments import Config
from veritune.kernels.common.launch import can_launch_early, cdiv, grid_size
from veritune.kernels.common.ranks import EMPTY, rank_of
from veritune.kernels.qk_topk_impl.scoring import Problem, head_offset, hold_queries, locate, score_tile
from veritune.kernels.topk_impl import space as topk_space
from veritune.kernels.topk_impl.rows import Results, Rows
from veritune.kernels.topk_impl.topk import ALGORITHMS

SLAB = 2**26  # The most scores in a slab. It holds at least one position's, for all heads.
_READ_ONCE = "evict_first"  # Keys that no other program reads should not push the scores out of the cache.


def by_written_scores(problem: Problem, config: Config) -> None:
    B, L, S, H, _, k = problem.sizes
    # All slabs use the same config of topk, so that a smaller last slab needs no compile of its own.
    selection = topk_space.default({"rows": min(B * L * H, max(SLAB // _pitch(S), H)), "cols": S, "k": k})
    select = ALGORITHMS[selection["algorithm"]]
    for slab in slabs(problem):
        select(Rows.of(write_scores(slab, config)), Results(slab.values, slab.indices, k), True, selection)


def write_scores(problem: Problem, config: Config, maxima: torch.Tensor | None = None) -> torch.Tensor:
    """Returns a row of scores for each query. `maxima` gets the best rank among every MEMBERS of them."""
    B, L, S, H, D, _ = problem.sizes
    scores = problem.keys.new_empty((B * L * H, _pitch(S)), dtype=torch.float32)
    tiles = cdiv(S, config["BLOCK_S"])
    scores_kernel[(grid_size(problem.blocks(config["BLOCK_L"]) * tiles),)](
        *problem.operands,
        scores,
        maxima,
        _pitch(S),
        tiles,
        D=D,
        BLOCK_L=config["BLOCK_L"],
        BLOCK_S=config["BLOCK_S"],
        MEMBERS=config.get("MEMBERS"),
        IS_ONE_BLOCK=config["BLOCK_L"] >= L,
        EVICTION=_READ_ONCE if config["BLOCK_L"] >= L else None,
        WAKES_NEXT=maxima is not None and can_launch_early(scores.device),
        num_warps=config["num_warps"],
    )
    return scores[:, :S]


def _pitch(S: int) -> int:
    return cdiv(S, 16) * 16


def slabs(problem: Problem) -> Iterator[Problem]:
    """Cuts a problem's B * L positions into slabs of up to SLAB scores, each with contiguous results."""
    B, L, S, H, _, _ = problem.sizes
    positions = max(SLAB // (H * _pitch(S)), 1)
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
    maxima: tl.tensor,
    pitch: tl.tensor,
    tiles: tl.tensor,
    D: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_S: tl.constexpr,
    MEMBERS: tl.constexpr,
    IS_ONE_BLOCK: tl.constexpr,
    EVICTION: tl.constexpr,
    WAKES_NEXT: tl.constexpr,
) -> None:
    if WAKES_NEXT:
        tl.extra.cuda.gdc_launch_dependents()
    block, part = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    if IS_ONE_BLOCK:  # Each key is read once, so neighbouring programs take the heads, which are neighbours.
        blocks = tl.num_programs(0) // tiles
        block, part = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    batch, head, first = locate(block, L, H, BLOCK_L)
    rows, columns = first + tl.arange(0, BLOCK_L), part * BLOCK_S + tl.arange(0, BLOCK_S)
    queries += head_offset(query_strides, batch, head) + rows * query_strides[1]
    keys += head_offset(key_strides, batch, head) + columns.to(tl.int64) * key_strides[1]
    held = hold_queries(queries, rows < L, query_strides[3], D)
    tile = score_tile(
        held, queries, rows < L, query_strides[3], keys, columns < S, key_strides[3], D, EVICTION
    )
    results, is_row = ((batch * L + rows) * H + head)[:, None], (rows < L)[:, None]
    tl.store(scores + results * pitch + columns[None, :], tile, is_row & (columns < pitch)[None, :])
    if maxima is not None:
        ranks = tl.where((columns < S)[None, :], rank_of(tile), EMPTY)
        best = tl.max(tl.reshape(ranks, (BLOCK_L, BLOCK_S // MEMBERS, MEMBERS)), 2)
        groups, count = part * best.shape[1] + tl.arange(0, best.shape[1])[None, :], tl.cdiv(S, MEMBERS)
        tl.store(maxima + results * count + groups, best, is_row & (groups < count))
