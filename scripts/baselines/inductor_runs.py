"""Inductor's max-autotune, which times its own Triton templates beside the vendor's library."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.compile_fx  # Before any clock starts, like the other tuners' imports.

from baselines.timer import timed


def max_autotuned(function: Callable[..., Any]) -> Callable[..., Any]:
    """It compiles for the sizes of its first call. CUDA graphs would add copies of the arguments."""
    torch.compiler.reset()  # Or a ninth set of sizes for one function would run uncompiled.
    return torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False)


def on_a_matmul() -> dict[str, Any]:
    began = time.monotonic()
    operands = torch.randn(2, 2048, 2048, dtype=torch.bfloat16, device="cuda").unbind()
    launch = functools.partial(max_autotuned(torch.matmul), *operands)
    launch()
    seconds = time.monotonic() - began
    time_us = statistics.median(timed(launch) for _ in range(9))
    return {"began": began, "seconds": seconds, "time_us": time_us, "notes": []}
