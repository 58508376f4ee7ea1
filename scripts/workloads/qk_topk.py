from typing import Any

import torch

from workloads import Workload, randn


def einsum_then_topk(queries: torch.Tensor, keys: torch.Tensor, k: int) -> Any:
    return torch.einsum("blhd,bshd->blhs", queries, keys).topk(k)


def workload(L: int, S: int, H: int, k: int, D: int = 128, is_nearby: bool = False) -> Workload:
    return Workload(
        f"L={L} S={S} H={H} D={D} k={k}",
        lambda: (randn(1, L, H, D), randn(1, S, H, D), k),
        einsum_then_topk,
        2 * L * S * H * D,
        is_nearby,
    )


WORKLOADS = [
    workload(512, 512, 1, 8),
    workload(512, 512, 1, 16),
    workload(4096, 4096, 8, 8),
    workload(4096, 4096, 8, 16),
    workload(8192, 8192, 8, 32),
    workload(3000, 5001, 6, 10, D=96, is_nearby=True),
    workload(1, 65536, 8, 32, is_nearby=True),
    workload(2048, 8192, 4, 512, D=64, is_nearby=True),
]
