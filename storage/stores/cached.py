"""A store that reads each partition of another once."""

from collections.abc import Iterator, Sequence

from veritune.storage.stores.base import Row, Store

_LIMIT = 4096


class CachedStore:
    """Remembers what it read, empty partitions included, so a new size in a known bucket costs no I/O."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._partitions: dict[str, list[Row]] = {}
        self._scans: dict[str, list[Row]] = {}

    @property
    def name(self) -> str:
        return self._store.name

    def add(self, rows: Sequence[Row]) -> int:
        self._partitions, self._scans = {}, {}
        return self._store.add(rows)

    def read(self, partitions: Sequence[str]) -> list[Row]:
        if len(self._partitions) > _LIMIT:
            self._partitions = {}
        known = self._partitions
        if fresh := {name: list[Row]() for name in partitions if name not in known}:
            for row in self._store.read(list(fresh)):
                fresh[row.partition].append(row)
            known.update(fresh)
        return [row for name in dict.fromkeys(partitions) for row in known[name]]

    def scan(self, prefix: str = "") -> Iterator[Row]:
        scans = self._scans
        if prefix not in scans:
            scans[prefix] = list(self._store.scan(prefix))
        return iter(scans[prefix])
