"""The `insertion` and `bitonic` algorithms: one pass over the keys, with each query's top k in registers.

`insertion` keeps k unordered slots, and a better score replaces the lowest of them. `bitonic` keeps a sorted
row, and merges every tile of scores into it.
"""

import torch
import triton
import triton.language as tl

import veritune as vt
from veritune.kernels.common.arguments import Config
from veritune.kernels.common.launch import can_launch_early, cdiv, ceil_pow2, early_launch, grid_size
from veritune.kernels.common.ranks import EMPTY, EMPTY_PAIR, HIGHEST, pack, rank_of, store_pairs
from veritune.kernels.qk_topk_impl.scoring import Problem, head_offset, hold_queries, locate, score_tile
from veritune.kernels.topk_impl.rows import Results
from veritune.kernels.topk_impl.sorting import merge_runs, merge_tile

MAX_K = 1024


def in_one_pass(problem: Problem, config: Config, redo: torch.Tensor | None = None) -> None:
    """Launches either algorithm. SPLIT programs share a query's keys, and `redo` marks the queries to run."""
    B, L, S, H, D, k = problem.sizes
    block_s, slots = config["BLOCK_S"], ceil_pow2(k)
    if k > MAX_K:
        raise vt.NotApplicable(f"Registers hold a top k of up to {MAX_K}, not k={k}.")
    if config["algorithm"] == "bitonic" and block_s < slots:
        raise vt.NotApplicable(f"The bitonic merge needs a BLOCK_S of at least {slots} for k={k}.")
    span = cdiv(max(cdiv(S, config.get("SPLIT", 1)), k), block_s) * block_s
    parts, results = cdiv(S, span), Results(problem.values, problem.indices, k)
    runs = results if parts == 1 else Results.pairs(B * L * H, parts * k, problem.keys)
    fused_kernel[(grid_size(problem.blocks(config["BLOCK_L"])), parts)](
        *problem.operands,
        runs.values,
        runs.indices,
        redo,
        span,
        D=D,
        K=k,
        ALGORITHM=config["algorithm"],
        BLOCK_L=config["BLOCK_L"],
        BLOCK_S=block_s,
        SLOTS=slots,
        num_warps=config["num_warps"],
        num_stages=config["num_stages"],
        **early_launch(redo is not None and can_launch_early(redo.device)),
    )
    if parts > 1:
        merge_runs(runs.values, S, None, span, results)


@triton.jit(do_not_specialize=["L", "S", "H", "span"])
def fused_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    L: tl.tensor,
    S: tl.tensor,
    H: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    values: tl.tensor,
    indices: tl.tensor,
    redo: tl.tensor,
    span: tl.tensor,
    D: tl.constexpr,
    K: tl.constexpr,
    ALGORITHM: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_S: tl.constexpr,
    SLOTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Selects for a block of queries among `span` keys. The grid is (blocks of queries, spans of keys)."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
    batch, head, first = locate(tl.program_id(0), L, H, BLOCK_L)
    rows, part = first + tl.arange(0, BLOCK_L), tl.program_id(1)
    results, is_row = (batch * L + rows) * H + head, rows < L
    if redo is not None:
        is_row = tl.load(redo + results, is_row, other=0) != 0
        if tl.max(is_row.to(tl.int32)) == 0:
            return
    queries += head_offset(query_strides, batch, head) + rows * query_strides[1]
    keys += head_offset(key_strides, batch, head)
    held = hold_queries(queries, is_row, query_strides[3], D)

    if ALGORITHM == "insertion":
        kept, kept_at = empty_slots(is_row, K, SLOTS), tl.zeros((BLOCK_L, SLOTS), tl.int32)
        threshold = tl.min(kept, 1)
    else:
        kept = tl.full((BLOCK_L, SLOTS), EMPTY_PAIR, tl.int64)
    for start in range(part * span, tl.minimum(part * span + span, S), BLOCK_S):
        columns = start + tl.arange(0, BLOCK_S)
        starts = keys + columns.to(tl.int64) * key_strides[1]
        scores = score_tile(held, queries, is_row, query_strides[3], starts, columns < S, key_strides[3], D)
        tile = tl.where((columns < S)[None, :], rank_of(scores), EMPTY)
        if ALGORITHM == "insertion":
            kept, kept_at, threshold = insert_tile(kept, kept_at, threshold, tile, start)
        else:
            kept = merge_tile(kept, pack(tile, columns[None, :]))

    offsets = (results * tl.num_programs(1) + part) * K
    if ALGORITHM == "insertion":
        store_slots(values, indices, offsets, kept, kept_at, is_row, K)
    else:
        slots = tl.arange(0, SLOTS)[None, :]
        store_pairs(values, indices, offsets[:, None] + slots, kept, is_row[:, None] & (slots < K))


@triton.jit
def empty_slots(is_wanted: tl.tensor, K: tl.constexpr, SLOTS: tl.constexpr) -> tl.tensor:
    # Slots past K are never the lowest, so they stay unused and the threshold is the true k-th rank.
    return tl.where(is_wanted[:, None] & (tl.arange(0, SLOTS)[None, :] < K), EMPTY, HIGHEST)


@triton.jit
def insert_tile(
    kept: tl.tensor, kept_at: tl.tensor, threshold: tl.tensor, tile: tl.tensor, start: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Moves each row's best rank from the tile to the slots, until none beats its row's lowest slot."""
    slots = tl.arange(0, kept.shape[1])[None, :]
    columns = tl.arange(0, tile.shape[1])[None, :]
    top = tl.max(tile, 1)
    has_better = tl.max((top > threshold).to(tl.int32), 0) > 0
    if has_better:  # Triton does not pipeline the loads of a loop that directly holds another.
        while has_better:
            column = tl.min(tl.where(tile == top[:, None], columns, HIGHEST), 1)[:, None]
            slot = tl.min(tl.where(kept == threshold[:, None], slots, HIGHEST), 1)[:, None]
            replaced = (slots == slot) & (top > threshold)[:, None]
            kept = tl.where(replaced, top[:, None], kept)
            kept_at = tl.where(replaced, start + column, kept_at)
            threshold = tl.min(kept, 1)
            tile = tl.where(columns == column, EMPTY, tile)
            top = tl.max(tile, 1)
            has_better = tl.max((top > threshold).to(tl.int32), 0) > 0
    return kept, kept_at, threshold


@triton.jit
def store_slots(
    values: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    kept: tl.tensor,
    kept_at: tl.tensor,
    mask: tl.tensor,
    K: tl.constexpr,
) -> None:
    """Stores each row's slots from its offset on, best first."""
    pairs = tl.where(tl.arange(0, kept.shape[1])[None, :] < K, pack(kept, kept_at), EMPTY_PAIR)
    # Use a loop: a sorting network would be unrolled, and take many seconds to compile for a large K.
    for place in range(K):
        top = tl.max(pairs, 1)
        store_pairs(values, indices, offsets + place, top, mask)
        pairs = tl.where(pairs == top[:, None], EMPTY_PAIR, pairs)
