"""The ways to share a reduction among programs. Each fills `out` from an x that is not empty."""

from collections.abc import Callable

import torch
import triton

import veritune as vt
from veritune.kernels.arguments import Config
from veritune.kernels.gpus import can_launch_early, early_launch
from veritune.kernels.reduction.axes import Walk
from veritune.kernels.reduction.device import merge_kernel, reduce_kernel, unpack_kernel
from veritune.kernels.reduction.plan import VECTOR_BYTES, Plan, Tiling, plan
from veritune.kernels.sizes import cdiv, grid_size

# The state of no elements, as atomics.py packs it. For the three maxima, any word below every state does.
_EMPTY_WORDS = {
    "sum": (0.0, torch.float32),
    "mean": (0.0, torch.float32),
    "prod": (0x3F800000, torch.int32),
    "amax": (-(2**31), torch.int32),
    "amin": (-(2**31), torch.int32),
    "argmax": (-(2**63), torch.int64),
    "logsumexp": (0xFF7FFFFF00000000 - 2**64, torch.int64),
}
# Tiles of the second launch, as (rows, results). There are few, so that configs share their compiles.
_MERGE_TILES = ((8, 128), (32, 32), (128, 16), (512, 4), (2048, 1))
_COUNTERS = 4096
_counters: dict[tuple[int, int], torch.Tensor] = {}


def _within_block(x: torch.Tensor, out: torch.Tensor, walk: Walk, op: str, config: Config) -> None:
    x, how = _prepare(x, walk, config, split=1)
    launch = reduce_kernel[how.grid]
    launch(x, out, None, None, None, op, "block", False, *how.arguments, num_warps=config["num_warps"])


def _by_atomics(x: torch.Tensor, out: torch.Tensor, walk: Walk, op: str, config: Config) -> None:
    if op == "argmax" and walk.length > 2**32:
        raise vt.NotApplicable("An atomic word has room for 32 bits of argmax's index.")
    x, how = _prepare(x, walk, config, config["SPLIT"], may_fold=True)
    empty, dtype = _EMPTY_WORDS[op]
    words = (
        out.zero_()
        if op == "sum" and out.dtype is dtype
        else out.new_full((walk.results,), empty, dtype=dtype)
    )
    launch = reduce_kernel[how.grid]
    launch(x, None, words, None, None, op, "atomic", False, *how.arguments, num_warps=config["num_warps"])
    if words is not out:
        grid = (grid_size(cdiv(walk.results, 512)),)
        unpack_kernel[grid](out, words, walk.results, float(walk.length), OP=op, BLOCK=512)


def _by_second_launch(x: torch.Tensor, out: torch.Tensor, walk: Walk, op: str, config: Config) -> None:
    x, how = _prepare(x, walk, config, config["SPLIT"], may_fold=True)
    (values, extras), warps = _partial_states(x, walk, op, how), config["num_warps"]
    is_early = can_launch_early(x.device)
    launch = reduce_kernel[how.grid]
    launch(x, None, values, extras, None, op, "two_pass", is_early, *how.arguments, num_warps=warps)
    rows, block = next((tile for tile in _MERGE_TILES if tile[0] >= how.rows), _MERGE_TILES[-1])
    merge_kernel[(grid_size(cdiv(walk.results, block)),)](
        out,
        values,
        extras,
        how.rows,
        walk.results,
        float(walk.length),
        OP=op,
        WIDE=how.arguments.WIDE,
        ROWS=rows,
        BLOCK=block,
        **early_launch(is_early),
    )


def _by_last_block(x: torch.Tensor, out: torch.Tensor, walk: Walk, op: str, config: Config) -> None:
    x, how = _prepare(x, walk, config, config["SPLIT"])
    (values, extras), warps = _partial_states(x, walk, op, how), config["num_warps"]
    arrivals = _zeroed_counters(x, how.grid[0])
    launch = reduce_kernel[how.grid]
    launch(x, out, values, extras, arrivals, op, "last_block", False, *how.arguments, num_warps=warps)


STRATEGIES: dict[str, Callable[[torch.Tensor, torch.Tensor, Walk, str, Config], None]] = {
    "block": _within_block,
    "atomic": _by_atomics,
    "two_pass": _by_second_launch,
    "last_block": _by_last_block,
}


def _prepare(
    x: torch.Tensor, walk: Walk, config: Config, split: int, may_fold: bool = False
) -> tuple[torch.Tensor, Plan]:
    """A plan, and the pointer that it reads from: x, moved back to a 16-byte boundary."""
    tiling = Tiling(
        config["BLOCK_OUT"],
        config["BLOCK_N"],
        split,
        config.get("UNROLL", 1),
        config["num_stages"],
        config["num_warps"],
    )
    skew = x.data_ptr() % VECTOR_BYTES // x.itemsize
    how = plan(walk, tiling, x.itemsize, None if skew and skew > x.storage_offset() else skew, may_fold)
    return x.as_strided((1,), (1,), x.storage_offset() - skew) if how.arguments.skew else x, how


def _partial_states(
    x: torch.Tensor, walk: Walk, op: str, how: Plan
) -> tuple[torch.Tensor, torch.Tensor | None]:
    values = x.new_empty(how.rows * walk.results, dtype=torch.float32)
    if op == "argmax":
        return values, torch.empty_like(values, dtype=torch.int64 if how.arguments.WIDE else torch.int32)
    return values, torch.empty_like(values) if op == "logsumexp" else None


def _zeroed_counters(x: torch.Tensor, size: int) -> torch.Tensor:
    """A launch leaves its counters at zero, so a stream keeps one set, and never has to clear it."""
    # A graph may be replayed on any stream, beside other launches, so it gets counters of its own.
    if not x.is_cuda or size > _COUNTERS or torch.cuda.is_current_stream_capturing():
        return x.new_zeros(size, dtype=torch.int32)
    key = x.get_device(), triton.runtime.driver.active.get_current_stream(x.get_device())
    if key not in _counters:
        _counters[key] = x.new_zeros(_COUNTERS, dtype=torch.int32)
    return _counters[key]
