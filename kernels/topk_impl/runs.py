"""The `sort` algorithm, which also ends `sample`: each program sorts a long run of one row.

A tile is held as (threads, keys of a thread), so most of a bitonic network's exchanges stay within a thread.
A run that should ascend is complemented and sorted as one that descends. Every level of the network is then
the same code, and a loop over the levels keeps it short enough to give each thread 32 keys.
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
        THREADS=min(32 * warps, tile),
        num_warps=warps,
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

    best = tl.full((THREADS, TILE // THREADS), empty_of(PAIR), PAIR)
    for done in range(0, length, TILE):
        pairs = load_pairs(start, stride, part * span + done + within, within < length - done, LARGEST, PAIR)
        pairs = _sort(tl.trans(tl.reshape(pairs, (TILE // THREADS, THREADS))), tl.minimum(done, 1))
        if done > 0:  # The larger of a descending and an ascending tile is bitonic, and holds the best.
            pairs = _merge(tl.maximum(best, pairs), log2(THREADS))
        best = pairs
    offsets = result_offsets(width, result_inner, row, part * kept + within)
    store_pairs(values, indices, offsets, tl.reshape(best, (TILE,)), within < kept, LARGEST)


@triton.jit
def _sort(keys: tl.tensor, ascends: tl.tensor) -> tl.tensor:
    """Sorts a tile, in the order of its threads and then of their keys. `ascends` is 0 or 1."""
    THREADS: tl.constexpr = keys.shape[0]
    threads = tl.arange(0, THREADS)[:, None] + ascends * THREADS
    keys ^= -(threads & 1)
    for log_run in tl.static_range(1, log2(keys.shape[1]) + 1):
        keys = _merge_in_threads(keys, 1 << log_run)
    for level in range(1, log2(THREADS) + 1):
        # Undo the last level's complement, and apply this one's.
        keys = _merge(keys ^ -(((threads >> (level - 1)) ^ (threads >> level)) & 1), level)
    return keys ^ -ascends


@triton.jit
def _merge(keys: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Sorts the bitonic runs that span 2^level threads, in descending order."""
    for step in tl.static_range(log2(keys.shape[0]) - 1, -1, -1):
        if step < level:
            keys = _exchange_between_threads(keys, 1 << step)
    return _merge_in_threads(keys, keys.shape[1])


@triton.jit
def _exchange_between_threads(keys: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    couples = tl.reshape(keys, (keys.shape[0] // (2 * DISTANCE), 2, DISTANCE, keys.shape[1]))
    other = tl.reshape(tl.sum(couples, 1, keep_dims=True) - couples, keys.shape)
    wants_larger = (tl.arange(0, keys.shape[0])[:, None] & DISTANCE) == 0
    return tl.where((other > keys) == wants_larger, other, keys)


@triton.jit
def _merge_in_threads(keys: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Sorts each thread's bitonic runs of RUN keys. They descend and ascend in turn."""
    for step in tl.static_range(log2(RUN)):
        keys = _exchange_in_threads(keys, RUN, RUN >> (step + 1))
    return keys


@triton.jit
def _exchange_in_threads(keys: tl.tensor, RUN: tl.constexpr, DISTANCE: tl.constexpr) -> tl.tensor:
    couples = tl.reshape(keys, (keys.shape[0], keys.shape[1] // (2 * DISTANCE), 2, DISTANCE))
    places = tl.reshape(tl.arange(0, keys.shape[1]), (1, couples.shape[1], 2, DISTANCE))
    wants_larger = ((places & DISTANCE) == 0) == ((places & RUN) == 0)
    smaller = tl.min(couples, 2, keep_dims=True)
    larger = tl.sum(couples, 2, keep_dims=True) - smaller
    return tl.reshape(tl.where(wants_larger, larger, smaller), keys.shape)
