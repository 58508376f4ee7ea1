"""The configs to try on a layer: those of the engines' own scripts, without the ones that cannot win."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from veritune.tuner.engines.layers import FP8, INT4_WEIGHTS, Layer

Grids = list[dict[str, Sequence[Any]]]

_ROWS, _COLUMNS, _DEPTHS = (16, 32, 64, 128, 256), (32, 64, 128, 256), (64, 128, 256)
_GROUPS = (1, 16, 32, 64)
_SUMS_IN_A_WARP = 32 * 128  # More would not fit in its registers, and such configs compile slowest.


class Gpu(Protocol):
    """The device that a kernel's `space` is given."""

    arch: str
    shared_memory: int


def has_tma(device: Gpu) -> bool:
    return device.arch.startswith("sm_") and int(device.arch.removeprefix("sm_")) >= 90


def tile_grids(layer: Layer, device: Gpu, rows: Sequence[int] = ()) -> Grids:
    """A grid for each tile that fits the device. `rows` has BLOCK_SIZE_M, if that is settled."""
    grids: Grids = []
    for m, n, k in itertools.product(rows or _rows(layer), _COLUMNS, _depths(layer)):
        warps = [count for count in (4, 8) if m * n <= count * _SUMS_IN_A_WARP]
        stages = [count for count in (2, 3, 4, 5) if _fits(layer, device, m, n, k, count)]
        if warps and stages:
            tile = {"BLOCK_SIZE_M": [m], "BLOCK_SIZE_N": [n], "BLOCK_SIZE_K": [k]}
            grids.append(
                {**tile, "GROUP_SIZE_M": _groups(layer, m), "num_warps": warps, "num_stages": stages}
            )
    return grids


def extended(grids: Grids, **axes: Sequence[Any]) -> Grids:
    return [{**grid, **axes} for grid in grids]


def _rows(layer: Layer) -> Iterator[int]:
    """Tiles within four times the mean rows of an expert. Hopper's 8-bit instructions want 64 anyway."""
    mean = _mean_rows(layer)
    most = max(4 * mean, 64 if layer.quant else 16)
    swapped = (8,) if layer.E and layer.quant == FP8 else ()  # The engines then swap the operands on Hopper.
    return (rows for rows in (*swapped, *_ROWS) if min(mean / 4, 64) <= rows <= most)


def _groups(layer: Layer, rows: int) -> list[int]:
    """Up to the first that holds all the tiles which read the same weights, and so can share them in L2."""
    tiles = _mean_rows(layer) * (2 if layer.E else 1) / rows  # A busy expert has twice the mean.
    return [1, *(larger for size, larger in itertools.pairwise(_GROUPS) if size < tiles)]


def _mean_rows(layer: Layer) -> float:
    return layer.M * (layer.topk - layer.shared) / layer.routed_experts if layer.E else layer.M


def _depths(layer: Layer) -> Sequence[int]:
    if layer.block_n:  # A step reads one scale.
        return [layer.block_k]
    if layer.has_groups:  # That kernel reads whole tiles of weights, even past the end of a row.
        return [k for k in (16, 32, *_DEPTHS) if layer.N % k == layer.K % k == 0][-3:]
    return _DEPTHS


def _fits(layer: Layer, device: Gpu, m: int, n: int, k: int, stages: int) -> bool:
    token_bytes = 1 if layer.quantises_tokens else 2
    weight_bytes = 0.5 if layer.quant == INT4_WEIGHTS else 1 if layer.quant else 2
    buffers = stages if device.arch == "sm_90" and m >= 64 else stages - 1  # wgmma keeps one more in use.
    return buffers * k * (m * token_bytes + n * weight_bytes) <= device.shared_memory
