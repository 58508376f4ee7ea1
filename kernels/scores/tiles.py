"""Device code: a program's block of queries, and their scores against a tile of keys."""

import triton
import triton.language as tl


@triton.jit
def locate(
    block: tl.tensor, L: tl.tensor, H: tl.tensor, BLOCK_L: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The batch, the head and the first query. Neighbours share a head, and so find its keys in the cache."""
    blocks = (L - 1) // BLOCK_L + 1
    batch, head = (block // blocks // H).to(tl.int64), (block // blocks % H).to(tl.int64)
    return batch, head, (block % blocks).to(tl.int64) * BLOCK_L


@triton.jit
def head_offset(strides: tl.tuple, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    """`strides` are those of the queries or of the keys: by batch, position, head and element."""
    return batch * strides[0] + head * strides[2]


def padded_depth(D: int) -> int:
    return max(1 << max(D - 1, 0).bit_length(), 16)  # tl.dot takes no less.


_padded_depth = triton.constexpr_function(padded_depth)


@triton.jit
def _load_vectors(
    starts: tl.tensor, mask: tl.tensor, dims: tl.tensor, stride: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    pointers = starts[:, None] + dims.to(tl.int64)[None, :] * stride
    return tl.load(pointers, mask[:, None] & (dims < D)[None, :], other=0.0)


@triton.jit
def hold_queries(starts: tl.tensor, mask: tl.tensor, stride: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Loaded once for all the tiles. For float32 they go unused, and the compiler drops the load."""
    return _load_vectors(starts, mask, tl.arange(0, _padded_depth(D)), stride, D)


@triton.jit
def score_tile(
    held: tl.tensor,
    queries: tl.tensor,
    is_query: tl.tensor,
    query_stride: tl.tensor,
    keys: tl.tensor,
    is_key: tl.tensor,
    key_stride: tl.tensor,
    D: tl.constexpr,
) -> tl.tensor:
    """`queries` and `keys` point at the first element of each vector."""
    if held.dtype == tl.float32:
        # Without TF32 a product is unrolled into scalar code. Slices of D keep that short.
        scores = tl.zeros((queries.shape[0], keys.shape[0]), tl.float32)
        for first in tl.range(0, D, 16, num_stages=1):
            dims = first + tl.arange(0, 16)
            query_slice = _load_vectors(queries, is_query, dims, query_stride, D)
            key_slice = _load_vectors(keys, is_key, dims, key_stride, D)
            scores = tl.dot(query_slice, tl.trans(key_slice), scores, input_precision="ieee")
    else:
        scores = tl.dot(
            held, tl.trans(_load_vectors(keys, is_key, tl.arange(0, held.shape[1]), key_stride, D))
        )
    return scores
