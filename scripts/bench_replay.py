"""Prints how good the search is on recorded timings, beside its targets and two baselines. Needs no GPU.

python scripts/bench_replay.py [--seeds N] [FILE...]

Files are grouped into kernels by their names up to the first underscore.
"""

import argparse
import functools
import heapq
import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import optuna

from veritune.storage.errors import InputError
from veritune.storage.values import Config, key_of
from veritune.tuner.search.evaluator import Prior, Trial
from veritune.tuner.search.replay import Recording, replay
from veritune.tuner.search.study import search

LANDSCAPES = Path(__file__).parent.parent / "benchmarks" / "landscapes"
DEVELOPED_ON = ("attention", "matmul", "qktopk", "softmax")
TARGETS = {"convolution": "0.88, 0.92 with transfer", "other": "0.975, 0.99 with transfer"}
TRIALS, FEW_TRIALS, BATCH = 32, 8, 4
CORES, WIDTH, TIMING_S = 15, 18, 0.01
PRIOR_SEEDS = 5  # Each file is searched in this many ways to serve as a prior.

Kernels = dict[str, list[Recording]]


class SimulatedMachine:
    """A compile pool and a GPU, on a clock that moves by the recorded compile times."""

    width = WIDTH

    def __init__(self, recording: Recording, compiled: dict[str, Config]) -> None:
        self.now, self.compiles = 0.0, 0
        self.ended: list[Trial] = []
        self._recording, self._compiled = recording, compiled
        self._free_at = [0.0] * CORES
        self._ready: list[tuple[float, str]] = []

    def submit(self, config: Config) -> None:
        key, ready_at = key_of(config), self.now
        if key not in self._compiled:
            ready_at = max(self._free_at[0], self.now) + (self._recording.trials[key].compile_s or 0.5)
            heapq.heapreplace(self._free_at, ready_at)
            self.compiles += 1
        heapq.heappush(self._ready, (ready_at, key))

    def collect(self) -> list[Trial]:
        ready_at, key = heapq.heappop(self._ready)
        self.now = max(self.now, ready_at) + TIMING_S
        self.ended.append(self._recording.trials[key])
        self._compiled[key] = self.ended[-1].config
        return self.ended[-1:]


def job(recordings: Sequence[Recording], seed: int) -> tuple[float, int, float]:
    """Tunes these shapes in turn with no budget: the mean fraction, the compiles and the seconds."""
    compiled: dict[str, Config] = {}
    priors: list[Prior] = []
    fractions, compiles, seconds = [], 0, 0.0
    for recording in recordings:
        machine = SimulatedMachine(recording, compiled)
        search(recording.space, machine, shape={}, priors=priors, cheap=list(compiled.values()), seed=seed)
        priors.insert(0, Prior({}, machine.ended))
        fractions.append(recording.fraction(machine.ended))
        compiles, seconds = compiles + machine.compiles, seconds + machine.now
    return fmean(fractions), compiles, seconds


def guided(recordings: Sequence[Recording], place: int, seed: int) -> tuple[float, int, float]:
    """Like `job` for one shape, with the others as priors but none of their binaries, as on a new device."""
    others = [*recordings[place + 1 :], *recordings[:place]]
    priors = [Prior({}, cold_trials(other, seed % PRIOR_SEEDS)) for other in others]
    machine = SimulatedMachine(recordings[place], {})
    search(recordings[place].space, machine, shape={}, priors=priors, seed=seed)
    return recordings[place].fraction(machine.ended), machine.compiles, machine.now


@functools.cache
def cold_trials(recording: Recording, seed: int) -> list[Trial]:
    machine = SimulatedMachine(recording, {})
    search(recording.space, machine, shape={}, seed=seed)
    return machine.ended


def seeds_of(count: int, place: int) -> range:
    """Files of one kernel share a space. With the same seeds they would share their luck too."""
    return range(place * count, (place + 1) * count)


def at_budget(recordings: list[Recording], seeds: int) -> list[float]:
    """Ours, ours with transfer, TPE and random, each a mean over files and seeds."""

    def alone(sampler: type[optuna.samplers.BaseSampler] | None) -> float:
        make = (lambda seed: sampler(seed=seed)) if sampler else None
        return fmean(
            replay([recording], trials=TRIALS, batch=BATCH, seed=seed, sampler=make)[0].fraction
            for place, recording in enumerate(recordings)
            for seed in seeds_of(seeds, place)
        )

    together = fmean(
        run.fraction
        for seed in range(seeds)
        for run in replay(recordings, trials=TRIALS, batch=BATCH, seed=seed, transfer=True)
    )
    return [alone(None), together, alone(optuna.samplers.TPESampler), alone(optuna.samplers.RandomSampler)]


