"""What a process remembers between lookups, and making it forget."""

import contextlib
import os
import weakref
from collections.abc import Hashable, Iterator

from veritune.storage import settings
from veritune.storage.database import Database
from veritune.storage.stores.base import Store
from veritune.storage.stores.urls import Location, open_store
from veritune.tuner.lookup import counting
from veritune.tuner.lookup.database import ServingDatabase

_TIMEOUT_S = 0.9  # Calls give up sooner. This ends the threads that are left waiting.
_memories: weakref.WeakValueDictionary[Hashable, "Cache"] = weakref.WeakValueDictionary()
_sources: dict[str | None, ServingDatabase] = {}
_chosen: list[Store] = []


class Cache:
    """Something that is cached until a refresh."""

    def __init__(self) -> None:
        _memories[id(self)] = self

    def clear(self) -> None:
        pass

    def after_fork(self) -> None:
        """Called in the child."""


def _remembering() -> list[Cache]:
    # `valuerefs` copies in one step, so another thread may declare a kernel meanwhile.
    return [memory for reference in _memories.valuerefs() if (memory := reference()) is not None]


def refresh() -> None:
    """Forgets every cached lookup, so that the next calls see what has been stored since."""
    _sources.clear()
    for memory in _remembering():
        memory.clear()


def use(db: "Database | Location | None") -> None:
    """Names the database of this process, in place of VERITUNE_DB. None goes back to that."""
    _chosen[:] = [] if db is None else [(db if isinstance(db, Database) else Database(db)).store]
    refresh()


@contextlib.contextmanager
def using(db: "Database | Location") -> Iterator[None]:
    """`use`, for the length of a block."""
    before = _chosen[:]
    use(db)
    try:
        yield
    finally:
        _chosen[:] = before
        refresh()


def job_database(db: "Database | Location | None") -> Database:
    """The one that a job was given, else the one that lookups use."""
    return db if isinstance(db, Database) else Database(_chosen[0] if _chosen and db is None else db)


def database() -> ServingDatabase:
    """The database that lookups use. All kernels share it, so that it fails once for all."""
    url = settings.database()
    return _sources.get(url) or _sources.setdefault(
        url,
        ServingDatabase(_chosen[0] if _chosen else open_store(url, timeout=_TIMEOUT_S), counting.chores_for),
    )


def flush_misses() -> None:
    """Writes every miss that has been counted."""
    counting.flush()


def _forked() -> None:
    counting.forked()
    for memory in _remembering():
        memory.after_fork()


os.register_at_fork(after_in_child=_forked)
