"""Gathers everything that the page shows of a database, within the limits in `limits.py`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from veritune.storage import resolve
from veritune.storage.database import Database
from veritune.storage.misses import MissedShape
from veritune.storage.records import Revocation, Scope, StoredTrial
from veritune.storage.selection import Selection
from veritune.tuner.service.page import heat_maps, limits
from veritune.tuner.service.page.coverage import KernelCoverage, ShownEntry, State, mean_gain, read_coverage
from veritune.tuner.service.page.heat_maps import HeatMap
from veritune.tuner.service.page.limits import Excerpt

if TYPE_CHECKING:
    from veritune.tuner.service.page.searches import SearchSummary

T = TypeVar("T")
_NOTHING = Excerpt[Any]((), 0)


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
        tuned = [winner for each in some for winner in each.winners if winner.state == "tuned"]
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
    """What the page shows of one kernel on one device. If the page is folded, it has only the first two."""

    coverage: KernelCoverage
    totals: Totals
    maps: Excerpt[HeatMap] = _NOTHING
    winners: Excerpt[ShownEntry] = _NOTHING
    misses: Excerpt[MissedShape] = _NOTHING
    searches: Excerpt["SearchSummary"] = _NOTHING
    rejections: Sequence[tuple["SearchSummary", Excerpt[StoredTrial]]] = ()
    revocations: Excerpt[Revocation] = _NOTHING

    def rejected(self, *, stale: bool = False) -> Counter[str]:
        """The statuses of the configs that the current code's searches rejected, or the stale ones'."""
        searches = (search for search in self.searches.shown if bool(search.stale) == stale)
        return Counter(trial.status for search in searches for trial in search.rejected)


@dataclass(frozen=True)
class PageContents:
    """The sections that fit on the page. The totals and the scopes also cover those that do not."""

    totals: Totals
    sections: Excerpt[KernelSection]
    scopes: list[Scope]
    is_folded: bool


def read_contents(database: Database, selection: Selection, *, may_fold: bool = False) -> PageContents:
    """Reads a section for each kernel and device. If there are too many, it keeps the fullest.

    A large page is slow to draw and to lay out. If it `may_fold`, each section is then only a link.
    """
    everything = read_coverage(database, selection)
    busiest = {each.id for each in sorted(everything, key=lambda e: -e.counts.total())[: limits.SECTIONS]}
    shown, totals = [each for each in everything if each.id in busiest], Totals.of(everything)
    is_narrowest = len(shown) == 1 or bool(selection.kernel and selection.device)
    is_folded = may_fold and not is_narrowest and totals.counts.total() > limits.UNFOLDED
    sections = [KernelSection(e, Totals.of([e])) for e in shown] if is_folded else _unfolded(database, shown)
    scopes = [scope for each in everything for scope in each.scopes]
    return PageContents(totals, Excerpt(sections, len(everything)), scopes, is_folded)


def _unfolded(database: Database, shown: Sequence[KernelCoverage]) -> list[KernelSection]:
    from veritune.tuner.service.page.searches import read_searches  # It imports numpy.

    found = read_searches(database, shown)
    rejections = iter(_excerpts([search.rejected for some in found for search in some], limits.REJECTIONS))
    sections = map(
        KernelSection,
        shown,
        [Totals.of([each]) for each in shown],
        _maps(shown),
        _winners(shown),
        _excerpts([each.misses for each in shown], limits.MISSES),
        [Excerpt(some, len(each.workloads)) for some, each in zip(found, shown, strict=True)],
        [[(each, part) for each in some if (part := next(rejections)).total] for some in found],
        _excerpts([_revocations(each) for each in shown], limits.REVOCATIONS),
    )
    return list(sections)


def _revocations(coverage: KernelCoverage) -> list[Revocation]:
    """The current ones come first."""
    ordered = sorted(coverage.revocations, key=resolve.reading_order)
    return sorted(ordered, key=lambda each: bool(coverage.why_stale(each.scope)))


def _excerpts(lists: Sequence[Sequence[T]], budget: int) -> list[Excerpt[T]]:
    """Shortens the lists so that together they hold at most `budget` items."""
    return list(map(Excerpt.first, lists, limits.shares(map(len, lists), budget)))


def _maps(shown: Sequence[KernelCoverage]) -> list[Excerpt[HeatMap]]:
    groups = _excerpts([heat_maps.marks_by_map(each) for each in shown], limits.MAPS)
    wants = (min(len(group), limits.ROWS) * limits.COLUMNS for some in groups for group in some.shown)
    cells = iter(limits.shares(wants, limits.CELLS))
    return [
        Excerpt([heat_maps.heat_map(each, marks, next(cells)) for marks in some.shown], some.total)
        for each, some in zip(shown, groups, strict=True)
    ]


def _winners(shown: Sequence[KernelCoverage]) -> list[Excerpt[ShownEntry]]:
    """Keeps the newest entries, and orders them by gain, with the tuned ones first."""
    newest = [sorted(each.winners, key=lambda w: w.entry.origin.created, reverse=True) for each in shown]
    return [
        Excerpt(sorted(some.shown, key=lambda w: (w.state != "tuned", -(w.gain or 0))), some.total)
        for some in _excerpts(newest, limits.ENTRIES)
    ]
