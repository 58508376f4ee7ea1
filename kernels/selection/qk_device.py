"""Device code of qk_topk: a program walks all the keys of one head for a block of queries."""

import triton
import triton.language as tl

from veritune.kernels.selection.bitonic import merge_tile
from veritune.kernels.selection.insertion import empty_slots, insert_tile, store_slots
from veritune.kernels.selection.ranks import EMPTY, EMPTY_PAIR, pack, rank_of, store_pairs


@triton.jit
def _load_vectors(
    starts: tl.tensor, mask: tl.tensor, dims: tl.tensor, stride: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    pointers = starts[:, None] + dims.to(tl.int64)[None, :] * stride
    return tl.load(pointers, mask[:, None] & (dims < D)[None, :], other=0.0)


@triton.jit(do_not_specialize=["L", "S", "H"])
def qk_topk_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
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
    D: tl.constexpr,
    K: tl.constexpr,
    ALGORITHM: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_D: tl.constexpr,
    LOG_BLOCK_S: tl.constexpr,
    LOG_SLOTS: tl.constexpr,
) -> None:
    BLOCK_S: tl.constexpr = 1 << LOG_BLOCK_S
    SLOTS: tl.constexpr = 1 << LOG_SLOTS
    IS_FLOAT32: tl.constexpr = queries.dtype.element_ty == tl.float32

    # Neighbouring programs share a head, and so find its keys in the L2 cache.
    blocks = (L - 1) // BLOCK_L + 1
    batch = (tl.program_id(0) // blocks // H).to(tl.int64)
    head = (tl.program_id(0) // blocks % H).to(tl.int64)
    rows = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK_L + tl.arange(0, BLOCK_L)
    is_row = rows < L
    queries += batch * query_stride_b + head * query_stride_h + rows * query_stride_l
    keys += batch * key_stride_b + head * key_stride_h

    if not IS_FLOAT32:
        query = _load_vectors(queries, is_row, tl.arange(0, BLOCK_D), query_stride_d, D)
    if ALGORITHM == "insertion":
        kept = empty_slots(BLOCK_L, K, SLOTS)
        kept_at = tl.zeros((BLOCK_L, SLOTS), tl.int32)
        threshold = tl.full((BLOCK_L,), EMPTY, tl.int32)
    else:
        kept = tl.full((BLOCK_L, SLOTS), EMPTY_PAIR, tl.int64)

    for start in range(0, S, BLOCK_S):
        columns = start + tl.arange(0, BLOCK_S)
        is_column = columns < S
        key_starts = keys + columns.to(tl.int64) * key_stride_s
        if IS_FLOAT32:
            # Without TF32 a product is unrolled into scalar code. Slices of D keep that short.
            scores = tl.zeros((BLOCK_L, BLOCK_S), tl.float32)
            for first in tl.range(0, D, 16, num_stages=1):
                dims = first + tl.arange(0, 16)
                query_slice = _load_vectors(queries, is_row, dims, query_stride_d, D)
                key_slice = _load_vectors(key_starts, is_column, dims, key_stride_d, D)
                scores = tl.dot(query_slice, tl.trans(key_slice), scores, input_precision="ieee")
        else:
            key = _load_vectors(key_starts, is_column, tl.arange(0, BLOCK_D), key_stride_d, D)
            scores = tl.dot(query, tl.trans(key))
        tile = tl.where(is_column[None, :], rank_of(scores), EMPTY)
        if ALGORITHM == "insertion":
            kept, kept_at, threshold = insert_tile(kept, kept_at, threshold, tile, start)
        else:
            kept = merge_tile(kept, pack(tile, columns[None, :]), LOG_SLOTS, LOG_BLOCK_S)

    results = ((batch * L + rows) * H + head) * K
    if ALGORITHM == "insertion":
        store_slots(values + results, indices + results, kept, kept_at, is_row, K)
    else:
        slots = tl.arange(0, SLOTS)[None, :]
        places = results[:, None] + slots
        store_pairs(values + places, indices + places, kept, is_row[:, None] & (slots < K))
