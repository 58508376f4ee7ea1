"""Where a selection reads its rows and writes its results: on the host, and in device code."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from veritune.kernels.ranks import EMPTY_PAIR, pack, rank_of


class Rows(NamedTuple):
    """Rows of `n` floats, or of pairs. Row r starts at [r // inner, 0, r % inner] of three axes."""

    data: torch.Tensor
    rows: int
    n: int
    inner: int
    stride_outer: int
    stride_n: int
    stride_inner: int
    lengths: torch.Tensor | None = None  # Of each row, where they are only known on the device.

    @classmethod
    def of(cls, x: torch.Tensor, lengths: torch.Tensor | None = None) -> "Rows":
        """The rows along axis 1 of (outer, n) or (outer, n, inner)."""
        outer, n, inner = (*x.shape, 1)[:3]
        stride_outer, stride_n, stride_inner = (*x.stride(), 0)[:3]
        if inner == 1:
            return cls(x, outer, n, 1, stride_outer * (outer > 1), stride_n, 0, lengths)
        if outer == 1 or stride_outer == inner * stride_inner:
            return cls(x, outer * inner, n, 1, stride_inner, stride_n, 0, lengths)
        return cls(x, outer * inner, n, inner, stride_outer, stride_n, stride_inner, lengths)

    @property
    def operands(self) -> tuple[Any, ...]:
        """The arguments of `row_starts`, and then the stride along a row."""
        return self.data, (self.inner, self.stride_outer, self.stride_inner), self.stride_n


class Results(NamedTuple):
    """Contiguous (outer, width, inner) tensors of values and indices; or of pairs, with no indices."""

    values: torch.Tensor
    indices: torch.Tensor | None
    width: int
    inner: int = 1

    @classmethod
    def pairs(cls, rows: int, width: int, device: torch.device) -> "Results":
        return cls(torch.empty((rows, width), dtype=torch.int64, device=device), None, width)


@triton.jit
def row_starts(x: tl.tensor, layout: tl.tuple, rows: tl.tensor) -> tl.tensor:
    """`layout` is `inner`, and the strides of the outer and the inner axis."""
    return x + (rows // layout[0] * layout[1] + rows % layout[0] * layout[2])


@triton.jit
def result_offsets(width: tl.tensor, inner: tl.tensor, rows: tl.tensor, places: tl.tensor) -> tl.tensor:
    return (rows // inner * width + places) * inner + rows % inner


@triton.jit
def load_pairs(
    starts: tl.tensor, stride: tl.tensor, columns: tl.tensor, mask: tl.tensor, LARGEST: tl.constexpr
) -> tl.tensor:
    found = tl.load(starts + columns * stride, mask)
    if found.dtype != tl.int64:
        found = pack(rank_of(found, LARGEST), columns)
    return tl.where(mask, found, EMPTY_PAIR)
