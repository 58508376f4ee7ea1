"""How every algorithm of qk_topk computes scores.

A program keeps a block of BLOCK_L queries of one head, and multiplies it by one tile of BLOCK_S keys at a
time. `Problem` gives a launch its arguments, and the device code below it loads and multiplies.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from veritune.kernels.common.arguments import Config
from veritune.kernels.common.launch import cdiv, gpu_of


class Problem(NamedTuple):
    """The inputs of one call of qk_topk, and the tensors for its results."""

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    indices: torch.Tensor

    @property
    def sizes(self) -> tuple[int, int, int, int, int, int]:
        """B, L, S, H, D and k."""
        (B, L, H, D), S = self.queries.shape, self.keys.shape[1]
        return B, L, S, H, D, self.values.shape[3]

    @property
    def operands(self) -> tuple[Any, ...]:
        """The first arguments of every kernel that computes scores."""
        _, L, S, H, _, _ = self.sizes
        return self.queries, self.keys, L, S, H, self.queries.stride(), self.keys.stride()

    def blocks(self, block_l: int) -> int:
        """The number of blocks of queries, over all batches and heads."""
        B, L, _, H, _, _ = self.sizes
        return B * H * cdiv(L, block_l)

    def key_tiles(self, block_s: int) -> TensorDescriptor | None:
        """A (B, H, S, D) descriptor of the keys, or None if no copy engine (TMA) can read them."""
        keys = self.keys
        (B, S, H, D), (stride_b, stride_s, stride_h, stride_d) = keys.shape, keys.stride()
        strides = [
            stride if size > 1 else 8 for size, stride in ((B, stride_b), (H, stride_h), (S, stride_s))
        ]
        if gpu_of(keys.device).capability < 90 or keys.element_size() != 2 or stride_d != 1 or D == 0:
            return None
        if keys.data_ptr() % 16 or any(stride % 8 or not 0 < stride < 2**39 for stride in strides):
            return None
        return TensorDescriptor(keys, [B, H, S, D], [*strides, 1], [1, 1, block_s, padded_depth(D)])

    def fitted(self, config: Config) -> dict[str, Any]:
        """The config, with fewer stages and then smaller blocks if this GPU's shared memory is too small."""
        D, room = self.queries.shape[3], gpu_of(self.keys.device).shared_memory
        fit = {"num_stages": 1, **config}
        while shared_memory(fit["BLOCK_L"], fit["BLOCK_S"], D, fit["num_stages"]) > room:
            if fit["num_stages"] > 1:
                fit["num_stages"] -= 1
            else:
                fit["BLOCK_S" if fit["BLOCK_S"] > 64 else "BLOCK_L"] //= 2
        return fit


def shared_memory(block_l: int, block_s: int, D: int, stages: int) -> int:
    """The bytes that a program needs for 16-bit inputs. float32 is read in slices of D, which need less."""
    return 2 * padded_depth(D) * (block_l + stages * block_s) + 2048


def padded_depth(D: int) -> int:
    return max(1 << max(D - 1, 0).bit_length(), 16)  # tl.dot needs a depth of at least 16.


_padded_depth = triton.constexpr_function(padded_depth)


@triton.jit
def locate(
    block: tl.tensor, L: tl.tensor, H: tl.tensor, BLOCK_L: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A block's batch, head and first query. Neighbouring blocks share a head, so its keys stay in cache."""
    blocks = (L - 1) // BLOCK_L + 1
    batch, head = (block // blocks // H).to(tl.int64), (block // blocks % H).to(tl.int64)
    return batch, head, (block % blocks).to(tl.int64) * BLOCK_L


@triton.jit
def head_offset(strides: tl.tuple, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The offset of one head in the queries or the keys, whose strides go by batch, position, head and D."""
    return batch * strides[0] + head * strides[2]


@triton.jit
def hold_queries(starts: tl.tensor, mask: tl.tensor, stride: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Loads a block of queries once for all tiles. For float32 it goes unused, and the load is dropped."""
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
    EVICTION: tl.constexpr = None,
) -> tl.tensor:
    """The dot products of a block of queries with a tile of keys.

    `held` comes from `hold_queries`. `queries` and `keys` point at the first element of each vector.
    EVICTION is the cache's policy for 16-bit keys.
    """
    if held.dtype == tl.float32:
        # Without TF32 a product is unrolled into scalar code. Slices of D keep that short.
        scores = tl.zeros((queries.shape[0], keys.shape[0]), tl.float32)
        for first in tl.range(0, D, 16, num_stages=1):
            dims = first + tl.arange(0, 16)
            query_slice = _load_vectors(queries, is_query, dims, query_stride, D)
            key_slice = _load_vectors(keys, is_key, dims, key_stride, D)
            scores = tl.dot(query_slice, tl.trans(key_slice), scores, input_precision="ieee")
    else:
        tile = _load_vectors(keys, is_key, tl.arange(0, held.shape[1]), key_stride, D, EVICTION)
        scores = tl.dot(held, tl.trans(tile))
    return scores


@triton.jit
def _load_vectors(
    starts: tl.tensor,
    mask: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    D: tl.constexpr,
    EVICTION: tl.constexpr = None,
) -> tl.tensor:
    pointers = starts[:, None] + dims.to(tl.int64)[None, :] * stride
    return tl.load(pointers, mask[:, None] & (dims < D)[None, :], other=0.0, eviction_policy=EVICTION)
