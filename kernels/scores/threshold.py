"""Two passes over the keys, neither of which does more than a few operations for a score.

The first deals a query's scores into groups, and keeps each group's maximum. The k-th largest of those is a
lower bound on its k-th score, and few more than k reach it. The second pass makes the scores again and
collects those: k in the results, and the rest in a spare buffer. Another launch sorts them. A query with too
many, as where many scores tie, is done again by insertion.
"""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl

import veritune as vt
from veritune.kernels.gpus import gpu_of
from veritune.kernels.scores.fused import in_one_pass
from veritune.kernels.scores.hits import by_thread, count_bits, hit_bits, lowest_hit, prefix_sums
from veritune.kernels.scores.problem import Problem
from veritune.kernels.scores.tiles import hold_queries, locate, score_tile
from veritune.kernels.selection.bisection import bisect
from veritune.kernels.selection.bitonic import best_descending
from veritune.kernels.selection.ranks import EMPTY_PAIR, pack, rank_of, store_pairs, value_of
from veritune.kernels.sizes import cdiv, ceil_pow2, grid_size

MAX_K = 64
MAX_H = 2**16  # Offsets among a block's results are int32.
_REDO = {"algorithm": "insertion", "BLOCK_L": 16, "BLOCK_S": 64, "num_warps": 4, "num_stages": 1}


