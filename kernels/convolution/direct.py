"""A convolution by plain multiplies and adds, for groups with too few channels to fill a tensor core."""

import functools
import math
from typing import Any

import torch

from veritune.kernels.arguments import Config
from veritune.kernels.convolution.direct_device import direct_kernel
from veritune.kernels.convolution.geometry import Geometry
from veritune.kernels.convolution.strided import Strided
from veritune.kernels.sizes import INT32_MAX, Ints, cdiv, grid_size

# What the loop's body may hold. The time to compile it grows with the square of its loads.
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
    """The grid, the arguments that follow the tensors, and the options."""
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
