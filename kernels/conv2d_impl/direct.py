"""The `direct` algorithm, for groups with too few channels to fill a tensor core.

Each thread multiplies and adds its way down a strip of results in one column of the image.
"""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl

from veritune.kernels.common.arguments import Config
from veritune.kernels.common.launch import INT32_MAX, Ints, cdiv, grid_size
from veritune.kernels.common.pipeline import along_last, multiple
from veritune.kernels.conv2d_impl.shapes import Geometry, Strided

# Limits on the unrolled body of the loop, whose compile time grows with the square of its loads.
_MAX_MULTIPLIES, _MAX_LOADS = 256, 96


def direct(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    y: torch.Tensor,
    g: Geometry,
    config: Config,
) -> None:
    blocks = config["BLOCK_K"], config["BLOCK_STRIPS"], config["ROWS"]
    grid, scalars, options = _launch(g, x.stride(), weight.stride(), 16 // x.element_size(), *blocks)
    direct_kernel[grid](x, weight, bias, y, *scalars, **options, num_warps=config["num_warps"])


@functools.lru_cache(maxsize=1024)
def _launch(
    g: Geometry, x_strides: Ints, w_strides: Ints, widest: int, block_k: int, block_strips: int, rows: int
) -> tuple[Ints, tuple[Any, ...], dict[str, Any]]:
    """Plans a launch: the grid, the arguments that follow the tensors, and the keyword options."""
    x, weight = (
        Strided.of((g.n, g.c, g.h, g.w), x_strides),
        Strided.of((g.k, g.c // g.groups, g.r, g.s), w_strides),
    )
    x_n, x_c, x_h, x_w = x.strides
    if x_c == 1:
        contiguous, vector = "channels", math.gcd(widest, x_n, x_h, x_w)
    else:
        contiguous, vector = "columns" if x_w == 1 else "neither", 1
    strips = g.n * cdiv(g.p, rows) * g.q
    loads = g.r + min(g.r * rows, (rows - 1) * g.stride[0] + (g.r - 1) * g.dilation[0] + 1)
    # How many whole columns of the filter fit.
    columns = min(_MAX_MULTIPLIES // (g.r * rows), _MAX_LOADS // loads)
    extent = max(g.h + 2 * g.padding[0] + rows * g.stride[0], g.w + 2 * g.padding[1])
    reach = max(x.reach, weight.reach, g.n * g.k * g.p * g.q, extent)
    scalars = (
        *(strips, g.h, g.w, g.p, g.q, *x.strides, *weight.strides),
        g.layer(g.c // g.groups),
    )
    options = {
        "X_CONTIGUOUS": contiguous,
        "X_VECTOR": vector,
        "CHANNELS_LAST": g.is_channels_last,
        "WIDE": reach + block_strips + block_k > INT32_MAX,
        "BLOCK_K": block_k,
        "BLOCK_STRIPS": block_strips,
        "ROWS": rows,
        "TAP_ROWS": g.r if columns else 1,
        "UNROLL": g.s if columns >= g.s else 1,
    }
    return (grid_size(cdiv(strips, block_strips) * cdiv(g.k, block_k)),), scalars, options


@triton.jit(do_not_specialize=["strips", "h", "w", "p", "q", "x_n", "x_c", "x_h", "x_w"])
def direct_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    strips: tl.tensor,
    h: tl.tensor,
    w: tl.tensor,
    p: tl.tensor,
    q: tl.tensor,
    x_n: tl.tensor,
    x_c: tl.tensor,
    x_h: tl.tensor,
    x_w: tl.tensor,
    W_K: tl.constexpr,
    W_C: tl.constexpr,
    W_R: tl.constexpr,
    W_S: tl.constexpr,
    LAYER: tl.constexpr,
    X_CONTIGUOUS: tl.constexpr,
    X_VECTOR: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_STRIPS: tl.constexpr,
    ROWS: tl.constexpr,
    TAP_ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """A block of filters by a block of strips.

    A strip is ROWS results of one column. They read the same rows of x, which the compiler loads only once
    for each TAP_ROWS rows of the filter. X_CONTIGUOUS is "channels", "columns" or "neither".
    """
    K: tl.constexpr = LAYER.groups * LAYER.filters
    FILTER_BLOCKS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    # Whether neighbouring filters read neighbouring elements.
    IS_RUN: tl.constexpr = (
        X_CONTIGUOUS == "channels" and LAYER.filters * LAYER.channels == 1 and LAYER.groups > 1
    )
    program = tl.program_id(0).to(INDEX)
    filters = program % FILTER_BLOCKS * BLOCK_K + tl.arange(0, BLOCK_K)
    at = program // FILTER_BLOCKS * BLOCK_STRIPS + tl.arange(0, BLOCK_STRIPS)
    # Neighbouring threads go along the last axis, which must be the contiguous one.
    if CHANNELS_LAST:
        filters, at = filters[None, :], at[:, None]
    else:
        filters, at = filters[:, None], at[None, :]
    is_result = (filters < K) & (at < strips)
    # Past the end, a block repeats filters and strips. That costs less than a mask on every load.
    filters, at = filters % K, tl.minimum(at, strips - 1)
    band, column = at // q, at % q
    image, first_row = band // tl.cdiv(p, ROWS), band % tl.cdiv(p, ROWS) * ROWS
    top, left = first_row * LAYER.stride_h - LAYER.pad_h, column * LAYER.stride_w - LAYER.pad_w

    x_c = 1 if X_CONTIGUOUS == "channels" else x_c.to(INDEX)
    x_w = 1 if X_CONTIGUOUS == "columns" else multiple(x_w.to(INDEX), X_VECTOR)
    x_h = multiple(x_h.to(INDEX), X_VECTOR)
    corners = image * multiple(x_n, X_VECTOR) + left * x_w
    if LAYER.groups > 1:
        corners += filters // LAYER.filters * LAYER.channels * x_c

    start = tl.zeros(is_result.shape, tl.float32)
    if bias is not None:
        start += tl.load(bias + filters).to(tl.float32)
    totals = (start,) * ROWS
    for trip in tl.range(LAYER.channels * (LAYER.r // TAP_ROWS) * LAYER.s, loop_unroll_factor=UNROLL):
        step = tl.cast(trip, INDEX)
        channel = step // (LAYER.r // TAP_ROWS * LAYER.s)
        r, s = step // LAYER.s % (LAYER.r // TAP_ROWS) * TAP_ROWS, step % LAYER.s
        taps = weight + (filters * W_K + channel * W_C + r * W_R + s * W_S)
        shift = channel * x_c + s * LAYER.dilation_w * x_w
        is_column = (left + s * LAYER.dilation_w >= 0) & (left + s * LAYER.dilation_w < w)
        for i in tl.static_range(TAP_ROWS):
            factor = tl.load(taps + i * W_R).to(tl.float32)
            updated = ()
            for j in tl.static_range(ROWS):
                row = top + r * LAYER.dilation_h + (j * LAYER.stride_h + i * LAYER.dilation_h)
                # With no padding, only the rows of results that are not stored can lie outside.
                source = x + along_last(
                    corners, (row if LAYER.is_padded else tl.minimum(row, h - 1)) * x_h, not IS_RUN
                )
                source += shift
                value = (
                    tl.load(source, is_column & (row >= 0) & (row < h), 0.0)
                    if LAYER.is_padded
                    else tl.load(source)
                )
                updated += (totals[j] + factor * value.to(tl.float32),)  # type: ignore[assignment]
            totals = updated

    if CHANNELS_LAST:
        y += ((image * p + first_row) * q + column) * K + filters
    else:
        y += along_last(((image * K + filters) * p + first_row) * q, column)
    y_row = q.to(INDEX) * (K if CHANNELS_LAST else 1)
    for j in tl.static_range(ROWS):
        tl.store(y + j * y_row, totals[j].to(y.dtype.element_ty), is_result & (first_row + j < p))
