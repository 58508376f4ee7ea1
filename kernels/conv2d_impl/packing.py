"""Repacks images and filters with their channels innermost, which is how tensor cores read them fastest."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from veritune.kernels.common.launch import INT32_MAX, cdiv, ceil_pow2, grid_size
from veritune.kernels.common.pipeline import along_last, multiple
from veritune.kernels.conv2d_impl.shapes import Strided

_TILE = 4096


class Source(NamedTuple):
    """A tensor to pack, seen as (n, channels, plane). A plane is an image's pixels or a filter's taps."""

    n: int
    plane: int
    stride_n: int
    stride_c: int
    stride_pixel: int


class Packing:
    """The launch that packs one or two tensors, each into a dense (n, plane, pitch) one."""

    def __init__(self, sources: list[Source], channels: int, pitch: int, widest: int, signals: bool) -> None:
        block_c = min(ceil_pow2(pitch), 64)
        block_pixels = min(_TILE // block_c, 512)
        self.counts, self.scalars, self.programs, reach = [], [], [], 0
        for n, plane, stride_n, stride_c, stride_pixel in sources:
            vector = math.gcd(widest, plane, stride_n, stride_c) if stride_pixel == 1 else 1
            self.counts.append(n * plane * pitch)
            self.scalars.append((n * plane, plane, stride_n, stride_c, stride_pixel, vector))
            self.programs.append(cdiv(n * plane, block_pixels) * cdiv(pitch, block_c))
            source = Strided((n, channels, plane), (stride_n, stride_c, stride_pixel))
            reach = max(reach, source.reach, n * plane * pitch + _TILE)
        self.grid = (grid_size(sum(self.programs)),)
        self.constants = (channels, pitch, reach > INT32_MAX, block_c, block_pixels, signals)

    def __call__(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        packed = [tensor.new_empty(count) for tensor, count in zip(tensors, self.counts, strict=True)]
        pack_kernel[self.grid](
            *(tensors[0], packed[0], *self.scalars[0]),
            *(tensors[-1], packed[-1], *self.scalars[-1]),
            *(self.programs[0], *self.constants),
        )
        return packed


_SIZES = [f"{tensor}_{size}" for tensor in "ab" for size in ("pixels", "plane", "n", "c", "pixel")]


@triton.jit(do_not_specialize=["split", *_SIZES])
def pack_kernel(
    a: tl.tensor,
    a_packed: tl.tensor,
    a_pixels: tl.tensor,
    a_plane: tl.tensor,
    a_n: tl.tensor,
    a_c: tl.tensor,
    a_pixel: tl.tensor,
    A_VECTOR: tl.constexpr,
    b: tl.tensor,
    b_packed: tl.tensor,
    b_pixels: tl.tensor,
    b_plane: tl.tensor,
    b_n: tl.tensor,
    b_c: tl.tensor,
    b_pixel: tl.tensor,
    B_VECTOR: tl.constexpr,
    split: tl.tensor,
    CHANNELS: tl.constexpr,
    PITCH: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    SIGNAL: tl.constexpr,
) -> None:
    """Packs two tensors in one launch: the first `split` programs pack a, and the others b."""
    if SIGNAL:  # The next kernel may start, and will wait for this one before it reads.
        tl.extra.cuda.gdc_launch_dependents()
    program = tl.program_id(0).to(tl.int64 if WIDE else tl.int32)
    if program < split:
        _pack_tile(
            program, a, a_packed, a_pixels, a_plane, a_n, a_c, a_pixel, A_VECTOR,
            CHANNELS, PITCH, BLOCK_C, BLOCK_PIXELS,
        )  # fmt: skip
    else:
        _pack_tile(
            program - split, b, b_packed, b_pixels, b_plane, b_n, b_c, b_pixel, B_VECTOR,
            CHANNELS, PITCH, BLOCK_C, BLOCK_PIXELS,
        )  # fmt: skip


@triton.jit
def _pack_tile(
    program: tl.tensor,
    source: tl.tensor,
    packed: tl.tensor,
    pixels: tl.tensor,
    plane: tl.tensor,
    stride_n: tl.tensor,
    stride_c: tl.tensor,
    stride_pixel: tl.tensor,
    VECTOR: tl.constexpr,
    CHANNELS: tl.constexpr,
    PITCH: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
) -> None:
    """Copies a tile from (n, CHANNELS, plane) to (n, plane, PITCH), and pads the channels with zeros.

    VECTOR is above 1 only where planes are contiguous.
    """
    BLOCKS: tl.constexpr = (PITCH + BLOCK_C - 1) // BLOCK_C
    channels = program % BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C)
    at = program // BLOCKS * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    pixels, plane = multiple(pixels, VECTOR), multiple(plane, VECTOR)
    starts = at // plane * multiple(stride_n, VECTOR) + (
        at % plane if VECTOR > 1 else at % plane * stride_pixel
    )
    offsets = along_last((channels * multiple(stride_c, VECTOR))[:, None], starts[None, :], VECTOR == 1)
    is_pixel = (at < pixels)[None, :]
    values = tl.load(source + offsets, (channels < CHANNELS)[:, None] & is_pixel, other=0.0)
    tl.store(
        packed + (channels[:, None] + at[None, :] * PITCH), values, (channels < PITCH)[:, None] & is_pixel
    )
