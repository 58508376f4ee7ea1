from collections.abc import Callable
from typing import Any

import torch

from workloads import Workload, randn


def workload(
    sizes: tuple[int, ...],
    dim: int | tuple[int, ...],
    op: str = "sum",
    dtype: torch.dtype = torch.bfloat16,
    view: tuple[str, Callable[[torch.Tensor], torch.Tensor]] = ("", lambda x: x),
    is_nearby: bool = True,
) -> Workload:
    def make() -> tuple[Any, ...]:
        x = randn(*sizes, dtype=dtype)
        return view[1](x.sign() if op == "prod" else x), dim, op

    label = f"{op} {sizes}{view[0]}, dim {dim}{', fp32' * (dtype is torch.float32)}"
    return Workload(label, make, lambda x, dim, op: getattr(torch, op)(x, dim), is_nearby=is_nearby)


SUMS = [
    ((16384, 4096), 1),
    ((16384, 4096), 0),
    ((2**20, 64), 0),
    ((2**22, 20), 0),
    ((2**22, 20), 1),
    ((8, 2**23), 1),
    ((64, 64, 512, 20), 2),
    ((2**26,), 0),
    ((8191, 8191), 0),
]
WORKLOADS = [
    *(workload(sizes, dim, is_nearby=False) for sizes, dim in SUMS),
    workload((8191, 8191), 1),
    workload((2**24 + 1, 3), 0),
    workload((8192, 4096), 0, "amax", torch.float32),
    workload((256, 128, 28, 28), (0, 2, 3), "mean"),
    workload((1024, 50257), 1, "logsumexp"),
    workload((64, 128256), 1, "argmax"),
    workload((16384, 4096), 0, "prod"),
    workload((8192, 8192), 1, "amin", view=("[:, 1:].T", lambda x: x[:, 1:].T)),
]
