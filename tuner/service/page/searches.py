"""Summarises searches: how fast each converged, what it rejected, and which parameters mattered."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from veritune.storage import resolve
from veritune.storage.database import Database
from veritune.storage.records import Entry, StoredTrial, TrialIndex
from veritune.storage.values import Config, key_of
from veritune.tuner.service.page import charts, limits
from veritune.tuner.service.page.coverage import KernelCoverage, ShownEntry
from veritune.tuner.service.page.templating import anchor

_FEWEST_TRIALS = 8
_MOST_TRIALS, _MOST_PARAMETERS, _MOST_LEVELS = 2000, 40, 12
_Array = NDArray[np.float64]
SearchEnding = Literal["no entry", "entry replaced", "entry revoked"]


@dataclass(frozen=True)
class ParameterEffect:
    """The `share` of the variance in times that a parameter explains, and its value in the fastest trial."""

    name: str
    share: float
    best: Any


@dataclass(frozen=True)
class SearchSummary:
    """The search on one workload. It came within 2% of its best time after `near_after` trials.

    `stale` is the reason why its code or compiler is no longer current. `ending` says why it has no `winner`.
    """

    id: str
    workload: TrialIndex
    winner: ShownEntry | None
    stale: str | None
    ending: SearchEnding | None
    statuses: Counter[str]
    best_us: float | None
    near_after: int | None
    progress: charts.ProgressChart | None
    effects: list[ParameterEffect]
    rejected: list[StoredTrial]


def read_searches(database: Database, coverages: Sequence[KernelCoverage]) -> list[list[SearchSummary]]:
    """Reads each section's searches within the limits. The sections take turns, so that each gets some."""
    waiting = [_by_interest(coverage) for coverage in coverages]
    turns = sorted((turn, index) for index, each in enumerate(waiting) for turn in range(len(each)))
    found, read = [list[SearchSummary]() for _ in coverages], 0
    for turn, index in turns[: limits.SEARCHES]:
        if read >= limits.TRIALS:
            break
        workload, winner = waiting[index][turn]
        trials = database.trials(workload.scope, workload.shape)
        read += len(trials)
        found[index].append(_summarise(coverages[index], workload, winner, trials))
    return found


def _by_interest(coverage: KernelCoverage) -> list[tuple[TrialIndex, ShownEntry | None]]:
    """Puts the workloads with no entry first, as they are under way or have failed, then the newest.

    The stale ones come last.
    """
    if not coverage.workloads:
        return []
    ordered = sorted(coverage.entries, key=lambda entry: entry.origin.created)
    dates = {_subject(entry): entry.origin.created for entry in ordered}
    # A workload that was tuned with and without its backward pass shows the later of the two searches.
    by_date = sorted(coverage.winners, key=lambda each: each.entry.origin.created)
    winners = {_subject(each.entry): each for each in by_date}
    newest = sorted(coverage.workloads, key=lambda each: dates.get(_subject(each), "~"), reverse=True)
    stale = {scope.id for scope in coverage.scopes if coverage.why_stale(scope)}
    newest.sort(key=lambda each: each.scope.id in stale)
    return [(each, winners.get(_subject(each))) for each in newest]


def _subject(record: Entry | TrialIndex) -> tuple[str, str]:
    return record.scope.id, key_of(record.shape)


def _ending(coverage: KernelCoverage, workload: TrialIndex) -> SearchEnding:
    made = [e for e in coverage.entries if e.shape == workload.shape and e.scope.id == workload.scope.id]
    if not made:
        return "no entry"
    return "entry replaced" if resolve.live(made, coverage.revocations) else "entry revoked"


def _summarise(
    coverage: KernelCoverage, workload: TrialIndex, winner: ShownEntry | None, stored: Sequence[StoredTrial]
) -> SearchSummary:
    # Times with and without the backward pass cannot be compared, and their judges differ.
    if winner and any(trial.judge == winner.entry.judge for trial in stored):
        stored = [trial for trial in stored if trial.status != "ok" or trial.judge == winner.entry.judge]
    # Keep a config's first position and its last outcome, because a finalist can fail on another shape.
    trials = list({key_of(trial.config): trial for trial in stored}.values())
    times = [trial.time_us if trial.status == "ok" else None for trial in trials]
    rejected = [index for index, trial in enumerate(trials) if trial.status not in ("ok", "skipped")]
    best_us = min(filter(None, times), default=None)
    near_after = progress = None
    if best_us and all(trial.created for trial in trials):  # Another tool's file does not give the order.
        near_after = next(index + 1 for index, time in enumerate(times) if time and time <= 1.02 * best_us)
        progress = charts.progress(times, rejected, winner.entry.default_us if winner else None)
    declined = [trial for trial in trials if trial.status == "skipped"]
    return SearchSummary(
        id=anchor(workload.scope.id, workload.shape),
        workload=workload,
        winner=winner,
        stale=winner.stale if winner else coverage.why_stale(workload.scope),
        ending=None if winner else _ending(coverage, workload),
        statuses=Counter(trial.status for trial in trials),
        best_us=best_us,
        near_after=near_after,
        progress=progress,
        effects=effects([(t.config, time) for t, time in zip(trials, times, strict=True) if time]),
        rejected=sorted((trials[index] for index in rejected), key=lambda t: t.status != "wrong") + declined,
    )


