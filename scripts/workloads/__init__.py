"""The workloads of bench_kernels.py and make_bundle.py. Each kernel's module has a list, WORKLOADS."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from veritune import kernels


@dataclass(frozen=True)
class Workload:
    label: str
    make: Callable[[], tuple[Any, ...]]  # The arguments, for the kernel and for `pytorch`.
    pytorch: Callable[..., Any]
    operations: float = 0  # Those that tensor cores can do, a multiply-add counting two.
    is_nearby: bool = False  # Shows that a kernel is not fast on the headline shapes alone.


def randn(*sizes: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(*sizes, dtype=dtype, device="cuda")


def choose(text: str, groups: Iterable[tuple[str, list[Workload]]] = ()) -> tuple[str, list[Workload]]:
    """The kernel and the workloads that `matmul` or `matmul:0,2` names. Those of `groups` follow its own."""
    name, _, numbers = text.partition(":")
    if name not in kernels.__all__:
        raise ValueError(f"There is no built-in kernel {name!r}. Use {', '.join(kernels.__all__)}.")
    listed = importlib.import_module(f"workloads.{name}").WORKLOADS
    listed = [*listed, *(workload for kernel, group in groups if kernel == name for workload in group)]
    numbered = {str(number): workload for number, workload in enumerate(listed)}
    try:
        return name, [numbered[number] for number in numbers.split(",")] if numbers else listed
    except KeyError as error:
        lines = (f"\n{number:>4} {workload.label}" for number, workload in numbered.items())
        raise ValueError(f"{name} has no workload {error}. It has:{''.join(lines)}") from None
