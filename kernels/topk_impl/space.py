"""The space of topk: its configs, which of them suit a shape, and the default.

algorithm        `groups` suits k up to 256, `sample` a large k, and `sort` a k near the length of a row. The
                 last two take up to 16 bytes of workspace for each value sorted, or 24 with several merges.
GROUPS, MEMBERS  For `groups`: a program's segment of a row has this many groups of this many values.
SAMPLES, BLOCK   For `sample`: the random values that give the threshold, and the columns in a program.
RUN              The values that are sorted together. If k is more, another launch merges the runs.
BLOCK_ROWS       The rows in a program.
"""

from typing import Any

import veritune as vt
from veritune.kernels.common.arguments import Config, Shape
from veritune.kernels.common.launch import FULL_WAVE, ceil_pow2, clamp
from veritune.kernels.topk_impl.segments import MAX_SEGMENT

_MAX_GROUPED_K = 256
_MAX_RUN = 4096
_MAX_SAMPLES = 8192
_WARPS = [1, 2, 4, 8, 16]
_SORTING: dict[str, list[Any]] = {"RUN": vt.pow2(256, _MAX_RUN), "num_warps": _WARPS}
SPACE: list[dict[str, list[Any]]] = [
    {
        "algorithm": ["groups"],
        "GROUPS": vt.pow2(1, 2048),
        "MEMBERS": vt.pow2(1, 32),
        "BLOCK_ROWS": vt.pow2(1, 256),
        "num_warps": _WARPS,
    },
    {"algorithm": ["sample"], "SAMPLES": vt.pow2(256, _MAX_SAMPLES), "BLOCK": vt.pow2(512, 4096), **_SORTING},
    {"algorithm": ["sort"], **_SORTING},
]


def applies(config: Config, shape: Shape) -> bool:
    if config == default(shape):
        return True
    if config["algorithm"] == "groups":
        return _groups_apply(config, *_tops(shape), is_across="across" in shape)
    rows, cols, slots = _tops(shape)
    # A sorting network is unrolled over a thread's elements, so limiting them limits the time in ptxas.
    if not 4 <= config["RUN"] // (32 * config["num_warps"]) <= (16 if rows < FULL_WAVE else 32):
        return False
    if config["algorithm"] == "sort":
        return bool(cols <= 8 * slots and config["RUN"] <= max(cols, 256))
    samples = min(cols, _MAX_SAMPLES)
    return bool(
        slots >= 64
        and cols >= max(2 * slots, 512)
        and samples // 8 <= config["SAMPLES"] <= samples
        and config["BLOCK"] <= cols
        and min(slots, _MAX_RUN) // 8 <= config["RUN"]
        and config["RUN"] <= max(2 * slots, 512)
    )


def _groups_apply(config: Config, rows: int, cols: int, slots: int, is_across: bool) -> bool:
    groups, members, block_rows = config["GROUPS"], config["MEMBERS"], config["BLOCK_ROWS"]
    segment, warps = groups * members, config["num_warps"]
    if slots > min(groups, _MAX_GROUPED_K) or segment > min(cols, MAX_SEGMENT) or block_rows > rows:
        return False
    # One network sorts the maxima and another the chosen members. Together they cost least at similar sizes.
    chosen = slots * members
    if members == 1:
        if groups > max(8 * slots, 64):
            return False
    elif groups < 2 * slots or not groups // (16 if members == 32 else 4) <= chosen <= 2 * groups:
        return False
    each = block_rows * max(groups, chosen) // (32 * warps)
    is_large = rows * cols >= 2**22
    if not (4 if is_large else 2) <= each <= (16 if is_large else 8):
        return False
    # Rows share a program only to fill a warp or two, or because they share cache lines.
    if block_rows > 1 and not is_across and warps > 2:
        return False
    if is_across and block_rows < min(rows, 8):
        return False
    # Splitting a row costs a merge, which pays only to fill the GPU or where a row is too long for a program.
    programs = rows // block_rows * (cols // segment)
    return bool(segment == cols or (segment >= 16 * slots and (programs * warps <= 8192 or segment >= 8192)))


def default(shape: Shape) -> dict[str, Any]:
    rows, cols, slots = _tops(shape)
    if slots > _MAX_GROUPED_K // 2:
        # Many rows fill a GPU with one program for each. Few rows need shorter runs and more threads.
        run = clamp(slots, 256, _MAX_RUN if rows >= FULL_WAVE else 1024)
        sorting = {"RUN": run, "num_warps": max(run // (512 if rows >= FULL_WAVE else 128), 1)}
        if cols <= 2 * slots:
            return {"algorithm": "sort", **sorting}
        return {
            "algorithm": "sample",
            "SAMPLES": clamp(cols // 8, 512, _MAX_SAMPLES),
            "BLOCK": 2048 if cols > 1024 else 512,
            **sorting,
        }

    # A segment is as long as a program can handle, unless that leaves too few programs to fill a GPU.
    block_rows = min(rows, 8) if "across" in shape else 1
    segment = min(cols, clamp(rows * cols // 256, max(1024, 64 * slots), MAX_SEGMENT // block_rows))
    members = 1 if segment <= 4 * slots else min(1 << (segment // slots).bit_length() // 2, 32)
    members = min(members, segment // (2 * slots)) if members > 1 else 1
    groups = segment // members
    width = max(groups, slots * members)
    # With many rows, each gets one warp, as exchanges between warps are slow. With few, latency counts.
    each = 2 if rows * cols < 2**20 else 16 if width == 512 and rows >= 2048 else 8
    block_rows = clamp(32 * each // width, block_rows, rows)
    warps = clamp(block_rows * width // (32 * each), 1, 16)
    return {
        "algorithm": "groups",
        "GROUPS": groups,
        "MEMBERS": members,
        "BLOCK_ROWS": block_rows,
        "num_warps": warps,
    }


def _tops(shape: Shape) -> tuple[int, int, int]:
    """Rows, columns and k, each rounded up to a power of two. The rounded k is called slots."""
    return ceil_pow2(shape["rows"]), ceil_pow2(shape["cols"]), ceil_pow2(shape["k"])
