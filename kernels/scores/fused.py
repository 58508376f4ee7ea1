"""One pass over the keys, with each query's running top k in registers."""

import torch
import triton
import triton.language as tl

import veritune as vt
from veritune.kernels.arguments import Config
from veritune.kernels.ranks import EMPTY, EMPTY_PAIR, pack, rank_of, store_pairs
from veritune.kernels.scores.insertion import empty_slots, insert_tile, store_slots
from veritune.kernels.scores.problem import Problem
from veritune.kernels.scores.tiles import head_offset, hold_queries, locate, score_tile
from veritune.kernels.selection.bitonic import merge_tile
from veritune.kernels.selection.merging import merge_runs
from veritune.kernels.selection.rows import Results
from veritune.kernels.sizes import cdiv, ceil_pow2, grid_size

MAX_K = 1024


def in_one_pass(problem: Problem, config: Config, redo: torch.Tensor | None = None) -> None:
    """With SPLIT, that many programs share a query's keys. With `redo`, only queries marked there run."""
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
) -> None:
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
