"""This machine's copy of what it has read from a server, to serve from while the server is down."""

import contextlib
import itertools
import logging
import os
from collections.abc import Sequence

from veritune.storage import settings
from veritune.storage.errors import DatabaseError
from veritune.storage.queries import ENDINGS
from veritune.storage.stores.base import Row, Store
from veritune.storage.stores.sqlite import SqliteStore
from veritune.storage.values import digest

log = logging.getLogger("veritune")

_ENDINGS = tuple(f"{kind}/" for kind in ENDINGS)
_MOST_ENTRIES = 20_000  # For each scope.


class LocalCopy:
    """A SQLite file. It never drops a revocation or a replacement, so that no writer can revive an entry."""

    def __init__(self, server: str) -> None:
        self._path = settings.copies_folder() / f"{digest(server.encode())}.db"
        self.store = SqliteStore(self._path, timeout=0.1, make_folder=True)
        self._writer = SqliteStore(self._path, timeout=5, make_folder=True)

    def is_usable(self) -> bool:
        """Whether the copy exists and can be written. A read-only one may have missed a revocation."""
        return os.access(self._path, os.W_OK) and os.access(self._path.parent, os.W_OK)

    def learn(self, rows: Sequence[Row]) -> None:
        """Keeps the revocations, lifts and replacements among some rows, or else deletes the copy."""
        endings = [row for row in rows if row.partition.startswith(_ENDINGS)]
        try:
            if endings and not set(endings) <= set(self._writer.read([row.partition for row in endings])):
                self._writer.add(endings)
        except DatabaseError as error:
            self._discard(error)

    @staticmethod
    def fetch(server: Store, place: str) -> set[Row]:
        """A scope's rows. What can end an entry is read last, so that it is no older than the entries."""
        entries = list(itertools.islice(server.scan(f"entry/{place}/"), _MOST_ENTRIES))
        indexes = server.read([f"entry-index/{place}"])
        return {*entries, *indexes, *(row for kind in _ENDINGS for row in server.scan(f"{kind}{place}/"))}

    def update(self, place: str, rows: set[Row]) -> None:
        """Makes the copy of one scope match the rows that `fetch` gave."""
        try:
            kinds = ("entry/", "entry-index/", *_ENDINGS)
            held = {row for kind in kinds for row in self._writer.scan(kind + place)}
            if gone := [row[:2] for row in held - rows if not row.partition.startswith(_ENDINGS)]:
                self._writer.exchange(gone, list(rows))
            elif rows - held:
                self._writer.add(list(rows - held))
        except DatabaseError as error:
            self._discard(error)

    def _discard(self, error: DatabaseError) -> None:
        log.debug("There is no local copy. %s", error)
        with contextlib.suppress(OSError):
            self._path.unlink()
