"""The server's writes. Rows are validated as an import's are, and are stored all or not at all."""

import io
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from veritune.storage import partitions
from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.formats import database_file
from veritune.storage.queries import DECIDING
from veritune.storage.selection import Selection
from veritune.storage.sharing.merging import Counts, Merge
from veritune.storage.stores.base import Row, Store
from veritune.storage.stores.json_file import JsonStore
from veritune.storage.stores.memory import MemoryStore
from veritune.tuner.service.api.lookups import Lookups
from veritune.tuner.service.api.monitoring import Metrics
from veritune.tuner.service.api.schemas import RefusedRequest

UPLOAD_IDLE_S = 600.0  # An upload is dropped after this long without a new part.
UPLOADS_BYTES = 2 << 30  # for all unfinished uploads together


@dataclass
class _Upload:
    """The parts received so far of a write that is too large for one request."""

    parts: dict[int, list[Row]] = field(default_factory=dict)
    size: int = 0
    touched: float = 0.0


class Writer:
    """Makes every write to the store, keeps unfinished uploads, and expires the cache of lookups."""

    def __init__(self, store: Store, lookups: Lookups, metrics: Metrics) -> None:
        self._store, self._lookups, self._metrics = store, lookups, metrics
        self._uploads: dict[str, _Upload] = {}
        self._lock = threading.Lock()

    def add(self, rows: Sequence[Row], upload: str | None = None, parts: int = 0) -> int:
        """Stores rows, together with the earlier `parts` of an upload, and returns how many were new."""
        self._refuse_if_read_only()
        with self._lock:
            kept = self._uploads.pop(upload or "", _Upload()).parts
        if len(kept) != parts or max(kept, default=-1) != parts - 1:
            raise RefusedRequest(
                410, f"The server has {len(kept)} of this upload's {parts} parts. Send it again."
            )
        return self._write([row for part in (*kept.values(), self._checked(rows)) for row in part])

    def keep(self, upload: str, part: int, rows: Sequence[Row]) -> None:
        """Validates one part of an upload, and keeps it in memory until `add` names the upload."""
        self._refuse_if_read_only()
        rows = self._checked(rows)
        size = sum(len(row.body) for row in rows)
        with self._lock:
            if size + sum(each.size for each in self._uploads.values()) > UPLOADS_BYTES:
                self._uploads.pop(upload, None)
                raise RefusedRequest(
                    507, f"Unfinished uploads may hold {UPLOADS_BYTES >> 20} MB. Send one kernel at a time."
                )
            if upload not in self._uploads:
                self._expire_later(upload)
            kept = self._uploads.setdefault(upload, _Upload())
            kept.size += size * (part not in kept.parts)
            kept.parts[part], kept.touched = rows, time.monotonic()

    def import_(self, body: bytes, selection: Selection, dry_run: bool) -> Counts:
        """Stores the selected rows of an export that the database lacks."""
        with _as_bad_input():
            rows = database_file.read(io.BytesIO(body), "The body")
        self._refuse_if_read_only()
        transfer = Merge(self._store).take(MemoryStore("in the body", self._checked(rows)), selection)
        counts = transfer.counts()
        if not dry_run and (lacking := transfer.rows):
            self._write(lacking)
        return counts

    def _checked(self, rows: Sequence[Row]) -> list[Row]:
        """Like `checked`, but keeps a client's index if the store has it too, as its own may be damaged."""
        valid = checked(rows)
        if not (indexes := set(rows).difference(valid)):
            return valid
        stored = {row[:2] for row in self._store.read([row.partition for row in indexes])}
        return valid + [row for row in indexes if row[:2] in stored]

    def _write(self, rows: list[Row]) -> int:
        try:
            added = self._store.add(rows)
        finally:  # A write may have succeeded even though its answer was lost.
            if any(partitions.kind_of(row.partition) in DECIDING for row in rows):
                self._lookups.forget()
        self._metrics.count_records(rows)
        return added

    def _expire_later(self, upload: str) -> None:
        def expire() -> None:
            with self._lock:
                if kept := self._uploads.get(upload):
                    if time.monotonic() - kept.touched < UPLOAD_IDLE_S:
                        self._expire_later(upload)
                    else:
                        del self._uploads[upload]

        timer = threading.Timer(UPLOAD_IDLE_S / 10, expire)
        timer.daemon = True
        timer.start()

    def _refuse_if_read_only(self) -> None:
        if isinstance(self._store, JsonStore):
            raise RefusedRequest(
                403, "This server's database is an exported file, which is read-only. Serve SQLite or Redis."
            )


@contextmanager
def _as_bad_input() -> Iterator[None]:
    """Reports a damaged record in a request as the client's mistake (400), and not as an outage (503)."""
    try:
        yield
    except DatabaseError as error:
        raise InputError(f"{error} Nothing was stored.") from None


def checked(rows: Iterable[Row]) -> list[Row]:
    """Validates rows, and rebuilds their indexes, because a client's false index would break lookups."""
    filer, facts = partitions.Filer(), []
    with _as_bad_input():
        for row in rows:
            filer.check(row)
            if partitions.kind_of(row.partition) not in partitions.INDEXES:
                facts.append(row)
    return [*facts, *filer.indexes()]
