"""The `sample` algorithm: narrows each row to a few more candidates than its best k, for any k.

A random sample of a row gives a threshold, and one pass collects the pairs that reach it. Pairs never tie, so
their number depends on the sample and not on the data. In under one row in a million they are too few or too
many, and that row is redone by bisection over all its values.
"""

import math

import torch
import triton
import triton.language as tl

from veritune.kernels.common.launch import can_launch_early, cdiv, ceil_pow2, clamp, early_launch, grid_size
from veritune.kernels.common.ranks import empty_of
from veritune.kernels.topk_impl.rows import Rows, load_pairs, pair_of, row_starts

_DEVIATIONS = 5.0  # The safety margin on the number of candidates, in standard deviations.


def narrow(source: Rows, k: int, largest: bool, samples: int, block: int) -> Rows:
    """Returns unordered rows of pairs that include the best k of `source`, or `source` if it is no longer."""
    every = cdiv(source.n, samples)
    least, most, room = _plan(k, every)
    room = cdiv(room, 16) * 16
    if room >= source.n:
        return source
    empty, rows = source.data.new_empty, grid_size(source.rows)
    thresholds, candidates = empty(rows, dtype=source.pair), empty((rows, room), dtype=source.pair)
    lengths = empty(rows, dtype=torch.int64)
    row = (*source.operands, source.n)
    threshold_kernel[(rows,)](
        *row,
        thresholds,
        lengths,
        every,
        least,
        most,
        largest,
        samples,
        **source.launch_holding(samples, clamp(samples // 1024, 1, 16)),
    )
    blocks, early = cdiv(source.n, block), early_launch(can_launch_early(source.data.device))
    collect_kernel[(grid_size(rows * blocks),)](
        *row,
        thresholds,
        lengths,
        candidates,
        room,
        blocks,
        largest,
        block,
        source.vector,
        num_warps=clamp(block // 1024, 1, 8),
        **early,
    )
    if every > 1:
        repair_kernel[(rows,)](*row, lengths, candidates, room, k, largest, 2048, num_warps=8, **early)
    return Rows.of(candidates, lengths)


def _plan(k: int, every: int) -> tuple[int, int, int]:
    """Sizes the sampling of one column in `every`.

    Returns the least and the most samples that should reach the threshold, and how many candidates a row's
    buffer must hold.
    """
    spread = _DEVIATIONS * math.sqrt(1 - 1 / every)
    least = math.ceil(k / every + spread * math.sqrt(k / every) + spread**2 / 4)
    most = least + least // 32
    if every == 1:
        return least, min(most, ceil_pow2(k)), min(most, ceil_pow2(k))
    return least, most, math.ceil(every * (spread / 2 + math.sqrt(spread**2 / 4 + most + 1)) ** 2)


@triton.jit(do_not_specialize=["n", "every", "least", "most"])
def threshold_kernel(
    x: tl.tensor,
    layout: tl.tuple,
    stride: tl.tensor,
    n: tl.tensor,
    thresholds: tl.tensor,
    lengths: tl.tensor,
    every: tl.tensor,
    least: tl.tensor,
    most: tl.tensor,
    LARGEST: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """Samples one row, stores its threshold, and zeroes its count of candidates."""
    row, draws = tl.program_id(0).to(tl.int64), tl.arange(0, SAMPLES)
    columns = draws.to(tl.int64) * every + _draw(draws + 1, every)
    start = row_starts(x, layout, row)
    pairs = load_pairs(start, stride, columns, columns < n, LARGEST, thresholds.dtype.element_ty)
    tl.store(thresholds + row, _bisect(pairs, least, most))
    tl.store(lengths + row, 0)


@triton.jit(do_not_specialize=["room", "blocks"])
def collect_kernel(
    x: tl.tensor,
    layout: tl.tuple,
    stride: tl.tensor,
    n: tl.tensor,
    thresholds: tl.tensor,
    lengths: tl.tensor,
    candidates: tl.tensor,
    room: tl.tensor,
    blocks: tl.tensor,
    LARGEST: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Appends the pairs that reach the threshold, in one block of a row, to that row's candidates."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
    row, first = (tl.program_id(0) // blocks).to(tl.int64), (tl.program_id(0) % blocks).to(tl.int64) * BLOCK
    start, within = row_starts(x, layout, row) + first * stride, tl.arange(0, BLOCK)
    is_column = within < tl.minimum(n - first, BLOCK).to(tl.int32)
    PAIR: tl.constexpr = candidates.dtype.element_ty
    found = tl.load(start + within.to(tl.int64) * stride, is_column)
    is_taken = is_column & (pair_of(found, first + within, LARGEST, PAIR) >= tl.load(thresholds + row))

    # Few pairs reach the threshold, so each thread marks its own in a bit mask, and reloads them one by one.
    THREADS: tl.constexpr = max(BLOCK // 32, 32)
    bit = within // (THREADS * VECTOR) * VECTOR + within % VECTOR
    bits = tl.reshape(tl.where(is_taken, 1 << bit, 0), (BLOCK // (THREADS * VECTOR), THREADS, VECTOR))
    bits = tl.sum(tl.sum(bits, 2), 0)
    counts = count_bits(bits)
    total = tl.sum(counts)
    if total > 0:
        length = tl.atomic_add(lengths + row, total.to(tl.int64), sem="relaxed")
        if length + total <= room:  # Otherwise the row is redone.
            places = candidates + (row * room + length) + (tl.cumsum(counts, 0) - counts)
            for _ in range(tl.max(counts)):
                at = lowest_bit(bits)
                taken = (at // VECTOR * THREADS + tl.arange(0, THREADS)) * VECTOR + at % VECTOR
                value = tl.load(start + taken.to(tl.int64) * stride, bits != 0)
                tl.store(places, pair_of(value, first + taken, LARGEST, PAIR), bits != 0)
                bits, places = bits & (bits - 1), places + 1


@triton.jit(do_not_specialize=["n", "room", "k"])
def repair_kernel(
    x: tl.tensor,
    layout: tl.tuple,
    stride: tl.tensor,
    n: tl.tensor,
    lengths: tl.tensor,
    candidates: tl.tensor,
    room: tl.tensor,
    k: tl.tensor,
    LARGEST: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Collects a row's candidates again, by bisection over all its values, if it got too few or too many."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + row)
    if (length >= k) & (length <= room):
        return
    start, within = row_starts(x, layout, row), tl.arange(0, BLOCK).to(tl.int64)
    PAIR: tl.constexpr = candidates.dtype.element_ty
    low, high = tl.full((), empty_of(PAIR) + 1, PAIR), tl.full((), -(empty_of(PAIR) + 1), PAIR)
    length = n.to(tl.int64)
    while length > room:
        middle, counts = midpoint(low, high), tl.zeros((BLOCK,), tl.int32)
        for first in range(0, n.to(tl.int64), BLOCK):
            pairs = load_pairs(start, stride, first + within, first + within < n, LARGEST, PAIR)
            counts += (pairs >= middle).to(tl.int32)
        count = tl.sum(counts.to(tl.int64))
        low, high = tl.where(count >= k, middle, low), tl.where(count >= k, high, middle - 1)
        length = tl.where(count >= k, count, length)
    tl.store(lengths + row, length)

    length = tl.zeros((), tl.int64)
    for first in range(0, n.to(tl.int64), BLOCK):
        pairs = load_pairs(start, stride, first + within, first + within < n, LARGEST, PAIR)
        places = length - 1 + tl.cumsum((pairs >= low).to(tl.int32), 0)
        tl.store(candidates + row * room + places, pairs, pairs >= low)
        length += tl.sum((pairs >= low).to(tl.int32))


@triton.jit
def _draw(counter: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Hashes a counter to numbers below `size`, so that no period in the data lines up with the sample."""
    bits = counter.to(tl.uint32) * 0x2C1B3C6D
    bits = (bits ^ (bits >> 15)) * 0x297A2D39
    bits = (bits ^ (bits >> 13)) * 0x5BD1E995
    return (bits.to(tl.int64) * size) >> 32


@triton.jit
def _bisect(pairs: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """A threshold that from `least` to `most` of the pairs reach. More may, if it is their padding."""
    low, high, reaching = tl.min(pairs), tl.max(pairs), pairs.shape[0]
    # Most integers between two floats of opposite signs stand for tiny ones. So the first guess is at most
    # 1/128 of all integers below the best pair, which is a factor of 16 in float32.
    middle = high - tl.minimum(high - midpoint(low, high), 1 << (pairs.dtype.primitive_bitwidth - 7))
    while (reaching > most) & (low < high):
        count = tl.sum((pairs >= middle).to(tl.int32))
        if count >= least:
            low, reaching = middle, count
        else:
            high = middle - 1
        middle = midpoint(low, high)
    return low


@triton.jit
def midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The mean of two integers, rounded up and computed without overflow."""
    return (low | high) - ((low ^ high) >> 1)


@triton.jit
def count_bits(bits: tl.tensor) -> tl.tensor:
    """Counts the set bits of an int32. LLVM recognises this idiom, and makes one instruction of it."""
    bits = bits.to(tl.uint32)
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return ((((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def lowest_bit(bits: tl.tensor) -> tl.tensor:
    """The position of an int32's lowest set bit, which is that bit's exponent as a float."""
    return (((bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23) + 1) & 31