def by_threshold(problem: Problem, config: Mapping[str, Any]) -> None:
    B, L, _, H, D, k = problem.sizes
    block_l, block_s = config["BLOCK_L"], config["BLOCK_S"]
    if k > MAX_K or H > MAX_H or block_s not in (64, 128) or block_l > 256:
        raise vt.NotApplicable(
            f"A threshold takes k up to {MAX_K}, H up to {MAX_H}, BLOCK_L up to 256, and BLOCK_S 64 or 128."
        )
    rows, room = B * L * H, max(ceil_pow2(k), 8) * 2
    spare = min(room - k, max(k, 8))
    spare_values, spare_indices = (
        problem.values.new_empty(rows, spare),
        problem.indices.new_empty(rows, spare),
    )
    counts = problem.indices.new_empty(rows)
    buffers = problem.values, problem.indices, spare_values, spare_indices, counts
    collect_kernel[(grid_size(problem.blocks(block_l)),)](
        *problem.operands,
        problem.key_tiles(block_s) if config.get("descriptors") else None,
        *buffers,
        D=D,
        K=k,
        SPARE=spare,
        GROUPS=64 if k <= 16 else 128,  # So that under one query in a million has too many by chance.
        BLOCK_L=block_l,
        BLOCK_S=block_s,
        WARPS=config["num_warps"],
        **problem.launch_options(config),
        **_register_limit(problem, config),
    )
    sort_kernel[(grid_size(cdiv(rows, 1024 // room)),)](*buffers, rows, k, spare, room, 1024 // room)
    in_one_pass(problem, _REDO, redo=counts)


def _register_limit(problem: Problem, config: Mapping[str, Any]) -> dict[str, int]:
    """Two programs on a multiprocessor take turns at its tensor cores, if they fit its registers."""
    is_tight = config["BLOCK_L"] == 16 * config["num_warps"] == 128 and problem.keys.element_size() == 2
    return {"maxnreg": 128} if is_tight and gpu_of(problem.keys.device).capability >= 90 else {}


@triton.jit(do_not_specialize=["L", "S", "H"])
def collect_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    L: tl.tensor,
    S: tl.tensor,
    H: tl.tensor,
    query_stride_b: tl.tensor,
    query_stride_l: tl.tensor,
    query_stride_h: tl.tensor,
    query_stride_d: tl.tensor,
    key_stride_b: tl.tensor,
    key_stride_s: tl.tensor,
    key_stride_h: tl.tensor,
    key_stride_d: tl.tensor,
    key_tiles: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    spare_values: tl.tensor,
    spare_indices: tl.tensor,
    counts: tl.tensor,
    D: tl.constexpr,
    K: tl.constexpr,
    SPARE: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_S: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    batch, head, first = locate(tl.program_id(0), L, H, BLOCK_L)
    rows = first + tl.arange(0, BLOCK_L)
    queries += batch * query_stride_b + head * query_stride_h + rows * query_stride_l
    keys += batch * key_stride_b + head * key_stride_h
    held = hold_queries(queries, rows < L, query_stride_d, D)
    block = (held, queries, rows < L, query_stride_d)
    head_keys = (keys, S, key_stride_s, key_stride_d, batch.to(tl.int32), head.to(tl.int32))

    # With more groups than a tile has columns, the tiles take turns at two sets of maxima.
    WIDTH: tl.constexpr = min(GROUPS, BLOCK_S)
    maxima = tl.full((BLOCK_L, WIDTH), float("-inf"), tl.float32)
    others = maxima
    for start in range(0, S, BLOCK_S):
        scores = _scores(block, head_keys, key_tiles, start, D, BLOCK_S)
        if start + BLOCK_S > S:
            scores = tl.where((tl.arange(0, BLOCK_S) < S - start)[None, :], scores, float("-inf"))
        maxima = tl.maximum(maxima, tl.max(tl.reshape(scores, (BLOCK_L, BLOCK_S // WIDTH, WIDTH)), 1))
        if GROUPS > WIDTH:
            maxima, others = others, maxima
    if GROUPS > WIDTH:
        maxima = tl.reshape(tl.join(maxima, others), (BLOCK_L, GROUPS))
    threshold = value_of(bisect(rank_of(maxima), K, K + K // 16), tl.float32)

    # From here on a query has four shares of each tile's columns, and a vector has an element for each.
    share, query = by_thread(tl.arange(0, 4 * BLOCK_L), BLOCK_L, WARPS)
    count = tl.where(first + query < L, 0, K + SPARE + 1)
    result = (batch * L + first) * H + head
    values, spare_values = values + result * K, spare_values + (result * SPARE - K)
    indices, spare_indices = indices + result * K, spare_indices + (result * SPARE - K)
    for start in range(0, S, BLOCK_S):
        scores = _scores(block, head_keys, key_tiles, start, D, BLOCK_S)
        shares, bits = hit_bits(scores, threshold, share, S - start, WARPS)
        bits = tl.where(count <= K + SPARE, bits, 0)
        hits = count_bits(bits)
        before, total = prefix_sums(hits, share)
        place, count = count + before, count + total
        most = tl.max(hits)
        if most > 0:  # Triton does not pipeline the loads of a loop that directly holds another.
            for _ in range(most):
                score, column = lowest_hit(shares, bits, share)
                is_result, is_spare = (
                    (bits != 0) & (place < K),
                    (bits != 0) & (place >= K) & (place < K + SPARE),
                )
                tl.store(values + (query * H * K + place), score, is_result)
                tl.store(indices + (query * H * K + place), start + column, is_result)
                tl.store(spare_values + (query * H * SPARE + place), score, is_spare)
                tl.store(spare_indices + (query * H * SPARE + place), start + column, is_spare)
                bits, place = bits & (bits - 1), place + 1
    tl.store(counts + result + query * H, count, (first + query < L) & (share == 0))


@triton.jit
def _scores(
    block: tl.tuple,
    head_keys: tl.tuple,
    key_tiles: tl.tensor,
    start: tl.tensor,
    D: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> tl.tensor:
    if key_tiles is None:
        columns = start + tl.arange(0, BLOCK_S)
        starts = head_keys[0] + columns.to(tl.int64) * head_keys[2]
        scores = score_tile(
            block[0], block[1], block[2], block[3], starts, columns < head_keys[1], head_keys[3], D
        )
    else:
        tile = key_tiles.load([head_keys[4], head_keys[5], start, 0])
        scores = tl.dot(block[0], tl.trans(tl.reshape(tile, (BLOCK_S, block[0].shape[1]))))
    return scores


@triton.jit(do_not_specialize=["count"])
def sort_kernel(
    values: tl.tensor,
    indices: tl.tensor,
    spare_values: tl.tensor,
    spare_indices: tl.tensor,
    counts: tl.tensor,
    count: tl.tensor,
    K: tl.constexpr,
    SPARE: tl.constexpr,
    ROOM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sorts each query's candidates into the results, and leaves in `counts` whether to do it again."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    found, places = tl.load(counts + rows, rows < count, other=0), tl.arange(0, ROOM)[None, :]
    is_candidate = (places < found) & (places < K + SPARE)
    offsets = tl.where(places < K, rows * K + places, rows * SPARE + (places - K))
    scores = tl.load(tl.where(places < K, values, spare_values) + offsets, is_candidate)
    columns = tl.load(tl.where(places < K, indices, spare_indices) + offsets, is_candidate)
    best = best_descending(tl.where(is_candidate, pack(rank_of(scores), columns), EMPTY_PAIR), ROOM // 2)
    tl.debug_barrier()  # Every thread has read what is now overwritten.
    places = tl.arange(0, ROOM // 2)[None, :]
    store_pairs(values, indices, rows * K + places, best, (rows < count) & (places < K))
    tl.store(counts + rows, ((found < K) | (found > K + SPARE)).to(tl.int32), rows < count)
