"""The ways to share one sum among programs. Each takes x as (outer, n, inner), none of them 0."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from veritune.kernels.reduction.device import sum_kernel
from veritune.kernels.sizes import INT32_MAX, cdiv, grid_size

Config = Mapping[str, Any]


def _within_block(x: torch.Tensor, shape: tuple[int, ...], config: Config) -> torch.Tensor:
    sums = x.new_empty(shape)
    _launch(x, sums, config)
    return sums


def _by_atomics(x: torch.Tensor, shape: tuple[int, ...], config: Config) -> torch.Tensor:
    sums = x.new_zeros(shape, dtype=torch.float32)
    _launch(x, sums, config, parts=_parts(x, config), atomic=True)
    return sums.to(x.dtype)


def _by_second_launch(x: torch.Tensor, shape: tuple[int, ...], config: Config) -> torch.Tensor:
    parts, count = _parts(x, config), math.prod(shape)
    partial, sums = x.new_empty((1, parts, count), dtype=torch.float32), x.new_empty(shape)
    _launch(x, partial, config, parts=parts)
    # These blocks depend on the shape alone, so every config shares one compile of the second launch.
    block = 4 if count <= 256 else 32 if count <= 8192 else 256
    _launch(partial, sums, {"BLOCK_OUT": block, "BLOCK_N": 4096 // block, "num_warps": 8, "num_stages": 1})
    return sums


STRATEGIES: dict[str, Callable[[torch.Tensor, tuple[int, ...], Config], torch.Tensor]] = {
    "block": _within_block,
    "atomic": _by_atomics,
    "two_pass": _by_second_launch,
}


def _parts(x: torch.Tensor, config: Config) -> int:
    return min(int(config["SPLIT"]), cdiv(x.shape[1], config["BLOCK_N"]))


def _launch(
    x: torch.Tensor, sums: torch.Tensor, config: Config, parts: int = 1, atomic: bool = False
) -> None:
    (outer, n, inner), (stride_outer, stride_n, stride_inner) = x.shape, x.stride()
    if inner == 1 or stride_outer == inner * stride_inner:
        # The results lie along one axis, and the device code needs no division to find them.
        outer, inner, stride_inner = 1, outer * inner, stride_outer if inner == 1 else stride_inner
    # The stride of an axis of size 1 is arbitrary, and must not narrow the loads.
    stride_outer, stride_inner = stride_outer * (outer > 1), stride_inner * (inner > 1)
    widest = 16 // x.element_size()
    if stride_inner == 1:
        contiguous, vector = "inner", math.gcd(widest, inner, stride_n, stride_outer)
    elif stride_n == 1:
        contiguous, vector = "n", math.gcd(widest, n, stride_inner, stride_outer)
    else:
        contiguous, vector = "neither", 1

    count, block_out, block_n = outer * inner, config["BLOCK_OUT"], config["BLOCK_N"]
    last = (outer - 1) * stride_outer + (n - 1) * stride_n + (inner - 1) * stride_inner
    sum_kernel[(grid_size(cdiv(count, block_out)), parts)](
        x,
        sums,
        count,
        n,
        inner,
        stride_outer,
        stride_n,
        stride_inner,
        HAS_OUTER=outer > 1,
        CONTIGUOUS=contiguous,
        VECTOR=vector,
        WIDE=max(last, n + parts * block_n, parts * count + block_out) > INT32_MAX,
        ATOMIC=atomic,
        BLOCK_OUT=block_out,
        BLOCK_N=block_n,
        STAGES=config["num_stages"],  # The launch option of that name pipelines only loops with a tl.dot.
        num_warps=config["num_warps"],
    )
