"""matmul against cuBLAS. Sizes are M x N x K."""

from collections.abc import Callable

import torch

from workloads import Workload, randn


def _product(
    m: int, n: int, k: int, is_nearby: bool = False, dtype: torch.dtype = torch.bfloat16
) -> Workload:
    label = f"{m} x {n} x {k}" + ("" if dtype is torch.bfloat16 else f" {dtype}".replace("torch.", ""))
    return Workload(
        label,
        lambda: (randn(m, k, dtype=dtype), randn(k, n, dtype=dtype)),
        torch.matmul,
        2 * m * n * k,
        is_nearby,
    )


def _scores(b: int, c: int, h: int, w: int, is_nearby: bool = False) -> Workload:
    make: Callable[[], tuple[torch.Tensor, ...]] = lambda: (randn(b, c, h, w).mT, randn(b, c, h, w))  # noqa: E731
    return Workload(f"k.mT @ q, {(b, c, h, w)}", make, torch.matmul, 2 * b * c * h * w * w, is_nearby)


def linear(m: int, n: int, k: int) -> Workload:
    return Workload(
        f"x @ w.T, {m} x {n} x {k}", lambda: (randn(m, k), randn(n, k).T), torch.matmul, 2 * m * n * k, True
    )


WORKLOADS = [
    _product(4096, 4096, 4096),
    _product(2048, 2048, 2048),
    _product(1024, 1024, 1024),
    _product(512, 512, 512),
    _product(16, 4096, 4096),
    _product(64, 14336, 4096),
    _product(256, 4096, 4096),
    _product(4096, 256, 8192),
    _product(8192, 8192, 256),
    _product(1504, 3008, 752),
    _scores(8, 16, 64, 128),
    _scores(2, 32, 128, 1024),
    _product(2047, 2049, 2051, is_nearby=True),
    _product(1800, 2600, 1000, is_nearby=True, dtype=torch.float16),
    _product(128, 128, 32768, is_nearby=True),
    linear(1, 4096, 4096),
    linear(3072, 3072, 3072),
    _product(2048, 2048, 2048, is_nearby=True, dtype=torch.float32),
    _scores(4, 12, 80, 776, is_nearby=True),
]
