"""Reads and writes records in a store, for lookups, jobs and sharing. `Database` adds what users call."""

import contextlib
from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar, cast

from veritune.storage import partitions, resolve
from veritune.storage.bucket import Bucket, pow2_range
from veritune.storage.errors import DatabaseError, unreadable
from veritune.storage.records import (
    FACTS,
    Entry,
    EntryIndex,
    Fact,
    Miss,
    Record,
    Replacement,
    Revocation,
    Scope,
    StoredTrial,
    TrialIndex,
)
from veritune.storage.resolve import Ending
from veritune.storage.stores.base import Row, Store
from veritune.storage.values import Config, Shape

R = TypeVar("R", bound=Record)
# The kinds of record that say whether an entry is live, and those that decide the winners. They are in the
# order in which to read them: what is read later may be newer, and must err on the side of a miss.
ENDINGS = ("lift", "revocation", "replacement")
DECIDING = ("entry", *ENDINGS)
_MOST_SCANNED = 4096  # The entries that a lookup will parse to learn their buckets.


class Queries:
    """A store seen as records. These methods are internal: they may change with any release."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def add(self, records: Iterable[Fact]) -> None:
        """Stores records, all or none. With no records, it proves that the database can be written."""
        self.store.add(list(partitions.rows(*records)))

    def live(self, kernel: str | None = None, judge: resolve.Judge = None) -> list[Entry]:
        """Every entry that is neither replaced nor revoked, best first."""
        entries = self._scan(Entry, "entry", kernel)
        rows = [row for kind in ENDINGS for row in self._rows_under(partitions.of_kernel(kind, kernel))]
        return resolve.live(entries, self._endings(rows), judge)

    def winning_entries(self, kernel: str | None = None) -> list[Entry]:
        """The `resolve.winners` among the live entries, in the order in which lists show them."""
        return sorted(resolve.winners(self.live(kernel)), key=resolve.reading_order)

    def kernels(self) -> list[str]:
        """The names of the kernels that have entries, sorted."""
        return sorted({index.kernel for index in self.indexes()})

    def indexes(self, kernel: str | None = None) -> list[EntryIndex]:
        """One record for each scope that has entries, and each grain at which they are filed."""
        return self._scan(EntryIndex, "entry-index", kernel)

    def holding(self, scope: Scope, shape: Shape, judge: resolve.Judge = None) -> list[Entry]:
        """The live entries of a scope whose buckets hold a shape, best first."""
        return self._live(self._holding(self._indexes_of(scope), shape), judge)

    def ever_held(self, scope: Scope, shape: Shape) -> bool:
        """Whether an entry of a scope, live or not, holds a shape."""
        return bool(self._holding(self._indexes_of(scope), shape))

    def in_scope(self, scope: Scope, judge: resolve.Judge = None) -> list[Entry]:
        """Every live entry of a scope, best first."""
        rows = self._rows_under(partitions.of_scope("entry", scope))
        return self._live(self._parse(Entry, rows), judge)

    def buckets_near(
        self, scope: Scope, shape: Shape, varying: Collection[str], *, may_scan: bool
    ) -> list[Bucket] | None:
        """Buckets whose edges must be crossed, as some sizes vary, before `holding` gives other entries.

        Where entries are filed by the exact value of such a size, that takes a scan of the scope. The answer
        is then None unless `may_scan`, and for a scope that is very large or cannot be read whole.
        """
        indexes = [index for index in self._indexes_of(scope) if partitions.of_entries(index, shape)]
        if any(index.grain[name] == "exact" for index in indexes for name in varying):
            with contextlib.suppress(DatabaseError):
                rows = self._rows_under(partitions.of_scope("entry", scope)) if may_scan else None
                if rows is not None and len(rows) <= _MOST_SCANNED:
                    return [entry.bucket for entry in self._parse(Entry, rows)]
            return None
        cells = [
            Bucket.exact(shape)
            | {n: pow2_range(shape[n]) if i.grain[n] == "pow2" else (0, None) for n in varying}
            for i in indexes
        ]
        return cells + [entry.bucket for entry in self._read(Entry, partitions.of_lookup(indexes, shape))]

    def revocations(self, scope: Scope, configs: Iterable[Config] | None = None) -> list[Revocation]:
        """The revocations that are in force in a scope: of these configs, or of all configs."""
        if configs is None:
            return self._in_force(
                partitions.of_scope("revocation", scope), partitions.of_scope("lift", scope)
            )
        names = [name for config in configs for name in _partitions_revoking(scope, config)]
        return resolve.in_force(self._endings(self._rows(names)))

    def all_revocations(self, kernel: str | None = None) -> list[Revocation]:
        """The revocations that are in force in any scope."""
        return self._in_force(
            partitions.of_kernel("revocation", kernel), partitions.of_kernel("lift", kernel)
        )

    def trials(self, scope: Scope, shape: Shape) -> list[StoredTrial]:
        """Every trial on one shape, oldest first."""
        trials = self._read(StoredTrial, [partitions.of_trials(scope, shape)])
        return sorted(trials, key=lambda trial: (trial.created, trial.id))

    def miss_records(self, kernel: str | None = None) -> list[Miss]:
        """The counts of calls that missed, which `misses.summed` adds up."""
        return self._scan(Miss, "miss", kernel)

    def workloads(self, kernel: str) -> list[TrialIndex]:
        """The scopes and shapes on which a kernel has trials."""
        return self._scan(TrialIndex, "trial-index", kernel)

    def _indexes_of(self, scope: Scope) -> list[EntryIndex]:
        return self._read(EntryIndex, [partitions.of_scope("entry-index", scope)])

    def _holding(self, indexes: Iterable[EntryIndex], shape: Shape) -> list[Entry]:
        """The entries under these indexes that hold a shape, live or not."""
        names = partitions.of_lookup(indexes, shape)
        return [entry for entry in self._read(Entry, names) if entry.bucket.holds(shape)]

    def _live(self, entries: Sequence[Entry], judge: resolve.Judge = None) -> list[Entry]:
        """The live ones of some entries, best first. It reads only the partitions that could end them."""
        return resolve.live(entries, self._endings(self._rows(partitions_ending(entries))), judge)

    def _endings(self, rows: Iterable[Row]) -> list[Ending]:
        return [cast(Ending, self._record(FACTS[partitions.kind_of(row.partition)], row)) for row in rows]

    def _in_force(self, revocations: str, lifts: str) -> list[Revocation]:
        """Takes the prefixes of the two kinds of partition."""
        return resolve.in_force(self._endings([*self._rows_under(lifts), *self._rows_under(revocations)]))

    def _read(self, kind: type[R], names: Sequence[str]) -> list[R]:
        return self._parse(kind, self._rows(names))

    def _scan(self, kind: type[R], name: str, kernel: str | None) -> list[R]:
        return self._parse(kind, self._rows_under(partitions.of_kernel(name, kernel)))

    def _parse(self, kind: type[R], rows: Iterable[Row]) -> list[R]:
        return [self._record(kind, row) for row in rows]

    def _rows(self, names: Sequence[str]) -> list[Row]:
        return self.store.read(names) if names else []

    def _rows_under(self, prefix: str) -> list[Row]:
        return list(self.store.scan(prefix))

    def _record(self, kind: type[R], row: Row) -> R:
        return parse(kind, row, self.store)


def parse(kind: type[R], row: Row, store: Store) -> R:
    """A store's row as a record. A damaged one raises: passing over it might lose a revocation."""
    try:
        return kind.parse(row.id, row.body)
    except DatabaseError as error:
        raise unreadable(store.name, error) from None


