"""Reads what is tuned for each kernel on each device: its entries, misses, revocations and workloads."""

import functools
import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from statistics import geometric_mean
from typing import Literal

from veritune.storage import misses, partitions, resolve
from veritune.storage.database import CachedDatabase, Database
from veritune.storage.misses import MissedShape
from veritune.storage.queries import DECIDING, ScopeRecords, parse, parse_facts
from veritune.storage.records import Entry, Origin, Record, Revocation, Scope, TrialIndex, now
from veritune.storage.selection import (
    Selection,
    model_name,
    named_conditions,
    unusual_arguments,
    varying_conditions,
    varying_values,
)
from veritune.storage.stores.json_file import JsonStore
from veritune.storage.stores.memory import MemoryStore
from veritune.storage.values import key_of
from veritune.tuner.lookup import hints
from veritune.tuner.lookup.staleness import Staleness
from veritune.tuner.service.page.templating import anchor, joined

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
    """What a database holds for one kernel on one device.

    `entries` has those that have ended too. `why_stale` gives the reason why a scope's failures are no
    longer current, or None.
    """

    kernel: str
    device: str
    why_stale: Callable[[Scope], str | None]
    entries: list[Entry] = field(default_factory=list)
    winners: list[ShownEntry] = field(default_factory=list)
    misses: list[MissedShape] = field(default_factory=list)
    revocations: list[Revocation] = field(default_factory=list)
    workloads: list[TrialIndex] = field(default_factory=list)
    scopes: list[Scope] = field(default_factory=list)

    @cached_property
    def id(self) -> str:
        return anchor(self.kernel, model_name(self.device))

    @cached_property
    def current(self) -> list[ShownEntry]:
        """The winners, without the stale and imported ones whose buckets have been tuned since."""
        if self.counts["tuned"] == len(self.winners):
            return self.winners
        has_successor = resolve.retuned_in(each.entry for each in self.winners if each.state == "tuned")
        return [each for each in self.winners if each.state == "tuned" or not has_successor(each.entry)]

    @cached_property
    def counts(self) -> Counter[State]:
        return Counter(winner.state for winner in self.winners) + Counter({"missed": len(self.misses)})

    @property
    def stale_revocations(self) -> int:
        return sum(bool(self.why_stale(each.scope)) for each in self.revocations)

    @cached_property
    def has_namesakes(self) -> bool:
        """Whether several codes are current, as for the kernels that one factory has made."""
        return len({each.entry.scope.code for each in self.winners if each.state == "tuned"}) > 1

    @cached_property
    def _varying_conditions(self) -> list[str]:
        return varying_conditions([scope for scope in self.scopes if not scope.is_imported])

    @cached_property
    def values_of(self) -> Callable[[Record], list[str]]:
        """Names the assumed values that tell a record from the winners of its scope."""
        return varying_values(each.entry for each in self.winners)

    def describe(self, record: Record) -> str:
        """Names a record's dtype, and the arguments, conditions and gradients that set its calls apart."""
        scope, names = record.scope, [] if record.scope.is_imported else self._varying_conditions
        backward = record.backward and f"with backward to {', '.join(record.backward)}"
        conditions = *named_conditions(scope, names), *self.values_of(record)
        return joined([scope.dtype, *unusual_arguments(scope), *conditions, backward])

    def advice(self, database: Database) -> list[Advice]:
        """The five most useful commands for each state that needs attention."""
        found, options = Counter[tuple[State, str | None, str]](), database_option(database)
        is_export = isinstance(database.store, JsonStore)  # It cannot be written, so commands work on a copy.
        first = f"veritune import {shlex.quote(database.store.name)} && " if is_export else ""
        for miss in (missed.last for missed in self.misses):
            note = None if hints.is_built_in(miss) else _UNTRUSTED
            found["missed", note, first + hints.for_miss(miss, options)] += 1
        waiting = defaultdict[tuple[State, str | None], list[Entry]](list)
        for winner in (each for each in self.current if each.state != "tuned"):
            waiting[winner.state, winner.stale].append(winner.entry)
        for (state, reason), entries in waiting.items():
            for alike in hints.by_command(entries):
                found[state, reason, first + hints.for_entry(alike[0], options)] += len(alike)
        lines = [Advice(*line, count) for line, count in found.most_common()]
        return [line for state in STATES for line in [each for each in lines if each.state == state][:5]]


def database_option(database: Database) -> str:
    """` --db NAME`, for the commands that the page offers. It is empty for the default and for an export."""
    name = database.store.name
    is_nameable = database.location is not None and "***" not in name  # A password is never shown.
    return f" --db {shlex.quote(name)}" if is_nameable and not isinstance(database.store, JsonStore) else ""


