"""The `sort` algorithm, which also ends `sample`: each program sorts a long run of one row.

A tile is held as (keys of a thread, threads), and each exchange of its bitonic network stays within a thread.
For that, threads trade keys, which costs one trip through shared memory for several exchanges. A run that
should ascend is complemented and sorted as one that descends. Levels of the network are then the same code,
and loops over them keep it short enough to give each thread 32 keys.
"""

import torch
import triton
import triton.language as tl

from veritune.kernels.common.launch import can_launch_early, cdiv, ceil_pow2, clamp, early_launch, grid_size
from veritune.kernels.common.ranks import empty_of, store_pairs
from veritune.kernels.topk_impl.rows import Results, Rows, load_pairs, result_offsets, row_starts
from veritune.kernels.topk_impl.segments import select_by_segments
from veritune.kernels.topk_impl.sorting import log2, merge_runs

_SHORT_ROW = 256  # Rows up to this long share a program.
_MOST_TILES = 4  # A program takes up to this many tiles in turn, if that saves the launch of a merge.


def sort_rows(source: Rows, results: Results, largest: bool, run: int, warps: int) -> None:
    """Selects for any k, by sorting runs of up to `run` columns and merging them."""
    run = max(run, 2)  # A thread holds at least one couple.
    k, tile = results.width, min(run, ceil_pow2(source.n))
    if tile < run and tile <= _SHORT_ROW and source.lengths is None:
        block_rows = min(min(run, 256 * warps) // tile, ceil_pow2(source.rows))
        select_by_segments(source, results, largest, groups=tile, block_rows=block_rows, warps=warps)
        return
    span = _MOST_TILES * tile if k <= tile and source.n <= _MOST_TILES * tile else tile
    parts, kept, warps = cdiv(source.n, span), min(k, tile), clamp(tile // 64, 1, warps)
    runs = results if parts == 1 else Results.pairs(source.rows, parts * kept, source.data, source.pair)
    runs_kernel[(grid_size(source.rows * parts),)](
        *source.operands,
        source.lengths,
        source.n,
        span,
        parts,
        *runs,
        kept,
        LARGEST=largest,
        IS_SHORT=source.pair == torch.int32,
        TILE=tile,
        THREADS=min(32 * warps, tile // 2),
        **source.launch_holding(2 * tile, warps),
        **early_launch(source.lengths is not None and can_launch_early(source.data.device)),
    )
    if parts > 1:
        merge_runs(runs.values, source.n, source.lengths, span, results, largest)


# With the stride unknown, neighbouring threads load neighbouring columns, which the tile's shape relies on.
@triton.jit(do_not_specialize=["stride", "n", "span", "width", "kept"])
def runs_kernel(
    x: tl.tensor,
    layout: tl.tuple,
    stride: tl.tensor,
    lengths: tl.tensor,
    n: tl.tensor,
    span: tl.tensor,
    parts: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    width: tl.tensor,
    result_inner: tl.tensor,
    kept: tl.tensor,
    LARGEST: tl.constexpr,
    IS_SHORT: tl.constexpr,
    TILE: tl.constexpr,
    THREADS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Writes the best `kept` of `span` columns of one row, in order."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
    PAIR: tl.constexpr = tl.int32 if IS_SHORT else tl.int64
    row, part = (tl.program_id(0) // parts).to(tl.int64), (tl.program_id(0) % parts).to(tl.int64)
    columns = n if lengths is None else tl.load(lengths + row)
    length = tl.minimum(columns - part * span, span).to(tl.int32)
    if length <= 0:
        return
    start, within = row_starts(x, layout, row), tl.arange(0, TILE)

    best = tl.full((TILE // THREADS, THREADS), empty_of(PAIR), PAIR)
    for done in tl.range(0, length, TILE, disable_licm=True):  # Hoisted addresses would fill the registers.
        pairs = load_pairs(start, stride, part * span + done + within, within < length - done, LARGEST, PAIR)
        pairs = _sort(tl.reshape(pairs, best.shape), tl.minimum(done, 1))
        if done > 0:  # The larger of a descending and an ascending tile is bitonic, and holds the best.
            pairs = _merge(tl.maximum(best, pairs), log2(THREADS), log2(THREADS))
        best = pairs
    offsets = result_offsets(width, result_inner, row, part * kept + within)
    store_pairs(values, indices, offsets, tl.reshape(tl.trans(best), (TILE,)), within < kept, LARGEST)


@triton.jit
def _sort(keys: tl.tensor, ascends: tl.tensor) -> tl.tensor:
    """Sorts a tile, in the order of its threads and then of their keys. `ascends` is 0 or 1."""
    STEPS: tl.constexpr = log2(keys.shape[0])
    LEVELS: tl.constexpr = log2(keys.shape[1])
    threads = tl.arange(0, keys.shape[1])[None, :] + ascends * keys.shape[1]
    keys ^= -(threads & 1)
    for log_run in tl.static_range(1, STEPS + 1):
        for step in tl.static_range(log_run - 1, -1, -1):
            keys = _exchange(keys, 1 << step, 1 << log_run)
    for done in tl.static_range(0, LEVELS, STEPS):  # Levels that need as many trades share a loop.
        for level in range(done + 1, min(done + STEPS, LEVELS) + 1):
            # Undo the last level's complement, and apply this one's.
            keys ^= -(((threads >> (level - 1)) ^ (threads >> level)) & 1)
            keys = _merge(keys, level, min(done + STEPS, LEVELS))
    return keys ^ -ascends


@triton.jit
def _merge(keys: tl.tensor, level: tl.tensor, MAX_LEVEL: tl.constexpr) -> tl.tensor:
    """Sorts the bitonic runs that span 2^level threads, in descending order."""
    STEPS: tl.constexpr = log2(keys.shape[0])
    for low in tl.static_range((MAX_LEVEL - 1) // STEPS * STEPS, -1, -STEPS):
        keys = _trade(keys, 1 << low)
        for step in tl.static_range(min(STEPS, MAX_LEVEL - low) - 1, -1, -1):
            # Under an `if`, Triton would move the keys between threads again for each exchange.
            keys = _exchange(keys, 1 << step, keys.shape[0], low + step < level)
        keys = _trade(keys, 1 << low)
    for step in tl.static_range(STEPS - 1, -1, -1):
        keys = _exchange(keys, 1 << step, keys.shape[0])
    return keys


@triton.jit
def _trade(keys: tl.tensor, APART: tl.constexpr) -> tl.tensor:
    """Transposes squares of the tile: keys of threads that lie APART become neighbours in one thread."""
    SIDE: tl.constexpr = min(keys.shape[0], keys.shape[1] // APART)
    squares = tl.reshape(keys, (keys.shape[0] // SIDE, SIDE, keys.shape[1] // (SIDE * APART), SIDE, APART))
    return tl.reshape(tl.permute(squares, (0, 3, 2, 1, 4)), keys.shape)


@triton.jit
def _exchange(
    keys: tl.tensor, DISTANCE: tl.constexpr, RUN: tl.constexpr, is_due: tl.tensor = True
) -> tl.tensor:
    """Orders each thread's keys that are DISTANCE apart. Its runs of RUN keys descend and ascend in turn."""
    couples = tl.reshape(keys, (keys.shape[0] // (2 * DISTANCE), 2, DISTANCE * keys.shape[1]))
    first, second = tl.split(tl.permute(couples, (0, 2, 1)))
    descends = (tl.arange(0, couples.shape[0])[:, None] * (2 * DISTANCE) & RUN) == 0
    leader = tl.where(((first < second) == descends) & is_due, second, first)
    follower = first ^ second ^ leader  # Another `where` would compare long pairs again.
    return tl.reshape(tl.permute(tl.join(leader, follower), (0, 2, 1)), keys.shape)
