"""The space of reduce: its configs, which of them suit a shape, and the default.

strategy    `block`: one program reduces all the elements of its results. `two_pass`: several programs write
            partial results, and a second launch combines them. `last_block`: the last program to finish
            combines them, with 16 KB of counters for each stream. `atomic`: the programs update one word for
            each result, so the last bits can change between runs.
BLOCK_OUT   The results in a program.
BLOCK_N     The elements of each result in a tile.
UNROLL      The tiles that are loaded at once; 1 if left out.
SPLIT       The partial results for each result, except under `block`.
num_stages  The depth of the pipeline that loads tiles.

A config is left out if its tile exceeds the shape's bucket, or if it makes too few or too many programs.
"""

import functools
from typing import Any

import torch

import veritune as vt
from veritune.kernels.common.arguments import Config, Shape
from veritune.kernels.common.launch import FULL_WAVE, ceil_pow2, clamp

_MAX_TILE = 8192
_MAX_BLOCK_OUT = 1024
_MAX_SPLIT = 2048
# Splitting into more programs than this gains nothing.
_MANY_PROGRAMS = 2048
# Up to this many elements, the time goes to launching and not to reading.
_SMALL = 2**22
# Up to this many elements, a config may leave threads with nothing to read.
_TINY = 2**12


def configs(shape: Shape, device: object) -> list[dict[str, list[Any]]]:
    """Grids that hold little more than `applies` admits. Filtering one full grid would take a second."""
    results, n, _ = _tops(shape)
    # `applies` rejects atomics too, but a finished search starts again only if the space itself changes.
    strategies = ["two_pass", "last_block"] + ["atomic"] * (not torch.are_deterministic_algorithms_enabled())
    grids: list[dict[str, list[Any]]] = []
    for block_out in vt.pow2(1, clamp(results, 64, _MAX_BLOCK_OUT)):
        least = 1 if results * n <= _TINY else max(256 // block_out, 1)
        blocks = {
            "BLOCK_OUT": [block_out],
            "BLOCK_N": vt.pow2(min(least, n), min(_MAX_TILE // block_out, n)),
            "UNROLL": [1, 2, 4, 8],
            "num_warps": [2, 4, 8],
            "num_stages": [1, 3],
        }
        grids.append({"strategy": ["block"], **blocks})
        if (most := min(n, _MAX_SPLIT, _MANY_PROGRAMS * block_out // results)) > 1:
            grids.append({"strategy": strategies, **blocks, "SPLIT": vt.pow2(2, most)})
    return grids


def applies(config: Config, shape: Shape) -> bool:
    if config["strategy"] == "atomic" and torch.are_deterministic_algorithms_enabled():
        return False
    results, n, inner = _tops(shape)
    is_useful = (
        _keeps_threads_busy(config, results * n)
        and _reads_long_runs(config, results, n, inner)
        and _fills_the_gpu(config, results, n, shape["op"])
    )
    return is_useful or config == _default(results, n, inner)


def _keeps_threads_busy(config: Config, size: int) -> bool:
    """Whether a thread has enough loads in flight, and few enough states to leave room for other programs."""
    unroll, warps = config.get("UNROLL", 1), config["num_warps"]
    states = config["BLOCK_OUT"] * config["BLOCK_N"] // (32 * warps)
    if states < 4:
        return bool(size <= _TINY and (unroll, warps) == (1, 2))
    if size <= _SMALL and unroll == 1 and states <= 32:
        return True
    if config["num_stages"] > 1:
        return bool(16 <= states * unroll <= 32)
    return bool(states <= 16 and 16 <= states * unroll <= 64)


def _reads_long_runs(config: Config, results: int, n: int, inner: int) -> bool:
    """Whether a tile fits the problem, and covers enough consecutive memory for its loads to coalesce."""
    block_out, block_n, strategy = config["BLOCK_OUT"], config["BLOCK_N"], config["strategy"]
    trip, share = block_n * config.get("UNROLL", 1), n // config.get("SPLIT", 1)
    if trip > share:
        return False
    if inner == 1:
        return bool(block_out <= results and block_n >= min(share, 4) and trip >= min(share, 512))
    # Two strategies read several narrow rows as one, so their blocks may be wider than the results.
    widest = max(results, 64) if strategy in ("two_pass", "atomic") else results
    narrowest = min(inner, 16) if strategy == "block" else min(widest, max(inner, 32), 64)
    return bool(narrowest <= block_out <= widest and min(block_out, inner) * trip >= min(inner * share, 128))


def _fills_the_gpu(config: Config, results: int, n: int, op: str) -> bool:
    """Whether there are enough programs for the GPU, and few enough that merging their states is cheap."""
    block_out, split, strategy = config["BLOCK_OUT"], config.get("SPLIT", 1), config["strategy"]
    programs = results * split // block_out
    trips = results * n // (max(programs, 1) * block_out * config["BLOCK_N"] * config.get("UNROLL", 1))
    if config["num_stages"] > 1 and trips < 4:
        return False
    if strategy == "block":
        return bool(programs >= FULL_WAVE or trips <= 16)
    # Limit the merging: last_block does it all in one program, and atomic retries every swap that fails.
    if strategy == "last_block" and (block_out > 128 or block_out * split > 2**14):
        return False
    if results * n > _SMALL and (
        config["num_warps"] == 2 or (strategy == "atomic" and config.get("UNROLL") != 4)
    ):
        return False
    if strategy == "atomic" and (config["num_warps"] > 4 or (op in ("prod", "logsumexp") and split > 128)):
        return False
    return bool(programs <= _MANY_PROGRAMS and (programs >= 2 * FULL_WAVE or trips == 1))


def default(shape: Shape) -> dict[str, Any]:
    return dict(_default(*_tops(shape)))


@functools.lru_cache(maxsize=256)
def _default(results: int, n: int, inner: int) -> dict[str, Any]:
    """A program reads up to 4096 elements an iteration. No atomics, so an untuned call is deterministic."""
    if inner == 1:
        return _default_along(results, n)
    # Wide blocks read the longest runs, but leave fewer programs or more to merge.
    is_wide = inner >= 1024 and (results * n >= 2**25 or results >= 2**19)
    # Where there are programs to spare, small ones lose the least time to combining their threads' states.
    tile = 512 if not is_wide and results >= 2**16 else 1024
    unroll = min(n, 4)
    block_n = min(n // unroll, 1 if is_wide else tile // clamp(inner, 32, 64))
    block_out, trips = tile // block_n, n // (block_n * unroll)
    split = min(n * min(results, block_out) // 8192, 4 * FULL_WAVE * block_out // results, _MAX_SPLIT)
    if split <= 1 or trips <= 4:
        block_out, split = min(block_out, results), 1
    # Few programs keep enough loads in flight only with a pipeline.
    is_pipelined = trips >= 4 * split and results * split < 8 * FULL_WAVE * block_out
    return _config("two_pass", split, block_out, block_n, unroll, 3 if is_pipelined else 1)


def _default_along(results: int, n: int) -> dict[str, Any]:
    """The default for a reduction along the innermost axis."""
    unroll = clamp(n // 4, 1, 8) if n <= 32 else 4  # A short row goes to one thread.
    block_n = min(n // unroll, 1024)
    block_out = min(4096 // (block_n * unroll), _MAX_BLOCK_OUT, results)
    trips = n // (block_n * unroll)
    split = 1 if trips <= 4 else min(trips // 2, 8 * FULL_WAVE * block_out // results)
    return _config("last_block", split, block_out, block_n, unroll, 1)


def _config(
    sharing: str, split: int, block_out: int, block_n: int, unroll: int, stages: int
) -> dict[str, Any]:
    warps = 4 if block_out * block_n * unroll > 2048 or block_out == _MAX_BLOCK_OUT else 2
    blocks = {"BLOCK_OUT": block_out, "BLOCK_N": block_n, "UNROLL": unroll}
    blocks |= {"num_warps": warps, "num_stages": stages}
    return {"strategy": sharing, **blocks, "SPLIT": split} if split > 1 else {"strategy": "block", **blocks}


def _tops(shape: Shape) -> tuple[int, int, int]:
    """The number of results, n and inner, with each size rounded up to a power of two."""
    inner = ceil_pow2(shape["inner"])
    return ceil_pow2(shape["outer"]) * inner, ceil_pow2(shape["n"]), inner
