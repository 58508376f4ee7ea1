"""The workloads of bench_kernels.py and make_bundle.py. Each kernel's module has a list, WORKLOADS."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Workload:
    label: str
    make: Callable[[], tuple[Any, ...]]  # The arguments, for the kernel and for `pytorch`.
    pytorch: Callable[..., Any]
    operations: float = 0  # Those that tensor cores can do, a multiply-add counting two.
    is_nearby: bool = False  # Shows that a kernel is not fast on the headline shapes alone.


def randn(*sizes: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(*sizes, dtype=dtype, device="cuda")
