"""The persistent product, with tensor descriptors. They are made on the host, and need no allocator."""

import functools
import math
from typing import NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from veritune.kernels.gpus import gpu_of
from veritune.kernels.products.descriptor_device import persistent_kernel
from veritune.kernels.products.pipeline import block_depth, smaller_tile, stages_that_fit
from veritune.kernels.products.pointers import Config, plain
from veritune.kernels.products.precision import allows_tf32
from veritune.kernels.products.problem import Ints, Operand, Problem
from veritune.kernels.sizes import INT32_MAX, cdiv

_MAX_SIZE, _MAX_STRIDE = INT32_MAX - 1024, 1 << 37


class _View(NamedTuple):
    """An operand as a descriptor has it: matrices at one stride, whose rows are contiguous."""

    shape: Ints
    strides: Ints
    batch_steps: Ints  # the batch's strides, counted in those matrices
    along_k: bool

    def describe(self, tensor: torch.Tensor, rows: int, depth: int) -> TensorDescriptor:
        block = [1, rows, depth] if self.along_k else [1, depth, rows]
        return TensorDescriptor(tensor, list(self.shape), list(self.strides), block)


@functools.lru_cache(maxsize=1024)
def _view(operand: Operand, batch_sizes: Ints, rows: int, k: int, alignment: int) -> _View | None:
    along_k = operand.contiguous == "k"
    lines, length, pitch = (rows, k, operand.stride_row) if along_k else (k, rows, operand.stride_k)
    if lines == 1:
        pitch = cdiv(length, alignment) * alignment
    stride = math.gcd(*operand.batch_strides) or lines * pitch
    steps = tuple(step // stride for step in operand.batch_strides) if pitch else ()
    if operand.contiguous == "neither" or pitch < length or pitch % alignment or stride % alignment:
        return None
    matrices = 1 + sum((size - 1) * step for size, step in zip(batch_sizes, steps, strict=True))
    if max(matrices, lines, length) > _MAX_SIZE or max(stride, pitch) > _MAX_STRIDE:
        return None
    return _View((matrices, lines, length), (stride, pitch, 1), steps, along_k)


def _views(a: torch.Tensor, b: torch.Tensor, problem: Problem) -> tuple[_View | None, _View | None]:
    sizes, alignment = problem.batch_sizes, 16 // a.element_size()
    return (
        None if a.data_ptr() % 16 else _view(problem.a, sizes, problem.m, problem.k, alignment),
        None if b.data_ptr() % 16 else _view(problem.b, sizes, problem.n, problem.k, alignment),
    )


def persistent(a: torch.Tensor, b: torch.Tensor, problem: Problem, config: Config) -> torch.Tensor:
    """Takes the plain kernel where descriptors cannot serve, so that one config holds across its bucket."""
    gpu = gpu_of(a.device)
    if gpu.capability < 90:
        return _by_pointers(a, b, problem, config)
    left, right = _views(a, b, problem)

    _, batch_sizes, batch, m, n, k, _, _ = problem
    block_m, block_n, block_k = (
        config["BLOCK_M"],
        _floor_pow2(config["BLOCK_N"]),
        block_depth(config["BLOCK_K"], a.dtype),
    )
    extra_n = config["BLOCK_N"] - block_n
    precision = "tf32" if allows_tf32(a) else "ieee"
    if a.dtype is torch.float32 and precision == "ieee":
        block_m, block_n = smaller_tile(block_m, block_n, config["num_warps"])
    tiles = batch * cdiv(m, block_m) * cdiv(n, block_n + extra_n)
    if not (left and right) or tiles > _MAX_SIZE:
        return _by_pointers(a, b, problem, config)

    c, itemsize = a.new_empty(problem.result_shape), a.element_size()
    strip = min(block_n, config["STRIP"])
    vector = math.gcd(16 // itemsize, n)
    has_aligned_rows = vector * itemsize == 16 and m * n <= _MAX_STRIDE and not config.get("PTR")

    def target(width: int) -> TensorDescriptor | torch.Tensor:
        return (
            TensorDescriptor(c, [batch, m, n], [m * n, n, 1], [1, block_m, width]) if has_aligned_rows else c
        )

    per_sm = config["PER_SM"]
    free = gpu.shared_memory // max(per_sm, 1) - bool(per_sm) * block_m * (strip + extra_n) * itemsize
    stages = stages_that_fit(config["num_stages"], (block_m + block_n + extra_n) * block_k * itemsize, free)
    persistent_kernel[(min(tiles, per_sm * gpu.multiprocessors or tiles),)](
        left.describe(a, block_m, block_k),
        right.describe(b, block_n, block_k),
        right.describe(b, extra_n, block_k) if extra_n else None,
        target(strip),
        target(extra_n) if extra_n else None,
        tiles,
        m,
        n,
        k,
        batch_sizes[:-1],
        left.batch_steps,
        right.batch_steps,
        A_FLIPPED=not left.along_k,
        B_FLIPPED=right.along_k,
        C_VECTOR=None if has_aligned_rows else vector,
        PRECISION=precision,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        EXTRA_N=extra_n,
        BLOCK_K=block_k,
        GROUP=config.get("GROUP", 8),
        LOOP=per_sm > 0,
        FLATTEN=per_sm > 0 and not extra_n and config.get("FLATTEN", True),
        num_warps=config["num_warps"],
        num_stages=stages,
    )
    return c


def _floor_pow2(size: int) -> int:
    return 1 << size.bit_length() - 1


def _by_pointers(a: torch.Tensor, b: torch.Tensor, problem: Problem, config: Config) -> torch.Tensor:
    return plain(a, b, problem, {**config, "BLOCK_N": _floor_pow2(config["BLOCK_N"])})