def read_coverage(database: Database, selection: Selection) -> list[KernelCoverage]:
    """Returns the coverage of each selected kernel on each device, sorted by their names."""
    # Copy everything but the trials to memory. Otherwise each miss would cost several round trips.
    kinds = (*DECIDING, "entry-index", "miss", "trial-index")
    rows = {kind: list(database.store.scan(partitions.of_kernel(kind, selection.kernel))) for kind in kinds}
    store = MemoryStore(database.store.name, (row for some in rows.values() for row in some))
    records = ScopeRecords(parse_facts((row for kind in DECIDING for row in rows[kind]), store))
    workloads = [parse(TrialIndex, row, store) for row in rows["trial-index"]]
    winners = records.winners
    staleness, found = Staleness(winners), dict[tuple[str, str], KernelCoverage]()
    failures = _FailureAges(database, staleness, records, workloads)
    by_scope: dict[str, KernelCoverage] = {}

    def coverage_of(scope: Scope) -> KernelCoverage:
        if scope.id not in by_scope:
            coverage = KernelCoverage(scope.kernel, scope.device, failures.why_stale)
            if selection.admits(scope):  # Otherwise it is filled, and never shown.
                coverage = found.setdefault((scope.kernel, model_name(scope.device)), coverage)
            if not scope.is_imported:  # Other tools spell a device in their own ways.
                coverage.device = scope.device
            coverage.scopes.append(scope)
            by_scope[scope.id] = coverage
        return by_scope[scope.id]

    for entry in records.entries:
        coverage_of(entry.scope).entries.append(entry)
    for entry in winners:
        coverage_of(entry.scope).winners.append(ShownEntry(entry, staleness.reason(entry)))
    for missed in misses.summed(CachedDatabase(store), selection):
        if not missed.is_tuned:
            coverage_of(missed.last.scope).misses.append(missed)
    for revocation in _distinct(records.revocations):
        coverage_of(revocation.scope).revocations.append(revocation)
    for workload in workloads:
        coverage_of(workload.scope).workloads.append(workload)
    return [found[key] for key in sorted(found)]


class _FailureAges:
    """Tells whether a scope's trials and revocations are stale, by the same signs as for an entry."""

    def __init__(
        self, database: Database, staleness: Staleness, records: ScopeRecords, workloads: list[TrialIndex]
    ) -> None:
        self._database, self._staleness = database, staleness
        self._records, self._workloads = records, workloads
        self._last_used = functools.cache(self._find_last_use)

    def why_stale(self, scope: Scope) -> str | None:
        return self._staleness.of_scope(scope, self._last_used(scope.kernel, scope.code))

    @cached_property
    def _origins(self) -> dict[tuple[str, str], Origin]:
        ordered = sorted(self._records.entries, key=lambda entry: entry.origin.created)
        return {(entry.scope.kernel, entry.scope.code): entry.origin for entry in ordered}

    def _find_last_use(self, kernel: str, code: str) -> Origin:
        """The origin of a code's last entry. Without one, its failures give the date, if they can."""
        if (origin := self._origins.get((kernel, code))) is not None:
            return origin
        tried = next((w for w in self._workloads if (w.kernel, w.scope.code) == (kernel, code)), None)
        failures: list[Record] = [
            r for r in self._records.revocations if (r.kernel, r.scope.code) == (kernel, code)
        ]
        failures += self._database.trials(tried.scope, tried.shape) if tried else []
        dates = (str(getattr(each, "created", "")) for each in failures)
        return Origin(tool="", host="", created=max(dates, default="") or now())


def read_scopes(database: Database) -> list[Scope]:
    """Every scope that the page could show. It parses one record of each."""
    kinds = ("entry-index", "trial-index", "miss", "revocation")
    rows = {
        partitions.place_of(row.partition): row for kind in kinds for row in database.store.scan(f"{kind}/")
    }
    return [parse(Record, row, database.store).scope for row in rows.values()]


def mean_gain(gains: Iterable[float | None]) -> float | None:
    """Returns the geometric mean, because gains are ratios."""
    known = [gain for gain in gains if gain]
    return geometric_mean(known) if known else None


def _ratio(baseline_us: float | None, time_us: float | None) -> float | None:
    ratio = baseline_us / time_us if baseline_us and time_us else 0.0
    return ratio if 0 < ratio < math.inf else None


def _distinct(revocations: list[Revocation]) -> Iterable[Revocation]:
    """Keeps one revocation for each config and shape, preferring one that applies whatever the judge."""
    ranked = sorted(revocations, key=lambda each: each.judge is None)
    return {(each.scope.id, key_of(each.config), key_of(each.shape)): each for each in ranked}.values()
