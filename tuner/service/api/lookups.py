"""Answers lookups as `Database.best` does, from a cache that is at most a second old.

A lookup needs a kernel's indexes, then one partition of entries for each scope that matches. Concurrent
lookups share those reads. A write through this server expires the cache at once.
"""

import asyncio
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from veritune.storage import partitions, resolve
from veritune.storage.bounded import Bounded
from veritune.storage.database import CachedDatabase, Database
from veritune.storage.errors import DatabaseError
from veritune.storage.queries import partitions_ending
from veritune.storage.records import Entry, EntryIndex
from veritune.storage.resolve import Ending
from veritune.storage.selection import StoredSizes, by_flags, candidates, implied_sizes, newest_first
from veritune.storage.stores.base import Row, Store
from veritune.storage.values import Shape
from veritune.tuner.service.api.batching import Batcher, read_partitions

FRESH_S = 1.0
_MOST_RECORDS = 20_000  # of about 7 kB each, once parsed


@dataclass
class _CachedKernel:
    """A kernel's indexes as of one read, and what has been computed from them."""

    read_at: float
    indexes: list[EntryIndex]
    sizes: StoredSizes
    damage: str | None = None
    implied_sizes: asyncio.Future[Shape] | None = None
    candidates: Bounded[object, list[EntryIndex]] = field(default_factory=lambda: Bounded(64))


class _CachedPartition(NamedTuple):
    """A partition's entries, with the records that may end them and the partitions that hold those."""

    read_at: float
    entries: Sequence[Entry] = ()
    endings: Sequence[Ending] = ()
    ending_partitions: Sequence[str] = ()
    damage: str | None = None


class Lookups(CachedDatabase):
    """The server's cache of entries.

    The error of a damaged record is cached as `damage`, with the kernel or the partition that it belongs to.
    Raising it at once would also fail the other lookups in the batch.
    """

    def __init__(self, store: Store) -> None:
        super().__init__(store, _MOST_RECORDS)
        self._written_at = 0.0
        self._kernels = Bounded[str, _CachedKernel](1024)
        self._partitions = Bounded[str, _CachedPartition](_MOST_RECORDS)
        self._kernel_reader = Batcher(self._read_kernels, store.name)
        self._partition_reader = Batcher(self._read_partitions, store.name)

    def forget(self) -> None:
        """Expires the cache after a write, and with it the reads that are under way."""
        self._written_at = time.monotonic()

    async def winners(self, kernel: str, shape: Shape, dtype: str | None, device: str | None) -> list[Entry]:
        """Returns the winner of each scope that matches, the newest first."""
        since = max(time.monotonic() - FRESH_S, self._written_at)
        if (known := self._kernels.get(kernel)) is None or known.read_at <= since:
            known = (await self._kernel_reader.run([kernel]))[kernel]
        if known.damage:
            raise DatabaseError(known.damage)
        if known.sizes.are_lacking(shape):
            known.implied_sizes = known.implied_sizes or asyncio.ensure_future(
                asyncio.to_thread(self._implied_sizes, kernel)
            )
            shape = known.sizes.completed(shape, await asyncio.shield(known.implied_sizes))
        if (indexes := known.candidates.get((dtype, device))) is None:
            indexes = known.candidates.put((dtype, device), candidates(known.indexes, dtype, device))
        indexes, shape = by_flags(indexes, shape)
        names = partitions.of_lookup(indexes, shape)
        cached = {n: each for n in names if (each := self._partitions.get(n)) and each.read_at > since}
        if stale := [name for name in names if name not in cached]:
            read = await self._partition_reader.run(stale)
            cached |= {name: read[name] for name in stale}
        return _winners(cached.values(), shape)

    def _implied_sizes(self, kernel: str) -> Shape:
        return implied_sizes(Database(self.store).entries(kernel))

    def _read_kernels(self, names: set[str]) -> dict[str, _CachedKernel]:
        return {name: self._kernels.put(name, self._read_kernel(name)) for name in names}

    def _read_kernel(self, name: str) -> _CachedKernel:
        now, rows = time.monotonic(), self._rows_under(partitions.of_kernel("entry-index", name))
        try:
            indexes = self._parse(EntryIndex, rows)
        except DatabaseError as error:
            return _CachedKernel(now, [], StoredSizes(name, []), damage=str(error))
        return _CachedKernel(now, indexes, StoredSizes(name, indexes))

    def _read_partitions(self, names: set[str]) -> dict[str, _CachedPartition]:
        # Endings must not be read before their entries, or a revoked entry could be served. Those of the
        # entries that were here last time are read in the same round trip, and any others in a second.
        now, before = time.monotonic(), [self._partitions.get(name) for name in names]
        expected = {name for each in before if each for name in each.ending_partitions}
        rows = read_partitions(self.store, [*names, *expected])
        cached = {name: self._parse_partition(now, rows[name]) for name in names}
        if further := {name for each in cached.values() for name in each.ending_partitions} - expected:
            rows |= read_partitions(self.store, further)
        return {n: self._partitions.put(n, self._with_endings(each, rows)) for n, each in cached.items()}

    def _parse_partition(self, now: float, rows: list[Row]) -> _CachedPartition:
        try:
            entries = self._parse(Entry, rows)
        except DatabaseError as error:
            return _CachedPartition(now, damage=str(error))
        return _CachedPartition(now, entries, ending_partitions=partitions_ending(entries))

    def _with_endings(self, partition: _CachedPartition, rows: dict[str, list[Row]]) -> _CachedPartition:
        try:
            endings = self._endings(row for name in partition.ending_partitions for row in rows.get(name, ()))
        except DatabaseError as error:
            return partition._replace(damage=str(error))
        return partition._replace(endings=endings) if endings else partition


def _winners(cached: Iterable[_CachedPartition], shape: Shape) -> list[Entry]:
    entries, endings = list[Entry](), list[Ending]()
    for each in cached:
        if each.damage:
            raise DatabaseError(each.damage)
        entries += [entry for entry in each.entries if entry.bucket.holds(shape)]
        endings += each.endings
    return newest_first(resolve.live(entries, endings))
