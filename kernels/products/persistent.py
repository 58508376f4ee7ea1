"""The persistent product, with tensor descriptors. They are made on the host, and need no allocator."""

import functools
import math
from typing import NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from veritune.kernels.arguments import Config
from veritune.kernels.gpus import gpu_of
from veritune.kernels.products.descriptor_device import persistent_kernel
from veritune.kernels.products.pipeline import block_depth, smaller_tile, stages_fit, stages_that_fit
from veritune.kernels.products.pointers import plain
from veritune.kernels.products.precision import allows_tf32
from veritune.kernels.products.problem import Operand, Problem
from veritune.kernels.sizes import INT32_MAX, Ints, cdiv, ceil_pow2, floor_pow2

_MAX_SIZE, _MAX_STRIDE = INT32_MAX - 1024, 1 << 37
_STAYS_IN_L2 = 1 << 21  # elements
_MOST_PIECES, _NARROWEST_PIECE = 4, 32
_SHORTEST_PIECE = 640  # With less of K, starting a second pipeline costs more than the pieces save.
_MOST_STAGES = 8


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
    _, batch_sizes, batch, m, n, k, _, _ = problem
    gpu, (left, right) = gpu_of(a.device), _views(a, b, problem)
    precision = "tf32" if allows_tf32(a) else "ieee"
    block_m, block_n = config["BLOCK_M"], floor_pow2(config["BLOCK_N"])
    extra_n, block_k = config["BLOCK_N"] - block_n, block_depth(config["BLOCK_K"], a.dtype)
    if a.dtype is torch.float32 and precision == "ieee":
        (block_m, block_n), extra_n = smaller_tile(block_m, block_n, config["num_warps"]), 0
    tiles = batch * cdiv(m, block_m) * cdiv(n, block_n + extra_n)
    if gpu.capability < 90 or not (left and right) or tiles > _MAX_SIZE:
        return plain(a, b, problem, {**config, "BLOCK_M": block_m, "BLOCK_N": block_n})

    c, itemsize, per_sm = a.new_empty(problem.result_shape), a.element_size(), config["PER_SM"]
    vector = math.gcd(16 // itemsize, n)
    is_described = vector * itemsize == 16 and m * n <= _MAX_STRIDE
    stage_bytes, column_bytes = (block_m + block_n + extra_n) * block_k * itemsize, block_m * itemsize
    free, strip = gpu.shared_memory // max(per_sm, 1), block_n
    if per_sm:
        # Results on their way out share the memory with the next tile's pipeline, which comes first.
        free -= extra_n * column_bytes
        while strip > 64 and not stages_fit(config["num_stages"], stage_bytes, free - strip * column_bytes):
            strip //= 2
        free -= strip * column_bytes

    def target(width: int) -> TensorDescriptor | torch.Tensor:
        return TensorDescriptor(c, [batch, m, n], [m * n, n, 1], [1, block_m, width]) if is_described else c

    programs = min(tiles, per_sm * gpu.multiprocessors or tiles)
    piece_n = _piece_width(tiles, programs, block_n, k) if per_sm == 1 and not extra_n else 0
    narrow, piece_bytes = extra_n or piece_n, (block_m + piece_n) * block_k * itemsize
    persistent_kernel[(programs,)](
        left.describe(a, block_m, block_k),
        right.describe(b, block_n, block_k),
        right.describe(b, narrow, block_k) if narrow else None,
        target(strip),
        target(narrow) if narrow else None,
        *(tiles, m, n, k),
        *(batch_sizes[:-1], left.batch_steps, right.batch_steps),
        A_FLIPPED=not left.along_k,
        B_FLIPPED=right.along_k,
        C_VECTOR=None if is_described else vector,
        PRECISION=precision,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        EXTRA_N=extra_n,
        PIECE_N=piece_n,
        PIECE_STAGES=stages_that_fit(_MOST_STAGES, piece_bytes, free) if piece_n else 0,
        BLOCK_K=block_k,
        GROUP=_group(problem),
        LOOP=per_sm > 0,
        num_warps=config["num_warps"],
        num_stages=stages_that_fit(config["num_stages"], stage_bytes, free),
    )
    return c


def _piece_width(tiles: int, programs: int, columns: int, k: int) -> int:
    """How narrow to cut the tiles of a last, partial wave for idle programs to share. 0 for no cut."""
    if not (left := tiles % programs) or k < _SHORTEST_PIECE:
        return 0
    pieces = min(floor_pow2(programs // left), _MOST_PIECES, columns // _NARROWEST_PIECE)
    return columns // pieces if pieces > 1 else 0


def _group(problem: Problem) -> int:
    """Where b is the smaller operand and stays in L2, programs go along whole rows of tiles."""
    m, n, k = ceil_pow2(problem.m), ceil_pow2(problem.n), ceil_pow2(problem.k)
    return 1 if n <= m and n * k <= _STAYS_IN_L2 else 8
