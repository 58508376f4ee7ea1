"""The space of matmul: the configs that are tried on a shape, and the default.

A rough model of the time (`ranked`) picks the few tile sizes that are worth a trial. The space depends on the
exact sizes, because they decide how well the tiles fill the GPU. There is no `where`: a launch adapts its
config, so a winner runs on every shape of its bucket.

algorithm         `plain`: a program computes one tile. `split_k`: SPLIT programs share a tile's K, and a
                  second launch adds their sums in a fixed order. `persistent`, from sm_90: programs loop over
                  tiles. Where tensor descriptors or tensor cores cannot be used, it runs the plain kernel.
                  `library`: torch's own product, or the default config on large unaligned operands.
BLOCK_M, BLOCK_N  A tile's rows and columns, which are powers of two. For `persistent`, BLOCK_N may be a sum
                  of two, such as 288, so that the tiles fill the GPU in fewer waves.
BLOCK_K           The step along K. float32 takes half of it.
PER_SM            For `persistent`: the programs on each SM, or 0 for one program a tile. With 1, the tiles of
                  a last wave that is at most half full are cut in two or four, and each cut is a binary.
REPACK            Whether to copy an operand whose rows are not a multiple of 32 bytes apart.
num_stages        The depth of the pipeline that loads tiles. A launch cuts it to fit shared memory.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import veritune as vt
from veritune.kernels.common.arguments import Shape
from veritune.kernels.common.launch import MOST_SHARED_MEMORY, cdiv, ceil_pow2, clamp

Grid = dict[str, list[Any]]

_BLOCKS, _SPLITS = vt.pow2(16, 256), vt.pow2(2, 256)
# Tile sizes for `persistent`. An uneven width is a sum of two powers of two.
_DESCRIBED_HEIGHTS, _DESCRIBED_WIDTHS = vt.pow2(64, 256), vt.pow2(32, 256)
_UNEVEN_WIDTHS = [96, 144, 160, 192, 288, 320]
_TILINGS_EACH = 4  # How many tilings each algorithm tries.
_MULTIPROCESSORS = 132  # As on an H100. It is assumed where the GPU is not known.
# From this many multiplies on, descriptors save more on the GPU than they cost on the host.
_LARGE = 1 << 32

# What a multiprocessor does in a cycle: multiplies in tiles of 64 rows or more, in smaller tiles, and loads.
_FAST_MULTIPLIES, _SLOW_MULTIPLIES, _LOADS = 2048, 1200, 36
_SECOND_LAUNCH_CYCLES = 5000
# The largest tile that is ranked: its accumulator takes 160 registers in each thread of eight warps.
_MAX_AREA = 128 * 320
# Rows that straddle sectors make loads dearer than the model has them. This tile loads the least for each
# multiply, of those that fit the registers of a program that does not loop.
_LEAST_LOADS = 256, 192


class Sizes(NamedTuple):
    """The sizes of a batch of products, each at least 1."""

    batch: int
    m: int
    n: int
    k: int


class Tiling(NamedTuple):
    """A tile size and a split of k, with the time that the model predicts and the number of tiles."""

    cycles: float
    rows: int
    columns: int
    split: int
    tiles: int


def configs(shape: Shape, device: Any) -> list[Grid]:
    sizes, count = _sizes(shape), device.sm_count if device.is_gpu else _MULTIPROCESSORS
    plain = ranked(sizes, count, _BLOCKS, _BLOCKS)[:_TILINGS_EACH]
    split = ranked(sizes, count, _BLOCKS, _BLOCKS, _SPLITS)[:_TILINGS_EACH]
    # The best split is tried whatever the model says, and others where they could win.
    hopeful = [t for t in split[1:] if t.cycles < 1.2 * plain[0].cycles and t.tiles < count]
    tilings = {"plain": plain, "split_k": split[:1] + hopeful}

    may_straddle = math.prod(sizes) >= _LARGE and 8 in (sizes.m % 16, sizes.n % 16, sizes.k % 16)
    generation = device.arch.removeprefix("sm_")
    if not device.is_gpu or (generation.isdigit() and int(generation) >= 90):
        even = ranked(sizes, count, _DESCRIBED_HEIGHTS, _DESCRIBED_WIDTHS)[:_TILINGS_EACH]
        uneven = ranked(sizes, count, _DESCRIBED_HEIGHTS, _UNEVEN_WIDTHS)[:_TILINGS_EACH]
        tilings["persistent"] = even + [t for t in uneven if t.cycles < 0.95 * even[0].cycles]
        if may_straddle and (large := _tiling(sizes, count, *_LEAST_LOADS, 1)).cycles < 1.1 * even[0].cycles:
            tilings["persistent"].append(large)
        if math.prod(sizes) >= _LARGE:
            del plain[2:]
    memory = min(device.shared_memory, MOST_SHARED_MEMORY)
    grids = [
        grid | ({"REPACK": [False, True]} if may_straddle else {})
        for algorithm, found in tilings.items()
        for tiling in found
        for grid in _grids(algorithm, tiling, sizes.k, count, memory)
    ]
    return [*grids, {"algorithm": ["library"]}]


def default(shape: Shape) -> dict[str, Any]:
    sizes = Sizes(*map(ceil_pow2, _sizes(shape)))  # One config for a bucket, and so few compiles.
    return dict(_default_at(sizes))


@functools.lru_cache(maxsize=1024)  # A launch of `library` may ask.
def _default_at(sizes: Sizes) -> dict[str, Any]:
    _, rows, columns, split, tiles = ranked(sizes, _MULTIPROCESSORS, _BLOCKS, _BLOCKS, [1, *_SPLITS])[0]
    length = max(sizes.k // split, 32)
    if split == 1 and rows >= 64 and columns >= 64 and math.prod(sizes) >= _LARGE and length >= 64:
        per_sm = int(tiles > _MULTIPROCESSORS)
        if per_sm and length <= 512 and min(rows, columns) >= 128:
            # Short products are mostly stores. Of two programs, one multiplies while the other stores.
            rows, columns, per_sm = 128, 128, 2
        stages = 3 if per_sm == 2 else min(8, 1536 // (rows + columns))
        config = {"algorithm": "persistent", "BLOCK_K": 64, "num_stages": stages, "PER_SM": per_sm}
    else:
        block_k = min(length, clamp(ceil_pow2(16384 // (rows + columns)), 64, 256))
        config = {"algorithm": "plain", "BLOCK_K": block_k, "num_stages": min(4, length // block_k + 1)}
        if split > 1:
            config |= {"algorithm": "split_k", "SPLIT": split}
    return config | {"BLOCK_M": rows, "BLOCK_N": columns, "num_warps": _warps(rows, columns)[0]}


def _sizes(shape: Shape) -> Sizes:
    return Sizes(*(max(shape[name], 1) for name in ("batch", "M", "N", "K")))


def _grids(algorithm: str, tiling: Tiling, k: int, multiprocessors: int, memory: int) -> Iterator[Grid]:
    """The configs for one tiling: each useful BLOCK_K and PER_SM, with the stages that fit shared memory."""
    _, rows, columns, split, tiles = tiling
    residents = [0]
    if algorithm == "persistent":
        residents += [n for n in (1, 2) if tiles > n * multiprocessors and n * rows * columns <= 128 * 320]
    length = max(ceil_pow2(k) // split, 32)
    for block_k, per_sm in itertools.product(_depths(rows + columns, length, memory), residents):
        # A looping program loads its next tile while a strip of the last result is still in shared memory.
        free = memory // max(per_sm, 1) - 1024 - bool(per_sm) * 2 * rows * min(columns, 64)
        deepest = min(free // (2 * (rows + columns) * block_k), 6 if per_sm else length // block_k + 1)
        stages = [n for n in (3, 4, 5, 6, 8) if n <= deepest][-4:] or [2] * (deepest == 2 and not per_sm)
        if stages:
            grid: Grid = {
                "algorithm": [algorithm],
                "BLOCK_M": [rows],
                "BLOCK_N": [columns],
                "BLOCK_K": [block_k],
            }
            grid |= {"num_warps": _warps(rows, columns), "num_stages": stages}
            yield (
                grid
                | {"plain": {}, "split_k": {"SPLIT": [split]}, "persistent": {"PER_SM": [per_sm]}}[algorithm]
            )


def _depths(perimeter: int, length: int, memory: int) -> list[int]:
    """The two largest values of BLOCK_K for which three stages fit in shared memory."""
    fitting = [depth for depth in vt.pow2(32, 256) if depth <= length and 6 * perimeter * depth < memory]
    return fitting[-2:] or [32]


def _warps(rows: int, columns: int) -> list[int]:
    """Warp counts at which a thread's part of the accumulator fits its registers, and is not too small."""
    area = rows * columns
    if area > 128 * 160:
        return [8]
    return [2, 4] if area < 2048 else [4, 8] if area > 8192 and rows > 64 else [4]


