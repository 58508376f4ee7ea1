"""Whether veritune's times are true: each beside an independent timer's, for the same config. Needs a GPU."""

import functools
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

import veritune as vt
from baselines.timer import timed
from veritune.kernels import qk_topk, reduce


def restart_seconds() -> float:
    """The time between the runs of configs that each take their process down."""
    with tempfile.TemporaryDirectory() as folder:

        @vt.tunable(space={"n": range(6)}, reference=torch.neg)
        def crashing(x: torch.Tensor, *, config: object) -> None:
            with open(f"{folder}/times", "a") as times:
                print(time.monotonic(), file=times)
            os.abort()

        vt.tune(crashing, [(torch.ones(1000, device="cuda"),)], db=f"{folder}/bench.db")
        times = map(float, Path(folder, "times").read_text().split())
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def main() -> None:
    def randn(*sizes: int) -> torch.Tensor:
        return torch.randn(*sizes, dtype=torch.bfloat16, device="cuda")

    jobs = [
        (reduce, [(randn(16384, 4096), 1), (randn(16384, 4096), 0), (randn(8, 2**23), 1)]),
        (qk_topk, [(randn(1, 4096, 8, 128), randn(1, 4096, 8, 128), 8)]),
    ]
    print(f"{torch.cuda.get_device_name()}; target: a ratio of 0.95 to 1.05")
    with tempfile.TemporaryDirectory() as folder:
        for kernel, calls in jobs:
            for call, result in zip(calls, vt.tune(kernel, calls, db=f"{folder}/bench.db"), strict=True):
                assert result.time_us is not None, result.notes
                launch = functools.partial(kernel, *call, config=result.winner)
                launch()
                independent = statistics.median(timed(launch) for _ in range(7))
                print(
                    f"{kernel.name} {result.shape}: {result.time_us:.1f} us, timer {independent:.1f}, "
                    f"ratio {result.time_us / independent:.3f}; default {result.default_us}, "
                    f"reference {result.reference_us}, "
                    f"{len(result.rejected)} of {len(result.trials)} rejected\n"
                    f"    {result.winner} {result.notes or ''}"
                )
    print(f"a new child process, from the crash of the last to its first run: {restart_seconds():.2f} s")


if __name__ == "__main__":
    main()
