"""What all the kernels of a process share: the database that they read, and the refresh of their caches."""

import contextlib
import os
import weakref
from collections.abc import Iterator

from veritune.storage import settings
from veritune.storage.database import Database
from veritune.storage.stores.base import Store
from veritune.storage.stores.urls import Location, open_store
from veritune.tuner.lookup.database import ServingDatabase
from veritune.tuner.lookup.misses import MissRecorder
from veritune.tuner.lookup.threads import WaitLimit

_TIMEOUT_S = 0.9  # Calls give up sooner. This ends the threads that they leave waiting.


def use(db: "Database | Location | None") -> None:
    """Names the database of this process, in place of VERITUNE_DB. None goes back to that."""
    _state.chosen = None if db is None else (db if isinstance(db, Database) else Database(db)).store
    refresh()


def refresh() -> None:
    """Forgets every cached lookup, so that the next calls see what has been stored since."""
    _state.databases.clear()
    for cache in _state.live_caches():
        cache.clear()


@contextlib.contextmanager
def using(db: "Database | Location") -> Iterator[None]:
    """Like `use`, for the length of a block."""
    before = _state.chosen
    use(db)
    try:
        yield
    finally:
        _state.chosen = before
        refresh()


def database() -> ServingDatabase:
    """The database that lookups read. All kernels share it, so an outage is waited for only once."""
    url, chosen = settings.database(), _state.chosen
    if (opened := _state.databases.get(url)) is not None:
        return opened
    store = open_store(url, timeout=_TIMEOUT_S) if chosen is None else chosen
    return _state.databases.setdefault(url, ServingDatabase(store, lambda each: miss_recorder(each).thread))


def job_database(db: "Database | Location | None") -> Database:
    """The database that a job was given, else the one that lookups read."""
    return db if isinstance(db, Database) else Database(_state.chosen if db is None else db)


def miss_recorder(database: ServingDatabase) -> MissRecorder:
    """The recorder of a database's misses. It outlives a refresh, so that its counts go on."""
    recorders = _state.recorders
    recorder = recorders.get(database.name) or recorders.setdefault(database.name, MissRecorder(database))
    recorder.database = database
    return recorder


def flush_misses() -> None:
    """Writes every miss that has been counted, and waits longer for that than an exit does."""
    for recorder in list(_state.recorders.values()):
        recorder.flush(WaitLimit(30))


class Cache:
    """The base of anything that keeps the results of lookups. `refresh` clears every instance.

    Call `super().__init__()` last: from then on, another thread may clear it.
    """

    def __init__(self) -> None:
        _state.caches[id(self)] = self

    def clear(self) -> None:
        """Forgets all that came from the database or from the kernel's code."""

    def after_fork(self) -> None:
        """Called in a forked child, which must drop anything that leads to the parent's miss counters."""


class _ServingState:
    """All that lookups keep for the whole process. It takes no lock: each change is one atomic step."""

    def __init__(self) -> None:
        self.chosen: Store | None = None  # By `use`.
        self.databases: dict[str | None, ServingDatabase] = {}  # By the value of VERITUNE_DB.
        self.recorders: dict[str, MissRecorder] = {}  # By the database's name.
        self.caches = weakref.WeakValueDictionary[int, Cache]()

    def live_caches(self) -> list[Cache]:
        # `valuerefs` copies in one step, so another thread may declare a kernel meanwhile.
        return [cache for reference in self.caches.valuerefs() if (cache := reference()) is not None]

    def after_fork(self) -> None:
        self.recorders.clear()  # The parent writes what it has counted, and its threads are not in the child.
        for cache in self.live_caches():
            cache.after_fork()


_state = _ServingState()
os.register_at_fork(after_in_child=_state.after_fork)
