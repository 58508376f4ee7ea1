"""`Database.best` for a busy server: the same answer, from reads that are shared and at most a second old."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from veritune.storage import partitions, ranges, resolve
from veritune.storage.bounded import Bounded
from veritune.storage.errors import DatabaseError, unreadable
from veritune.storage.queries import R
from veritune.storage.records import Entry, EntryIndex, Record, Replacement, Revocation
from veritune.storage.stores.base import Row, Store
from veritune.storage.values import Shape
from veritune.tuner.service.api.batching import Batcher, read_partitions
from veritune.tuner.service.api.scopes import Scopes

FRESH_S = 1.0
_MOST_RECORDS = 20_000  # of about 7 kB each, once parsed


class _Cell(NamedTuple):
    """A partition of entries, with all that ends them and the partitions where that is filed."""

    read_at: float
    entries: Sequence[Entry] = ()
    endings: Sequence[Revocation | Replacement] = ()
    ended_in: Sequence[str] = ()
    damage: str | None = None


class Lookups:
    def __init__(self, store: Store) -> None:
        self._store, self._written_at = store, 0.0
        self._kernels, self._cells = Bounded[str, Scopes](1024), Bounded[str, _Cell](_MOST_RECORDS)
        # A record never changes, so one that is parsed never goes stale.
        self._records = Bounded[tuple[type, str], Record](_MOST_RECORDS)
        self._kernel_reader = Batcher(self._read_kernels, store.name)
        self._cell_reader = Batcher(self._read_cells, store.name)

    def forget(self) -> None:
        """After a write. It also covers the reads that are under way."""
        self._written_at = time.monotonic()

    async def best(self, kernel: str, shape: Shape, dtype: str | None, device: str | None) -> list[Entry]:
        """The winner in each scope that matches, the newest first."""
        since = max(time.monotonic() - FRESH_S, self._written_at)
        known = self._kernels.get(kernel)
        if known is None or known.read_at <= since:
            if isinstance(found := (await self._kernel_reader.run([kernel]))[kernel], str):
                raise DatabaseError(found)
            known = found
        indexes, shape = await known.matching(shape, dtype, device)
        names = [name for index in indexes if (name := partitions.of_entries(index, shape))]
        cells = {name: cell for name in names if (cell := self._cells.get(name)) and cell.read_at > since}
        if stale := [name for name in names if name not in cells]:
            read = await self._cell_reader.run(stale)
            cells |= {name: read[name] for name in stale}
        return _winners(cells.values(), shape)

    def _read_kernels(self, names: set[str]) -> dict[str, Scopes | str]:
        """Or what is damaged, which must not fail the lookups that share the turn."""
        found: dict[str, Scopes | str] = {}
        for name in names:
            now, rows = time.monotonic(), list(self._store.scan(partitions.of_kernel("entry-index", name)))
            try:
                indexes = self._parse(EntryIndex, rows)
            except DatabaseError as error:
                found[name] = str(unreadable(self._store.name, error))
            else:
                found[name] = self._kernels.put(name, Scopes(self._store, name, indexes, now))
        return found

    def _read_cells(self, names: set[str]) -> dict[str, _Cell]:
        # Endings come after their entries, so that none is older. For known entries one read does both.
        now, before = time.monotonic(), [self._cells.get(name) for name in names]
        expected = {name for cell in before if cell for name in cell.ended_in}
        rows = read_partitions(self._store, [*names, *expected])
        cells = {name: self._cell(now, rows[name]) for name in names}
        if further := {name for cell in cells.values() for name in cell.ended_in} - expected:
            rows |= read_partitions(self._store, further)
        return {name: self._cells.put(name, self._ended(cell, rows)) for name, cell in cells.items()}

    def _cell(self, now: float, rows: list[Row]) -> _Cell:
        try:
            entries = self._parse(Entry, rows)
        except DatabaseError as error:
            return _Cell(now, damage=str(unreadable(self._store.name, error)))
        names = [partitions.of_revocations(entry.scope, entry.config) for entry in entries]
        names += [partitions.of_replacements(entry.scope, entry.id) for entry in entries]
        return _Cell(now, entries, ended_in=list(dict.fromkeys(names)))

    def _ended(self, cell: _Cell, rows: dict[str, list[Row]]) -> _Cell:
        endings: list[Revocation | Replacement] = []
        try:
            for name in filter(rows.get, cell.ended_in):
                is_revoked = name.startswith("revocation/")
                endings += (
                    self._parse(Revocation, rows[name])
                    if is_revoked
                    else self._parse(Replacement, rows[name])
                )
        except DatabaseError as error:
            return cell._replace(damage=str(unreadable(self._store.name, error)))
        return cell._replace(endings=endings) if endings else cell

    def _parse(self, kind: type[R], rows: list[Row]) -> list[R]:
        records = []
        for row in rows:
            if not isinstance(record := self._records.get((kind, row.id)), kind):
                self._records.put((kind, row.id), record := kind.parse(row.id, row.body))
            records.append(record)
        return records


def _winners(cells: Iterable[_Cell], shape: Shape) -> list[Entry]:
    entries, endings, point = list[Entry](), list[Revocation | Replacement](), ranges.exact_bucket(shape)
    for cell in cells:
        if cell.damage:
            raise DatabaseError(cell.damage)
        entries += [entry for entry in cell.entries if ranges.encloses(entry.bucket, point)]
        endings += cell.endings
    by_scope: dict[str, Entry] = {}
    for entry in filter(resolve.served, resolve.live(entries, endings)):
        by_scope.setdefault(entry.scope.id, entry)
    return sorted(by_scope.values(), key=lambda entry: (entry.origin.created, entry.id), reverse=True)
