"""Device code that encodes floats, and their indices, as integers that sort in the same order.

rank         An int32 that orders as torch.topk orders floats, with NaN above infinity. A 16-bit float's
             rank is in the upper half. No float has the rank EMPTY, so padding never displaces a real -inf.
pair         An int64 that holds a rank and an index. The pairs of a row all differ, so there are no ties.
short pair   A pair in an int32, for a 16-bit float and an index below 2^16. It sorts faster.
"""

import triton
import triton.language as tl

EMPTY = tl.constexpr(-(2**31))
HIGHEST = tl.constexpr(2**31 - 1)
EMPTY_PAIR = tl.constexpr(-(2**63))
LOW_HALF = tl.constexpr(0xFFFF)
_NAN = tl.constexpr(0x7FFEFFFF)  # Decodes to NaN in all three dtypes, and is not EMPTY when inverted.


@triton.jit
def flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an int32 that sorts as the float does, or the reverse."""
    return bits ^ ((bits >> 31) & HIGHEST)


@triton.jit
def rank_of(values: tl.tensor, LARGEST: tl.constexpr = True) -> tl.tensor:
    if values.dtype == tl.float32:
        bits = values.to(tl.int32, bitcast=True)
    else:
        bits = values.to(tl.int16, bitcast=True).to(tl.int32) << 16
    ranks = tl.where(values != values, _NAN, flip_negatives(bits))
    return ranks if LARGEST else ranks ^ -1


@triton.jit
def value_of(ranks: tl.tensor, DTYPE: tl.constexpr, LARGEST: tl.constexpr = True) -> tl.tensor:
    bits = flip_negatives(ranks if LARGEST else ranks ^ -1)
    if DTYPE.primitive_bitwidth == 16:
        bits = (bits >> 16).to(tl.int16)
    return bits.to(DTYPE, bitcast=True)


@triton.jit
def pack(ranks: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Makes pairs. Of two equal ranks, the lower index gives the larger pair. Indices are below 2^32."""
    return (ranks.to(tl.int64) << 32) | (indices.to(tl.int32) ^ -1).to(tl.uint32).to(tl.int64)


@triton.jit
def rank_in(pairs: tl.tensor) -> tl.tensor:
    return (pairs >> 32).to(tl.int32)


@triton.jit
def index_in(pairs: tl.tensor) -> tl.tensor:
    return (pairs.to(tl.int32) ^ -1).to(tl.uint32).to(tl.int64)


@triton.constexpr_function
def empty_of(dtype: tl.dtype) -> int:
    """The padding for pairs of this integer type, which is below every real pair."""
    return -(1 << int(dtype.primitive_bitwidth) - 1)


@triton.jit
def pack_short(ranks: tl.tensor, indices: tl.tensor) -> tl.tensor:
    return (ranks | LOW_HALF) ^ indices.to(tl.int32)


@triton.jit
def lengthened(pairs: tl.tensor) -> tl.tensor:
    """Widens short pairs to int64 pairs, and leaves int64 pairs as they are."""
    if pairs.dtype == tl.int32:
        pairs = pack(pairs | LOW_HALF, (pairs ^ -1) & LOW_HALF)
    return pairs


@triton.jit
def store_pairs(
    values: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    pairs: tl.tensor,
    mask: tl.tensor,
    LARGEST: tl.constexpr = True,
) -> None:
    """Stores pairs as values and indices. If `indices` is None, they stay packed for a later launch."""
    if indices is None:
        tl.store(values + offsets, pairs, mask)
    else:
        pairs = lengthened(pairs)
        tl.store(values + offsets, value_of(rank_in(pairs), values.dtype.element_ty, LARGEST), mask)
        tl.store(indices + offsets, index_in(pairs).to(indices.dtype.element_ty), mask)
