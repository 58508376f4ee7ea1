"""Device code: finding the few scores of a tile that reach their query's threshold.

NVIDIA's tensor cores leave a query's scores with four threads: two of every eight columns with each, which is
called a share here. Shares are numbered as those threads hold them, so that a thread works on its own
registers and nothing moves between warps. Any other layout gives the same results, more slowly.
"""

import triton
import triton.language as tl

from veritune.kernels.selection.bitonic import log2
from veritune.kernels.selection.bits import lowest_bit


@triton.jit
def by_thread(numbers: tl.tensor, ROWS: tl.constexpr, WARPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Which of its row's four each share is, and that row."""
    TALL: tl.constexpr = min(ROWS, 16 * WARPS)
    row = numbers // 4
    within = row % TALL
    return numbers % 4, row - within + within % (TALL // 2) // 8 * 16 + within // (TALL // 2) * 8 + row % 8


@triton.jit
def _shares(tile: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    TALL: tl.constexpr = min(ROWS, 16 * WARPS)
    apart = tl.reshape(tile, (ROWS // TALL, TALL // 16, 2, 8, COLUMNS // 8, 4, 2))
    return tl.reshape(tl.permute(apart, (0, 2, 1, 3, 5, 4, 6)), (4 * ROWS, COLUMNS // 4))


@triton.jit
def hit_bits(
    scores: tl.tensor, threshold: tl.tensor, share: tl.tensor, columns: tl.tensor, WARPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scores by share, and for each share a bit for every hit among the tile's first `columns`."""
    is_below = _shares(scores < threshold[:, None], WARPS)  # NaN is not, and so it is a hit.
    bits = tl.sum(tl.where(is_below, 0, 1 << tl.arange(0, is_below.shape[1])[None, :]), 1)
    real = columns // 8 * 2 + tl.minimum(tl.maximum(columns % 8 - 2 * share, 0), 2)
    return _shares(scores, WARPS), tl.where(real < 32, bits & ((1 << (real & 31)) - 1), bits)


@triton.jit
def prefix_sums(hits: tl.tensor, share: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The hits of a row's earlier shares, and of all four. Each count has a byte of one integer."""
    packed = tl.reshape(hits << (8 * share), (hits.shape[0] // 4, 4))
    packed = tl.reshape(tl.broadcast_to(tl.sum(packed, 1, keep_dims=True), packed.shape), hits.shape)
    return ((packed * 0x01010100) >> (8 * share)) & 0xFF, ((packed * 0x01010101) >> 24) & 0xFF


@triton.jit
def lowest_hit(shares: tl.tensor, bits: tl.tensor, share: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The score of each share's lowest bit, and its column. A tree picks it: registers have no index."""
    at = lowest_bit(bits)
    for level in tl.static_range(log2(shares.shape[1])):
        even, odd = tl.split(tl.reshape(shares, (shares.shape[0], shares.shape[1] // 2, 2)))
        shares = tl.where((at & (1 << level) != 0)[:, None], odd, even)
    return tl.reshape(shares, at.shape), (at >> 1) * 8 + share * 2 + (at & 1)
