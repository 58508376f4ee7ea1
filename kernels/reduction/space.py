"""The configs of reduce: which there are, which suit a shape, and which runs untuned."""

from collections.abc import Mapping
from typing import Any

import veritune as vt
from veritune.kernels.sizes import ceil_pow2, clamp

_MAX_TILE = 8192
_MAX_BLOCK_OUT = 1024
_MAX_SPLIT = 1024
# From about one program for each multiprocessor of a large GPU, to so many that more cannot help.
_FEW_PROGRAMS = 128
_MANY_PROGRAMS = 4096

_BLOCKS: dict[str, list[Any]] = {
    "BLOCK_OUT": vt.pow2(1, _MAX_BLOCK_OUT),
    "BLOCK_N": vt.pow2(1, _MAX_TILE),
    "num_warps": [2, 4, 8],
    "num_stages": [1, 3],
}
SPACE: list[dict[str, list[Any]]] = [
    {"strategy": ["block"], **_BLOCKS},
    {"strategy": ["two_pass", "atomic"], **_BLOCKS, "SPLIT": vt.pow2(2, _MAX_SPLIT)},
]


def _tops(shape: Mapping[str, Any]) -> tuple[int, int, int]:
    """The number of results, n and inner at the top of a shape's bucket."""
    inner = ceil_pow2(shape["inner"])
    return ceil_pow2(shape["outer"]) * inner, ceil_pow2(shape["n"]), inner


def applies(config: Mapping[str, Any], shape: Mapping[str, Any]) -> bool:
    block_out, block_n, split = config["BLOCK_OUT"], config["BLOCK_N"], config.get("SPLIT", 1)
    tile, threads = block_out * block_n, 32 * config["num_warps"]
    if tile > min(_MAX_TILE, 64 * threads) or (tile < 8 * threads and config["num_warps"] > 2):
        return False
    count, n, inner = _tops(shape)
    if block_out > count or block_n * split > n:
        return False
    # A block reads long runs of memory, and is not much smaller than the problem allows.
    narrowest = min(inner, 32)
    if block_out < narrowest or (inner == 1 and block_n < min(n // split, 128)):
        return False
    if tile < min(2048, min(count, _MAX_BLOCK_OUT) * n // 4):
        return False

    programs, trips = count // block_out * split, n // (block_n * split)
    if config["num_stages"] > 1 and trips < 4:
        return False
    if split > 1:
        return bool(programs <= _MANY_PROGRAMS and (programs >= 2 * _FEW_PROGRAMS or trips == 1))
    # A long loop in a few programs leaves the GPU idle. Only its best blocks are worth a compile.
    return bool(programs >= _FEW_PROGRAMS or trips <= 16 or (block_out, tile) == (narrowest, _MAX_TILE))


def default(shape: Mapping[str, Any]) -> dict[str, Any]:
    count, n, inner = _tops(shape)
    block_n = min(n, 4096 // min(inner, 64))
    block_out = min(count, 4096 // block_n, _MAX_BLOCK_OUT)
    warps = clamp(block_out * block_n // 1024, 2, 4)
    config = {"BLOCK_OUT": block_out, "BLOCK_N": block_n, "num_warps": warps, "num_stages": 1}
    programs, trips = count // block_out, n // block_n
    if programs >= 4 * _FEW_PROGRAMS or trips <= 8:
        return {"strategy": "block", **config}
    # Not atomics: an untuned call gives the same bits every time.
    return {"strategy": "two_pass", **config, "SPLIT": min(trips, _MAX_SPLIT // programs)}