def ranked(
    sizes: Sizes,
    multiprocessors: int,
    heights: Iterable[int],
    widths: Iterable[int],
    splits: Iterable[int] = (1,),
) -> list[Tiling]:
    """The tilings no larger than the result needs, fastest first. Ties go to the largest and widest."""
    found = [
        _tiling(sizes, multiprocessors, rows, columns, split)
        for rows, columns, split in itertools.product(
            _up_to(heights, sizes.m), _up_to(widths, sizes.n), splits
        )
        if rows * columns <= _MAX_AREA and (split == 1 or 64 * split <= ceil_pow2(sizes.k))
    ]
    return sorted(found, key=lambda tiling: (tiling.cycles, -tiling.rows * tiling.columns, -tiling.columns))


def _tiling(sizes: Sizes, multiprocessors: int, rows: int, columns: int, split: int) -> Tiling:
    """Models the time as waves of tiles, each limited by its multiplies or by its loads."""
    tiles = sizes.batch * cdiv(sizes.m, rows) * cdiv(sizes.n, columns)
    step = max(
        rows * columns / (_FAST_MULTIPLIES if rows >= 64 else _SLOW_MULTIPLIES), (rows + columns) / _LOADS
    )
    cycles = cdiv(tiles * split, multiprocessors) * step * cdiv(sizes.k, split)
    if split > 1:  # Each float32 sum is written and read again.
        cycles += _SECOND_LAUNCH_CYCLES + 16 * tiles * split * rows * columns / (_LOADS * multiprocessors)
    return Tiling(cycles, rows, columns, split, tiles)


def _up_to(blocks: Iterable[int], size: int) -> list[int]:
    smallest, *others = blocks
    return [smallest, *(block for block in others if block <= ceil_pow2(size))]
