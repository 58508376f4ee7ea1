"""Device code: a running top k as a sorted row, into which tiles are merged by a bitonic network.

`tl.topk` would do, but it fails for k = 1 on Triton 3.6, and the interpreter runs it element by element.
"""

import triton
import triton.language as tl


@triton.jit
def _exchange(pairs: tl.tensor, descending: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Orders each element against the one DISTANCE columns away."""
    ROWS: tl.constexpr = pairs.shape[0]
    COLUMNS: tl.constexpr = pairs.shape[1]
    couples = tl.reshape(pairs, (ROWS, COLUMNS // (2 * DISTANCE), 2, DISTANCE))
    # Integers wrap, so a couple's sum less one of the two is exactly the other.
    other = tl.reshape(tl.sum(couples, 2, keep_dims=True) - couples, (ROWS, COLUMNS))
    wants_larger = ((tl.arange(0, COLUMNS)[None, :] & DISTANCE) != 0) != descending
    return tl.where((other > pairs) == wants_larger, other, pairs)


@triton.jit
def _sort_runs(pairs: tl.tensor, LOG_RUN: tl.constexpr, FIRST_DESCENDS: tl.constexpr) -> tl.tensor:
    """Sorts bitonic runs of 2^LOG_RUN columns, in alternating directions."""
    descending = ((tl.arange(0, pairs.shape[1])[None, :] >> LOG_RUN) & 1) != FIRST_DESCENDS
    for step in tl.static_range(LOG_RUN):
        pairs = _exchange(pairs, descending, 1 << (LOG_RUN - 1 - step))
    return pairs


@triton.jit
def _upper_halves(pairs: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The larger half of every two opposed runs, as one bitonic run."""
    ROWS: tl.constexpr = pairs.shape[0]
    HALF: tl.constexpr = pairs.shape[1] // 2
    return tl.reshape(tl.max(tl.reshape(pairs, (ROWS, HALF // RUN, 2, RUN)), 2), (ROWS, HALF))


@triton.jit
def merge_tile(
    kept: tl.tensor, tile: tl.tensor, LOG_SLOTS: tl.constexpr, LOG_TILE: tl.constexpr
) -> tl.tensor:
    """The best of descending rows and of a tile that is at least as wide, descending."""
    for log_run in tl.static_range(1, LOG_SLOTS + 1):
        tile = _sort_runs(tile, log_run, 0)
    for _ in tl.static_range(LOG_TILE - LOG_SLOTS):
        tile = _sort_runs(_upper_halves(tile, 1 << LOG_SLOTS), LOG_SLOTS, 0)
    return _sort_runs(tl.maximum(kept, tile), LOG_SLOTS, 1)
