"""The `plain` and `split_k` algorithms, which load through pointers and so take any strides on any GPU.

Both expect a problem with no size of 0.
"""

import math

import torch
import triton
import triton.language as tl

from veritune.kernels.common.arguments import Config
from veritune.kernels.common.launch import (
    INT32_MAX,
    can_launch_early,
    cdiv,
    ceil_pow2,
    clamp,
    early_launch,
    gpu_of,
    grid_size,
)
from veritune.kernels.common.pipeline import block_depth, multiple, smaller_tile, stages_that_fit
from veritune.kernels.common.precision import allows_tf32
from veritune.kernels.matmul_impl.operands import Problem
from veritune.kernels.matmul_impl.tiles import batch_offset, locate, store_tile


def plain(a: torch.Tensor, b: torch.Tensor, problem: Problem, config: Config) -> torch.Tensor:
    c = a.new_empty(problem.result_shape)
    _launch(a, b, c, problem, config, parts=1)
    return c


def split_k(a: torch.Tensor, b: torch.Tensor, problem: Problem, config: Config) -> torch.Tensor:
    parts = min(config["SPLIT"], cdiv(problem.k, block_depth(config["BLOCK_K"], a.dtype)))
    if parts <= 1:
        return plain(a, b, problem, config)
    count = problem.batch * problem.m * problem.n
    partial, c = a.new_empty((parts, count), dtype=torch.float32), a.new_empty(problem.result_shape)
    _launch(a, b, partial, problem, config, parts)
    rows = ceil_pow2(config["SPLIT"])
    block = clamp(4096 // rows, 4, 512)
    add_parts_kernel[(grid_size(cdiv(count, block)),)](
        partial, c, count, parts, PARTS=rows, BLOCK=block, **early_launch(can_launch_early(a.device))
    )
    return c


def _launch(
    a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, problem: Problem, config: Config, parts: int
) -> None:
    _, batch_sizes, batch, m, n, k, left, right = problem
    block_m, block_n, block_k = config["BLOCK_M"], config["BLOCK_N"], block_depth(config["BLOCK_K"], a.dtype)
    precision = "tf32" if allows_tf32(a) else "ieee"
    is_piecemeal = min(left.vector, right.vector) * a.element_size() < 4 or (a.data_ptr() | b.data_ptr()) % 16
    if is_piecemeal or (a.dtype is torch.float32 and precision == "ieee"):
        block_m, block_n = smaller_tile(block_m, block_n, config["num_warps"])
    if is_piecemeal:  # Such loads are not pipelined, and each holds a register and an address.
        while block_k > 32 and (block_m + block_n) * block_k > 64 * 32 * config["num_warps"]:
            block_k //= 2
    stage_bytes = (block_m + block_n) * block_k * a.element_size()
    stages = stages_that_fit(config["num_stages"], stage_bytes, gpu_of(a.device).shared_memory)
    reach = max(left.last, right.last, m + block_m, n + block_n, k + (stages + 1) * parts * block_k)
    product_kernel[(grid_size(batch * cdiv(m, block_m) * cdiv(n, block_n)), parts)](
        a,
        b,
        c,
        batch,
        m,
        n,
        k,
        left.stride_row,
        left.stride_k,
        right.stride_row,
        right.stride_k,
        batch_sizes[:-1],
        left.batch_strides,
        right.batch_strides,
        A_CONTIGUOUS=left.contiguous,
        A_VECTOR=left.vector,
        B_CONTIGUOUS=right.contiguous,
        B_VECTOR=right.vector,
        C_VECTOR=math.gcd(16 // c.element_size(), n),
        EVEN=not (m % block_m or n % block_n or k % block_k),
        WIDE=reach > INT32_MAX,
        PRECISION=precision,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=config["num_warps"],
        num_stages=stages,
    )


# Triton would compile again for each mix of sizes that 16 divides. The VECTORs give it the alignment instead.
@triton.jit(do_not_specialize=["batch", "m", "n", "k", "a_row", "a_k", "b_row", "b_k"])
def product_kernel(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    batch: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_row: tl.tensor,
    a_k: tl.tensor,
    b_row: tl.tensor,
    b_k: tl.tensor,
    batch_sizes: tl.tuple,
    a_batch: tl.tuple,
    b_batch: tl.tuple,
    A_CONTIGUOUS: tl.constexpr,
    A_VECTOR: tl.constexpr,
    B_CONTIGUOUS: tl.constexpr,
    B_VECTOR: tl.constexpr,
    C_VECTOR: tl.constexpr,
    EVEN: tl.constexpr,
    WIDE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Computes one tile over one part of k. c is (parts, batch, m, n), and the grid is (tiles, parts)."""
    tile, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if WIDE:
        tile, part, parts = tile.to(tl.int64), part.to(tl.int64), parts.to(tl.int64)
        m, n, k = m.to(tl.int64), n.to(tl.int64), k.to(tl.int64)
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    matrix = (tile // (tiles_m * tiles_n)).to(tl.int64)
    tile_m, tile_n = locate(tile % (tiles_m * tiles_n), tiles_m, tiles_n)
    rows, columns = tile_m * BLOCK_M + tl.arange(0, BLOCK_M), tile_n * BLOCK_N + tl.arange(0, BLOCK_N)

    # Parts take turns along k, so programs that run together read neighbouring memory.
    depths, step = part * BLOCK_K + tl.arange(0, BLOCK_K), parts * BLOCK_K
    a_start, b_start = batch_offset(matrix, batch_sizes, a_batch), batch_offset(matrix, batch_sizes, b_batch)
    a_across, a_along, is_row = _first_tile(a_start, rows, m, depths, a_row, a_k, A_CONTIGUOUS, A_VECTOR)
    b_across, b_along, is_column = _first_tile(
        b_start, columns, n, depths, b_row, b_k, B_CONTIGUOUS, B_VECTOR
    )
    a += a_across[:, None] + a_along[None, :]
    b += b_along[:, None] + b_across[None, :]
    a_step, b_step = step if A_CONTIGUOUS == "k" else step * a_k, step if B_CONTIGUOUS == "k" else step * b_k
    a_depth = multiple(k + (A_VECTOR - 1), A_VECTOR) if A_CONTIGUOUS == "k" else k
    b_depth = multiple(k + (B_VECTOR - 1), B_VECTOR) if B_CONTIGUOUS == "k" else k

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for trip in range(tl.cdiv(k - part * BLOCK_K, step)):
        if EVEN:
            left, right = tl.load(a), tl.load(b)
        else:
            left = tl.load(a, is_row[:, None] & (depths < a_depth - trip * step)[None, :], other=0.0)
            right = tl.load(b, (depths < b_depth - trip * step)[:, None] & is_column[None, :], other=0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
        a += a_step
        b += b_step
    store_tile(
        c, total, part.to(tl.int64) * batch + matrix, tile_m * BLOCK_M, tile_n * BLOCK_N, m, n, C_VECTOR
    )


@triton.jit
def _first_tile(
    start: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    depths: tl.tensor,
    stride_row: tl.tensor,
    stride_k: tl.tensor,
    CONTIGUOUS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An operand's offsets across and along k, and which of its rows exist."""
    if CONTIGUOUS == "row":
        across, row_count = rows, multiple(row_count + (VECTOR - 1), VECTOR)
    else:
        across = rows * multiple(stride_row, VECTOR)
    along = depths if CONTIGUOUS == "k" else depths * multiple(stride_k, VECTOR)
    return multiple(start, VECTOR) + across, along, rows < row_count


@triton.jit(do_not_specialize=["parts"])
def add_parts_kernel(
    partial: tl.tensor,
    c: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Adds the rows of `partial`, which is (parts, count), always in the same order. PARTS >= parts."""
    results = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows = tl.arange(0, PARTS).to(tl.int64)
    mask = (rows < parts)[:, None] & (results < count)[None, :]
    if EARLY:
        tl.extra.cuda.gdc_wait()
    total = tl.sum(tl.load(partial + rows[:, None] * count + results[None, :], mask, other=0.0), 0)
    tl.store(c + results, total.to(c.dtype.element_ty), results < count)
