"""A TileLang matmul of 288 configs, as veritune and `tilelang.autotune` each tune it."""

import itertools
from typing import Any

import tilelang
import tilelang.language as T
import torch

import veritune as vt

SIZE = 4096
SPACE = {
    "block_m": [64, 128, 256],
    "block_n": [64, 128, 256],
    "block_k": [32, 64],
    "stages": [0, 1, 2, 3],
    "threads": [128, 256],
    "swizzle": [False, True],
}


@tilelang.jit(out_idx=[2])
def program(size, block_m=64, block_n=64, block_k=32, stages=0, threads=128, swizzle=False):
    @T.prim_func
    def matmul(
        a: T.Tensor((size, size), T.float16),
        b: T.Tensor((size, size), T.float16),
        c: T.Tensor((size, size), T.float16),
    ):
        with T.Kernel(T.ceildiv(size, block_n), T.ceildiv(size, block_m), threads=threads) as (col, row):
            a_tile = T.alloc_shared((block_m, block_k), T.float16)
            b_tile = T.alloc_shared((block_n, block_k), T.float16)
            c_tile = T.alloc_shared((block_m, block_n), T.float16)
            total = T.alloc_fragment((block_m, block_n), T.float32)
            T.use_swizzle(panel_size=8, enable=swizzle)
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(size, block_k), num_stages=stages):
                T.copy(a[row * block_m, step * block_k], a_tile)
                T.copy(b[col * block_n, step * block_k], b_tile)
                T.gemm(a_tile, b_tile, total, transpose_B=True)
            T.copy(total, c_tile)
            T.copy(c_tile, c[row * block_m, col * block_n])

    return matmul


def inputs(size, device="cuda"):
    return tuple(torch.randn(size, size, dtype=torch.float16, device=device) for _ in range(2))


def reference(a, b):
    return a @ b.T


@vt.tunable(space=SPACE, shape=lambda a: {"size": len(a)}, inputs=inputs, reference=reference)
def kernel(a, b, *, config):
    return program(len(a), **config)(a, b)


def tune_with_peer(strategy: str, limit: float) -> tuple[dict[str, Any], str]:
    """It has one strategy, which is to try every config, and no time limit."""
    configs = [dict(zip(SPACE, values, strict=True)) for values in itertools.product(*SPACE.values())]
    winner = tilelang.autotune(configs=configs, ref_prog=reference)(program)(SIZE)
    return dict(winner.config), f"{len(configs)} trials"
