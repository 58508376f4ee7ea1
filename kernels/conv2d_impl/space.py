"""The space of conv2d: its configs, which of them suit a shape, and the default.

algorithm     `implicit_gemm` uses tensor cores. `direct` is for depthwise layers and other small groups.
              `library` is torch's own convolution, which has no parameters.
BLOCK_K       The filters in a program.

For `implicit_gemm`:
BLOCK_PIXELS  The results of each filter in a program.
BLOCK_C       The step through a filter's channels and taps. float32 takes half of it.
REPACK        Whether a first launch copies x and the weight with their channels innermost, padded to 16
              bytes. It takes as much memory again, and skips a tensor that is like that already.
num_stages    The depth of the pipeline that loads tiles. A launch cuts it to fit shared memory.

For `direct`:
ROWS          The results in a strip.
BLOCK_STRIPS  The strips in a program.
"""

from typing import Any, NamedTuple

import veritune as vt
from veritune.kernels.common.arguments import Config, Shape
from veritune.kernels.common.launch import FULL_WAVE, MOST_SHARED_MEMORY, cdiv, ceil_pow2, clamp, floor_pow2
from veritune.kernels.common.pipeline import stages_fit
from veritune.kernels.conv2d_impl.shapes import as_pair

SPACE: list[dict[str, list[Any]]] = [
    {
        "algorithm": ["implicit_gemm"],
        "REPACK": [False, True],
        "BLOCK_K": vt.pow2(16, 256),
        "BLOCK_PIXELS": vt.pow2(32, 256),
        "BLOCK_C": vt.pow2(16, 128),
        "num_warps": [4, 8],
        "num_stages": [2, 3, 4, 5],
    },
    {
        "algorithm": ["direct"],
        "BLOCK_K": vt.pow2(1, 128),
        "BLOCK_STRIPS": vt.pow2(4, 512),
        "ROWS": [1, 2, 4, 7, 8, 14, 16],
        "num_warps": [2, 4, 8],
    },
    {"algorithm": ["library"]},
]


class _Work(NamedTuple):
    """A shape at the top of its bucket, as a product's sizes. Channels and filters are those of one group."""

    rows: int
    pixels: int
    channels: int
    filters: int
    taps: int
    groups: int
    is_channels_last: bool


def _work(shape: Shape) -> _Work:
    (down, across), groups = as_pair("stride", shape["stride"]), shape["groups"]
    rows, columns = cdiv(ceil_pow2(shape["H"]), down), cdiv(ceil_pow2(shape["W"]), across)
    return _Work(
        rows=rows,
        pixels=ceil_pow2(shape["N"]) * rows * columns,
        channels=shape["C"] // groups,
        filters=shape["K"] // groups,
        taps=shape["R"] * shape["S"],
        groups=groups,
        is_channels_last=shape["layout"] == "nhwc",
    )


def applies(config: Config, shape: Shape) -> bool:
    if config["algorithm"] == "library":
        return True
    return (_direct_applies if config["algorithm"] == "direct" else _gemm_applies)(config, _work(shape))


def _gemm_applies(config: Config, work: _Work) -> bool:
    block_k, block_pixels, block_c = config["BLOCK_K"], config["BLOCK_PIXELS"], config["BLOCK_C"]
    warps, stages, repacks = config["num_warps"], config["num_stages"], config["REPACK"]
    if work.channels * work.filters < 4 and work.groups > 1:  # Tiles would hold nearly nothing but zeros.
        return False
    depth, filters = work.taps * work.channels, ceil_pow2(work.filters)
    if block_k > max(filters, 64 if filters == 32 else 16) or block_pixels > max(ceil_pow2(work.pixels), 32):
        return False
    if not min(32, ceil_pow2(depth)) <= block_c <= max(ceil_pow2(depth), 16):
        return False
    area = block_k * block_pixels
    if area > 4096 * warps or (warps == 8 and area < 8192):
        return False
    programs = work.groups * cdiv(filters, block_k) * cdiv(work.pixels, block_pixels)
    if programs < FULL_WAVE // 2 and area > 2048:
        return False
    if programs > 4 * FULL_WAVE and (block_k < min(filters, 64) or block_pixels < 64):
        return False

    if repacks and work.taps == 1 and work.is_channels_last and work.channels % 8 == 0:
        return False  # Nothing to repack.
    if not repacks and work.taps > 1:
        # Loads of single elements are not pipelined, and each takes code and registers.
        return bool(stages == 2 and (block_k + block_pixels) * block_c <= 2048 * warps)
    trips = cdiv(depth, block_c)
    fits = stages_fit(stages, 2 * (block_k + block_pixels) * block_c, MOST_SHARED_MEMORY)
    return bool(fits and min(3, trips) <= stages <= trips + 1)


def _direct_applies(config: Config, work: _Work) -> bool:
    block_k, strips, rows = config["BLOCK_K"], config["BLOCK_STRIPS"], config["ROWS"]
    if work.channels > 4 and work.filters > 4 and work.channels * work.filters > 64:
        return False
    filters = ceil_pow2(work.filters * work.groups)
    if block_k > filters or rows > work.rows:
        return False
    if work.is_channels_last:
        is_apt = block_k >= min(filters, 32)
    else:
        is_apt = strips >= 64 and block_k <= (16 if work.groups == 1 else 1)
    # How many results a thread holds in each of its ROWS rows.
    each = block_k * strips / (32 * config["num_warps"])
    most = 8 if work.is_channels_last or work.groups == 1 else 2
    is_busy = rows >= min(4, work.rows) or each >= 4 or work.pixels * filters < 1 << 20
    return bool(is_apt and is_busy and 1 <= each <= most and each * rows <= 32)


def default(shape: Shape) -> dict[str, Any]:
    work = _work(shape)
    if work.channels * work.filters <= 16 and (work.groups > 1 or work.filters < 16):
        filters = ceil_pow2(work.filters * work.groups)
        block_k = min(filters, 64 if work.is_channels_last else 4 if work.groups == 1 else 1)
        return {
            "algorithm": "direct",
            "BLOCK_K": block_k,
            "BLOCK_STRIPS": clamp(512 // block_k, 8, 128),
            "ROWS": min(4 if block_k > 1 else 8, floor_pow2(work.rows)),
            "num_warps": 4,
        }

    depth, filters = work.taps * work.channels, ceil_pow2(work.filters)
    for height, block_pixels in ((128, 128), (64, 128), (64, 64), (64, 32)):
        block_k = clamp(filters, 16, height)
        if work.groups * cdiv(filters, block_k) * cdiv(work.pixels, block_pixels) >= 2 * FULL_WAVE:
            break
    repacks = work.taps > 1 and work.channels > 1
    block_c = clamp(ceil_pow2(depth), 16, 64 if work.channels > 4 else 32)
    return {
        "algorithm": "implicit_gemm",
        "REPACK": repacks,
        "BLOCK_K": block_k,
        "BLOCK_PIXELS": block_pixels,
        "BLOCK_C": block_c,
        "num_warps": 8 if block_k * block_pixels > 8192 else 4,
        "num_stages": 3 if depth > block_c and (repacks or work.taps == 1) else 2,
    }
