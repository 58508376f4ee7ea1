"""The configs of matmul: which there are, which suit a shape, and which runs untuned."""

from collections.abc import Mapping
from typing import Any

import veritune as vt
from veritune.kernels.sizes import cdiv, ceil_pow2, clamp

# About one program for each multiprocessor of a large GPU.
_FULL_WAVE = 128
_MAX_SPLIT = 256
_MAX_SHARED_MEMORY = 226 * 1024

_TILES: dict[str, list[Any]] = {
    "BLOCK_M": vt.pow2(16, 256),
    "BLOCK_N": vt.pow2(16, 256),
    "BLOCK_K": vt.pow2(32, 256),
    "num_warps": [2, 4, 8],
    "num_stages": [2, 3, 4, 5, 6],
}
_PERSISTENT: dict[str, list[Any]] = {
    "algorithm": ["persistent"],
    "BLOCK_M": [64, 128, 256],
    "BLOCK_N": [32, 64, 96, 128, 144, 160, 192, 256, 288],
    "BLOCK_K": [32, 64, 128],
    "num_warps": [4, 8],
    "num_stages": [2, 3, 4, 5, 6],
    "PER_SM": [0, 1, 2],
    "STRIP": [128],
}


def space(shape: Mapping[str, Any], device: Any) -> list[dict[str, list[Any]]]:
    grids = [
        {"algorithm": ["plain"], **_TILES},
        {"algorithm": ["split_k"], **_TILES, "SPLIT": vt.pow2(2, _MAX_SPLIT)},
    ]
    generation = device.arch.removeprefix("sm_")
    has_descriptors = device.arch == "interpreter" or (generation.isdigit() and int(generation) >= 90)
    return [*grids, _PERSISTENT] if has_descriptors else grids


def _tops(shape: Mapping[str, Any]) -> tuple[int, int, int, int]:
    """The sizes at the top of a shape's bucket, and no less than the smallest tile."""
    m, n, k = (ceil_pow2(shape[name]) for name in "MNK")
    return ceil_pow2(shape["batch"]), max(m, 16), max(n, 16), max(k, 32)


def applies(config: Mapping[str, Any], shape: Mapping[str, Any]) -> bool:
    batch, m, n, k = _tops(shape)
    block_m, block_n, block_k = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"]
    warps, stages, split = config["num_warps"], config["num_stages"], config.get("SPLIT", 1)
    is_persistent, per_sm = config["algorithm"] == "persistent", config.get("PER_SM", 0)
    if block_m > max(m, 64 * is_persistent) or block_n > max(n, 32 * is_persistent) or block_k * split > k:
        return False
    area = block_m * block_n
    if warps not in _warps(area):
        return False

    # Enough programs to fill the GPU if the shape allows it, and no smaller tiles than that takes.
    tiles = batch * cdiv(m, block_m) * cdiv(n, block_n)
    programs, trips = tiles * split, k // (block_k * split)
    if programs < _FULL_WAVE // 2 and (area > 2048 or (trips > 8 and split < _MAX_SPLIT)):
        return False
    if programs > 4 * _FULL_WAVE and (split > 1 or area < min(m, 64) * min(n, 128)):
        return False
    if split > 1 and (trips < 2 or tiles > _FULL_WAVE):
        return False
    if min(block_m, block_n) < min(m, n, 64) and (tiles > 2 * _FULL_WAVE or area > 4096):
        return False
    if per_sm and tiles <= per_sm * _FULL_WAVE:
        return False

    # A pipeline holds enough to hide the wait for memory, and no more than the loop can use.
    stage_bytes = 2 * (block_m + block_n) * block_k
    free = _MAX_SHARED_MEMORY // max(per_sm, 1) - bool(per_sm) * 2 * block_m * min(block_n, 128)
    if stages * stage_bytes > free or (stages > trips + 1 and not per_sm) or stages < min(3, trips):
        return False
    return bool(stage_bytes >= 12 * 1024 or block_k * split * 2 >= k)


def _warps(area: int) -> tuple[int, ...]:
    """The warps that leave each thread a share of the accumulator that fits its registers and is worth it."""
    return (
        (2, 4)
        if area < 2048
        else (4,)
        if area <= 8192
        else (4, 8)
        if area <= 16384
        else (8,) * (area <= 36864)
    )


def default(shape: Mapping[str, Any]) -> dict[str, Any]:
    batch, m, n, k = _tops(shape)
    for height, width in ((128, 256), (128, 128), (64, 128), (64, 64), (64, 32)):
        block_m, block_n = min(height, m), min(width, n)
        tiles = batch * (m // block_m) * (n // block_n)
        if tiles >= _FULL_WAVE:
            break
    block_k = min(k, clamp(ceil_pow2(16384 // (block_m + block_n)), 64, 256))
    config = {
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "BLOCK_K": block_k,
        "num_warps": _warps(block_m * block_n)[-1],
        "num_stages": min(4, k // block_k + 1),
    }
    split = min(_FULL_WAVE // tiles, k // (4 * block_k))
    if split < 4:
        return {"algorithm": "plain", **config}
    return {"algorithm": "split_k", **config, "SPLIT": split}
