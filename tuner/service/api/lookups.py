"""`Database.best` for a busy server: the same answer, from reads that are shared and at most a second old."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from veritune.storage import partitions, resolve, selection
from veritune.storage.bounded import Bounded
from veritune.storage.cached import CachedDatabase
from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError
from veritune.storage.queries import Ending, partitions_ending
from veritune.storage.records import Entry, EntryIndex
from veritune.storage.selection import by_flags
from veritune.storage.stores.base import Row, Store
from veritune.storage.values import Shape
from veritune.tuner.service.api.batching import Batcher, read_partitions

FRESH_S = 1.0
_MOST_RECORDS = 20_000  # of about 7 kB each, once parsed


@dataclass
class _Kernel:
    """A kernel's scopes as of one read, and what has been worked out from them."""

    read_at: float
    indexes: list[EntryIndex]
    sizes: selection.StoredSizes
    damage: str | None = None
    words: asyncio.Future[Shape] | None = None
    candidates: Bounded[object, list[EntryIndex]] = field(default_factory=lambda: Bounded(64))


class _Cell(NamedTuple):
    """A partition of entries, with all that ends them and the partitions where that is filed."""

    read_at: float
    entries: Sequence[Entry] = ()
    endings: Sequence[Ending] = ()
    ended_in: Sequence[str] = ()
    damage: str | None = None


class Lookups(CachedDatabase):
    """Damage is kept with what was read, as it must not fail the lookups that share a read."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, _MOST_RECORDS)
        self._written_at = 0.0
        self._kernels, self._cells = Bounded[str, _Kernel](1024), Bounded[str, _Cell](_MOST_RECORDS)
        self._kernel_reader = Batcher(self._read_kernels, store.name)
        self._cell_reader = Batcher(self._read_cells, store.name)

    def forget(self) -> None:
        """After a write. It also covers the reads that are under way."""
        self._written_at = time.monotonic()

    async def winners(self, kernel: str, shape: Shape, dtype: str | None, device: str | None) -> list[Entry]:
        """The winner in each scope that matches, the newest first."""
        since = max(time.monotonic() - FRESH_S, self._written_at)
        if (known := self._kernels.get(kernel)) is None or known.read_at <= since:
            known = (await self._kernel_reader.run([kernel]))[kernel]
        if known.damage:
            raise DatabaseError(known.damage)
        if known.sizes.are_lacking(shape):
            known.words = known.words or asyncio.ensure_future(asyncio.to_thread(self._words, kernel))
            shape = known.sizes.completed(shape, await asyncio.shield(known.words))
        if (indexes := known.candidates.get((dtype, device))) is None:
            indexes = known.candidates.put(
                (dtype, device), selection.candidates(known.indexes, dtype, device)
            )
        indexes, shape = by_flags(indexes, shape)
        names = [name for index in indexes if (name := partitions.of_entries(index, shape))]
        cells = {name: cell for name in names if (cell := self._cells.get(name)) and cell.read_at > since}
        if stale := [name for name in names if name not in cells]:
            read = await self._cell_reader.run(stale)
            cells |= {name: read[name] for name in stale}
        return _winners(cells.values(), shape)

    def _words(self, kernel: str) -> Shape:
        return selection.shared_words(Database(self.store).entries(kernel))

    def _read_kernels(self, names: set[str]) -> dict[str, _Kernel]:
        return {name: self._kernels.put(name, self._read_kernel(name)) for name in names}

    def _read_kernel(self, name: str) -> _Kernel:
        now, rows = time.monotonic(), self._rows_under(partitions.of_kernel("entry-index", name))
        try:
            indexes = self._parse(EntryIndex, rows)
        except DatabaseError as error:
            return _Kernel(now, [], selection.StoredSizes(name, []), damage=str(error))
        return _Kernel(now, indexes, selection.StoredSizes(name, indexes))

    def _read_cells(self, names: set[str]) -> dict[str, _Cell]:
        # Endings come after their entries, so that none is older. For known entries one read does both.
        now, before = time.monotonic(), [self._cells.get(name) for name in names]
        expected = {name for cell in before if cell for name in cell.ended_in}
        rows = read_partitions(self.store, [*names, *expected])
        cells = {name: self._cell(now, rows[name]) for name in names}
        if further := {name for cell in cells.values() for name in cell.ended_in} - expected:
            rows |= read_partitions(self.store, further)
        return {name: self._cells.put(name, self._ended(cell, rows)) for name, cell in cells.items()}

    def _cell(self, now: float, rows: list[Row]) -> _Cell:
        try:
            entries = self._parse(Entry, rows)
        except DatabaseError as error:
            return _Cell(now, damage=str(error))
        return _Cell(now, entries, ended_in=partitions_ending(entries))

    def _ended(self, cell: _Cell, rows: dict[str, list[Row]]) -> _Cell:
        try:
            endings = self._endings(row for name in cell.ended_in for row in rows.get(name, ()))
        except DatabaseError as error:
            return cell._replace(damage=str(error))
        return cell._replace(endings=endings) if endings else cell


def _winners(cells: Iterable[_Cell], shape: Shape) -> list[Entry]:
    entries, endings = list[Entry](), list[Ending]()
    for cell in cells:
        if cell.damage:
            raise DatabaseError(cell.damage)
        entries += [entry for entry in cell.entries if entry.bucket.holds(shape)]
        endings += cell.endings
    return selection.newest_first(resolve.live(entries, endings))
