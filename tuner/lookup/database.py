"""The database as a serving process reads it: each partition once, with a time limit and a fallback."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from veritune.storage import partitions
from veritune.storage.bounded import Bounded
from veritune.storage.database import CachedDatabase, Database
from veritune.storage.errors import DatabaseError
from veritune.storage.stores.base import Row, Store
from veritune.storage.stores.local_copy import LocalCopy
from veritune.storage.stores.memory import MemoryStore
from veritune.tuner.lookup.threads import BackgroundThread, WaitLimit, parsing_lock, sqlite_lock

log = logging.getLogger("veritune")

T = TypeVar("T")
_PATIENCE_S = 10.0  # What a background refresh waits for slow answers.
_NAMES_IN_A_READ = 200
_COPYING_S = 0.15  # The most that a process waits, in all, for its local copy to be written.


class ServingDatabase:
    """Reads a store until it fails or is too slow, and from then on this machine's copy of it, or nothing.

    Lookups go through `evaluate` and `iterate`. It is also the `Store` beneath their cache.
    `background` gives the thread that writes the local copy. A forked child gets another.
    """

    def __init__(self, store: Store, background: Callable[["ServingDatabase"], BackgroundThread]) -> None:
        self.store, self.name, self.wait_limit, self._background = store, store.name, WaitLimit(), background
        self._failures: list[DatabaseError] = []
        server: str | None = getattr(store, "server", None)
        self._copy, self._copied = LocalCopy(server) if server else None, set[str]()
        self._cached, self._copying_s = _PartitionCache(self), _COPYING_S
        self._is_serving = True

    @property
    def failure(self) -> DatabaseError | None:
        """Why the store is no longer read, if it has failed."""
        return self._failures[0] if self._failures else None

    def successor(self) -> "ServingDatabase | None":
        """The store anew, if it has changed in what was read from it or has failed here. Else None.

        This is for a background thread. The successor is patient and quiet until `start_serving`. It has a
        `failure` if the store cannot be read.
        """
        successor = ServingDatabase(self.store, self._background)
        successor.wait_limit, successor._is_serving = WaitLimit(_PATIENCE_S), False
        try:
            has_changed = self._cached.differs_from(self.store, successor._in_time)
        except DatabaseError as error:
            successor._fail(error)
        return successor if successor.failure or self.failure or has_changed else None

    def start_serving(self) -> None:
        self.wait_limit, self._is_serving = WaitLimit(), True

    def evaluate(self, read: Callable[[Database], T], *, uncached: bool = False) -> T:
        """Calls `read` with the database, and again with its fallback if that fails."""
        return next(self.iterate(lambda database: [read(database)], uncached=uncached))

    def iterate(self, read: Callable[[Database], Iterable[T]], *, uncached: bool = False) -> Iterator[T]:
        """Like `evaluate`, for a generator.

        After a failure `read` starts again, so one database's entry never meets another's revocations.
        """
        try:
            yield from read(Database(self) if uncached else self._cached)
            return
        except DatabaseError as error:
            self._fail(error)
        try:
            yield from read(self._fallback)
        except DatabaseError as error:
            log.debug("The local copy is ignored. %s", error)
            self._fallback = self._empty()
            yield from read(self._fallback)

    def read(self, names: Sequence[str]) -> list[Row]:
        """The first read of a scope from a server also starts copying it to this machine."""

        def read() -> list[Row]:
            rows = self.store.read(names)
            if self._copy is not None:
                # At once: a process that is killed must not leave a revoked entry in the copy.
                with self._fork_guard():
                    self._copy.learn(rows)
            return rows

        rows = self._in_time(read)
        if self._copy is not None:
            for name in (name for name in names if partitions.kind_of(name) == "entry-index"):
                if (place := partitions.place_of(name)) not in self._copied:
                    self._copied.add(place)
                    self._background(self).submit(functools.partial(self._update_copy, self._copy, place))
                    if rows:
                        self._await_copy()
        return rows

    def scan(self, prefix: str = "") -> Iterator[Row]:
        return iter(self._in_time(lambda: list(self.store.scan(prefix))))

    def add(self, rows: Sequence[Row]) -> int:
        """Has no time limit, since only the background thread writes."""
        # A store with no local copy is no server, so it may be a SQLite file.
        with sqlite_lock.hold() if self._copy is None else contextlib.nullcontext():
            return self.store.add(rows)

    def _await_copy(self) -> None:
        """Waits briefly, or a process that is killed or calls os._exit would never leave a copy."""
        done, start = threading.Event(), time.monotonic()
        self._background(self).submit(done.set)
        done.wait(max(self._copying_s, 0))
        self._copying_s -= time.monotonic() - start

    def _update_copy(self, copy: LocalCopy, place: str) -> None:
        if self.failure is None:
            rows = copy.fetch(self.store, place)
            with sqlite_lock.hold():
                copy.update(place, rows)

    def _in_time(self, read: Callable[[], list[Row]]) -> list[Row]:
        if self.failure is not None:
            raise DatabaseError(str(self.failure))

        def guarded() -> list[Row]:
            with self._fork_guard() if self._copy is None else contextlib.nullcontext():
                return read()

        try:
            return self.wait_limit.run(guarded)
        except TimeoutError:
            raise DatabaseError(f"The database {self.name} is too slow, locked, or not answering.") from None
        except DatabaseError:
            raise
        except Exception as error:  # A client library may raise anything on a malformed answer.
            raise DatabaseError(f"The database {self.name} cannot be read: {type(error).__name__}.") from None

    def _fork_guard(self) -> contextlib.AbstractContextManager[None]:
        """Keeps a fork out of a SQLite transaction that the program does not know to be under way."""
        return contextlib.nullcontext() if self._is_serving else sqlite_lock.hold()

    def _fail(self, error: DatabaseError) -> None:
        if self._failures:
            return
        self._failures.append(error)
        # If several threads fail together, only the first warns.
        if self._failures[0] is error and self._is_serving:
            copied = "use this machine's copy of it, or else " * bool(self._copy and self._copy.is_usable())
            until = "until vt.refresh() or a background refresh"
            log.warning("%s Kernels %srun their bundled or default configs %s.", error, copied, until)

    @functools.cached_property
    def _fallback(self) -> Database:
        return _PartitionCache(self._copy.store) if self._copy and self._copy.is_usable() else self._empty()

    def _empty(self) -> Database:
        return Database(MemoryStore(self.name))


class _PartitionCache(CachedDatabase):
    """Keeps what it has read, empty partitions included, so a new size in a known bucket costs no I/O."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, lock=parsing_lock.hold)
        self._partitions, self._scans = Bounded[str, list[Row]](), Bounded[str, list[Row]](256)

    def differs_from(self, store: Store, in_time: Callable[[Callable[[], list[Row]]], list[Row]]) -> bool:
        """Whether a store may have other rows than were read. It asks at least once, so an outage raises."""
        known, scans = self._partitions.copy(), self._scans.copy()
        for start in range(0, len(names := list(known) or ["entry-index"]), _NAMES_IN_A_READ):
            some = names[start : start + _NAMES_IN_A_READ]
            if {*in_time(functools.partial(store.read, some))} != {r for n in some for r in known.get(n, ())}:
                return True

        def scan(prefix: str) -> list[Row]:
            return list(store.scan(prefix))

        has_forgotten = self._partitions.has_dropped or self._scans.has_dropped
        return has_forgotten or any({*in_time(functools.partial(scan, p))} != {*r} for p, r in scans.items())

    def _rows(self, names: Sequence[str]) -> list[Row]:
        known = {name: self._partitions.get(name) for name in names}
        if fresh := {name: list[Row]() for name, rows in known.items() if rows is None}:
            for row in self.store.read(list(fresh)):
                fresh[row.partition].append(row)
            known |= {name: self._partitions.put(name, rows) for name, rows in fresh.items()}
        return [row for rows in known.values() for row in rows or ()]

    def _rows_under(self, prefix: str) -> list[Row]:
        rows = self._scans.get(prefix)
        return self._scans.put(prefix, list(self.store.scan(prefix))) if rows is None else rows
