"""Runs the real search on recorded timings, to measure how good it is without a GPU."""

import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import optuna

from veritune.storage.errors import InputError
from veritune.storage.formats.recording import read_recording
from veritune.storage.values import Config, Value, key_of
from veritune.tuner.declare.space import Space
from veritune.tuner.search.evaluator import Prior, Trial
from veritune.tuner.search.study import search


class Recording:
    """A file of timings: a space, and the trial that each of its configs would give."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.file = str(path)
        self.trials: dict[str, Trial] = {}
        for row in read_recording(path):
            reason = None if row.status == "ok" else f"recorded as {row.status}"
            trial = Trial(row.config, row.status, row.time_us, reason, row.compile_s)
            self.trials[key_of(row.config)] = trial
        times = [trial.time_us for trial in self.trials.values() if trial.time_us]
        if not times:
            raise InputError(f"{path} has no config that ran, so it has no best config to look for.")
        self.best_us = min(times)
        self.space = _listed_space([trial.config for trial in self.trials.values()])

    def fraction(self, trials: Sequence[Trial]) -> float:
        """The speed of the best of `trials` as a share of the best config's: 0 if none of them ran."""
        return max((self.best_us / trial.time_us for trial in trials if trial.time_us), default=0.0)


@dataclass(frozen=True)
class Replay:
    """One search of one recording. `fraction` is the share of the best config's speed that it found."""

    file: str
    seed: int
    tried: Sequence[Trial]
    fraction: float


def replay(
    recordings: Sequence[Recording],
    *,
    trials: int | None,
    seed: int = 0,
    batch: int = 4,
    transfer: bool = False,
    sampler: Callable[[int], optuna.samplers.BaseSampler] | None = None,
) -> list[Replay]:
    """Searches each recording in turn.

    With `transfer`, each search has the earlier ones as its priors. `sampler` makes an Optuna sampler from a
    seed, to be used in place of veritune's.
    """
    replays: list[Replay] = []
    for recording in recordings:
        evaluator = _RecordedEvaluator(recording, batch)
        search(
            recording.space,
            evaluator,
            shape={},
            # A recording does not give its shape, so the latest one is assumed to be the nearest.
            priors=[Prior({}, earlier.tried) for earlier in reversed(replays)] if transfer else (),
            trials=trials,
            seed=seed,
            sampler=sampler(seed) if sampler else None,
        )
        replays.append(Replay(recording.file, seed, evaluator.tried, recording.fraction(evaluator.tried)))
    return replays


class _RecordedEvaluator:
    """An evaluator that looks trials up in a recording, and returns a whole batch at a time."""

    def __init__(self, recording: Recording, width: int) -> None:
        self.width = width
        self.tried: list[Trial] = []
        self._recording = recording
        self._collected = 0

    def submit(self, config: Config) -> None:
        self.tried.append(self._recording.trials[key_of(config)])

    def collect(self) -> list[Trial]:
        batch, self._collected = self.tried[self._collected :], len(self.tried)
        return batch


@dataclass(frozen=True)
class _ListedSpace(Space):
    """The configs of a recording, which may be a tiny share of the grids that their values span."""

    configs: Mapping[str, Config] = field(default_factory=dict)

    @property
    def bound(self) -> int:
        return len(self.configs)

    def __contains__(self, config: Config) -> bool:
        return key_of(config) in self.configs

    def __iter__(self) -> Iterator[Config]:
        return iter(self.configs.values())

    def sample(self, count: int, rng: random.Random, attempts: int) -> list[Config]:
        return rng.sample(list(self.configs.values()), min(count, len(self.configs)))


def _listed_space(configs: Sequence[Config]) -> Space:
    # A file's rows may be ordered by time. Sort them, so that their order tells the search nothing.
    listed = dict(sorted((key_of(config), config) for config in configs))
    grids: dict[frozenset[str], dict[str, dict[tuple[type, Value], None]]] = {}
    for config in listed.values():
        grid = grids.setdefault(frozenset(config), {name: {} for name in sorted(config)})
        for name, value in config.items():
            grid[name][type(value), value] = None
    plain = [{name: tuple(v for _, v in values) for name, values in grid.items()} for grid in grids.values()]
    return _ListedSpace(tuple(plain), lambda config: key_of(config) in listed, listed)
