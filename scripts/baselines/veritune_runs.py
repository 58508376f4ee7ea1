"""veritune on the plain matmul, each run with the figures that bench_tuning.py reports."""

import dataclasses
import os
import time
from pathlib import Path
from typing import Any

import veritune as vt
from baselines.plain import plain_matmul


def tune(shapes: list[tuple[int, int, int]], seed: int, **options: Any) -> dict[str, Any]:
    curve: list[tuple[float, float]] = []
    began = time.monotonic()

    def note(progress: Any) -> None:
        if progress.best:
            curve.append((time.monotonic() - began, progress.best.time_us))

    workloads = [dict(zip("MNK", shape, strict=True)) for shape in shapes]
    results = vt.tune(plain_matmul, workloads, dtype="bfloat16", seed=seed, progress=note, **options)
    return {
        "began": began,
        "seconds": time.monotonic() - began,
        "winners": [result.winner for result in results],
        "stages": [result.seconds for result in results],
        "trials": [len(result.trials) for result in results],
        "compile_s": [trial.compile_s for result in results for trial in result.trials if trial.compile_s],
        "rejected": [trial.reason for result in results for trial in result.rejected],
        "notes": [note for result in results for note in result.notes],
        "curve": curve,
        "ranked": [
            [trial.config for trial in sorted(result.trials, key=lambda trial: trial.time_us or 1e9)[:12]]
            for result in results
        ],
    }


def verify() -> dict[str, Any]:
    """The stored entries after a change of code: the kernel has a new version, and nothing is compiled."""
    changed = vt.Kernel(dataclasses.replace(plain_matmul.declaration, version="2"), plain_matmul.snapshot)
    began = time.monotonic()
    found = vt.verify(changed)
    return {
        "began": began,
        "seconds": time.monotonic() - began,
        "statuses": [each.status for each in found],
        "compiles": len(list(Path(os.environ["TRITON_CACHE_DIR"]).rglob("*.cubin"))),
        "notes": [each.reason for each in found if each.reason],
    }
