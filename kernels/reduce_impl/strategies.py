"""The four strategies that share a reduction among programs, and the kernels that they launch.

Each strategy fills `out` from an x that is not empty. All launch `reduce_kernel`, and they differ in how they
merge the states of programs that share a result. ops.py says what a state is.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

import veritune as vt
from veritune.kernels.common.arguments import Config
from veritune.kernels.common.launch import can_launch_early, cdiv, early_launch, grid_size
from veritune.kernels.reduce_impl import atomics, ops, tiles
from veritune.kernels.reduce_impl.axes import Walk
from veritune.kernels.reduce_impl.tiles import VECTOR_BYTES, Plan, Tiling, plan

# Each op's empty state, as atomics.py packs it. amax, amin and argmax only need a word below every state.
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
    """Returns the tensor to pass, which is x moved back to a 16-byte boundary, and the plan that reads it."""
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
    """Allocates the values, and the extras if the op has them, of the states that are merged later."""
    values = x.new_empty(how.rows * walk.results, dtype=torch.float32)
    if op == "argmax":
        return values, torch.empty_like(values, dtype=torch.int64 if how.arguments.WIDE else torch.int32)
    return values, torch.empty_like(values) if op == "logsumexp" else None


def _zeroed_counters(x: torch.Tensor, size: int) -> torch.Tensor:
    """Arrival counters. A launch leaves them at zero, so each stream reuses one set without clearing it."""
    # A graph may be replayed on any stream, beside other launches, so it gets counters of its own.
    if not x.is_cuda or size > _COUNTERS or torch.cuda.is_current_stream_capturing():
        return x.new_zeros(size, dtype=torch.int32)
    key = x.get_device(), triton.runtime.driver.active.get_current_stream(x.get_device())
    if key not in _counters:
        _counters[key] = x.new_zeros(_COUNTERS, dtype=torch.int32)
    return _counters[key]


# Triton would compile again for each mix of sizes that 16 divides. VECTOR gives it the alignment instead.
@triton.jit(do_not_specialize=["results", "groups", "steps", "width", "last_width", "inner", "fold", "skew"])
def reduce_kernel(
    x: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    extras: tl.tensor,
    arrivals: tl.tensor,
    OP: tl.constexpr,
    STRATEGY: tl.constexpr,
    SIGNAL: tl.constexpr,
    kept: tl.tuple,
    reduced: tl.tuple,
    results: tl.tensor,
    length: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    width: tl.tensor,
    last_width: tl.tensor,
    inner: tl.tensor,
    fold: tl.tensor,
    skew: tl.tensor,
    VECTOR: tl.constexpr,
    ACROSS: tl.constexpr,
    SHIFTED: tl.constexpr,
    FOLDED: tl.constexpr,
    IN_ORDER: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
) -> None:
    """The grid is (blocks of results, parts of their elements). Buffers that a strategy lacks are None."""
    if SIGNAL:  # The next kernel may start, and will wait for this one before it reads.
        tl.extra.cuda.gdc_launch_dependents()
    block, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if WIDE:
        block, part, parts = block.to(tl.int64), part.to(tl.int64), parts.to(tl.int64)
        groups, steps = groups.to(tl.int64), steps.to(tl.int64)
    value, extra = tiles.reduce_part(
        x, block, part, parts, kept, reduced, groups, steps, width, last_width, skew,
        OP, VECTOR, ACROSS, SHIFTED, FOLDED, WIDE, BLOCK_OUT, BLOCK_N, UNROLL, STAGES,
    )  # fmt: skip
    place, phase, exists = tiles.place_results(
        block, kept, groups, width, inner, skew, VECTOR, ACROSS, SHIFTED, FOLDED, IN_ORDER, BLOCK_OUT
    )
    if FOLDED and OP == "argmax":
        extra += phase

    if STRATEGY == "block":
        _store(out + place, exists, value, extra, length, OP)
    elif STRATEGY == "atomic":
        atomics.update(values, place, exists, value, extra, OP)
    else:
        if ACROSS and IN_ORDER:
            results = groups * VECTOR  # The same value, but the compiler can see that VECTOR divides it.
        at = (part * fold + phase if FOLDED else part) * results + place
        tl.store(values + at, value, exists)
        if extras is not None:
            tl.store(extras + at, extra, exists)
        if STRATEGY == "last_block":
            tl.debug_barrier()  # One thread counts the arrival, and so must publish every thread's stores.
            if tl.atomic_add(arrivals + block, 1, sem="acq_rel") == parts - 1:
                tl.store(arrivals + block, 0)
                value, extra = _merge(values, extras, place, exists, parts, results, OP, WIDE, MERGE_ROWS)
                _store(out + place, exists, value, extra, length, OP)


@triton.jit(do_not_specialize=["rows"])
def merge_kernel(
    out: tl.tensor,
    values: tl.tensor,
    extras: tl.tensor,
    rows: tl.tensor,
    results: tl.tensor,
    length: tl.tensor,
    OP: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The second launch of two_pass. With EARLY it starts while the first still runs."""
    block = tl.program_id(0)
    place = (block.to(tl.int64) if WIDE else block) * BLOCK + tl.arange(0, BLOCK)
    if EARLY:
        tl.extra.cuda.gdc_wait()
    value, extra = _merge(values, extras, place, place < results, rows, results, OP, WIDE, ROWS)
    _store(out + place, place < results, value, extra, length, OP)


@triton.jit(do_not_specialize=["results"])
def unpack_kernel(
    out: tl.tensor,
    words: tl.tensor,
    results: tl.tensor,
    length: tl.tensor,
    OP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The second launch of atomic: turns the packed words into results."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value, extra = atomics.unpack(tl.load(words + place, place < results, other=1), OP)
    _store(out + place, place < results, value, extra, length, OP)


@triton.jit
def _merge(
    values: tl.tensor,
    extras: tl.tensor,
    place: tl.tensor,
    exists: tl.tensor,
    rows: tl.tensor,
    results: tl.tensor,
    OP: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Combines each column of the (rows, results) partial states, always in the same order."""
    nothing, no_extra = ops.empty((place.shape[0], ROWS), OP, WIDE)
    value, extra = nothing, no_extra
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[None, :]
        if WIDE:
            row = row.to(tl.int64)
        at, mask = row * results + place[:, None], (row < rows) & exists[:, None]
        other, other_extra = tl.load(values + at, mask, nothing, cache_modifier=".cg"), no_extra
        if extras is not None:
            other_extra = tl.load(extras + at, mask, no_extra, cache_modifier=".cg")
        value, extra = ops.combine(value, extra, other, other_extra, OP)
    return ops.collapse(value, extra, 1, OP)  # type: ignore[no-any-return]


@triton.jit
def _store(
    out: tl.tensor, exists: tl.tensor, value: tl.tensor, extra: tl.tensor, length: tl.tensor, OP: tl.constexpr
) -> None:
    tl.store(out, ops.finish(value, extra, length, OP).to(out.dtype.element_ty), exists)