def print_budgeted(kernels: Kernels, seeds: int) -> None:
    print(f"Share of the best config's speed after {TRIALS} trials, {BATCH} at a time, {seeds} seeds")
    print(f"{'':22}{'files':>6}{'ours':>8}{'transfer':>10}{'TPE':>8}{'random':>8}  target")

    def line(name: str, files: int, figures: Sequence[float], target: str = "") -> None:
        ours, together, tpe, random = figures
        print(f"{name:22}{files:6}{ours:8.3f}{together:10.3f}{tpe:8.3f}{random:8.3f}  {target}", flush=True)

    figures = {}
    for name, recordings in kernels.items():
        figures[name] = at_budget(recordings, seeds)
        line(
            name, len(recordings), figures[name], TARGETS["convolution" if name == "convolution" else "other"]
        )
    held_out = [name for name in kernels if name not in (*DEVELOPED_ON, "convolution")]
    if rows := [figures[name] for name in held_out for _ in kernels[name]]:
        line("held out", len(rows), [fmean(column) for column in zip(*rows, strict=True)])
    jobs = [
        [run.fraction for run in replay(files, trials=FEW_TRIALS, batch=BATCH, seed=seed, transfer=True)]
        for name, files in kernels.items()
        if name != "convolution"
        for seed in range(seeds)
    ]
    few, first = fmean(itertools.chain(*jobs)), fmean(fractions[0] for fractions in jobs)
    print(f"All but convolution, with transfer, after {FEW_TRIALS} trials: {few:.3f}  target: 0.97")
    print(f"That includes each kernel's first file, which has nothing to start from: {first:.3f}")


def print_self_stopping(kernels: Kernels, seeds: int) -> None:
    print(f"\nWith no budget, on a simulated pool of {CORES} cores, {seeds} seeds")
    print(f"{'':22}{'share':>8}{'within 2%':>11}{'compiles':>10}{'seconds':>9}  target")
    for name, recordings in kernels.items():
        alone = [job([one], seed) for at, one in enumerate(recordings) for seed in seeds_of(seeds, at)]
        together = [job(recordings, seed) for seed in range(seeds)]
        led = [guided(recordings, at, seed) for at in range(len(recordings)) for seed in seeds_of(seeds, at)]
        for title, runs, target in (
            (f"{name}, a shape", alone, "within 2%, in 7 s"),
            (f"{name}, guided", led, ""),
            (f"{name}, all {len(recordings)}", together, "0.99, in 25 s"),
        ):
            fractions, compiles, seconds = zip(*runs, strict=True)
            print(
                f"{title:22}{fmean(fractions):8.3f}{fmean(f >= 0.98 for f in fractions):11.0%}"
                f"{fmean(compiles):10.0f}{fmean(seconds):9.1f}  {target if name == 'matmul' else ''}",
                flush=True,
            )


def print_overhead(recording: Recording) -> None:
    print(f"\nProcessor time for a batch of {BATCH} among {len(recording.trials)} configs, set-up included")
    for trials in (TRIALS, 300):
        start = time.process_time()
        tried = sum(len(replay([recording], trials=trials, seed=seed)[0].tried) for seed in range(3))
        each_ms = (time.process_time() - start) * 1e3 * BATCH / tried
        print(f"over {trials:3} trials: {each_ms:.1f} ms  target: 20 ms")


def kernel_of(path: Path) -> str:
    return path.name.split("_")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="recordings to add to benchmarks/landscapes")
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    paths = sorted([*LANDSCAPES.glob("*.csv"), *arguments.files], key=lambda path: path.name)
    try:
        kernels = {name: list(map(Recording, group)) for name, group in itertools.groupby(paths, kernel_of)}
    except InputError as error:
        parser.error(str(error))
    print_budgeted(kernels, arguments.seeds)
    print_self_stopping(kernels, max(arguments.seeds // 4, 1))
    print_overhead(kernels["matmul"][0])


if __name__ == "__main__":
    main()
