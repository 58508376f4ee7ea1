"""The space of qk_topk: its configs, which of them suit a shape, and the default.

algorithm         `threshold` suits many queries and k up to 64. It takes as much memory again as the results,
                  and at least 68 bytes a query. `insertion` suits small k, and `bitonic` few keys. `written`
                  suits large k and small problems. `tournament` suits few queries with many keys.
BLOCK_L, BLOCK_S  The queries in a program, and the keys in a tile.
SPLIT             For `insertion` and `bitonic` with few queries: the programs that share a query's keys. Each
                  has its own copy of the results.
num_stages        The depth of the pipeline that loads 16-bit keys. If shared memory is too small, a launch
                  cuts the stages, and then the blocks.
MEMBERS           For `tournament`: the neighbouring keys whose best score stands for them all.
descriptors       Whether `threshold` loads keys by a tensor descriptor, where the GPU and the strides allow.
"""

from typing import Any

import veritune as vt
from veritune.kernels.common.arguments import Config, Shape
from veritune.kernels.common.launch import FULL_WAVE, MOST_SHARED_MEMORY, ceil_pow2, clamp
from veritune.kernels.qk_topk_impl import threshold, tournament
from veritune.kernels.qk_topk_impl.scoring import padded_depth, shared_memory

_BLOCKS: dict[str, list[Any]] = {
    "BLOCK_L": vt.pow2(16, 128),
    "BLOCK_S": vt.pow2(16, 256),
    "num_warps": [1, 2, 4, 8],
}
_ONE_PASS = {"algorithm": ["insertion", "bitonic"], **_BLOCKS, "num_stages": [1, 3]}
SPACE: list[dict[str, list[Any]]] = [
    _ONE_PASS,
    {**_ONE_PASS, "SPLIT": vt.pow2(2, 256)},
    {
        "algorithm": ["threshold"],
        "BLOCK_L": [64, 128, 256],
        "BLOCK_S": [64, 128],
        "num_warps": [4, 8, 16],
        "num_stages": [2, 3, 4],
        "descriptors": [False, True],
    },
    {"algorithm": ["written"], **_BLOCKS},
    {
        "algorithm": ["tournament"],
        "BLOCK_L": [16, 32],
        "BLOCK_S": [64, 128],
        "num_warps": [2, 4],
        "MEMBERS": vt.pow2(4, 64),
    },
]
# Splitting into more programs than this gains nothing.
_MANY_PROGRAMS = 512
# Writing out this many scores takes only 4 MB.
_FEW_SCORES = 2**20


