"""Where each record is filed, so that a lookup reads a handful of records however many there are."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from veritune.storage.bucket import Bucket, is_range, is_size, pow2_range
from veritune.storage.errors import DatabaseError
from veritune.storage.records import FACTS, EntryIndex, Fact, Grain, Scope, TrialIndex, UnknownRecord
from veritune.storage.stores.base import Row
from veritune.storage.values import Config, Shape, canonical, digest, key_of

PARTITION = re.compile("[a-z0-9/_.-]{1,400}")
INDEXES = ("entry-index", "trial-index")
# How many segments of a partition's name give its kind, and how many its scope.
KIND, SCOPE = 1, 3


def _hash(value: object) -> str:
    return digest(canonical(value))


@lru_cache(maxsize=1024)
def of_kernel(kind: str, kernel: str | None) -> str:
    """The prefix of all partitions of one kind for a kernel, or for every kernel."""
    return f"{kind}/" if kernel is None else f"{kind}/{_hash(kernel)}/"


def of_scope(kind: str, scope: Scope) -> str:
    return of_kernel(kind, scope.kernel) + scope.id


def of_entries(index: EntryIndex, shape: Shape) -> str | None:
    where = cell(shape, index.grain)
    return None if where is None else f"{of_scope('entry', index.scope)}/{_hash([index.grain, where])}"


def of_revocations(scope: Scope, config: Config) -> str:
    return f"{of_scope('revocation', scope)}/{_hash(dict(config))}"


def of_trials(scope: Scope, shape: Shape) -> str:
    return f"{of_scope('trial', scope)}/{_hash(dict(shape))}"


def of_replacements(scope: Scope, entry: str) -> str:
    return f"{of_scope('replacement', scope)}/{entry}"


def filing(bucket: Bucket) -> tuple[dict[str, Grain], dict[str, Any]]:
    """How finely each size of a bucket can be filed, so that every shape in it leads to the same place,
    and the `cell` that they all have at that grain."""
    grain: dict[str, Grain] = {}
    place = {}
    for name, part in bucket.items():
        if not is_range(part):
            grain[name], place[name] = "exact", part
        elif part[0] == part[1]:
            grain[name], place[name] = "exact", part[0]
        elif part[1] is not None and part[1] <= (around := pow2_range(part[0]))[1]:
            grain[name], place[name] = "pow2", around
        else:
            grain[name] = "wide"
    return grain, place


def cell(shape: Shape, grain: Mapping[str, Grain]) -> dict[str, Any] | None:
    """Where buckets of that grain which hold `shape` are filed; None if there can be none."""
    if shape.keys() != grain.keys() or not all(is_size(shape[n]) or grain[n] == "exact" for n in shape):
        return None
    return {
        name: pow2_range(value) if grain[name] == "pow2" else value
        for name, value in shape.items()
        if grain[name] != "wide"
    }


def kind_of(partition: str) -> str:
    return partition.partition("/")[0]


def place(scope: Scope) -> str:
    """The kernel's and the scope's segments, which the partitions of every kind share."""
    return place_of(of_scope("entry", scope))


def place_of(partition: str) -> str:
    return "/".join(partition.split("/", SCOPE)[KIND:SCOPE])


class Filer:
    """Files records. It works out each index and each cell once, however many records share them."""

    def __init__(self) -> None:
        self._indexes: dict[tuple[str, str], EntryIndex | TrialIndex] = {}
        self._cells: dict[str, tuple[str, str]] = {}

    def row(self, record: Fact) -> Row:
        return Row(self._partition(record), record.id, record.body)

    def check(self, row: Row) -> None:
        """Raises unless a row from elsewhere is whole, valid, and where lookups would find it."""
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
        scope = record.scope
        if record.kind == "entry":
            if (bucket := repr(record.bucket)) not in self._cells:
                filed = filing(record.bucket)
                self._cells[bucket] = repr(filed[0]), _hash(filed)
            (grain, cell), prefix = self._cells[bucket], of_scope("entry", scope)
            if (key := (prefix, grain)) not in self._indexes:
                self._indexes[key] = EntryIndex(scope=scope, grain=filing(record.bucket)[0])
            return f"{prefix}/{cell}"
        if record.kind == "trial":
            if (key := (scope.id, key_of(record.shape))) not in self._indexes:
                self._indexes[key] = TrialIndex(scope=scope, shape=record.shape)
            return of_trials(scope, record.shape)
        if record.kind == "miss":
            return f"{of_scope('miss', scope)}/{_hash(record.shape)}"
        if record.kind == "revocation":
            return of_revocations(scope, record.config)
        return of_replacements(scope, record.entry)

    def indexes(self) -> list[Row]:
        """The index records through which all that was filed is found."""
        rows = (
            Row(of_scope(index.kind, index.scope), index.id, index.body) for index in self._indexes.values()
        )
        return list(dict.fromkeys(rows))


def rows(*records: Fact) -> Iterator[Row]:
    """Records in their partitions, then the index records through which they are found."""
    filer = Filer()
    yield from dict.fromkeys(map(filer.row, records))
    yield from filer.indexes()
