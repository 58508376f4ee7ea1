"""Device code: the largest integers of each row, in order, by a bitonic network.

`tl.topk` would do, but it fails for k = 1 on Triton 3.6, and the interpreter runs it element by element.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def _exchange(keys: tl.tensor, descending: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Orders each element against the one DISTANCE columns away."""
    ROWS: tl.constexpr = keys.shape[0]
    COLUMNS: tl.constexpr = keys.shape[1]
    couples = tl.reshape(keys, (ROWS, COLUMNS // (2 * DISTANCE), 2, DISTANCE))
    # Integers wrap, so a couple's sum less one of the two is exactly the other.
    other = tl.reshape(tl.sum(couples, 2, keep_dims=True) - couples, (ROWS, COLUMNS))
    wants_larger = ((tl.arange(0, COLUMNS)[None, :] & DISTANCE) != 0) != descending
    return tl.where((other > keys) == wants_larger, other, keys)


@triton.jit
def _sort_runs(
    keys: tl.tensor, RUN: tl.constexpr, TURN: tl.constexpr, FIRST_DESCENDS: tl.constexpr
) -> tl.tensor:
    """Sorts bitonic runs of RUN columns. Their direction changes every TURN columns."""
    descending = ((tl.arange(0, keys.shape[1])[None, :] & TURN) != 0) != FIRST_DESCENDS
    for step in tl.static_range(log2(RUN)):
        keys = _exchange(keys, descending, RUN >> (step + 1))
    return keys


@triton.jit
def best_run(keys: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    """The SLOTS largest of each row, as a bitonic run: rising and then falling, or a rotation of that."""
    for log_run in tl.static_range(1, log2(SLOTS)):
        keys = _sort_runs(keys, 1 << log_run, 1 << log_run, False)
    for _ in tl.static_range(log2(keys.shape[1] // SLOTS)):
        # The halves of a row meet, not neighbouring runs: a thread often holds both, and then has less to do.
        keys = _sort_runs(keys, SLOTS, keys.shape[1] // 2, False)
        keys = tl.max(tl.reshape(keys, (keys.shape[0], 2, keys.shape[1] // 2)), 1)
    return keys


@triton.jit
def best_descending(keys: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    return _sort_runs(best_run(keys, SLOTS), SLOTS, SLOTS, True)


@triton.jit
def merge_tile(kept: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """The best of descending rows and of a tile that is at least as wide, descending."""
    SLOTS: tl.constexpr = kept.shape[1]
    ascending = _sort_runs(best_run(tile, SLOTS), SLOTS, SLOTS, False)
    return _sort_runs(tl.maximum(kept, ascending), SLOTS, SLOTS, True)
