"""Prepares matmul's operands for a launch.

`problem_of` describes two tensors of any rank and strides as one batch of matrix products. `aligned` replaces
an operand by a padded copy where it could otherwise be read only an element or two at a time.
"""

import functools
import itertools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

import veritune as vt
from veritune.kernels.common.launch import Ints, cdiv, grid_size
from veritune.kernels.common.pipeline import along_last

# A copy pays if each element is used this many times, and the product has this many multiplies.
_ENOUGH_REUSE, _ENOUGH_WORK = 128, 1 << 26
_LINES, _WIDTH = 8, 256


class Operand(NamedTuple):
    """The layout of a as (M, K) matrices, or of b as (N, K) ones. An axis of size 1 has stride 0."""

    batch_strides: Ints
    stride_row: int
    stride_k: int
    contiguous: str  # The axis of stride 1: "row", "k" or "neither".
    # Elements in a load, of up to 16 bytes. It divides the other strides, and that axis's size unless padded.
    vector: int
    last: int  # The largest offset within one matrix.


class Problem(NamedTuple):
    """A call of matmul as `batch` products of an (m, k) by a (k, n) matrix."""

    result_shape: Ints
    batch_sizes: Ints  # Innermost first, and never empty.
    batch: int
    m: int
    n: int
    k: int
    a: Operand
    b: Operand


def problem_of(a: torch.Tensor, b: torch.Tensor) -> Problem:
    return _problem(a.shape, a.stride(), b.shape, b.stride(), 16 // a.element_size())


@functools.lru_cache(maxsize=1024)
def _problem(a_shape: Ints, a_strides: Ints, b_shape: Ints, b_strides: Ints, widest: int) -> Problem:
    def refuse(cause: str) -> vt.InputError:
        return vt.InputError(f"matmul cannot multiply {tuple(a_shape)} by {tuple(b_shape)}: {cause}.")

    if not a_shape or not b_shape:
        raise refuse("each needs at least one axis")
    a_axes, b_axes = _axes(a_shape, a_strides), _axes(b_shape, b_strides)
    *a_batch, (m, a_row), (k, a_k) = a_axes if len(a_axes) > 1 else [(1, 0), *a_axes]
    *b_batch, (b_depth, b_k), (n, b_row) = b_axes if len(b_axes) > 1 else [*b_axes, (1, 0)]
    if k != b_depth:
        raise refuse(f"a has {k} columns, but b has {b_depth} rows")

    sizes: list[int] = []
    walks: list[tuple[int, int, int]] = []  # Batch axes, merged where one stride walks them in both operands.
    pairs = itertools.zip_longest(reversed(a_batch), reversed(b_batch), fillvalue=(1, 0))
    for (a_size, a_step), (b_size, b_step) in pairs:
        if a_size != b_size and 1 not in (a_size, b_size):
            raise refuse(f"batch sizes {a_size} and {b_size} must be equal, or one of them 1")
        size = b_size if a_size == 1 else a_size
        sizes.insert(0, size)
        if walks and (a_step, b_step) == (walks[-1][0] * walks[-1][1], walks[-1][0] * walks[-1][2]):
            walks[-1] = (walks[-1][0] * size, *walks[-1][1:])
        elif size != 1:
            walks.append((size, a_step, b_step))
    result_shape = (*sizes, *[m] * (len(a_shape) > 1), *[n] * (len(b_shape) > 1))

    if walks and walks[0][2] == 0 and (m == 1 or walks[0][1] == m * a_row):
        # Consecutive matrices of a that are multiplied by the same b form one tall matrix.
        size, a_step, _ = walks.pop(0)
        m, a_row = m * size, a_step if m == 1 else a_row
    batch_sizes, a_steps, b_steps = zip(*(walks or [(1, 0, 0)]), strict=True)
    a, b = _operand(a_steps, m, a_row, k, a_k, widest), _operand(b_steps, n, b_row, k, b_k, widest)
    return Problem(result_shape, batch_sizes, math.prod(batch_sizes), m, n, k, a, b)


def _axes(shape: Ints, strides: Ints) -> list[tuple[int, int]]:
    return [(size, stride * (size != 1)) for size, stride in zip(shape, strides, strict=True)]


def _operand(batch_strides: Ints, rows: int, stride_row: int, k: int, stride_k: int, widest: int) -> Operand:
    if stride_k == 1:
        contiguous, vector = "k", math.gcd(widest, k, stride_row, *batch_strides)
    elif stride_row == 1:
        contiguous, vector = "row", math.gcd(widest, rows, stride_k, *batch_strides)
    else:
        contiguous, vector = "neither", 1
    last = (rows - 1) * stride_row + (k - 1) * stride_k
    return Operand(batch_strides, stride_row, stride_k, contiguous, vector, last)


def aligned(
    a: torch.Tensor, b: torch.Tensor, problem: Problem, to_sectors: bool = False
) -> tuple[torch.Tensor, torch.Tensor, Problem]:
    """Returns the same product, with a padded copy of each unaligned operand that is reused enough to pay.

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
    # The padding is zeros, so a load may read a whole vector past the end of a line.
    left = problem.a._replace(vector=widest) if copies_a else problem.a
    right = problem.b._replace(vector=widest) if copies_b else problem.b
    return a, b, problem._replace(a=left, b=right)


def _padded(x: torch.Tensor) -> torch.Tensor:
    """Copies x with its lines padded to 128 bytes. It keeps its contiguous axis and its broadcast axes."""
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
