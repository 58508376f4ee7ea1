"""Device code of the threshold algorithm: collecting each query's candidates, and sorting them."""

import triton
import triton.language as tl

from veritune.kernels.ranks import EMPTY_PAIR, pack, rank_of, store_pairs, value_of
from veritune.kernels.scores.hits import by_thread, hit_bits, lowest_hit, prefix_sums
from veritune.kernels.scores.tiles import head_offset, hold_queries, locate, score_tile
from veritune.kernels.selection.bisection import bisect
from veritune.kernels.selection.bitonic import best_descending
from veritune.kernels.selection.bits import count_bits


@triton.jit(do_not_specialize=["L", "S", "H"])
def collect_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    L: tl.tensor,
    S: tl.tensor,
    H: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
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
    queries += head_offset(query_strides, batch, head) + rows * query_strides[1]
    keys += head_offset(key_strides, batch, head)
    held = hold_queries(queries, rows < L, query_strides[3], D)
    block = (held, queries, rows < L, query_strides[3])
    head_keys = (keys, S, key_strides, batch.to(tl.int32), head.to(tl.int32))

    if GROUPS > BLOCK_S:
        even = _group_maxima(block, head_keys, key_tiles, 0, GROUPS, D, BLOCK_S, BLOCK_S)
        odd = _group_maxima(block, head_keys, key_tiles, BLOCK_S, GROUPS, D, BLOCK_S, BLOCK_S)
        maxima = tl.reshape(tl.join(even, odd), (BLOCK_L, GROUPS))
    else:
        maxima = _group_maxima(block, head_keys, key_tiles, 0, BLOCK_S, D, BLOCK_S, GROUPS)
    threshold = value_of(bisect(rank_of(maxima), K, K + (K // 16 if K <= 32 else 0)), tl.float32)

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
def _group_maxima(
    block: tl.tuple,
    head_keys: tl.tuple,
    key_tiles: tl.tensor,
    FIRST: tl.constexpr,
    STEP: tl.constexpr,
    D: tl.constexpr,
    BLOCK_S: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    BLOCK_L: tl.constexpr = block[0].shape[0]
    maxima, S = tl.full((BLOCK_L, GROUPS), float("-inf"), tl.float32), head_keys[1]
    for start in range(FIRST, S, STEP):
        scores = _scores(block, head_keys, key_tiles, start, D, BLOCK_S)
        if start + BLOCK_S > S:
            scores = tl.where((tl.arange(0, BLOCK_S) < S - start)[None, :], scores, float("-inf"))
        maxima = tl.maximum(maxima, tl.max(tl.reshape(scores, (BLOCK_L, BLOCK_S // GROUPS, GROUPS)), 1))
    return maxima


@triton.jit
def _scores(
    block: tl.tuple,
    head_keys: tl.tuple,
    key_tiles: tl.tensor,
    start: tl.tensor,
    D: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> tl.tensor:
    held, queries, is_query, query_stride = block
    keys, S, key_strides, batch, head = head_keys
    if key_tiles is None:
        columns = start + tl.arange(0, BLOCK_S)
        starts = keys + columns.to(tl.int64) * key_strides[1]
        scores = score_tile(held, queries, is_query, query_stride, starts, columns < S, key_strides[3], D)
    else:
        tile = key_tiles.load([batch, head, start, 0])
        scores = tl.dot(held, tl.trans(tl.reshape(tile, (BLOCK_S, held.shape[1]))))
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
    is_result, is_spare = (
        (places < found) & (places < K),
        (places < found) & (places >= K) & (places < K + SPARE),
    )
    results, spares = rows * K + places, rows * SPARE + (places - K)
    scores = tl.where(
        is_result, tl.load(values + results, is_result), tl.load(spare_values + spares, is_spare)
    )
    columns = tl.where(
        is_result, tl.load(indices + results, is_result), tl.load(spare_indices + spares, is_spare)
    )
    best = best_descending(
        tl.where(is_result | is_spare, pack(rank_of(scores), columns), EMPTY_PAIR), ROOM // 2
    )
    tl.debug_barrier()  # Every thread has read what is now overwritten.
    places = tl.arange(0, ROOM // 2)[None, :]
    store_pairs(values, indices, rows * K + places, best, (rows < count) & (places < K))
    tl.store(counts + rows, ((found < K) | (found > K + SPARE)).to(tl.int32), rows < count)
