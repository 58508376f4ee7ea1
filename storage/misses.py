"""Adds up the misses of all processes: which shapes were asked for and had no entry, and how often."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from veritune.storage import resolve
from veritune.storage.queries import Queries
from veritune.storage.records import Miss, Scope
from veritune.storage.selection import Selection
from veritune.storage.values import key_of


@dataclass(frozen=True)
class MissedShape:
    """All misses of one scope and shape. `last` is the newest record, from which the call can be rebuilt."""

    last: Miss
    count: int
    processes: int
    is_tuned: bool
    records: tuple[Miss, ...]

    def to_json(self) -> dict[str, Any]:
        last, scope = self.last, self.last.scope
        counts = {"count": self.count, "processes": self.processes, "last_seen": last.created}
        rest = {"address": last.address, "scope": scope.model_dump(mode="json"), "call": last.call}
        return scope.headline() | {"shape": last.shape} | counts | {"tuned": self.is_tuned} | rest


def summed(database: Queries, selection: Selection) -> list[MissedShape]:
    """Each missed shape of the selection, the most frequent first."""
    groups = defaultdict(list)
    for miss in database.miss_records(selection.kernel):
        if selection.admits(miss.scope):
            groups[miss.scope.id, key_of(miss.shape), key_of(miss.assumed_values)].append(miss)
    tuned_scopes = defaultdict[object, dict[str, Scope]](dict)
    for index in database.indexes(selection.kernel) if groups else ():
        tuned_scopes[_call_on_device(index.scope)][index.scope.id] = index.scope
    found = []
    for records in groups.values():
        last, counts = max(records, key=lambda miss: (miss.created, miss.id)), list(highest(records))
        is_tuned = _is_tuned(database, last, tuned_scopes[_call_on_device(last.scope)].values())
        found.append(
            MissedShape(last, sum(miss.count for miss in counts), len(counts), is_tuned, tuple(records))
        )
    return sorted(found, key=lambda each: (-each.count, each.last.scope.kernel, key_of(each.last.shape)))


def highest(records: Iterable[Miss]) -> Iterator[Miss]:
    """The record with the highest count of each counter, so that a sync or a retry counts no call twice."""
    return iter({miss.counter: miss for miss in sorted(records, key=lambda miss: miss.count)}.values())


def _call_on_device(scope: Scope) -> tuple[object, ...]:
    return scope.kernel, scope.hardware, key_of(scope.arguments), key_of(scope.conditions)


def _is_tuned(database: Queries, miss: Miss, scopes: Iterable[Scope]) -> bool:
    """Whether an entry holds the missed shape. One for other code or another compiler must be the newer."""
    return any(
        resolve.served(entry) and (scope.id == miss.scope.id or entry.origin.created > miss.created)
        for scope in scopes
        for entry in database.holding(scope, miss.shape)
        if resolve.holds_under(miss, entry.assumed_values.get)
    )
