"""What all the kernels of a process share: the database that they read, and the refresh of their caches."""

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator

from veritune.storage import settings
from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError
from veritune.storage.stores.base import Store
from veritune.storage.stores.urls import Location, open_store
from veritune.tuner.lookup.database import ServingDatabase
from veritune.tuner.lookup.misses import MissRecorder
from veritune.tuner.lookup.threads import ForkSafeLock, WaitLimit

log = logging.getLogger("veritune")

# Keeps a background refresh from undoing `use` or `refresh`. No call takes it.
_swap_lock = ForkSafeLock(5.0)
_TIMEOUT_S = 0.9  # Calls give up sooner. This ends the threads that they leave waiting.


def use(db: "Database | Location | None", *, refresh: float | None = None) -> None:
    """Chooses the database that this process reads and tunes into, instead of VERITUNE_DB.

    Args:
        db: A `Database`, a file's path, or the URL of Redis or of `veritune serve`. None goes back to
            VERITUNE_DB.
        refresh: The seconds between background refreshes, which pick up new winners and revocations. 0 turns
            them off. The default is VERITUNE_REFRESH, or else 0.
    """
    seconds = None if refresh is None else settings.refresh_interval(refresh, "refresh")
    _state.chosen, _state.refresh_s = _store_of(db), seconds
    _state.clear()


def refresh() -> None:
    """Makes the next calls see what has been stored since they last read the database.

    Lookups are cached, misses included. Call this after another process has tuned, or after redefining a
    function that a kernel calls. Tuning in this process refreshes by itself.
    """
    _state.clear()


@contextlib.contextmanager
def using(db: "Database | Location") -> Iterator[None]:
    """Like `use`, for the length of a block."""
    before, _state.chosen = _state.chosen, _store_of(db)
    refresh()
    try:
        yield
    finally:
        _state.chosen = before
        refresh()


def database() -> ServingDatabase:
    """The database that lookups read. All kernels share it, so an outage is waited for only once."""
    url, chosen = settings.database(), _state.chosen
    if not _state.refresher:
        _state.start_refresher()
    if (opened := _state.databases.get(url)) is not None:
        return opened
    store = open_store(url, timeout=_TIMEOUT_S) if chosen is None else chosen
    return _state.databases.setdefault(url, ServingDatabase(store, lambda each: miss_recorder(each).thread))


def renew() -> DatabaseError | None:
    """One turn of the background refresh. If the database cannot be read, it changes nothing and says why.

    All that is cached is worked out again from the new records, and only then takes the old one's place.
    """
    if (current := _state.databases.get(url := settings.database())) is None:
        return None
    if (successor := current.successor()) is None or successor.failure:
        return successor.failure if successor else None
    swaps = {cache: cache.renewal(successor) for cache in _state.live_caches()}
    with _swap_lock.hold():
        if (failure := successor.failure) or _state.databases.get(url) is not current:
            return failure
        successor.start_serving()
        _state.databases[url] = successor
        # The newest first: a cache may be filled from those that it has made, as an adapter is from kernels.
        for cache in reversed(_state.live_caches()):
            swaps.get(cache, cache.clear)()
    return None


def _renew_until(stop: threading.Event, seconds: float) -> None:
    was_down = False
    while not stop.wait(seconds):
        try:
            failure: Exception | None = renew()
        except Exception as error:  # Nothing that is done here may disturb the program that serves.
            failure = error
        if failure and not was_down and not stop.is_set():
            log.warning("Kernels keep their configs until a background refresh succeeds. %s", failure)
        was_down = failure is not None


def _store_of(db: "Database | Location | None") -> Store | None:
    return None if db is None else (db if isinstance(db, Database) else Database(db)).store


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

    def renewal(self, database: ServingDatabase) -> Callable[[], None]:
        """Works out what it holds from a newer database, and returns the function that swaps that in."""
        return self.clear

    def after_fork(self) -> None:
        """Called in a forked child, which must drop anything that leads to the parent's miss counters."""


class _ServingState:
    """All that lookups keep for the whole process. A lookup takes no lock: each change is one atomic step."""

    def __init__(self) -> None:
        self.chosen: Store | None = None  # By `use`.
        self.databases: dict[str | None, ServingDatabase] = {}  # By the value of VERITUNE_DB.
        self.recorders: dict[str, MissRecorder] = {}  # By the database's name.
        self.caches = weakref.WeakValueDictionary[int, Cache]()
        self.refresh_s: float | None = None  # By `use`.
        self.refresher: dict[None, threading.Event] = {}  # What stops its thread, from the first lookup on.

    def start_refresher(self) -> None:
        seconds = settings.refresh() if self.refresh_s is None else self.refresh_s
        # `setdefault` picks one of several threads. In a job's child, a config must not change under a trial.
        if (
            self.refresher.setdefault(None, stop := threading.Event()) is stop
            and seconds
            and not settings.is_child()
        ):
            with contextlib.suppress(RuntimeError):  # Python is shutting down.
                threading.Thread(None, _renew_until, "veritune-refresh", (stop, seconds), daemon=True).start()

    def clear(self) -> None:
        with _swap_lock.hold():
            if stop := self.refresher.pop(None, None):
                stop.set()
            self.databases.clear()
        for cache in self.live_caches():
            cache.clear()

    def live_caches(self) -> list[Cache]:
        # `valuerefs` copies in one step, so another thread may declare a kernel meanwhile.
        return [cache for reference in self.caches.valuerefs() if (cache := reference()) is not None]

    def after_fork(self) -> None:
        self.recorders.clear()  # The parent writes what it has counted, and its threads are not in the child.
        self.refresher.clear()
        for cache in self.live_caches():
            cache.after_fork()


_state = _ServingState()
os.register_at_fork(after_in_child=_state.after_fork)
