"""A convolution on tensor cores, as a matrix product whose patches are gathered and never written out."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from veritune.kernels.convolution.gemm_device import gemm_kernel
from veritune.kernels.convolution.geometry import Geometry, last_offset, moving_strides
from veritune.kernels.convolution.packing import pack
from veritune.kernels.gpus import gpu_of
from veritune.kernels.products.pipeline import (
    block_depth,
    can_launch_early,
    early_launch,
    smaller_tile,
    stages_that_fit,
)
from veritune.kernels.products.precision import allows_tf32
from veritune.kernels.sizes import INT32_MAX, cdiv, grid_size


def uses_tf32(x: torch.Tensor) -> bool:
    """cuDNN's setting alone is on by default, and is no sign that the caller chose speed over precision."""
    return allows_tf32(x) and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def implicit_gemm(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    y: torch.Tensor,
    g: Geometry,
    config: Mapping[str, Any],
) -> None:
    widest, filters = 16 // x.element_size(), g.k // g.groups
    x = x.unflatten(1, (g.groups, -1))
    if config["REPACK"]:
        x, weight = _repacked(x, weight, widest)
    weight, channels = weight.flatten(2), weight.shape[1]
    x_n, x_group, x_c, x_h, x_w = moving_strides(x)
    w_k, w_c, w_tap = moving_strides(weight)

    plane = g.p * g.q
    is_pointwise = (g.r, g.s, g.p, g.q) == (1, 1, g.h, g.w) and not g.is_padded
    if x_c == 1:
        x_contiguous, x_vector = "channels", math.gcd(widest, channels, x_n, x_group, x_h, x_w)
    elif is_pointwise and x_w == 1 and x_h in (0, g.w):
        x_contiguous, x_vector = "pixels", math.gcd(widest, plane, x_n, x_group, x_c)
    else:
        x_contiguous, x_vector = "neither", 1
    w_contiguous = _is_packed(weight)

    block_k, block_pixels = config["BLOCK_K"], config["BLOCK_PIXELS"]
    block_c, pixels = block_depth(config["BLOCK_C"], x.dtype), g.n * plane
    precision = "tf32" if uses_tf32(x) else "ieee"
    if x.dtype is torch.float32 and precision == "ieee":
        block_k, block_pixels = smaller_tile(block_k, block_pixels, config["num_warps"])
    stage_bytes = (block_k + block_pixels) * block_c * x.element_size()
    stages = stages_that_fit(config["num_stages"], stage_bytes, gpu_of(x.device).shared_memory)
    reach = max(
        last_offset(x),
        last_offset(weight),
        weight.numel(),
        y.numel(),
        g.h + 2 * g.padding[0],
        g.w + 2 * g.padding[1],
    )
    gemm_kernel[(grid_size(cdiv(pixels, block_pixels) * g.groups * cdiv(filters, block_k)),)](
        *(x, weight, bias, y),
        *(cdiv(g.r * g.s * channels, block_c), g.n, g.h, g.w, g.p, g.q),
        *(x_n, x_group, x_c, x_h, x_w),
        *(w_k, w_c, w_tap),
        *(g.groups, filters, channels, g.r, g.s, *g.stride, *g.padding, *g.dilation),
        PADDED=g.is_padded,
        X_CONTIGUOUS=x_contiguous,
        X_VECTOR=x_vector,
        W_CONTIGUOUS=w_contiguous,
        W_VECTOR=math.gcd(widest, w_k) if w_contiguous else 1,
        CHANNELS_LAST=g.is_channels_last,
        PLANE_VECTOR=1 if g.is_channels_last and x_contiguous != "pixels" else math.gcd(widest, plane),
        WIDE=reach + block_pixels + stages * block_c > INT32_MAX,
        PRECISION=precision,
        BLOCK_K=block_k,
        BLOCK_PIXELS=block_pixels,
        BLOCK_C=block_c,
        num_warps=config["num_warps"],
        num_stages=stages,
        **early_launch(config["REPACK"] and can_launch_early(x)),
    )


def _is_packed(weight: torch.Tensor) -> bool:
    """Whether each filter of (k, channels, taps) is one run of memory, with its channels innermost."""
    return weight[0].T.is_contiguous()


def _repacked(x: torch.Tensor, weight: torch.Tensor, widest: int) -> tuple[torch.Tensor, torch.Tensor]:
    """x, as (n, groups, channels, h, w), and the weight, with channels that can be loaded 16 bytes at a time.

    Channels are padded with zeros to suit. A tensor that is like that already is not copied.
    """
    n, groups, channels, h, w = x.shape
    pitch = 4 if channels <= 4 else cdiv(channels, widest) * widest

    def is_ready(tensor: torch.Tensor, axis: int) -> bool:
        strides = moving_strides(tensor)
        is_innermost = strides.pop(axis) == 1 and channels == pitch
        return (
            is_innermost and math.gcd(widest, *strides) >= min(pitch, widest) and tensor.data_ptr() % 16 == 0
        )

    packs_weight, packs_x = not is_ready(weight, 1), not is_ready(x, 2)
    sources = [weight] * packs_weight + ([x.flatten(0, 1)] if packs_x else [])
    packed = pack(sources, pitch) if sources else []
    return (
        packed[-1].view(n, groups, h, w, pitch).permute(0, 1, 4, 2, 3) if packs_x else x,
        packed[0].permute(0, 3, 1, 2) if packs_weight else weight,
    )
