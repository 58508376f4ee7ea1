"""The searches of a kernel on a device: how each went, and what it rejected."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from veritune.storage.database import Database
from veritune.storage.records import StoredTrial, TrialIndex
from veritune.storage.values import key_of
from veritune.tuner.service.page import bounds, charts, importance
from veritune.tuner.service.page.standings import Standing, Winner
from veritune.tuner.service.page.text import anchor


@dataclass(frozen=True)
class Search:
    """The trials on one workload. `near_after` of them found a config within 2% of the best."""

    id: str
    workload: TrialIndex
    winner: Winner | None
    statuses: Counter[str]
    best_us: float | None
    near_after: int | None
    progress: charts.Progress | None
    effects: list[importance.Effect]
    rejected: list[StoredTrial]


def searches(database: Database, standings: Sequence[Standing]) -> list[list[Search]]:
    """For each standing, as many as the bounds allow. They take turns, so that each has its share."""
    waiting = [_by_interest(standing) for standing in standings]
    turns = sorted((turn, index) for index, each in enumerate(waiting) for turn in range(len(each)))
    found, read = [list[Search]() for _ in standings], 0
    for turn, index in turns[: bounds.SEARCHES]:
        if read >= bounds.TRIALS:
            break
        workload, winner = waiting[index][turn]
        trials = database.trials(workload.scope, workload.shape)
        read += len(trials)
        found[index].append(_search(workload, winner, trials))
    return found


def _by_interest(standing: Standing) -> list[tuple[TrialIndex, Winner | None]]:
    """Those with no winner first, as they are under way or have failed; then the newest."""
    if not standing.workloads:
        return []
    winners = {(each.entry.scope.id, key_of(each.entry.shape)): each for each in standing.winners}
    pairs = [(each, winners.get((each.scope.id, key_of(each.shape)))) for each in standing.workloads]
    return sorted(pairs, key=lambda pair: pair[1].entry.origin.created if pair[1] else "~", reverse=True)


def _search(workload: TrialIndex, winner: Winner | None, stored: Sequence[StoredTrial]) -> Search:
    # A config keeps its first place and its last outcome: a finalist can still fail on another shape.
    trials = list({key_of(trial.config): trial for trial in stored}.values())
    times = [trial.time_us if trial.status == "ok" else None for trial in trials]
    rejected = [index for index, trial in enumerate(trials) if trial.status not in ("ok", "skipped")]
    best_us = min(filter(None, times), default=None)
    near_after = progress = None
    if best_us and all(trial.created for trial in trials):  # Another tool's file does not give the order.
        near_after = next(index + 1 for index, time in enumerate(times) if time and time <= 1.02 * best_us)
        progress = charts.progress(times, rejected, winner.entry.default_us if winner else None)
    declined = [trial for trial in trials if trial.status == "skipped"]
    return Search(
        id=anchor(workload.scope.id, workload.shape),
        workload=workload,
        winner=winner,
        statuses=Counter(trial.status for trial in trials),
        best_us=best_us,
        near_after=near_after,
        progress=progress,
        effects=importance.effects([(t.config, time) for t, time in zip(trials, times, strict=True) if time]),
        rejected=sorted((trials[index] for index in rejected), key=lambda t: t.status != "wrong") + declined,
    )
