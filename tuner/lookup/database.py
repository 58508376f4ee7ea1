"""A database as a serving process reads it: each partition once, and never for long."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from veritune.storage import partitions
from veritune.storage.bounded import Bounded
from veritune.storage.cached import CachedDatabase
from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError
from veritune.storage.stores.base import Row, Store
from veritune.storage.stores.local_copy import LocalCopy
from veritune.storage.stores.memory import MemoryStore
from veritune.tuner.lookup.background import Chores, Patience, T
from veritune.tuner.lookup.turns import building, writing

log = logging.getLogger("veritune")

_COPYING_S = 0.15  # The most that a process waits, in all, for its local copy to be written.


class _Remembering(CachedDatabase):
    """Keeps what it read, empty partitions included: a new size in a known bucket costs no I/O or parsing."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, lock=building.take)
        self._partitions, self._scans = Bounded[str, list[Row]](), Bounded[str, list[Row]](256)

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


class ServingDatabase:
    """The store, until it fails or is slow. From then on it is left alone, and `failure` says why."""

    def __init__(self, store: Store, chores: Callable[["ServingDatabase"], Chores]) -> None:
        self.store, self.name, self.patience, self._chores = store, store.name, Patience(), chores
        self._failures: list[DatabaseError] = []
        server: str | None = getattr(store, "server", None)
        self._copy, self._copied = LocalCopy(server) if server else None, set[str]()
        self._remembered, self._copying_s = _Remembering(self), _COPYING_S

    @property
    def failure(self) -> DatabaseError | None:
        return self._failures[0] if self._failures else None

    def ask(self, question: Callable[[Database], Iterable[T]], *, afresh: bool = False) -> Iterator[T]:
        """Each answer comes from one database: an entry of one is never judged by another's revocations."""
        try:
            yield from question(Database(self) if afresh else self._remembered)
            return
        except DatabaseError as error:
            self._fail(error)
        try:
            yield from question(self._fallback)
        except DatabaseError as error:
            log.debug("The local copy is passed over. %s", error)
            self._fallback = self._nothing()
            yield from question(self._fallback)

    def evaluate(self, question: Callable[[Database], T], *, afresh: bool = False) -> T:
        return next(self.ask(lambda database: [question(database)], afresh=afresh))

    def read(self, names: Sequence[str]) -> list[Row]:
        """The first read of a scope also has it copied to this machine."""

        def read() -> list[Row]:
            rows = self.store.read(names)
            if self._copy is not None:
                self._copy.learn(rows)  # Now: a process that is killed must not leave a revoked entry there.
            return rows

        rows = self._in_time(read)
        if self._copy is not None:
            for name in (name for name in names if partitions.kind_of(name) == "entry-index"):
                if (place := partitions.place_of(name)) not in self._copied:
                    self._copied.add(place)
                    self._chores(self).add(functools.partial(self._update_copy, self._copy, place))
                    if rows:
                        self._await_copy()
        return rows

    def scan(self, prefix: str = "") -> Iterator[Row]:
        return iter(self._in_time(lambda: list(self.store.scan(prefix))))

    def add(self, rows: Sequence[Row]) -> int:
        """For the background thread, which may wait."""
        if self._copy is not None:
            return self.store.add(rows)
        with writing.take():
            return self.store.add(rows)

    def _await_copy(self) -> None:
        """A process that is killed, or leaves by os._exit, would otherwise leave none."""
        done, start = threading.Event(), time.monotonic()
        self._chores(self).add(done.set)
        done.wait(max(self._copying_s, 0))
        self._copying_s -= time.monotonic() - start

    def _update_copy(self, copy: LocalCopy, place: str) -> None:
        if self.failure is None:
            rows = copy.fetch(self.store, place)
            with writing.take():
                copy.update(place, rows)

    def _in_time(self, read: Callable[[], list[Row]]) -> list[Row]:
        if self.failure is not None:
            raise DatabaseError(str(self.failure))
        try:
            return self.patience.run(read)
        except TimeoutError:
            raise DatabaseError(f"The database {self.name} is too slow, locked, or not answering.") from None
        except DatabaseError:
            raise
        except Exception as error:  # A client library, on an answer that it never expected.
            raise DatabaseError(f"The database {self.name} cannot be read: {type(error).__name__}.") from None

    def _fail(self, error: DatabaseError) -> None:
        if self._failures:
            return
        self._failures.append(error)
        if self._failures[0] is error:  # Of several threads, one.
            copied = "use this machine's copy of it, or else " * bool(self._copy and self._copy.is_usable())
            log.warning(
                "%s Kernels %srun their bundled or default configs until vt.refresh().", error, copied
            )

    @functools.cached_property
    def _fallback(self) -> Database:
        return _Remembering(self._copy.store) if self._copy and self._copy.is_usable() else self._nothing()

    def _nothing(self) -> Database:
        return Database(MemoryStore(self.name))
