"""Aligned copies of operands that could otherwise be read only an element or two at a time."""

import torch
import triton
import triton.language as tl

from veritune.kernels.products.problem import Problem, problem_of
from veritune.kernels.products.tiles import along_last
from veritune.kernels.sizes import cdiv, grid_size

# A copy pays where each element meets this many of the other operand, in a product of this many multiplies.
_ENOUGH_REUSE, _ENOUGH_WORK = 128, 1 << 26
_LINES, _WIDTH = 8, 256


@triton.jit(do_not_specialize=["count", "lines", "length", "stride_matrix", "stride_line", "stride_element"])
def pad_kernel(
    source: tl.tensor,
    padded: tl.tensor,
    count: tl.tensor,
    lines: tl.tensor,
    length: tl.tensor,
    pitch: tl.tensor,
    stride_matrix: tl.tensor,
    stride_line: tl.tensor,
    stride_element: tl.tensor,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Copies `count` lines, `lines` to a matrix, and fills each with zeros from `length` to `pitch`."""
    blocks = tl.cdiv(pitch, WIDTH)
    rows = (tl.program_id(0) // blocks).to(tl.int64) * LINES + tl.arange(0, LINES)
    columns = (tl.program_id(0) % blocks).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    starts = (
        rows * stride_line if lines == count else rows // lines * stride_matrix + rows % lines * stride_line
    )
    offsets = along_last(starts[:, None], columns[None, :] * stride_element)
    is_row = (rows < count)[:, None]
    values = tl.load(source + offsets, is_row & (columns < length)[None, :], other=0.0)
    tl.store(padded + (rows[:, None] * pitch + columns[None, :]), values, is_row & (columns < pitch)[None, :])


def aligned(
    a: torch.Tensor, b: torch.Tensor, problem: Problem, to_sectors: bool = False
) -> tuple[torch.Tensor, torch.Tensor, Problem]:
    """The same product, with a copy in place of each operand that is unaligned and worth one.

    With `to_sectors`, lines that start in the middle of a 32-byte sector of the cache count as unaligned too.
    """

    def is_unaligned(x: torch.Tensor, vector: int) -> bool:
        straddles = to_sectors and max(x.stride()[-2:]) % (2 * widest) != 0
        return vector < widest or x.data_ptr() % 16 != 0 or straddles

    work = problem.batch * problem.m * problem.n * problem.k
    if work < _ENOUGH_WORK or min(a.dim(), b.dim(), *a.shape[-2:], *b.shape[-2:]) == 1:
        return a, b, problem
    widest = 16 // a.element_size()
    copies_a = problem.n >= _ENOUGH_REUSE and is_unaligned(a, problem.a.vector)
    copies_b = problem.m >= _ENOUGH_REUSE and is_unaligned(b, problem.b.vector)
    if not (copies_a or copies_b):
        return a, b, problem
    a, b = _padded(a) if copies_a else a, _padded(b) if copies_b else b
    problem = problem_of(a, b)
    # The zeros let a load run on to the end of its vector.
    left = problem.a._replace(vector=widest) if copies_a else problem.a
    right = problem.b._replace(vector=widest) if copies_b else problem.b
    return a, b, problem._replace(a=left, b=right)


def _padded(x: torch.Tensor) -> torch.Tensor:
    """x with its lines padded to 128 bytes. It keeps its contiguous axis, and a broadcast batch stays so."""
    if x.stride(-2) == 1 and x.stride(-1) != 1:
        return _padded(x.mT).mT
    distinct = x[tuple(slice(None if stride else 1) for stride in x.stride()[:-2])]
    (lines, length), line = x.shape[-2:], 128 // x.element_size()
    source, pitch = distinct.reshape(-1, lines, length), cdiv(length, line) * line
    padded, count = x.new_empty((*distinct.shape[:-1], pitch)), len(source) * lines
    pad_kernel[(grid_size(cdiv(count, _LINES) * cdiv(pitch, _WIDTH)),)](
        source, padded, count, lines, length, pitch, *source.stride(), LINES=_LINES, WIDTH=_WIDTH
    )
    return padded[..., :length].expand(x.shape)
