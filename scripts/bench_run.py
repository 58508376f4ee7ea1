"""The first call of whole programs under `veritune run --tune`, beside plain Triton. Needs a GPU.

    python scripts/bench_run.py [--side-by-side] [--without BASELINE] [PROGRAM ...]

The programs are those of library_programs.py. Each run is a new process with an empty compile cache and
database. gdn also runs with threads that compile ahead, and with its binaries compiled already. Exit status 1
if a program fails, or its results differ from those under Triton.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pynvml

LARGE = ("gla", "delta", "simple_gla", "rwkv6", "model")
# These start only when it is their turn, so that veritune's own start-up has no more time than it would have.
SMALL = ("l2norm", "dyt")
TUNERS = ("triton", "veritune", "ahead", "veritune-compiled", "triton-compiled")
TOLERANCE = 0.01  # Of a result's norm. bfloat16 rounds to 0.004.


class Run:
    """One program under one tuner. The process makes its inputs, and then waits before each measurement."""

    def __init__(self, program, tuner, folder):
        self.program, self.tuner, self.folder = program, tuner, folder / f"{program}-{tuner}"
        self._process, self.figures = None, {}

    def start(self):
        if self._process is None:
            script = [sys.executable, Path(__file__).with_name("library_programs.py"), self.program, "--wait"]
            tune = [sys.executable, "-m", "veritune", "run", "--tune", "--db", self.folder / "run.db", "--"]
            is_ours = self.tuner.startswith("veritune")
            command = [*tune * is_ours, *script, *["--ahead"] * (self.tuner == "ahead")]
            self.folder.mkdir(exist_ok=True)
            environment = os.environ | {"TRITON_CACHE_DIR": str(self.folder / "cache")}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            self._process = subprocess.Popen(command, env=environment, **pipes)
            self._until_it_waits()

    def first_call(self):
        self.start()
        began = time.monotonic()
        with PeakMemory() as memory:
            if self._process.poll() is None:
                self._process.stdin.write("\n")
                self._until_it_waits()
        self.figures["peak_gb"] = memory.rise / 1e9
        print(f"{self.program} under {self.tuner}: {time.monotonic() - began:.1f} s", flush=True)

    def later_steps(self):
        """A program that has failed is left with no figures, and the others go on."""
        printed = self._process.communicate("\n")[0]
        if status := self._process.returncode:
            self.figures = {}
            print(f"{self.program} under {self.tuner} ended with status {status}.", flush=True)
            return
        self.figures |= json.loads(printed.splitlines()[-1])
        print(
            self.tuner, {name: value for name, value in self.figures.items() if name != "norms"}, flush=True
        )

    def copy_binaries_of(self, other):
        """fla has Triton keep its timings beside the binaries. Those are left out, or it would not tune."""

        def copy(source, target):  # To overwrite a library that the process has loaded would crash it.
            if not (os.path.exists(target) or source.endswith(".autotune.json")):
                shutil.copy(source, target)

        shutil.copytree(other.folder / "cache", self.folder / "cache", copy_function=copy, dirs_exist_ok=True)

    def _until_it_waits(self):
        any(line == "waiting\n" for line in self._process.stdout)


class PeakMemory:
    """Samples the GPU's used memory, over all processes, for its greatest `rise` within the block."""

    def __enter__(self):
        pynvml.nvmlInit()
        self._gpu, self._is_running, self.rise = pynvml.nvmlDeviceGetHandleByIndex(0), True, 0
        threading.Thread(target=self._sample, args=[self._used()], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._is_running = False

    def _used(self):
        return pynvml.nvmlDeviceGetMemoryInfo(self._gpu).used

    def _sample(self, before):
        while self._is_running:
            self.rise = max(self.rise, self._used() - before)
            time.sleep(0.02)


def measure(programs, tuners, folder, side_by_side):
    runs = {(p, t): Run(p, t, folder) for p in programs for t in tuners if p == "gdn" or t in TUNERS[:2]}
    large = [run for run in runs.values() if run.program not in SMALL]
    together = [run for run in large if side_by_side and run.tuner == "triton"]
    with ThreadPoolExecutor(len(runs)) as threads:
        list(threads.map(Run.start, large))
        list(threads.map(Run.first_call, together))
    for run in together:
        run.figures["peak_gb"] = math.nan
        run.later_steps()
    for run in (run for run in runs.values() if run not in together):
        if run.tuner.endswith("-compiled"):
            run.copy_binaries_of(runs["gdn", "veritune"])
        run.first_call()
        run.later_steps()
    return {key: run.figures for key, run in runs.items()}


def report(figures):
    """Prints each run beside its baseline. Returns whether all ran, and their results agree."""
    pairs = [(program, "veritune", "triton") for program, tuner in figures if tuner == "veritune"]
    pairs += [("gdn", "veritune", "ahead"), ("gdn", "veritune-compiled", "triton-compiled")]
    print(f"\n{'':28}  first call: baseline  veritune  speed-up   later step  peak GB  difference")
    gains, agree = {}, all(figures.values())
    for program, tuner, baseline in pairs:
        ours, theirs = figures.get((program, tuner)), figures.get((program, baseline))
        if not (ours and theirs):
            continue
        gains[program] = theirs["first_call_s"] / ours["first_call_s"]
        errors = [abs(a - b) / (b or 1) for a, b in zip(ours["norms"], theirs["norms"], strict=True)]
        agree &= all(error <= TOLERANCE for error in errors)
        print(
            f"{program:11} {baseline:16} {theirs['first_call_s']:19.1f} s {ours['first_call_s']:7.1f} s "
            f"{gains[program]:8.2f}x {ours['step_us'] / theirs['step_us']:12.3f} {ours['peak_gb']:8.1f} "
            f"{max(errors):11.1e}"
        )
    if gains.keys() >= {*LARGE}:
        print(f"{', '.join(LARGE)}: {statistics.geometric_mean(map(gains.get, LARGE)):.2f}x; target: 3x")
    print("Targets: gdn 3.5x, 1x beside ahead, 0.67x when compiled; small ones 2 s slower; later steps 1.01.")
    return agree


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("programs", nargs="*", default=["gdn", *LARGE, *SMALL])
    parser.add_argument(
        "--side-by-side", action="store_true", help="run Triton's first calls at once, as each uses one core"
    )
    parser.add_argument(
        "--without", action="append", default=[], choices=["triton", "ahead"], help="leave out this baseline"
    )
    options = parser.parse_args()
    tuners = [tuner for tuner in TUNERS if tuner not in options.without]
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not report(measure(options.programs, tuners, Path(scratch), options.side_by_side)))
