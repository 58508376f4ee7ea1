"""Device code: a running top k in unordered slots, where a newcomer replaces the lowest."""

import triton
import triton.language as tl

from veritune.kernels.ranks import EMPTY, EMPTY_PAIR, HIGHEST, pack, store_pairs


@triton.jit
def empty_slots(is_wanted: tl.tensor, K: tl.constexpr, SLOTS: tl.constexpr) -> tl.tensor:
    # Slots past K are never the lowest, so they stay unused and the threshold is the true k-th rank.
    return tl.where(is_wanted[:, None] & (tl.arange(0, SLOTS)[None, :] < K), EMPTY, HIGHEST)


@triton.jit
def insert_tile(
    kept: tl.tensor, kept_at: tl.tensor, threshold: tl.tensor, tile: tl.tensor, start: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Moves each row's best rank from the tile to the slots, until none beats its row's lowest slot."""
    slots = tl.arange(0, kept.shape[1])[None, :]
    columns = tl.arange(0, tile.shape[1])[None, :]
    top = tl.max(tile, 1)
    has_better = tl.max((top > threshold).to(tl.int32), 0) > 0
    if has_better:  # Triton does not pipeline the loads of a loop that directly holds another.
        while has_better:
            column = tl.min(tl.where(tile == top[:, None], columns, HIGHEST), 1)[:, None]
            slot = tl.min(tl.where(kept == threshold[:, None], slots, HIGHEST), 1)[:, None]
            replaced = (slots == slot) & (top > threshold)[:, None]
            kept = tl.where(replaced, top[:, None], kept)
            kept_at = tl.where(replaced, start + column, kept_at)
            threshold = tl.min(kept, 1)
            tile = tl.where(columns == column, EMPTY, tile)
            top = tl.max(tile, 1)
            has_better = tl.max((top > threshold).to(tl.int32), 0) > 0
    return kept, kept_at, threshold


@triton.jit
def store_slots(
    values: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    kept: tl.tensor,
    kept_at: tl.tensor,
    mask: tl.tensor,
    K: tl.constexpr,
) -> None:
    """Writes the slots, best first, from an offset for each row."""
    pairs = tl.where(tl.arange(0, kept.shape[1])[None, :] < K, pack(kept, kept_at), EMPTY_PAIR)
    # A loop: a sorting network is unrolled, and for a large K takes many seconds to compile.
    for place in range(K):
        top = tl.max(pairs, 1)
        store_pairs(values, indices, offsets + place, top, mask)
        pairs = tl.where(pairs == top[:, None], EMPTY_PAIR, pairs)