def effects(timed: Sequence[tuple[Config, float]]) -> list[ParameterEffect]:
    """Returns the effect of each parameter that varied, the largest first, from configs and their times.

    This is a stepwise regression on the logarithm of the time. A parameter that explains no more than chance
    gets 0. Optuna's fANOVA needs scikit-learn. Its PED-ANOVA looks only at the best tenth, which is three
    trials of a short search, and names a leader even in pure noise.
    """
    ranked = sorted((trial for trial in timed if trial[1] > 0), key=lambda trial: trial[1])
    if len(ranked) < _FEWEST_TRIALS:
        return []
    best = {name: value for config, _ in reversed(ranked) for name, value in config.items()}
    configs, times = zip(*ranked[:: math.ceil(len(ranked) / _MOST_TRIALS)], strict=True)
    varied = [(name, found) for name in sorted(best) if (found := _columns(name, configs)).any()]
    shares = _shares(np.log(times), dict(varied[:_MOST_PARAMETERS]))
    return [ParameterEffect(name, share, best[name]) for name, share in Counter(shares).most_common()]


def _columns(name: str, configs: Sequence[Config]) -> _Array:
    """Encodes a parameter as a column for each value. With few trials, neighbouring numbers share a column.

    The columns are centred on the configs that have the parameter. Otherwise a parameter of one algorithm
    would get the credit for that algorithm's speed.
    """
    rows = [row for row, config in enumerate(configs) if name in config]
    values = [configs[row][name] for row in rows]
    is_number = all(isinstance(value, int | float) for value in values)
    keys = values if is_number else list(map(repr, values))
    rank = {key: index for index, key in enumerate(sorted(set(keys)))}
    levels = min(len(rank), max(2, min(_MOST_LEVELS, len(rows) // 3)) if is_number else 4 * _MOST_LEVELS)
    columns = np.zeros((len(configs), levels))
    if rows:
        columns[rows, [rank[key] * levels // len(rank) for key in keys]] = 1
        columns[rows] -= columns[rows].mean(axis=0)
    return columns


def _shares(times: _Array, columns: dict[str, _Array]) -> dict[str, float]:
    """Repeatedly takes the most significant parameter, and credits it with the variance that it removes."""
    shares, residual, freedom = dict.fromkeys(columns, 0.0), times - times.mean(), len(times) - 1
    total = float(residual @ residual) / freedom
    while columns and (squares := float(residual @ residual)) > 1e-12:
        bases = {name: _basis(each) for name, each in columns.items()}
        scores = {name: _z_score(residual, basis, freedom) for name, basis in bases.items()}
        name = max(scores, key=scores.__getitem__)
        if scores[name] < 2.5:  # Noise scores this high about once in 160 tries.
            break
        basis, before = bases[name], squares / freedom
        residual, freedom = residual - basis @ (basis.T @ residual), freedom - basis.shape[1]
        shares[name] = (before - float(residual @ residual) / freedom) / total
        columns = {other: each - basis @ (basis.T @ each) for other, each in columns.items() if other != name}
    return shares


def _basis(columns: _Array) -> _Array:
    """Returns an orthonormal basis of the columns."""
    vectors, lengths, _ = np.linalg.svd(columns, full_matrices=False)
    return np.asarray(vectors[:, lengths > 1e-6])


def _z_score(residual: _Array, basis: _Array, freedom: int) -> float:
    """Returns the fit's F statistic as a z-score, by Paulson's approximation."""
    used = int(basis.shape[1])
    if not used or freedom - used < 3:
        return 0.0
    explained = float(np.square(basis.T @ residual).sum())
    rest = max(float(residual @ residual) - explained, 1e-15)
    root = math.cbrt(explained / used / (rest / (freedom - used)))
    a, b = 2 / (9 * used), 2 / (9 * (freedom - used))
    return ((1 - b) * root - (1 - a)) / math.sqrt(a + b * root**2)
