"""A convolution on tensor cores, as a matrix product whose patches are gathered and never written out."""

import functools
import math
from typing import Any, NamedTuple

import torch

from veritune.kernels.arguments import Config
from veritune.kernels.convolution.gemm_device import gemm_kernel
from veritune.kernels.convolution.geometry import Geometry
from veritune.kernels.convolution.packing import Packing, Source
from veritune.kernels.convolution.strided import Strided
from veritune.kernels.gpus import can_launch_early, early_launch, gpu_of
from veritune.kernels.products import pipeline
from veritune.kernels.products.precision import allows_tf32
from veritune.kernels.sizes import INT32_MAX, Ints, cdiv, grid_size

_PARAMETERS = ("REPACK", "BLOCK_K", "BLOCK_PIXELS", "BLOCK_C", "num_warps", "num_stages")


class _Operands(NamedTuple):
    """What is done to the tensors before the product, and how they lie afterwards."""

    copies_x: bool  # Into NCHW, where axes that must be walked as one cannot be.
    copies_weight: bool
    packs_x: bool
    packs_weight: bool
    packing: Packing | None
    x: Strided  # (n, groups, channels, h, w)
    weight: Strided  # (k, channels, taps)


def uses_tf32(x: torch.Tensor) -> bool:
    """cuDNN's setting alone is on by default, and is no sign that the caller chose speed over precision."""
    return allows_tf32(x) and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def implicit_gemm(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    y: torch.Tensor,
    g: Geometry,
    config: Config,
) -> None:
    repacks, *tiles = (config[name] for name in _PARAMETERS)
    is_early = repacks and can_launch_early(x.device)
    is_aligned = x.data_ptr() % 16 == 0, weight.data_ptr() % 16 == 0
    operands = _operands(
        g, x.stride(), weight.stride(), 16 // x.element_size(), repacks, is_aligned, is_early
    )
    precision, memory = "tf32" if uses_tf32(x) else "ieee", gpu_of(x.device).shared_memory
    grid, scalars, options = _launch(g, operands.x, operands.weight, x.dtype, precision, memory, *tiles)

    x = x.contiguous() if operands.copies_x else x
    weight = weight.contiguous() if operands.copies_weight else weight
    if operands.packing:
        packed = operands.packing([weight] * operands.packs_weight + [x] * operands.packs_x)
        x, weight = packed[-1] if operands.packs_x else x, packed[0] if operands.packs_weight else weight
    gemm_kernel[grid](x, weight, bias, y, *scalars, **options, **early_launch(is_early))


@functools.lru_cache(maxsize=1024)
def _operands(
    g: Geometry,
    x_strides: Ints,
    w_strides: Ints,
    widest: int,
    repacks: bool,
    is_aligned: tuple[bool, bool],
    is_early: bool,
) -> _Operands:
    """Repacking gives channels that load 16 bytes at a time. A tensor that has them already is left alone."""
    channels, taps, (x_n, x_c, x_h, x_w) = g.c // g.groups, g.r * g.s, x_strides
    pitch = 4 if channels <= 4 else cdiv(channels, widest) * widest
    x = Strided.of((g.n, g.groups, channels, g.h, g.w), (x_n, channels * x_c, x_c, x_h, x_w))
    weight = Strided.of((g.k, channels, g.r, g.s), w_strides)
    if copies_weight := weight.merged(2) is None:
        weight = Strided.dense(weight.sizes)
    weight = Strided((g.k, channels, taps), (*weight.strides[:2], weight.merged(2) or 0))

    def is_ready(tensor: Strided, axis: int) -> bool:
        others = tensor.strides[:axis] + tensor.strides[axis + 1 :]
        return (
            channels == pitch
            and tensor.strides[axis] == 1
            and math.gcd(widest, *others) >= min(pitch, widest)
        )

    packs_x = repacks and not (is_aligned[0] and is_ready(x, 2))
    packs_weight = repacks and not (is_aligned[1] and is_ready(weight, 1))
    if copies_x := packs_x and None in (x.merged(0), x.merged(3)):
        x = Strided.dense(x.sizes)
    sources = []
    if packs_weight:
        sources.append(Source(g.k, taps, *weight.strides))
        weight = Strided.of((g.k, pitch, taps), (taps * pitch, 1, pitch))
    if packs_x:
        sources.append(Source(g.n * g.groups, g.h * g.w, x.merged(0) or 0, x.strides[2], x.merged(3) or 0))
        image = g.h * g.w * pitch
        x = Strided.of((g.n, g.groups, pitch, g.h, g.w), (g.groups * image, image, 1, g.w * pitch, pitch))
    packing = Packing(sources, channels, pitch, widest, is_early) if sources else None
    return _Operands(copies_x, copies_weight, packs_x, packs_weight, packing, x, weight)


@functools.lru_cache(maxsize=1024)
def _launch(
    g: Geometry,
    x: Strided,
    weight: Strided,
    dtype: torch.dtype,
    precision: str,
    shared_memory: int,
    *tiles: int,
) -> tuple[Ints, tuple[Any, ...], dict[str, Any]]:
    """The grid, the arguments that follow the tensors, and the options."""
    (x_n, x_group, x_c, x_h, x_w), (w_k, w_c, w_tap) = x.strides, weight.strides
    (_, channels, taps), widest, plane = weight.sizes, 16 // dtype.itemsize, g.p * g.q
    is_pointwise = (taps, g.p, g.q) == (1, g.h, g.w) and not g.is_padded
    if x_c == 1:
        x_contiguous, x_vector = "channels", math.gcd(widest, channels, x_n, x_group, x_h, x_w)
    elif is_pointwise and x.merged(3) == 1:
        x_contiguous, x_vector = "pixels", math.gcd(widest, plane, x_n, x_group, x_c)
    else:
        x_contiguous, x_vector = "neither", 1
    w_contiguous = (w_c, w_tap) == Strided.of((channels, taps), (1, channels)).strides

    block_k, block_pixels, block_c, warps, stages = tiles
    if dtype is torch.float32 and precision == "ieee":
        block_k, block_pixels = pipeline.smaller_tile(block_k, block_pixels, warps)
    block_c, filters = pipeline.block_depth(block_c, dtype), g.k // g.groups
    stages = pipeline.stages_that_fit(
        stages, (block_k + block_pixels) * block_c * dtype.itemsize, shared_memory
    )
    reach = max(x.reach, weight.reach, g.n * g.k * plane, g.h + 2 * g.padding[0], g.w + 2 * g.padding[1])
    scalars = (
        *(cdiv(taps * channels, block_c), g.n, g.h, g.w, g.p, g.q, *x.strides, *weight.strides),
        g.layer(channels),
    )
    options = {
        "X_CONTIGUOUS": x_contiguous,
        "X_VECTOR": x_vector,
        "W_CONTIGUOUS": w_contiguous,
        "W_VECTOR": math.gcd(widest, w_k) if w_contiguous else 1,
        "CHANNELS_LAST": g.is_channels_last,
        "PLANE_VECTOR": 1 if g.is_channels_last and x_contiguous != "pixels" else math.gcd(widest, plane),
        "WIDE": reach + block_pixels + stages * block_c > INT32_MAX,
        "PRECISION": precision,
        "BLOCK_K": block_k,
        "BLOCK_PIXELS": block_pixels,
        "BLOCK_C": block_c,
        "num_warps": warps,
        "num_stages": stages,
    }
    return (grid_size(cdiv(g.n * plane, block_pixels) * g.groups * cdiv(filters, block_k)),), scalars, options