def applies(config: Config, shape: Shape) -> bool:
    if config == default(shape):
        return True
    heads, L, S, slots = _tops(shape)
    rows, columns, threads = config["BLOCK_L"], config["BLOCK_S"], 32 * config["num_warps"]
    if rows > max(L, 16) or columns > max(S, 16):
        return False
    if shared_memory(rows, columns, shape["D"], config.get("num_stages", 1)) > MOST_SHARED_MEMORY:
        return False
    # Code is unrolled over a thread's elements, so limiting them limits registers and the time in ptxas.
    scores, loaded = rows * columns // threads, padded_depth(shape["D"]) * max(rows, columns) // threads
    if loaded > 128:
        return False
    programs = heads * max(L // rows, 1)
    if config["algorithm"] == "threshold":
        fits = slots <= threshold.MAX_K and S >= 512 and shape["H"] <= threshold.MAX_H
        return bool(fits and threads // 2 <= rows <= threads and 4 * programs >= FULL_WAVE)
    is_small = heads * L * S <= 4 * _FEW_SCORES
    if config["algorithm"] == "tournament":
        return bool((is_small or L <= 32) and rows >= min(L, 32) and config["MEMBERS"] in _members(S, slots))
    if config["algorithm"] == "written":
        if not (is_small or slots > threshold.MAX_K or L <= 32):
            return False  # However fast, it would take far more memory than the results or the keys.
        is_tall = rows >= min(L, 64) and columns >= min(S, 64)
        return bool(
            4 <= scores <= 128 and threads >= 64 and (is_small or is_tall) and scores * 4 >= min(rows, 64)
        )
    return _one_pass_applies(config, S, slots, programs, scores) and (is_small or rows >= min(L, 32))


def _members(S: int, slots: int) -> list[int]:
    """The sizes of group that suit a tournament, starting with the one whose widest round is narrowest."""
    widths = {members: tournament.plan(S, slots, members)[2] for members in (64, 32, 16, 8, 4)}
    widest = min(4 * min(widths.values()), tournament.MAX_WIDTH, S // 2)
    return sorted((members for members, width in widths.items() if width <= widest), key=widths.__getitem__)


def _one_pass_applies(config: Config, S: int, slots: int, programs: int, scores: int) -> bool:
    rows, columns, split = config["BLOCK_L"], config["BLOCK_S"], config.get("SPLIT", 1)
    warps, tiles = config["num_warps"], max(S // split // columns, 1)
    if slots > 128 or not 4 <= scores <= 64 or rows * slots > 64 * 32 * warps or columns < min(S, 32):
        return False
    if (config["num_stages"] > 1) != (tiles >= 4):
        return False
    if split > 1 and not (
        FULL_WAVE <= programs * split <= _MANY_PROGRAMS and split * max(columns, slots) <= S
    ):
        return False
    if split == 1 and programs < FULL_WAVE // 4 and tiles > 4:
        return False
    if config["algorithm"] == "bitonic":
        return bool(columns >= slots and scores * _network_depth(slots) <= 240 and tiles <= 16)
    return bool(rows >= 16 * warps or rows == 16)  # With fewer rows, a query's scores span several warps.


def _network_depth(slots: int) -> int:
    """About how many exchanges an element of a tile goes through."""
    log = slots.bit_length() - 1
    return log * (log + 1) // 2 + log


def default(shape: Shape) -> dict[str, Any]:
    heads, L, S, slots = _tops(shape)
    # A tile of keys takes 32 KB at most, and so fits the shared memory of any GPU.
    widest = min(128, 16384 // padded_depth(shape["D"]))
    is_small = heads * L * S <= _FEW_SCORES
    if is_small and L <= 32 and S >= 4096 and slots <= threshold.MAX_K:
        blocks = {"BLOCK_L": max(L, 16), "BLOCK_S": 64, "num_warps": 4}
        return {"algorithm": "tournament", **blocks, "MEMBERS": _members(S, slots)[0]}
    if is_small or slots > threshold.MAX_K:
        rows, columns = (
            clamp(L, 16, min(widest // 2, 32 if is_small else 64)),
            clamp(S, 16, min(widest, 64 if is_small else 128)),
        )
        return {"algorithm": "written", "BLOCK_L": rows, "BLOCK_S": columns, "num_warps": 4}
    if L >= 64 and heads * L >= 32 * FULL_WAVE and S >= 512 and shape["H"] <= threshold.MAX_H:
        rows = 128 if heads * L >= 128 * FULL_WAVE and L >= 128 and widest == 128 else 64
        blocks = {"BLOCK_L": rows, "BLOCK_S": widest, "num_warps": rows // 16, "num_stages": 2}
        return {"algorithm": "threshold", **blocks, "descriptors": True}
    rows = clamp(L, 16, widest // 2)
    config = {"BLOCK_L": rows, "BLOCK_S": clamp(S, 16, 64), "num_warps": 4, "num_stages": 3}
    split = min(_MANY_PROGRAMS // (heads * max(L // rows, 1)), S // 512, 256)
    return {"algorithm": "insertion", **config} | ({"SPLIT": split} if split > 1 else {})


def _tops(shape: Shape) -> tuple[int, int, int, int]:
    """B * H, L, S and k, with each size rounded up to a power of two. The rounded k is called slots."""
    B, H, L, S, slots = (ceil_pow2(shape[name]) for name in ("B", "H", "L", "S", "k"))
    return B * H, L, S, slots
