"""A convolution by plain multiplies and adds, for groups with too few channels to fill a tensor core."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from veritune.kernels.convolution.direct_device import direct_kernel
from veritune.kernels.convolution.geometry import Geometry, last_offset, moving_strides
from veritune.kernels.sizes import INT32_MAX, cdiv, grid_size

# Multiplies that are written out in the loop's body. More would compile slowly.
_MAX_UNROLLED = 128


def direct(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    y: torch.Tensor,
    g: Geometry,
    config: Mapping[str, Any],
) -> None:
    x_n, x_c, x_h, x_w = moving_strides(x)
    if x_c == 1:
        contiguous, vector = "channels", math.gcd(16 // x.element_size(), x_n, x_h, x_w)
    else:
        contiguous, vector = "columns" if x_w == 1 else "neither", 1
    block_k, block_strips, rows = config["BLOCK_K"], config["BLOCK_STRIPS"], config["ROWS"]
    strips = g.n * cdiv(g.p, rows) * g.q
    tap_rows = g.r if g.r * rows <= _MAX_UNROLLED else 1
    extent = max(g.h + 2 * g.padding[0] + rows * g.stride[0], g.w + 2 * g.padding[1])
    reach = max(last_offset(x), last_offset(weight), weight.numel(), y.numel(), extent)
    direct_kernel[(grid_size(cdiv(strips, block_strips) * cdiv(g.k, block_k)),)](
        *(x, weight, bias, y),
        *(strips, g.h, g.w, g.p, g.q),
        *(x_n, x_c, x_h, x_w),
        *moving_strides(weight),
        *(g.groups, g.k // g.groups, g.c // g.groups, g.r, g.s, *g.stride, *g.padding, *g.dilation),
        PADDED=g.is_padded,
        X_CONTIGUOUS=contiguous,
        X_VECTOR=vector,
        CHANNELS_LAST=g.is_channels_last,
        WIDE=reach + block_strips + block_k > INT32_MAX,
        BLOCK_K=block_k,
        BLOCK_STRIPS=block_strips,
        ROWS=rows,
        TAP_ROWS=tap_rows,
        UNROLL=g.s if tap_rows * rows * g.s <= 2 * _MAX_UNROLLED else 1,
        num_warps=config["num_warps"],
    )
