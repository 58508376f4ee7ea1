"""Where each record is filed, so that a lookup reads a handful of records however many there are.

A partition's name is `kind/kernel/scope/subject`, with hashes for the last three. The middle two are a
scope's *place*. An entry's subject is a *cell*: the sizes that all shapes of its bucket share once each is
rounded to its *grain*. A lookup reads the scope's grains from its index, and rounds the call's shape in the
same way.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from veritune.storage.bucket import Bucket, is_range, is_size, pow2_range
from veritune.storage.errors import DatabaseError
from veritune.storage.records import FACTS, EntryIndex, Fact, Grain, Scope, TrialIndex, UnknownRecord
from veritune.storage.stores.base import Row
from veritune.storage.values import Config, Shape, canonical, digest, key_of

PARTITION = re.compile("[a-z0-9/_.-]{1,400}")
INDEXES = ("entry-index", "trial-index")
# How many leading segments of a partition's name identify its kind, and how many its scope.
KIND, SCOPE = 1, 3


def rows(*records: Fact) -> Iterator[Row]:
    """The rows to store for some records: their own, then those of the indexes that lead to them."""
    filer = Filer()
    yield from dict.fromkeys(map(filer.row, records))
    yield from filer.indexes()


class Filer:
    """Turns records into rows. It works out each index and each cell once, however many records share it."""

    def __init__(self) -> None:
        self._indexes: dict[tuple[str, str], EntryIndex | TrialIndex] = {}
        self._cells: dict[str, tuple[str, str]] = {}

    def row(self, record: Fact) -> Row:
        return Row(self._partition(record), record.id, record.body)

    def check(self, row: Row) -> None:
        """Files a row from elsewhere. Raises unless it is whole, valid and in its right partition."""
        if kind := FACTS.get(kind_of(row.partition)):
            is_in_place = self._partition(kind.parse(row.id, row.body)) == row.partition
        else:
            record = UnknownRecord.parse(row.id, row.body)
            is_in_place = f"{row.partition}/".startswith(of_scope(record.kind, record.scope) + "/")
            is_in_place &= PARTITION.fullmatch(row.partition) is not None
        if not is_in_place:
            raise DatabaseError(f"Record {row.id} is damaged: it is not filed where it belongs.")
        if b"\n" in row.body:
            raise DatabaseError(f"Record {row.id} is not valid: it takes more than one line.")

    def _partition(self, record: Fact) -> str:
        """Also notes the index that the record needs, if any."""
        scope = record.scope
        if record.kind == "entry":
            if (bucket := repr(record.bucket)) not in self._cells:
                filed = filing(record.bucket)
                self._cells[bucket] = repr(filed[0]), _hash(filed)
            (grain, last_segment), prefix = self._cells[bucket], of_scope("entry", scope)
            if (key := (prefix, grain)) not in self._indexes:
                self._indexes[key] = EntryIndex(scope=scope, grain=filing(record.bucket)[0])
            return f"{prefix}/{last_segment}"
        if record.kind == "trial":
            if (key := (scope.id, key_of(record.shape))) not in self._indexes:
                self._indexes[key] = TrialIndex(scope=scope, shape=record.shape)
            return of_trials(scope, record.shape)
        if record.kind == "miss":
            return f"{of_scope('miss', scope)}/{_hash(record.shape)}"
        if record.kind == "revocation":
            return of_revocations(scope, record.config)
        if record.kind == "lift":
            return of_lifts(scope, record.config)
        return of_replacements(scope, record.entry)

    def indexes(self) -> list[Row]:
        """The rows of the indexes that lead to all that was filed."""
        rows = (Row(of_scope(each.kind, each.scope), each.id, each.body) for each in self._indexes.values())
        return list(dict.fromkeys(rows))


@lru_cache(maxsize=1024)
def of_kernel(kind: str, kernel: str | None) -> str:
    """The prefix of all partitions of one kind for a kernel, or for every kernel."""
    return f"{kind}/" if kernel is None else f"{kind}/{_hash(kernel)}/"


def of_scope(kind: str, scope: Scope) -> str:
    """The prefix of all partitions of one kind for a scope. For an index it is the whole name."""
    return of_kernel(kind, scope.kernel) + scope.id


def of_entries(index: EntryIndex, shape: Shape) -> str | None:
    """The partition with the entries of an index's grain that may hold a shape. None if none can."""
    where = cell(shape, index.grain)
    return None if where is None else f"{of_scope('entry', index.scope)}/{_hash([index.grain, where])}"


def of_lookup(indexes: Iterable[EntryIndex], shape: Shape) -> list[str]:
    """The partitions under these indexes whose entries may hold a shape."""
    return [name for index in indexes if (name := of_entries(index, shape))]


def of_revocations(scope: Scope, config: Config) -> str:
    return f"{of_scope('revocation', scope)}/{_hash(dict(config))}"


def of_lifts(scope: Scope, config: Config) -> str:
    return f"{of_scope('lift', scope)}/{_hash(dict(config))}"


def of_trials(scope: Scope, shape: Shape) -> str:
    return f"{of_scope('trial', scope)}/{_hash(dict(shape))}"


def of_replacements(scope: Scope, entry: str) -> str:
    """The partition with the replacements of the entry that has this id."""
    return f"{of_scope('replacement', scope)}/{entry}"


def kind_of(partition: str) -> str:
    return partition.partition("/")[0]


def are_misses(rows: Sequence[Row]) -> bool:
    """Whether a write has misses and nothing else, as those of a serving process do."""
    return bool(rows) and all(row.partition.startswith("miss/") for row in rows)


def place(scope: Scope) -> str:
    """The kernel's and the scope's segments, which a scope's partitions of every kind share."""
    return place_of(of_scope("entry", scope))


def place_of(partition: str) -> str:
    """The `place` in a partition's name."""
    return "/".join(partition.split("/", SCOPE)[KIND:SCOPE])


def filing(bucket: Bucket) -> tuple[dict[str, Grain], dict[str, Any]]:
    """The finest grain at which all shapes of a bucket fall in one cell, and that cell."""
    grain: dict[str, Grain] = {}
    where = {}
    for name, part in bucket.items():
        if not is_range(part):
            grain[name], where[name] = "exact", part
        elif part[0] == part[1]:
            grain[name], where[name] = "exact", part[0]
        elif part[1] is not None and part[1] <= (around := pow2_range(part[0]))[1]:
            grain[name], where[name] = "pow2", around
        else:
            grain[name] = "wide"
    return grain, where


def cell(shape: Shape, grain: Mapping[str, Grain]) -> dict[str, Any] | None:
    """A shape rounded to a grain. None if no bucket of that grain can hold the shape."""
    if shape.keys() != grain.keys() or not all(is_size(shape[n]) or grain[n] == "exact" for n in shape):
        return None
    return {
        name: pow2_range(value) if grain[name] == "pow2" else value
        for name, value in shape.items()
        if grain[name] != "wide"
    }


def _hash(value: object) -> str:
    return digest(canonical(value))
