"""Reads what is tuned for each kernel on each device: its entries, misses, revocations and workloads."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeVar

from veritune.storage import misses, partitions, resolve
from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, unreadable
from veritune.storage.misses import MissedShape
from veritune.storage.queries import DECIDING
from veritune.storage.records import Entry, Record, Revocation, Scope, TrialIndex
from veritune.storage.selection import Selection, model_name
from veritune.storage.stores.base import Store
from veritune.storage.stores.memory import MemoryStore
from veritune.storage.values import key_of
from veritune.tuner.lookup import hints
from veritune.tuner.lookup.staleness import Staleness
from veritune.tuner.service.page.templating import anchor

R = TypeVar("R", bound=Record)
State = Literal["missed", "stale", "imported", "tuned"]
STATES: tuple[State, ...] = ("missed", "stale", "imported", "tuned")  # The most urgent comes first.
_UNTRUSTED = "Tune only code that you trust."  # Anyone who may record a miss can choose its address.


@dataclass(frozen=True)
class ShownEntry:
    """A winning entry, as `veritune list` shows it. `stale` is the reason why it is stale, or None."""

    entry: Entry
    stale: str | None

    @property
    def state(self) -> State:
        return "imported" if self.entry.evidence == "imported" else "stale" if self.stale else "tuned"

    @property
    def gain(self) -> float | None:
        return _ratio(self.entry.default_us, self.entry.time_us)

    @property
    def reference_gain(self) -> float | None:
        return _ratio(self.entry.reference_us, self.entry.time_us)


@dataclass(frozen=True)
class Advice:
    """A command to run, and how many stale entries, imported entries or missed shapes it would fix."""

    state: State
    note: str | None
    command: str
    count: int


@dataclass
class KernelCoverage:
    """What a database holds for one kernel on one device."""

    kernel: str
    device: str
    winners: list[ShownEntry] = field(default_factory=list)
    misses: list[MissedShape] = field(default_factory=list)
    revocations: list[Revocation] = field(default_factory=list)
    workloads: list[TrialIndex] = field(default_factory=list)

    @property
    def id(self) -> str:
        return anchor(self.kernel, model_name(self.device))

    @cached_property
    def current(self) -> list[ShownEntry]:
        """The winners, without the stale and imported ones whose buckets have been tuned since."""
        has_successor = resolve.retuned_in(each.entry for each in self.winners if each.state == "tuned")
        return [each for each in self.winners if each.state == "tuned" or not has_successor(each.entry)]

    @cached_property
    def counts(self) -> Counter[State]:
        return Counter(winner.state for winner in self.current) + Counter({"missed": len(self.misses)})

    @property
    def advice(self) -> list[Advice]:
        """The five most useful commands for each state that needs attention."""
        found = Counter[tuple[State, str | None, str]]()
        for miss in (missed.last for missed in self.misses):
            found["missed", None if hints.is_built_in(miss) else _UNTRUSTED, hints.for_miss(miss)] += 1
        found.update((w.state, w.stale, hints.for_entry(w.entry)) for w in self.current if w.state != "tuned")
        lines = [Advice(*line, count) for line, count in found.most_common()]
        return [line for state in STATES for line in [each for each in lines if each.state == state][:5]]


def read_coverage(database: Database, selection: Selection) -> list[KernelCoverage]:
    """Returns the coverage of each selected kernel on each device, sorted by their names."""
    # Copy everything but the trials to memory. Otherwise each miss would cost several round trips.
    kinds = (*DECIDING, "entry-index", "miss", "trial-index")
    prefixes = [partitions.of_kernel(kind, selection.kernel) for kind in kinds]
    store = MemoryStore(database.store.name, (row for each in prefixes for row in database.store.scan(each)))
    copy, found = Database(store), dict[tuple[str, str], KernelCoverage]()

    def coverage_of(scope: Scope) -> KernelCoverage:
        coverage = found.get(key := (scope.kernel, model_name(scope.device)))
        if coverage is None:
            coverage = found[key] = KernelCoverage(scope.kernel, scope.device)
        if not scope.is_imported:  # Other tools spell a device in their own ways.
            coverage.device = scope.device
        return coverage

    entries = copy.entries()
    staleness = Staleness(entries)
    for entry in entries:
        if selection.admits(entry.scope):
            coverage_of(entry.scope).winners.append(ShownEntry(entry, staleness.reason(entry)))
    for missed in misses.summed(copy, selection):
        if not missed.is_tuned:
            coverage_of(missed.last.scope).misses.append(missed)
    for revocation in _distinct(copy.all_revocations()):
        if selection.admits(revocation.scope):
            coverage_of(revocation.scope).revocations.append(revocation)
    for workload in _records(TrialIndex, store, "trial-index/"):
        if selection.admits(workload.scope):
            coverage_of(workload.scope).workloads.append(workload)
    return [found[key] for key in sorted(found)]


def mean_gain(gains: Iterable[float | None]) -> float | None:
    """Returns the geometric mean, because gains are ratios."""
    logs = [math.log(gain) for gain in gains if gain]
    return math.exp(sum(logs) / len(logs)) if logs else None


def _ratio(baseline_us: float | None, time_us: float | None) -> float | None:
    ratio = baseline_us / time_us if baseline_us and time_us else 0.0
    return ratio if 0 < ratio < math.inf else None


def _distinct(revocations: list[Revocation]) -> Iterable[Revocation]:
    """Keeps one revocation for each config and shape, preferring one that applies whatever the judge."""
    ranked = sorted(revocations, key=lambda each: each.judge is None)
    return {(each.scope.id, key_of(each.config), key_of(each.shape)): each for each in ranked}.values()


def _records(kind: type[R], store: Store, prefix: str) -> list[R]:
    rows = list(store.scan(prefix))
    try:
        return [kind.parse(row.id, row.body) for row in rows]
    except DatabaseError as error:
        raise unreadable(store.name, error) from None
