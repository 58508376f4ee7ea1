"""Two tensors as one batch of matrix products, in terms of their sizes and strides alone."""

import functools
import itertools
import math
from typing import NamedTuple

import torch

import veritune as vt
from veritune.kernels.sizes import Ints


class Operand(NamedTuple):
    """a as (M, K) matrices, or b as (N, K). An axis of size 1 has stride 0."""

    batch_strides: Ints
    stride_row: int
    stride_k: int
    contiguous: str  # the axis of stride 1: "row", "k" or "neither"
    vector: int  # divides every other stride, and that axis's size unless zeros follow; at most 16 bytes
    last: int  # the largest offset within one matrix


class Problem(NamedTuple):
    result_shape: Ints
    batch_sizes: Ints  # innermost first; at least one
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
    walks: list[tuple[int, int, int]] = []  # Neighbours that both operands cross with one stride are merged.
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
        # Matrices of a that follow one another and meet the same b are one tall matrix.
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
