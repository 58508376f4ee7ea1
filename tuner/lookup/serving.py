"""What a process remembers between lookups, and making it forget."""

import logging
import weakref
from collections.abc import Hashable, Iterator, Sequence

from veritune.storage import settings
from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError
from veritune.storage.stores.base import Row, Store
from veritune.storage.stores.cached import CachedStore
from veritune.storage.stores.urls import Location, open_store
from veritune.tuner.lookup.choice import Lookup, Question, choices
from veritune.tuner.platform.fingerprint import Fingerprint

log = logging.getLogger("veritune")

_LIMIT = 8192
_PATIENCE_S = 1.0
_memories: weakref.WeakSet["Memory"] = weakref.WeakSet()
_stores: dict[str | None, Store] = {}
_chosen: list[Store] = []


def refresh() -> None:
    """Forgets every cached lookup, so that the next calls see what has been stored since."""
    _stores.clear()
    for memory in list(_memories):
        memory.forget()


def use(db: "Database | Location | None") -> None:
    """Names the database of this process, in place of VERITUNE_DB. None goes back to that."""
    _chosen[:] = [] if db is None else [(db if isinstance(db, Database) else Database(db)).store]
    refresh()


def job_database(db: "Database | Location | None") -> Database:
    """The one that a job was given, else the one that lookups use."""
    return db if isinstance(db, Database) else Database(_chosen[0] if _chosen and db is None else db)


class _Unavailable:
    """Stands for a store that failed, so that it delays a process once and not on every new shape."""

    def __init__(self, name: str) -> None:
        self.name = f"{name}, which cannot be read"

    def add(self, rows: Sequence[Row]) -> int:
        raise DatabaseError(f"Nothing can be stored in {self.name}.")

    def read(self, partitions: Sequence[str]) -> list[Row]:
        return []

    def scan(self, prefix: str = "") -> Iterator[Row]:
        return iter(())


class Memory:
    """One kernel's cached lookups. Two threads may both work one out; they get the same answer."""

    def __init__(self) -> None:
        self.calls: dict[Hashable, Lookup] = {}
        self.fingerprints: dict[str, Fingerprint] = {}
        self._databases: dict[str | None, Database] = {}
        _memories.add(self)

    def forget(self) -> None:
        self.calls, self.fingerprints, self._databases = {}, {}, {}

    def remember(self, key: Hashable, lookup: Lookup) -> None:
        if len(self.calls) >= _LIMIT:
            self.calls = {}
        self.calls[key] = lookup

    def choices(self, question: Question) -> Iterator[Lookup]:
        url = settings.database()
        store = _stores.get(url) or _stores.setdefault(
            url, _chosen[0] if _chosen else open_store(url, timeout=_PATIENCE_S)
        )
        database = self._databases.get(url) or self._databases.setdefault(url, Database(CachedStore(store)))
        try:
            yield from choices(question, database)
        except DatabaseError as error:
            if settings.on_miss() == "error":
                raise
            if not isinstance(_stores.get(url), _Unavailable):
                log.warning("%s Kernels run their default configs until veritune.refresh().", error)
            _stores[url] = _Unavailable(store.name)
            self._databases[url] = Database(_stores[url])
            yield from choices(question, self._databases[url])
