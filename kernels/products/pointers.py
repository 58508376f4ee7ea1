"""The plain and the split-K product. Each takes a problem with no size of 0."""

import math

import torch

from veritune.kernels.arguments import Config
from veritune.kernels.gpus import can_launch_early, early_launch, gpu_of
from veritune.kernels.products.pipeline import block_depth, smaller_tile, stages_that_fit
from veritune.kernels.products.pointer_device import add_parts_kernel, product_kernel
from veritune.kernels.products.precision import allows_tf32
from veritune.kernels.products.problem import Problem
from veritune.kernels.sizes import INT32_MAX, cdiv, ceil_pow2, clamp, grid_size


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
