"""All that a page shows of a database, within its bounds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from veritune.storage import resolve
from veritune.storage.database import Database
from veritune.storage.misses import MissedShape
from veritune.storage.records import Revocation, StoredTrial
from veritune.storage.selection import Selection
from veritune.tuner.service.page import heat_maps, limits
from veritune.tuner.service.page.coverage import Standing, State, Winner, mean_gain, standings
from veritune.tuner.service.page.heat_maps import HeatMap
from veritune.tuner.service.page.limits import Some
from veritune.tuner.service.page.searches import Search, searches

T = TypeVar("T")


@dataclass(frozen=True)
class Totals:
    """The gains are those of current entries."""

    counts: Counter[State]
    missed_calls: int
    gain: float | None
    best_gain: float | None
    reference_gain: float | None

    @classmethod
    def of(cls, some: Sequence[Standing]) -> "Totals":
        tuned = [winner for each in some for winner in each.current if winner.state == "tuned"]
        gains = [gain for winner in tuned if (gain := winner.gain)]
        return cls(
            counts=sum((each.counts for each in some), Counter[State]()),
            missed_calls=sum(missed.count for each in some for missed in each.misses),
            gain=mean_gain(gains),
            best_gain=max(gains, default=None),
            reference_gain=mean_gain(winner.reference_gain for winner in tuned),
        )


@dataclass(frozen=True)
class Section:
    standing: Standing
    totals: Totals
    maps: Some[HeatMap]
    winners: Some[Winner]
    misses: Some[MissedShape]
    searches: Some[Search]
    rejections: list[tuple[Search, Some[StoredTrial]]]
    revocations: Some[Revocation]

    @property
    def rejected(self) -> Counter[str]:
        return Counter(trial.status for search in self.searches.shown for trial in search.rejected)


@dataclass(frozen=True)
class Survey:
    totals: Totals
    sections: Some[Section]
    kernels: list[str]
    devices: list[str]


def survey(database: Database, selection: Selection) -> Survey:
    everything = standings(database, selection)
    busiest = {each.id for each in sorted(everything, key=lambda e: -e.counts.total())[: limits.SECTIONS]}
    shown = [each for each in everything if each.id in busiest]
    found = searches(database, shown)
    rejections = iter(_shared([search.rejected for some in found for search in some], limits.REJECTIONS))
    revocations = [sorted(each.revocations, key=resolve.reading_order) for each in shown]
    sections = map(
        Section,
        shown,
        [Totals.of([each]) for each in shown],
        _maps(shown),
        _winners(shown),
        _shared([each.misses for each in shown], limits.MISSES),
        [Some(some, len(each.workloads)) for some, each in zip(found, shown, strict=True)],
        [[(each, part) for each in some if (part := next(rejections)).total] for some in found],
        _shared(revocations, limits.REVOCATIONS),
    )
    return Survey(
        totals=Totals.of(everything),
        sections=Some(list(sections), len(everything)),
        kernels=sorted({each.kernel for each in everything}),
        devices=sorted({each.device for each in everything}),
    )


def _shared(lists: Sequence[Sequence[T]], budget: int) -> list[Some[T]]:
    return list(map(Some.first, lists, limits.shares(map(len, lists), budget)))


def _maps(shown: Sequence[Standing]) -> list[Some[HeatMap]]:
    groups = _shared([heat_maps.groups(each) for each in shown], limits.MAPS)
    wants = (min(len(group), limits.ROWS) * limits.COLUMNS for some in groups for group in some.shown)
    cells = iter(limits.shares(wants, limits.CELLS))
    return [Some([heat_maps.heat_map(g, next(cells)) for g in some.shown], some.total) for some in groups]


def _winners(shown: Sequence[Standing]) -> list[Some[Winner]]:
    """The newest, with the largest gain first."""
    newest = [sorted(each.winners, key=lambda w: w.entry.origin.created, reverse=True) for each in shown]
    return [
        Some(sorted(some.shown, key=lambda w: (w.state != "tuned", -(w.gain or 0))), some.total)
        for some in _shared(newest, limits.ENTRIES)
    ]
