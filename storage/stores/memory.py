"""Stores in memory: for the rows of a file, and for the writes of a dry run."""

import bisect
from collections.abc import Iterable, Iterator, Sequence

from veritune.storage.stores.base import Row, Store


class MemoryStore:
    """Rows in a sorted list. An `add` puts a new list in place, so readers need no lock."""

    def __init__(self, name: str, rows: Iterable[Row] = ()) -> None:
        self.name, self._rows = name, sorted(rows)

    def add(self, rows: Sequence[Row]) -> int:
        before, whole = self._rows, (row for row in rows if row.is_whole)
        self._rows = sorted({row[:2]: row for row in (*rows, *before, *whole)}.values())
        return len(self._rows) - len(before)

    def read(self, partitions: Sequence[str]) -> list[Row]:
        return [row for name in dict.fromkeys(partitions) for row in self._between(name, name + "\0")]

    def scan(self, prefix: str = "") -> Iterator[Row]:
        return iter(self._between(prefix, prefix + "\U0010ffff"))

    def _between(self, first: str, beyond: str) -> list[Row]:
        rows = self._rows
        return rows[bisect.bisect_left(rows, (first,)) : bisect.bisect_left(rows, (beyond,))]


class DryRunStore:
    """Keeps writes in memory, and reads as `store` would after them. Only `commit` writes to `store`."""

    def __init__(self, store: Store) -> None:
        self.name, self._store, self._added = store.name, store, MemoryStore(store.name)

    def add(self, rows: Sequence[Row]) -> int:
        stored = {row[:2] for row in self._store.read([row.partition for row in rows])}
        return self._added.add([row for row in rows if row[:2] not in stored])

    def commit(self) -> None:
        self._store.add(list(self._added.scan()))

    def read(self, partitions: Sequence[str]) -> list[Row]:
        return [*self._store.read(partitions), *self._added.read(partitions)]

    def scan(self, prefix: str = "") -> Iterator[Row]:
        yield from self._store.scan(prefix)
        yield from self._added.scan(prefix)
