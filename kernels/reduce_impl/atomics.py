"""Device code of the `atomic` strategy: packs a state into one word of memory, which many programs update."""

import triton
import triton.language as tl

from veritune.kernels.common.ranks import value_of
from veritune.kernels.reduce_impl import ops


@triton.jit
def update(
    words: tl.tensor,
    place: tl.tensor,
    exists: tl.tensor,
    value: tl.tensor,
    extra: tl.tensor,
    OP: tl.constexpr,
) -> None:
    """Combines each state into the word of its result."""
    if OP == "sum" or OP == "mean":
        tl.atomic_add(words + place, value, exists, sem="relaxed")
    elif OP == "prod" or OP == "logsumexp":
        # Compare-and-swap has no mask. A lane with nothing left to do swaps a word for itself.
        at = words + tl.where(exists, place, 0)
        # Start from a guess, not a load. Warps that hold copies of a lane could load different words, and
        # then disagree on when to stop. The word that a swap returns is the same for all of them.
        nothing, no_extra = ops.empty(value.shape, OP, False)
        seen, is_due = _pack(nothing, no_extra, OP), exists
        while tl.max(is_due.to(tl.int32)) > 0:
            old, old_extra = unpack(seen, OP)
            new, new_extra = ops.combine(old, old_extra, value, extra, OP)
            found = tl.atomic_cas(at, seen, tl.where(is_due, _pack(new, new_extra, OP), seen), sem="relaxed")
            seen, is_due = found, is_due & (found != seen)
    else:
        tl.atomic_max(words + place, _pack(value, extra, OP), exists, sem="relaxed")


@triton.jit
def _pack(value: tl.tensor, extra: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    if OP == "prod":
        value = value.to(tl.int32, bitcast=True)  # As floats, NaN would never compare equal.
    elif OP == "amax" or OP == "amin":
        value = ops.rank_for(value, OP)
    elif OP == "argmax":
        value = _join(ops.rank_for(value, OP), ~extra)  # Of equal ranks, the first index is the larger word.
    elif OP == "logsumexp":
        value = _join(value.to(tl.int32, bitcast=True), extra.to(tl.int32, bitcast=True))
    return value


@triton.jit
def unpack(word: tl.tensor, OP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    value, extra = word, word
    if OP == "prod":
        value = word.to(tl.float32, bitcast=True)
    elif OP == "amax" or OP == "amin":
        value = value_of(word, tl.float32)
    elif OP == "argmax":
        extra = ~word & 0xFFFFFFFF
    elif OP == "logsumexp":
        value = (word >> 32).to(tl.int32).to(tl.float32, bitcast=True)
        extra = word.to(tl.int32).to(tl.float32, bitcast=True)
    return value, extra


@triton.jit
def _join(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    return high.to(tl.int64) << 32 | low.to(tl.int64) & 0xFFFFFFFF
