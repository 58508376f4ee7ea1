"""A rough model of a product's time with each size of tile. It only chooses which are worth a trial."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from veritune.kernels.sizes import cdiv, ceil_pow2

# In a multiprocessor's cycle: multiplies by tiles of 64 rows or more, by lower ones, and elements loaded.
_FAST_MULTIPLIES, _SLOW_MULTIPLIES, _LOADS = 2048, 1200, 36
_SECOND_LAUNCH_CYCLES = 5000
# The accumulator of eight warps, at 160 registers a thread.
_MAX_AREA = 128 * 320


class Sizes(NamedTuple):
    batch: int
    m: int
    n: int
    k: int


class Tiling(NamedTuple):
    cycles: float
    rows: int
    columns: int
    split: int
    tiles: int


def ranked(
    sizes: Sizes,
    multiprocessors: int,
    heights: Iterable[int],
    widths: Iterable[int],
    splits: Iterable[int] = (1,),
) -> list[Tiling]:
    """Tilings no larger than the result needs: the fastest first, and of equals the largest and widest."""
    found = [
        _tiling(sizes, multiprocessors, rows, columns, split)
        for rows, columns, split in itertools.product(
            _up_to(heights, sizes.m), _up_to(widths, sizes.n), splits
        )
        if rows * columns <= _MAX_AREA and (split == 1 or 64 * split <= ceil_pow2(sizes.k))
    ]
    return sorted(found, key=lambda tiling: (tiling.cycles, -tiling.rows * tiling.columns, -tiling.columns))


def _up_to(blocks: Iterable[int], size: int) -> list[int]:
    smallest, *others = blocks
    return [smallest, *(block for block in others if block <= ceil_pow2(size))]


def _tiling(sizes: Sizes, multiprocessors: int, rows: int, columns: int, split: int) -> Tiling:
    tiles = sizes.batch * cdiv(sizes.m, rows) * cdiv(sizes.n, columns)
    step = max(
        rows * columns / (_FAST_MULTIPLIES if rows >= 64 else _SLOW_MULTIPLIES), (rows + columns) / _LOADS
    )
    cycles = cdiv(tiles * split, multiprocessors) * step * cdiv(sizes.k, split)
    if split > 1:  # Each float32 sum is written and read again.
        cycles += _SECOND_LAUNCH_CYCLES + 16 * tiles * split * rows * columns / (_LOADS * multiprocessors)
    return Tiling(cycles, rows, columns, split, tiles)
