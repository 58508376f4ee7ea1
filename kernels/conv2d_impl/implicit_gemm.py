"""The `implicit_gemm` algorithm: a convolution as a matrix product on tensor cores.

It multiplies filters by patches of the image, over a filter's taps and channels. The patches are gathered as
they are needed, and never written to memory.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from veritune.kernels.common import pipeline
from veritune.kernels.common.arguments import Config
from veritune.kernels.common.launch import (
    INT32_MAX,
    Ints,
    can_launch_early,
    cdiv,
    early_launch,
    gpu_of,
    grid_size,
)
from veritune.kernels.common.pipeline import along_last, multiple
from veritune.kernels.common.precision import allows_tf32
from veritune.kernels.conv2d_impl.packing import Packing, Source
from veritune.kernels.conv2d_impl.shapes import Geometry, Strided

_PARAMETERS = ("REPACK", "BLOCK_K", "BLOCK_PIXELS", "BLOCK_C", "num_warps", "num_stages")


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


def uses_tf32(x: torch.Tensor) -> bool:
    """Whether both matmul's and cuDNN's settings allow TF32. cuDNN's alone is on by default."""
    return allows_tf32(x) and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


class _Operands(NamedTuple):
    """Which tensors are copied or packed before the product, and their layouts afterwards."""

    copies_x: bool  # A contiguous copy, needed if two axes that the kernel merges have no common stride.
    copies_weight: bool
    packs_x: bool
    packs_weight: bool
    packing: Packing | None
    x: Strided  # (n, groups, channels, h, w)
    weight: Strided  # (k, channels, taps)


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
    """Decides what to repack so that channels load 16 bytes at a time. A tensor that already does is kept."""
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
    """Plans a launch: the grid, the arguments that follow the tensors, and the keyword options."""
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


_SIZES = ["trips", "n", "h", "w", "p", "q", "x_n", "x_group", "x_c", "x_h", "x_w", "w_k", "w_c", "w_tap"]


@triton.jit(do_not_specialize=_SIZES)
def gemm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    trips: tl.tensor,
    n: tl.tensor,
    h: tl.tensor,
    w: tl.tensor,
    p: tl.tensor,
    q: tl.tensor,
    x_n: tl.tensor,
    x_group: tl.tensor,
    x_c: tl.tensor,
    x_h: tl.tensor,
    x_w: tl.tensor,
    w_k: tl.tensor,
    w_c: tl.tensor,
    w_tap: tl.tensor,
    LAYER: tl.constexpr,
    X_CONTIGUOUS: tl.constexpr,
    X_VECTOR: tl.constexpr,
    W_CONTIGUOUS: tl.constexpr,
    W_VECTOR: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    PLANE_VECTOR: tl.constexpr,
    WIDE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Computes one tile of one group's results.

    Pixels are numbered across the batch, and depth across taps and channels, so tiles are full whatever the
    sizes. X_CONTIGUOUS is "channels", "pixels" (for a 1 x 1 filter that reads every pixel in order) or
    "neither". X_VECTOR and W_VECTOR divide their tensor's contiguous size and its other strides.
    PLANE_VECTOR divides p * q.
    """
    FILTER_BLOCKS: tl.constexpr = (LAYER.filters + BLOCK_K - 1) // BLOCK_K
    DEPTH: tl.constexpr = LAYER.r * LAYER.s * LAYER.channels
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    program = tl.program_id(0).to(INDEX)
    filters = program % FILTER_BLOCKS * BLOCK_K + tl.arange(0, BLOCK_K)
    group = program // FILTER_BLOCKS % LAYER.groups
    at = program // (FILTER_BLOCKS * LAYER.groups) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    plane = multiple(p.to(INDEX) * q, PLANE_VECTOR)
    x_c, x_h, x_w = x_c.to(INDEX), multiple(x_h.to(INDEX), X_VECTOR), multiple(x_w.to(INDEX), X_VECTOR)

    # Past the end, a tile repeats filters and pixels. That costs less than a mask on every load.
    image, within = at // plane % n, at % plane
    top, left = within // q * LAYER.stride_h - LAYER.pad_h, within % q * LAYER.stride_w - LAYER.pad_w
    corners = image * multiple(x_n, X_VECTOR) + group * multiple(x_group, X_VECTOR)
    corners += within if X_CONTIGUOUS == "pixels" else top * x_h + left * x_w
    rows = (group * LAYER.filters + filters % LAYER.filters) * multiple(w_k, W_VECTOR)

    if EARLY:
        tl.extra.cuda.gdc_wait()
    total = tl.zeros((BLOCK_K, BLOCK_PIXELS), tl.float32)
    for trip in range(trips):  # With a constant count, the loop would be unrolled and compile slowly.
        start = tl.cast(trip, INDEX) * BLOCK_C
        depths = start + tl.arange(0, BLOCK_C)
        if LAYER.channels % BLOCK_C == 0:  # The tile lies within one tap.
            taps = tl.full((BLOCK_C,), start // LAYER.channels, INDEX)
            channels = start // BLOCK_C % (LAYER.channels // BLOCK_C) * BLOCK_C + tl.arange(0, BLOCK_C)
        else:
            taps, channels = depths // LAYER.channels, depths % LAYER.channels
        down, across = taps // LAYER.s * LAYER.dilation_h, taps % LAYER.s * LAYER.dilation_w
        steps = channels if X_CONTIGUOUS == "channels" else channels * multiple(x_c, X_VECTOR)
        steps += down * x_h + across * x_w
        columns = depths if W_CONTIGUOUS else taps * w_tap + channels * w_c

        is_depth = (depths < DEPTH) | (DEPTH % BLOCK_C == 0)
        is_inside = is_depth[:, None]
        if LAYER.is_padded:
            row, column = down[:, None] + top[None, :], across[:, None] + left[None, :]
            is_inside &= (row >= 0) & (row < h) & (column >= 0) & (column < w)
        w_offsets = along_last(rows[:, None], columns[None, :], not W_CONTIGUOUS)
        x_offsets = along_last(steps[:, None], corners[None, :], X_CONTIGUOUS != "channels" and X_VECTOR == 1)
        weights = tl.load(weight + w_offsets, is_depth[None, :], other=0.0)
        patches = tl.load(x + x_offsets, is_inside, other=0.0)
        total = tl.dot(weights, patches, total, input_precision=PRECISION)

    outputs, is_filter = group * LAYER.filters + filters, filters < LAYER.filters
    if bias is not None:
        total += tl.load(bias + outputs, is_filter).to(tl.float32)[:, None]
    if CHANNELS_LAST:
        offsets = outputs[:, None] + at[None, :] * (LAYER.groups * LAYER.filters)
    else:
        places = image * (LAYER.groups * LAYER.filters) * plane + within
        offsets = along_last(outputs[:, None] * plane, places[None, :], PLANE_VECTOR == 1)
    tl.store(y + offsets, total.to(y.dtype.element_ty), is_filter[:, None] & (at < n * plane)[None, :])
