"""The configs of qk_topk: which there are, which suit a shape, and which runs untuned."""

from collections.abc import Mapping
from typing import Any

import veritune as vt
from veritune.kernels.sizes import ceil_pow2, clamp

ALGORITHMS = ("insertion", "bitonic")
SPACE: dict[str, list[Any]] = {
    "algorithm": list(ALGORITHMS),
    "BLOCK_L": vt.pow2(16, 128),
    "BLOCK_S": vt.pow2(16, 256),
    "num_warps": [1, 2, 4, 8],
    "num_stages": [1, 2, 3],
}
# What every NVIDIA GPU since Ampere gives a block.
_SHARED_MEMORY = 99 * 1024


def block_d(D: int) -> int:
    return max(ceil_pow2(D), 16)  # tl.dot takes no less.


def applies(config: Mapping[str, Any], shape: Mapping[str, Any]) -> bool:
    rows, columns, stages = config["BLOCK_L"], config["BLOCK_S"], config["num_stages"]
    threads, slots, depth = 32 * config["num_warps"], ceil_pow2(shape["k"]), block_d(shape["D"])
    all_keys = max(ceil_pow2(shape["S"]), 16)
    if rows > max(ceil_pow2(shape["L"]), 16) or columns * stages > all_keys:
        return False
    # Sized for 16-bit inputs. float32 goes through in slices of D, which need less.
    if 2 * depth * (rows + stages * columns) > _SHARED_MEMORY:
        return False
    # Code is unrolled over a thread's elements, so these bound both its registers and the time in ptxas.
    scores, kept, loaded = rows * columns // threads, rows * slots / threads, depth * columns // threads
    if scores > 64 or kept > 64 or max(loaded, depth * rows // threads) > 128:
        return False
    if (scores < 4 and kept < 16) or 16 * columns < slots:
        return False  # Warps with no scores of their own would only repeat the others' work.
    if config["algorithm"] == "bitonic":
        return bool(columns >= slots and scores * _network_depth(slots) <= 400 and scores <= 32)
    return True


def _network_depth(slots: int) -> int:
    """About how many exchanges an element of a tile goes through."""
    log = slots.bit_length() - 1
    return log * (log + 1) // 2 + log


def default(shape: Mapping[str, Any]) -> dict[str, Any]:
    B, L, S, H, k = (ceil_pow2(shape[name]) for name in ("B", "L", "S", "H", "k"))
    # Tall blocks use the tensor cores better, once there are enough of them to fill a GPU.
    is_tall = L >= 64 and B * L * H >= 64 * 256 and k <= 64
    columns = clamp(S, 16, min(64 if is_tall else 128, 8192 // block_d(shape["D"]) * (1 if is_tall else 2)))
    rows = 64 if is_tall else 16
    warps = 8 if k > 256 else min(4, rows * columns // 128)
    return {
        "algorithm": "insertion",
        "BLOCK_L": rows,
        "BLOCK_S": columns,
        "num_warps": warps,
        "num_stages": 1,
    }
