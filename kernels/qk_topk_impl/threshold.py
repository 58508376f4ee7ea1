"""The `threshold` algorithm: two passes over the keys, each with only a few operations for a score.

The first pass splits a query's scores into groups, and keeps each group's maximum. The k-th largest maximum
is a lower bound on the query's k-th score, and few more than k scores reach it. The second pass computes the
scores again and collects those hits: k in the results, and the rest in a spare buffer. Another launch sorts
them. A query with too many hits, as when many scores tie, is redone by `insertion`.

NVIDIA's tensor cores spread a query's scores over four threads, each of which holds two of every eight
columns. That quarter of a row is called a share. Shares are numbered in the order in which threads hold them,
so a thread looks for hits in its own registers, and nothing moves between warps. On a GPU with another layout
the results are the same, but slower.
"""

import triton
import triton.language as tl

import veritune as vt
from veritune.kernels.common.arguments import Config
from veritune.kernels.common.launch import can_launch_early, cdiv, ceil_pow2, early_launch, gpu_of, grid_size
from veritune.kernels.common.ranks import EMPTY_PAIR, pack, rank_of, store_pairs, value_of
from veritune.kernels.qk_topk_impl.fused import in_one_pass
from veritune.kernels.qk_topk_impl.scoring import Problem, head_offset, hold_queries, locate, score_tile
from veritune.kernels.topk_impl.sampling import count_bits, lowest_bit, midpoint
from veritune.kernels.topk_impl.sorting import best_descending, log2

MAX_K = 64
MAX_H = 2**16  # Offsets among a block's results are int32.
# Nearly every program of a redo only reads its marks, so few and tall ones end soonest.
_REDO = {"algorithm": "insertion", "BLOCK_L": 64, "BLOCK_S": 64, "num_warps": 4, "num_stages": 1}


def by_threshold(problem: Problem, config: Config) -> None:
    B, L, _, H, D, k = problem.sizes
    block_l, block_s = config["BLOCK_L"], config["BLOCK_S"]
    if k > MAX_K or H > MAX_H or block_s not in (64, 128) or block_l > 256:
        raise vt.NotApplicable(
            f"A threshold takes k up to {MAX_K}, H up to {MAX_H}, BLOCK_L up to 256, and BLOCK_S 64 or 128."
        )
    if problem.keys.element_size() == 4:
        block_s = 64  # Products of float32 need more registers.
    rows, room = B * L * H, max(ceil_pow2(k), 8) * 2
    spare = min(room - k, max(k, 8))
    spare_values = problem.values.new_empty(rows, spare)
    spare_indices = problem.indices.new_empty(rows, spare)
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
        STAGES=config["num_stages"],
        num_warps=config["num_warps"],
        num_stages=config["num_stages"],
        **_register_limit(problem, config),
    )
    block, early = 1024 // room, early_launch(can_launch_early(counts.device))
    sort_kernel[(grid_size(cdiv(rows, block)),)](*buffers, rows, k, spare, room, block, **early)
    in_one_pass(problem, problem.fitted(_REDO), redo=counts)


