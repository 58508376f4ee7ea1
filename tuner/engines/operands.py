"""Random matrices in the formats that the engines multiply, their exact values, and the comparison."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from veritune.tuner.engines.layers import FP8, INT4_WEIGHTS, Layer

_EXACT_AT_ONCE = 1 << 26  # Values. A whole stack in float32 may not fit.


@dataclass(frozen=True)
class Operand:
    """A matrix, or a stack of them.

    Attributes:
        scales: One for each `tile` of values, if they are quantised.
        zeros: The zero of each tile, if it is not the middle of the unsigned values' range.
        is_packed: A byte has two values of a row, the first in its low half. It has two zeros of a column.
    """

    values: torch.Tensor
    scales: torch.Tensor | None = None
    zeros: torch.Tensor | None = None
    tile: tuple[int, int] = (1, 1)
    is_packed: bool = False

    def exact(self, at: slice = slice(None)) -> torch.Tensor:
        """The values in float32, of some of the matrices if it is a stack."""
        values = (_unpacked(self.values[at], -1) if self.is_packed else self.values[at]).float()
        if self.zeros is not None:
            values = values - self._spread(
                _unpacked(self.zeros[at], -2) if self.is_packed else self.zeros[at], values
            )
        elif self.values.dtype == torch.uint8:
            values = values - (8 if self.is_packed else 128)
        if self.scales is None:
            return values
        # Groups have 16-bit scales, and their kernel rounds each scaled weight to that dtype.
        return (values * self._spread(self.scales[at], values)).to(self.scales.dtype).float()

    def exact_matrices(self) -> Iterator[torch.Tensor]:
        """Each matrix of a stack. Many are converted at once, since a launch costs more than one's values."""
        step = max(_EXACT_AT_ONCE // self.values[0].numel(), 1)
        for first in range(0, len(self.values), step):
            yield from self.exact(slice(first, first + step)).unbind()

    def rows(self, index: torch.Tensor) -> "Operand":
        """The rows of a matrix at each index, with their scales."""
        has_row_scales = self.scales is not None and self.tile[0] == 1
        values = self.values.view(torch.uint8)[index].view(self.values.dtype)  # Not every op takes fp8.
        scales = self.scales[index] if self.scales is not None and has_row_scales else self.scales
        return Operand(values, scales, tile=self.tile)

    def _spread(self, tiles: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        for axis, size in enumerate(self.tile, -2):
            if size > 1 and tiles.shape[axis] > 1:
                tiles = tiles.repeat_interleave(size, axis).narrow(axis, 0, like.shape[axis])
        return tiles


def _unpacked(packed: torch.Tensor, axis: int) -> torch.Tensor:
    return torch.stack([packed & 15, packed >> 4], axis).flatten(axis - 1, axis)


def random_tokens(layer: Layer, rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Operand:
    """Activations. They are made in their quantised form, so that no config is timed with the quantising."""
    if not layer.quantises_tokens:
        return Operand(torch.randn(rows, columns, dtype=dtype, device=device))
    has_row_scales = layer.block_k or layer.per_channel_quant
    tile = 1 if has_row_scales else 1 << 30, layer.block_k or columns
    return _quantised(layer, (rows, columns), tile, 1.0, dtype, device)


def random_weights(layer: Layer, sizes: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Operand:
    """Weights whose products with `random_tokens` are about 1."""
    *_, rows, columns = sizes
    if layer.quant is None:
        return Operand(torch.empty(sizes, dtype=dtype, device=device).normal_(std=columns**-0.5))
    tile = (
        layer.block_n or (1 if layer.block_k or layer.per_channel_quant else rows),
        layer.block_k or columns,
    )
    return _quantised(layer, sizes, tile, columns**-0.5, dtype, device)


def _quantised(
    layer: Layer,
    sizes: tuple[int, ...],
    tile: tuple[int, int],
    magnitude: float,
    dtype: torch.dtype,
    device: torch.device,
) -> Operand:
    *stack, rows, columns = sizes
    tiles = math.ceil(rows / tile[0]), math.ceil(columns / tile[1])
    per_byte = 2 if layer.quant == INT4_WEIGHTS else 1
    if layer.quant == FP8:
        values = torch.empty(sizes, dtype=torch.bfloat16, device=device).normal_(std=64).clamp_(-448, 448)
        values = values.to(torch.float8_e4m3fn)
    else:
        values = torch.empty(*stack, rows, columns // per_byte, dtype=torch.uint8, device=device).random_()
        values = values if layer.has_groups else values.view(torch.int8)
    # Scales differ widely, so that a config which reads the wrong one is far off.
    typical = magnitude / (4 if per_byte == 2 else 64)
    scales = torch.empty(*stack, *tiles, device=device).uniform_(0.5 * typical, 1.5 * typical)
    zeros = None
    if layer.zero_points:
        zeros = torch.empty(*stack, rows // per_byte, tiles[1], dtype=torch.uint8, device=device).random_()
    return Operand(values, scales.to(dtype) if layer.has_groups else scales, zeros, tile, per_byte == 2)


def expect_product(
    name: str,
    got: torch.Tensor,
    exact: torch.Tensor,
    layer: Layer,
    terms: int,
    rows: torch.Tensor | None = None,
) -> None:
    """Raises an AssertionError unless every element of the `rows`, a sum of so many `terms`, is close.

    The built-in comparison would run the reference 17 more times, on gigabytes of weights in float64. But a
    product's error is known: the output's rounding, and a share of the size that is typical of its row.
    """
    if got.shape != exact.shape:
        raise AssertionError(f"{name} has the shape {tuple(got.shape)}, not {tuple(exact.shape)}")
    rounding = share = 2 * torch.finfo(got.dtype).eps
    if layer.quant == FP8:  # Hopper sums fp8 products in 14 bits, until a block's scale is applied.
        share = max(share, 2**-7) + (layer.block_k or terms) * 2**-16
    typical = torch.linalg.vector_norm(exact, dim=1, keepdim=True) * exact.shape[1] ** -0.5
    is_close = (got - exact).abs_().sub_(exact.abs(), alpha=rounding) <= share * typical
    is_wrong = ~is_close.all(1) if rows is None else rows & ~is_close.all(1)
    if is_wrong.any():
        row = int(is_wrong.int().argmax())
        column = int(is_close[row].int().argmin())
        raise AssertionError(
            f"{name} differs in {int(is_wrong.sum())} of {len(exact)} rows. At [{row}, {column}] it is "
            f"{float(got[row, column]):.4g}, not {float(exact[row, column]):.4g}"
        )
