"""Device code: floats as integers of the same order, alone or packed with their indices.

A rank is an int32 that orders as torch.topk orders floats, with NaN on top. One rank is left below -inf to
mark an empty slot, so a real -inf is still selected, with an index of its own.
"""

import triton
import triton.language as tl

EMPTY = tl.constexpr(-(2**31))
HIGHEST = tl.constexpr(2**31 - 1)
EMPTY_PAIR = tl.constexpr(-(2**63))


@triton.jit
def rank_of(values: tl.tensor) -> tl.tensor:
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(values != values, HIGHEST, bits ^ ((bits >> 31) & HIGHEST))


@triton.jit
def pack(ranks: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """int64 pairs that order by rank, and among equal ranks put the lower index on top."""
    return (ranks.to(tl.int64) << 32) | (indices ^ HIGHEST).to(tl.uint32).to(tl.int64)


@triton.jit
def store_pairs(values: tl.tensor, indices: tl.tensor, pairs: tl.tensor, mask: tl.tensor) -> None:
    ranks = (pairs >> 32).to(tl.int32)
    tl.store(values, (ranks ^ ((ranks >> 31) & HIGHEST)).to(tl.float32, bitcast=True), mask)
    tl.store(indices, pairs.to(tl.int32) ^ HIGHEST, mask)
