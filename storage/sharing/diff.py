"""Finds where two databases would serve differently."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from veritune.storage import partitions, resolve
from veritune.storage.queries import DECIDING, ScopeRecords
from veritune.storage.records import Entry, Revocation
from veritune.storage.selection import Selection
from veritune.storage.stores.base import Store, tallies
from veritune.storage.values import key_of


@dataclass(frozen=True)
class Difference:
    """The winner of one scope and bucket in each database, or a revocation that only one has.

    `a` is this database's record and `b` the other's; None where it has none.
    """

    a: Entry | Revocation | None
    b: Entry | Revocation | None

    @property
    def record(self) -> Entry | Revocation:
        """The record of either side."""
        record = self.a or self.b
        assert record is not None
        return record

    @property
    def change(self) -> str:
        """From `a` to `b`: "added", "removed", "changed", or "retimed" if the config is the same."""
        if self.a is None or self.b is None:
            return "added" if self.a is None else "removed"
        return "retimed" if self.a.config == self.b.config else "changed"

    def to_json(self) -> dict[str, Any]:
        sides = {"a": self.a and self.a.to_json(), "b": self.b and self.b.to_json()}
        return {"kind": self.record.kind, "change": self.change, **self.record.scope.headline(), **sides}


def diff(a: Store, b: Store, selection: Selection) -> list[Difference]:
    """The differences in the selected scopes. Only scopes whose tallies differ are read."""
    places = set()
    for kind in DECIDING:
        prefix = partitions.of_kernel(kind, selection.kernel)
        ours, theirs = (tallies(store, prefix, partitions.SCOPE).items() for store in (a, b))
        places |= {partitions.place_of(group) for group, _ in ours ^ theirs}
    found: list[Difference] = []
    for place in places:
        one, other = (_compared(ScopeRecords.of(store, place)) for store in (a, b))
        found += (each for key in {*one, *other} for each in _differences(one[key], other[key]))
    found = [difference for difference in found if selection.admits(difference.record.scope)]
    return sorted(found, key=lambda each: (each.record.kind, resolve.reading_order(each.record)))


def _compared(records: ScopeRecords) -> defaultdict[object, list[Entry | Revocation]]:
    """A scope's revocations by what they say, whenever they were made, and its winners by `winner_key`."""
    shown = defaultdict[object, list[Entry | Revocation]](list)
    for each in records.revocations:
        limits = each.judge, each.is_voted, key_of(each.assumed_values)  # On the entries that it ends.
        shown[key_of(each.config), key_of(each.shape), each.reason, limits] = [each]
    for entry in records.winners:
        shown[resolve.winner_key(entry)].append(entry)
    return shown


def _differences(a: list[Entry | Revocation], b: list[Entry | Revocation]) -> Iterator[Difference]:
    """Pairs up the records that only one side has. A record is never paired with one for other values."""
    ours, theirs = (
        [x for x in one if not any(_agree(x, y) for y in other)] for one, other in ((a, b), (b, a))
    )
    for x in ours:
        if y := next((y for y in theirs if resolve.holds_under(y, x.assumed_values.get)), None):
            theirs.remove(y)
        yield Difference(x, y)
    yield from (Difference(None, y) for y in theirs)


def _agree(one: Entry | Revocation, other: Entry | Revocation) -> bool:
    """Two imports of one file make records that differ only in their dates. Those count as equal."""
    if isinstance(one, Entry) and isinstance(other, Entry) and one.scope.is_imported:
        return (key_of(one.config), one.time_us) == (key_of(other.config), other.time_us)
    return isinstance(one, Revocation) or one.id == other.id
