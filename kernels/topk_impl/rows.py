"""How topk's kernels address the rows that they read and the results that they write."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from veritune.kernels.common.launch import gpu_of
from veritune.kernels.common.ranks import empty_of, pack, pack_short, rank_of


class Rows(NamedTuple):
    """The rows to select from, each of `n` floats or pairs.

    Seen as (outer, n, inner), the data has row r at [r // inner, :, r % inner].
    """

    data: torch.Tensor
    rows: int
    n: int
    inner: int
    stride_outer: int
    stride_n: int
    stride_inner: int
    lengths: torch.Tensor | None = None  # The length of each row, if only the device knows it.

    @classmethod
    def of(cls, x: torch.Tensor, lengths: torch.Tensor | None = None) -> "Rows":
        """The rows along axis 1 of an (outer, n) or (outer, n, inner) tensor."""
        outer, n, inner = (*x.shape, 1)[:3]
        stride_outer, stride_n, stride_inner = (*x.stride(), 0)[:3]
        if inner == 1:
            return cls(x, outer, n, 1, stride_outer * (outer > 1), stride_n, 0, lengths)
        if outer == 1 or stride_outer == inner * stride_inner:
            return cls(x, outer * inner, n, 1, stride_inner, stride_n, 0, lengths)
        return cls(x, outer * inner, n, inner, stride_outer, stride_n, stride_inner, lengths)

    @property
    def vector(self) -> int:
        """How many neighbouring columns a thread loads at once. Triton needs multiples of 16 to vectorize."""
        is_aligned = (self.data.data_ptr() | self.stride_outer | self.stride_inner) % 16 == 0
        return 16 // self.data.element_size() if is_aligned and self.stride_n == 1 else 1

    @property
    def pair(self) -> torch.dtype:
        """The narrowest integer type that holds these rows' pairs."""
        if not self.data.is_floating_point():
            return self.data.dtype
        return torch.int32 if self.data.element_size() == 2 and self.n <= 2**16 else torch.int64

    @property
    def operands(self) -> tuple[Any, ...]:
        """The first arguments of a kernel: the data, its layout for `row_starts`, and a row's stride."""
        return self.data, (self.inner, self.stride_outer, self.stride_inner), self.stride_n

    def launch_holding(self, pairs: int, warps: int) -> dict[str, int]:
        """Launch options for a program that holds this many pairs in its registers.

        With no limit, ptxas takes so many more for addresses that fewer programs share a multiprocessor.
        """
        words = pairs * self.pair.itemsize // (4 * 32 * warps)
        registers = max(words * 3 // 2 + 32, 64)
        is_limited = gpu_of(self.data.device).capability > 0 and registers <= min(128, 2048 // warps)
        return {"num_warps": warps} | ({"maxnreg": registers} if is_limited else {})


class Results(NamedTuple):
    """Where a selection writes: contiguous (outer, width, inner) tensors of values and indices.

    If `indices` is None, `values` takes packed pairs for a later launch.
    """

    values: torch.Tensor
    indices: torch.Tensor | None
    width: int
    inner: int = 1

    @classmethod
    def pairs(cls, rows: int, width: int, beside: torch.Tensor, pair: torch.dtype = torch.int64) -> "Results":
        """Allocates a buffer for pairs, on the device of another tensor."""
        return cls(beside.new_empty((rows, width), dtype=pair), None, width)


@triton.jit
def row_starts(x: tl.tensor, layout: tl.tuple, rows: tl.tensor) -> tl.tensor:
    """Points at each row's first element. `layout` is (inner, stride_outer, stride_inner)."""
    return x + (rows // layout[0] * layout[1] + rows % layout[0] * layout[2])


@triton.jit
def result_offsets(width: tl.tensor, inner: tl.tensor, rows: tl.tensor, places: tl.tensor) -> tl.tensor:
    return (rows // inner * width + places) * inner + rows % inner


@triton.jit
def load_pairs(
    starts: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    LARGEST: tl.constexpr,
    PAIR: tl.constexpr,
) -> tl.tensor:
    """Loads pairs of the integer type PAIR. Floats are packed with their columns."""
    found = tl.load(starts + columns * stride, mask)
    if found.dtype.is_floating():
        found = pair_of(found, columns, LARGEST, PAIR)
    return tl.where(mask, found, empty_of(PAIR))


@triton.jit
def pair_of(floats: tl.tensor, columns: tl.tensor, LARGEST: tl.constexpr, PAIR: tl.constexpr) -> tl.tensor:
    ranks = rank_of(floats, LARGEST)
    return pack_short(ranks, columns) if PAIR.is_int32() else pack(ranks, columns)
