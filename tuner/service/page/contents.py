"""Gathers everything that the page shows of a database, within the limits in `limits.py`."""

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
from veritune.tuner.service.page.coverage import KernelCoverage, ShownEntry, State, mean_gain, read_coverage
from veritune.tuner.service.page.heat_maps import HeatMap
from veritune.tuner.service.page.limits import Excerpt
from veritune.tuner.service.page.searches import SearchSummary, read_searches

T = TypeVar("T")


@dataclass(frozen=True)
class Totals:
    """The counts and mean gains of a section, or of the page. Only tuned entries count for the gains."""

    counts: Counter[State]
    missed_calls: int
    gain: float | None
    best_gain: float | None
    reference_gain: float | None

    @classmethod
    def of(cls, some: Sequence[KernelCoverage]) -> "Totals":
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
class KernelSection:
    """What the page shows of one kernel on one device."""

    coverage: KernelCoverage
    totals: Totals
    maps: Excerpt[HeatMap]
    winners: Excerpt[ShownEntry]
    misses: Excerpt[MissedShape]
    searches: Excerpt[SearchSummary]
    rejections: list[tuple[SearchSummary, Excerpt[StoredTrial]]]
    revocations: Excerpt[Revocation]

    @property
    def rejected(self) -> Counter[str]:
        return Counter(trial.status for search in self.searches.shown for trial in search.rejected)


@dataclass(frozen=True)
class PageContents:
    """The sections that fit on the page. The totals and the names also cover those that do not."""

    totals: Totals
    sections: Excerpt[KernelSection]
    kernels: list[str]
    devices: list[str]


def read_contents(database: Database, selection: Selection) -> PageContents:
    """Reads a section for each kernel and device. If there are too many, it keeps the fullest."""
    everything = read_coverage(database, selection)
    busiest = {each.id for each in sorted(everything, key=lambda e: -e.counts.total())[: limits.SECTIONS]}
    shown = [each for each in everything if each.id in busiest]
    found = read_searches(database, shown)
    rejections = iter(_excerpts([search.rejected for some in found for search in some], limits.REJECTIONS))
    revocations = [sorted(each.revocations, key=resolve.reading_order) for each in shown]
    sections = map(
        KernelSection,
        shown,
        [Totals.of([each]) for each in shown],
        _maps(shown),
        _winners(shown),
        _excerpts([each.misses for each in shown], limits.MISSES),
        [Excerpt(some, len(each.workloads)) for some, each in zip(found, shown, strict=True)],
        [[(each, part) for each in some if (part := next(rejections)).total] for some in found],
        _excerpts(revocations, limits.REVOCATIONS),
    )
    return PageContents(
        totals=Totals.of(everything),
        sections=Excerpt(list(sections), len(everything)),
        kernels=sorted({each.kernel for each in everything}),
        devices=sorted({each.device for each in everything}),
    )


def _excerpts(lists: Sequence[Sequence[T]], budget: int) -> list[Excerpt[T]]:
    """Shortens the lists so that together they hold at most `budget` items."""
    return list(map(Excerpt.first, lists, limits.shares(map(len, lists), budget)))


def _maps(shown: Sequence[KernelCoverage]) -> list[Excerpt[HeatMap]]:
    groups = _excerpts([heat_maps.marks_by_map(each) for each in shown], limits.MAPS)
    wants = (min(len(group), limits.ROWS) * limits.COLUMNS for some in groups for group in some.shown)
    cells = iter(limits.shares(wants, limits.CELLS))
    return [Excerpt([heat_maps.heat_map(g, next(cells)) for g in some.shown], some.total) for some in groups]


def _winners(shown: Sequence[KernelCoverage]) -> list[Excerpt[ShownEntry]]:
    """Keeps the newest entries, and orders them by gain, with the tuned ones first."""
    newest = [sorted(each.winners, key=lambda w: w.entry.origin.created, reverse=True) for each in shown]
    return [
        Excerpt(sorted(some.shown, key=lambda w: (w.state != "tuned", -(w.gain or 0))), some.total)
        for some in _excerpts(newest, limits.ENTRIES)
    ]