def parse_facts(rows: Iterable[Row], store: Store) -> list[Fact]:
    """Rows of any kinds in `FACTS`, each as a record of its own kind."""
    return [parse(FACTS[partitions.kind_of(row.partition)], row, store) for row in rows]


def deciding_rows(store: Store, place: str) -> list[Row]:
    """The rows that decide the winners of the scope with this `partitions.place`."""
    return [row for kind in DECIDING for row in store.scan(f"{kind}/{place}/")]


def partitions_ending(entries: Sequence[Entry]) -> list[str]:
    """The partitions of every record that bears on whether one of these entries is live."""
    names = [name for entry in entries for name in _partitions_revoking(entry.scope, entry.config)]
    names += [partitions.of_replacements(entry.scope, entry.id) for entry in entries]
    return list(dict.fromkeys(names))


def _partitions_revoking(scope: Scope, config: Config) -> list[str]:
    return [partitions.of_lifts(scope, config), partitions.of_revocations(scope, config)]


class ScopeRecords:
    """All that decides the winners of one scope. Its `revocations` are those that are in force."""

    def __init__(self, facts: Sequence[Record]) -> None:
        self.entries = [fact for fact in facts if isinstance(fact, Entry)]
        self.revocations = resolve.in_force(facts)
        self.replacements = [fact for fact in facts if isinstance(fact, Replacement)]

    @classmethod
    def of(cls, store: Store, place: str) -> "ScopeRecords":
        """Reads them. `place` is the scope's `partitions.place`."""
        return cls(parse_facts(deciding_rows(store, place), store))

    @property
    def newest(self) -> str:
        """When the last entry was made."""
        return max((entry.origin.created for entry in self.entries), default="")

    @property
    def live(self) -> list[Entry]:
        return resolve.live(self.entries, [*self.revocations, *self.replacements])

    @property
    def winners(self) -> list[Entry]:
        return resolve.winners(self.live)
