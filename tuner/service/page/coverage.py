"""What a database says of each kernel on each device: its entries, misses, revocations and workloads."""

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
STATES: tuple[State, ...] = ("missed", "stale", "imported", "tuned")  # What needs attention comes first.
_UNTRUSTED = "Tune only code that you trust."  # Whoever may record a miss chooses its address.


@dataclass(frozen=True)
class Winner:
    """An entry that `veritune list` lists. `stale` says why it is, if it is."""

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
    """`count` entries, or missed shapes, that one command sees to."""

    state: State
    note: str | None
    command: str
    count: int


@dataclass
class Standing:
    """One kernel on one device."""

    kernel: str
    device: str
    winners: list[Winner] = field(default_factory=list)
    misses: list[MissedShape] = field(default_factory=list)
    revocations: list[Revocation] = field(default_factory=list)
    workloads: list[TrialIndex] = field(default_factory=list)

    @property
    def id(self) -> str:
        return anchor(self.kernel, model_name(self.device))

    @cached_property
    def current(self) -> list[Winner]:
        """The winners, less the stale and imported ones whose buckets have been tuned since."""
        has_successor = resolve.retuned_in(each.entry for each in self.winners if each.state == "tuned")
        return [each for each in self.winners if each.state == "tuned" or not has_successor(each.entry)]

    @cached_property
    def counts(self) -> Counter[State]:
        return Counter(winner.state for winner in self.current) + Counter({"missed": len(self.misses)})

    @property
    def advice(self) -> list[Advice]:
        """A few lines for each state that needs attention. The commands are those of the command line."""
        found = Counter[tuple[State, str | None, str]]()
        for miss in (missed.last for missed in self.misses):
            found["missed", None if hints.is_built_in(miss) else _UNTRUSTED, hints.for_miss(miss)] += 1
        found.update((w.state, w.stale, hints.for_entry(w.entry)) for w in self.current if w.state != "tuned")
        lines = [Advice(*line, count) for line, count in found.most_common()]
        return [line for state in STATES for line in [each for each in lines if each.state == state][:5]]


def _ratio(baseline_us: float | None, time_us: float | None) -> float | None:
    ratio = baseline_us / time_us if baseline_us and time_us else 0.0
    return ratio if 0 < ratio < math.inf else None


def mean_gain(gains: Iterable[float | None]) -> float | None:
    """Geometric, as the gains are ratios."""
    logs = [math.log(gain) for gain in gains if gain]
    return math.exp(sum(logs) / len(logs)) if logs else None


def standings(database: Database, selection: Selection) -> list[Standing]:
    # A copy of all but the trials: summing the misses would otherwise take several round trips for each.
    kinds = ("entry", "revocation", "replacement", "entry-index", "miss", "trial-index")
    prefixes = [partitions.of_kernel(kind, selection.kernel) for kind in kinds]
    store = MemoryStore(database.store.name, (row for each in prefixes for row in database.store.scan(each)))
    copy, found = Database(store), dict[tuple[str, str], Standing]()

    def of(scope: Scope) -> Standing:
        standing = found.get(key := (scope.kernel, model_name(scope.device)))
        if standing is None:
            standing = found[key] = Standing(scope.kernel, scope.device)
        if not scope.is_imported:  # Other tools spell a device in their own ways.
            standing.device = scope.device
        return standing

    entries = copy.entries()
    staleness = Staleness(entries)
    for entry in entries:
        if selection.admits(entry.scope):
            of(entry.scope).winners.append(Winner(entry, staleness.reason(entry)))
    for missed in misses.summed(copy, selection):
        if not missed.is_tuned:
            of(missed.last.scope).misses.append(missed)
    for revocation in _distinct(_records(Revocation, store, "revocation/")):
        if selection.admits(revocation.scope):
            of(revocation.scope).revocations.append(revocation)
    for workload in _records(TrialIndex, store, "trial-index/"):
        if selection.admits(workload.scope):
            of(workload.scope).workloads.append(workload)
    return [found[key] for key in sorted(found)]


def _distinct(revocations: list[Revocation]) -> Iterable[Revocation]:
    """One of each config and shape: the one that holds against any check, if there is such a one."""
    ranked = sorted(revocations, key=lambda each: each.judge is None)
    return {(each.scope.id, key_of(each.config), key_of(each.shape)): each for each in ranked}.values()


def _records(kind: type[R], store: Store, prefix: str) -> list[R]:
    rows = list(store.scan(prefix))
    try:
        return [kind.parse(row.id, row.body) for row in rows]
    except DatabaseError as error:
        raise unreadable(store.name, error) from None
