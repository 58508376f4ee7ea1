import torch

from workloads import Workload, randn


def workload(rows: int, cols: int, k: int, dtype: str, is_nearby: bool = False) -> Workload:
    return Workload(
        f"{rows} x {cols} k={k} {dtype}",
        lambda: (randn(rows, cols, dtype=getattr(torch, dtype)), k),
        torch.topk,
        is_nearby=is_nearby,
    )


WORKLOADS = [
    workload(16384, 256, 8, "bfloat16"),
    workload(4096, 4096, 16, "float32"),
    workload(4096, 4096, 64, "bfloat16"),
    workload(64, 131072, 50, "float32"),
    workload(1, 131072, 50, "float32"),
    workload(256, 32768, 2048, "float32"),
    workload(32, 50257, 40, "float16", is_nearby=True),
    workload(300, 30001, 3000, "bfloat16", is_nearby=True),
]
