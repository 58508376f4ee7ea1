"""Device code: a threshold that a wanted number of integers reach, by bisection."""

import triton
import triton.language as tl


@triton.jit
def midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Rounded up, and without overflow."""
    return (low | high) - ((low ^ high) >> 1)


@triton.jit
def bisect(keys: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """For each row, what at least `least` of its keys reach, and no more than `most` unless they tie."""
    low, high = tl.min(keys, 1), tl.max(keys, 1)
    reaching = tl.full(low.shape, keys.shape[1], tl.int32)
    while tl.max(((reaching > most) & (low < high)).to(tl.int32), 0) > 0:
        middle = midpoint(low, high)
        count = tl.sum((keys >= middle[:, None]).to(tl.int32), 1)
        is_enough = count >= least
        low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle - 1)
        reaching = tl.where(is_enough, count, reaching)
    return low
