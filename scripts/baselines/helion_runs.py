"""Helion's tuner on the 2048-cubed matmul: over the plain kernel's space, and in Helion's own language."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import helion
import helion.language as hl
import torch
from helion.autotuner import IntegerFragment, PowerOfTwoFragment, autotune
from helion.autotuner.config_fragment import EnumFragment

from baselines.plain import MATMUL_DEFAULT, MATMUL_SPACE, matmul_fits, plain_matmul
from baselines.timer import timed


def _operands() -> tuple[torch.Tensor, ...]:
    return tuple(torch.randn(2048, 2048, dtype=torch.bfloat16, device="cuda") for _ in range(2))


def on_the_plain_kernel() -> dict[str, Any]:
    tried: dict[str, tuple[float, dict[str, Any]]] = {}

    def compile_config(config: Any) -> Callable[..., torch.Tensor]:
        values = {name: config[name] for name in MATMUL_SPACE}

        def launch(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            if not matmul_fits(values):  # Refused at once, so that it pays no compile for an illegal config.
                raise RuntimeError("out of resource: this config is not in the space")
            result: torch.Tensor = plain_matmul(a, b, config=values)
            tried.setdefault(str(values), (time.monotonic() - began, values))
            return result

        return launch

    began = time.monotonic()
    operands = _operands()
    tunables = {
        name: PowerOfTwoFragment(MATMUL_SPACE[name][0], MATMUL_SPACE[name][-1], MATMUL_DEFAULT[name])
        for name in ("BM", "BN", "BK", "num_warps")
    } | {"GROUP": EnumFragment((8, 1)), "num_stages": IntegerFragment(2, 5, 3)}
    # It must time in this process. Its subprocess cannot take a closure, so no finalist would be timed again.
    best = autotune(
        tunables, compile_config, operands, baseline_fn=torch.matmul, algorithm="LFBOTreeSearch",
        autotune_ignore_errors=True, autotune_progress_bar=False, autotune_benchmark_subprocess=False,
    )  # fmt: skip
    seconds = time.monotonic() - began
    curve: list[tuple[float, float]] = []
    for at, config in tried.values():
        time_us = timed(functools.partial(plain_matmul, *operands, config=config))
        curve.append((at, min([time_us, *(earlier for _, earlier in curve[-1:])])))
    winner = {name: best[name] for name in MATMUL_SPACE}
    return {
        "began": began,
        "seconds": seconds,
        "winners": [winner],
        "trials": [len(tried)],
        "curve": curve,
        "notes": [f"It tried its last new config after {curve[-1][0]:.1f} s."],
    }


def _matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    out = torch.empty([a.size(0), b.size(1)], dtype=a.dtype, device=a.device)
    for rows, cols in hl.tile([a.size(0), b.size(1)]):
        total = hl.zeros([rows, cols], dtype=torch.float32)
        for inner in hl.tile(a.size(1)):
            total = torch.addmm(total, a[rows, inner], b[inner, cols])
        out[rows, cols] = total
    return out


def in_its_own_language() -> dict[str, Any]:
    began = time.monotonic()
    operands = _operands()
    kernel = helion.kernel(_matmul, autotune_progress_bar=False)
    kernel(*operands)
    seconds = time.monotonic() - began
    time_us = statistics.median(timed(functools.partial(kernel, *operands)) for _ in range(9))
    return {"began": began, "seconds": seconds, "time_us": time_us, "notes": []}
