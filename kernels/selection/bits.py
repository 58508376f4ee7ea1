"""Device code: an int32 as a set of bits."""

import triton
import triton.language as tl


@triton.jit
def count_bits(bits: tl.tensor) -> tl.tensor:
    """Written so that LLVM knows it, and makes one instruction of it."""
    bits = bits.to(tl.uint32)
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return ((((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def lowest_bit(bits: tl.tensor) -> tl.tensor:
    return count_bits((bits - 1) & (bits ^ -1))