def _register_limit(problem: Problem, config: Config) -> dict[str, int]:
    """Caps registers so that two programs fit a multiprocessor, and take turns at its tensor cores."""
    is_tight = config["BLOCK_L"] == 16 * config["num_warps"] == 128 and problem.keys.element_size() == 2
    return {"maxnreg": 128} if is_tight and gpu_of(problem.keys.device).capability >= 90 else {}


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
    STAGES: tl.constexpr,
) -> None:
    """Makes both passes for a block of queries, and stores each query's hits and their count."""
    batch, head, first = locate(tl.program_id(0), L, H, BLOCK_L)
    rows = first + tl.arange(0, BLOCK_L)
    queries += head_offset(query_strides, batch, head) + rows * query_strides[1]
    keys += head_offset(key_strides, batch, head)
    held = hold_queries(queries, rows < L, query_strides[3], D)
    block = (held, queries, rows < L, query_strides[3])
    head_keys = (keys, S, key_strides, batch.to(tl.int32), head.to(tl.int32))

    if GROUPS > BLOCK_S:
        even = _group_maxima(block, head_keys, key_tiles, 0, GROUPS, D, BLOCK_S, BLOCK_S, STAGES)
        odd = _group_maxima(block, head_keys, key_tiles, BLOCK_S, GROUPS, D, BLOCK_S, BLOCK_S, STAGES)
        maxima = tl.reshape(tl.join(even, odd), (BLOCK_L, GROUPS))
    else:
        maxima = _group_maxima(block, head_keys, key_tiles, 0, BLOCK_S, D, BLOCK_S, GROUPS, STAGES)
    threshold = _bisect(maxima, K, K + (max(K // 16, 1) if K <= 32 else 0))

    # The second pass. Its vectors have one element for each share, and so four for each query.
    share, query = by_thread(tl.arange(0, 4 * BLOCK_L), BLOCK_L, WARPS)
    count = tl.where(first + query < L, 0, K + SPARE + 1)
    result = (batch * L + first) * H + head
    values, spare_values = values + result * K, spare_values + (result * SPARE - K)
    indices, spare_indices = indices + result * K, spare_indices + (result * SPARE - K)
    for start in tl.range(0, S, BLOCK_S, num_stages=STAGES):
        tile = None if key_tiles is None else _key_tile(key_tiles, head_keys, start)
        if key_tiles is None or start < S:  # See _key_tile.
            scores = _scores(block, head_keys, tile, start, D, BLOCK_S)
            bits = hit_bits(scores, threshold, WARPS)
            lists = (values, indices, spare_values, spare_indices, query * H)
            count += _store_hits(lists, count, _shares(scores, WARPS), bits, share, start, K, SPARE)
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
    STAGES: tl.constexpr,
) -> tl.tensor:
    """The first pass: each query's largest score in each group, over the tiles at FIRST, FIRST + STEP, ..."""
    BLOCK_L: tl.constexpr = block[0].shape[0]
    maxima, S = tl.full((BLOCK_L, GROUPS), float("-inf"), tl.float32), head_keys[1]
    for start in tl.range(FIRST, S, STEP, num_stages=STAGES):
        tile = None if key_tiles is None else _key_tile(key_tiles, head_keys, start)
        if key_tiles is None or start < S:  # See _key_tile.
            scores = _scores(block, head_keys, tile, start, D, BLOCK_S)
            maxima = tl.maximum(maxima, tl.max(tl.reshape(scores, (BLOCK_L, BLOCK_S // GROUPS, GROUPS)), 1))
    return maxima


@triton.jit
def _bisect(maxima: tl.tensor, LEAST: tl.constexpr, MOST: tl.constexpr) -> tl.tensor:
    """For each row, a score that from LEAST to MOST of its maxima reach. More may, if they tie."""
    low, high = rank_of(tl.min(maxima, 1)), rank_of(tl.max(maxima, 1))
    reaching = tl.full(low.shape, maxima.shape[1], tl.int32)
    while tl.max(((reaching > MOST) & (low < high)).to(tl.int32), 0) > 0:
        for _ in range(3):  # Only the test above makes warps wait for each other.
            middle = midpoint(low, high)
            # The sign of a difference costs less than a comparison, as the units for floats are idle.
            gaps = maxima - value_of(middle, tl.float32)[:, None]
            count = maxima.shape[1] + tl.sum(gaps.to(tl.int32, bitcast=True) >> 31, 1)
            is_enough = count >= LEAST
            low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle - 1)
            reaching = tl.where(is_enough, count, reaching)
    return value_of(low, tl.float32)


@triton.jit
def _key_tile(key_tiles: tl.tensor, head_keys: tl.tuple, start: tl.tensor) -> tl.tensor:
    """Loads the tile of keys at `start` through the descriptor, with a key in each column.

    Triton starts a later tile's load at the end of a loop's body, so with two stages the load overlaps
    nothing. Only an `if` that ends the body comes after it, so the loops put all their work under one that
    is always true. Triton would then add a third buffer, unless the tile has two products, as in `_scores`.
    """
    tile = key_tiles.load([head_keys[3], head_keys[4], start, 0])
    return tl.trans(tl.reshape(tile, (tile.shape[2], tile.shape[3])))


@triton.jit
def _scores(
    block: tl.tuple,
    head_keys: tl.tuple,
    tile: tl.tensor,
    start: tl.tensor,
    D: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> tl.tensor:
    """The scores against the tile of keys at `start`, which are loaded here if `tile` is None.

    Columns past the last key score -inf. If they are hits then so is every key, and they sort after the keys.
    """
    held, queries, is_query, query_stride = block
    keys, S, key_strides, _, _ = head_keys
    is_key = tl.arange(0, BLOCK_S) < S - start
    if tile is None:
        starts = keys + (start + tl.arange(0, BLOCK_S)).to(tl.int64) * key_strides[1]
        scores = score_tile(held, queries, is_query, query_stride, starts, is_key, key_strides[3], D)
        if start + BLOCK_S > S:
            scores = tl.where(is_key[None, :], scores, float("-inf"))
    elif start + BLOCK_S > S:
        scores = tl.where(is_key[None, :], tl.dot(held, tile), float("-inf"))
    else:
        scores = tl.dot(held, tile)
    return scores


@triton.jit
def _store_hits(
    lists: tl.tuple,
    count: tl.tensor,
    shares: tl.tensor,
    bits: tl.tensor,
    share: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    SPARE: tl.constexpr,
) -> tl.tensor:
    """Appends each share's hits to the `count` in its query's list, and returns how many the query got.

    The first K places of a list are the results.
    """
    values, indices, spare_values, spare_indices, row = lists
    before, total = prefix_sums(count_bits(bits), share)
    place, most = count + before, tl.max(tl.minimum(count_bits(bits), K + SPARE - count))
    if most > 0:  # Triton does not pipeline the loads of a loop that directly holds another.
        for _ in range(most):
            score, column = lowest_hit(shares, bits, share)
            is_result, is_spare = (bits != 0) & (place < K), (bits != 0) & (place >= K) & (place < K + SPARE)
            tl.store(values + (row * K + place), score, is_result)
            tl.store(indices + (row * K + place), start + column, is_result)
            tl.store(spare_values + (row * SPARE + place), score, is_spare)
            tl.store(spare_indices + (row * SPARE + place), start + column, is_spare)
            bits, place = bits & (bits - 1), place + 1
    return total


@triton.jit
def by_thread(numbers: tl.tensor, ROWS: tl.constexpr, WARPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For each share's number: which of its row's four shares it is, and which row that is."""
    TALL: tl.constexpr = min(ROWS, 16 * WARPS)
    row = numbers // 4
    within = row % TALL
    return numbers % 4, row - within + within % (TALL // 2) // 8 * 16 + within // (TALL // 2) * 8 + row % 8


@triton.jit
def hit_bits(scores: tl.tensor, threshold: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """Each share's bit mask of hits. Each half is added up as a float, because those units are idle."""
    hits = tl.where(_shares(scores < threshold[:, None], WARPS), 0.0, 1.0)  # NaN is never below: it is a hit.
    HALF: tl.constexpr = hits.shape[1] // 2
    for level in tl.static_range(log2(HALF)):
        even, odd = tl.split(tl.reshape(hits, (hits.shape[0], hits.shape[1] // 2, 2)))
        hits = tl.fma(odd, 2.0 ** (1 << level), even)
    return tl.sum(hits.to(tl.int32) << (tl.arange(0, 2)[None, :] * HALF), 1)


@triton.jit
def _shares(tile: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """Rearranges a tile so that each share is a row."""
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    TALL: tl.constexpr = min(ROWS, 16 * WARPS)
    apart = tl.reshape(tile, (ROWS // TALL, TALL // 16, 2, 8, COLUMNS // 8, 4, 2))
    return tl.reshape(tl.permute(apart, (0, 2, 1, 3, 5, 4, 6)), (4 * ROWS, COLUMNS // 4))


@triton.jit
def prefix_sums(hits: tl.tensor, share: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Counts the hits in a row's earlier shares, and in all four. One multiply adds them, a byte for each."""
    packed = tl.reshape(hits << (8 * share), (hits.shape[0] // 4, 4))
    packed = tl.reshape(tl.broadcast_to(tl.sum(packed, 1, keep_dims=True), packed.shape), hits.shape)
    return ((packed * 0x01010100) >> (8 * share)) & 0xFF, ((packed * 0x01010101) >> 24) & 0xFF


@triton.jit
def lowest_hit(shares: tl.tensor, bits: tl.tensor, share: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The score and column of each share's first hit. Registers cannot be indexed, so a tree selects it."""
    at = lowest_bit(bits)
    for level in tl.static_range(log2(shares.shape[1])):
        even, odd = tl.split(tl.reshape(shares, (shares.shape[0], shares.shape[1] // 2, 2)))
        shares = tl.where((at & (1 << level) != 0)[:, None], odd, even)
    return tl.reshape(shares, at.shape), (at >> 1) * 8 + share * 2 + (at & 1)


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
    EARLY: tl.constexpr,
) -> None:
    """Sorts each query's hits into the results, and replaces its count by whether it must be redone."""
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    found, places = tl.load(counts + rows, rows < count, other=0), tl.arange(0, ROOM)[None, :]
    is_result, is_spare = (rows < count) & (places < K), (rows < count) & (places >= K) & (places < K + SPARE)
    results, spares = rows * K + places, rows * SPARE + (places - K)
    scores = tl.load(values + results, is_result, tl.load(spare_values + spares, is_spare))
    columns = tl.load(indices + results, is_result, tl.load(spare_indices + spares, is_spare))
    best = best_descending(tl.where(places < found, pack(rank_of(scores), columns), EMPTY_PAIR), ROOM // 2)
    tl.debug_barrier()  # Every thread has read what is now overwritten.
    places = tl.arange(0, ROOM // 2)[None, :]
    store_pairs(values, indices, rows * K + places, best, (rows < count) & (places < K))
    tl.store(counts + rows, ((found < K) | (found > K + SPARE)).to(tl.int32), rows < count)
