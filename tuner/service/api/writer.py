"""Every write to the database: checked as an import is, and stored all or not at all."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException

from veritune.storage import partitions
from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.queries import DECIDING
from veritune.storage.selection import Selection
from veritune.storage.sharing.transfer import Counts, Transfer
from veritune.storage.stores.base import Row, Store
from veritune.storage.stores.json_file import JsonStore
from veritune.storage.stores.memory import MemoryStore
from veritune.tuner.service.api.lookups import Lookups
from veritune.tuner.service.api.metrics import Metrics

UPLOAD_IDLE_S, UPLOADS_BYTES = 600.0, 2 << 30


@contextmanager
def blaming_the_body() -> Iterator[None]:
    """A bad record in a request is bad input, not a database that is down."""
    try:
        yield
    except DatabaseError as error:
        raise InputError(f"{error} Nothing was stored.") from None


def checked(rows: Iterable[Row]) -> list[Row]:
    """The rows, if all are valid. Indexes are made again from them: a false one would break lookups."""
    filer, facts = partitions.Filer(), []
    with blaming_the_body():
        for row in rows:
            filer.check(row)
            if partitions.kind_of(row.partition) not in partitions.INDEXES:
                facts.append(row)
    return [*facts, *filer.indexes()]


@dataclass
class _Upload:
    parts: dict[int, list[Row]] = field(default_factory=dict)
    size: int = 0
    touched: float = 0.0


class Writer:
    def __init__(self, store: Store, lookups: Lookups, metrics: Metrics) -> None:
        self._store, self._lookups, self._metrics = store, lookups, metrics
        self._uploads: dict[str, _Upload] = {}
        self._lock = threading.Lock()

    def add(self, rows: Sequence[Row], upload: str | None = None, parts: int = 0) -> int:
        """With the earlier `parts` of an upload."""
        self._refuse_if_read_only()
        with self._lock:
            kept = self._uploads.pop(upload or "", _Upload()).parts
        if len(kept) != parts or max(kept, default=-1) != parts - 1:
            raise HTTPException(
                410, f"The server has {len(kept)} of this upload's {parts} parts. Send it again."
            )
        return self._write([row for part in (*kept.values(), checked(rows)) for row in part])

    def keep(self, upload: str, part: int, rows: Sequence[Row]) -> None:
        self._refuse_if_read_only()
        rows = checked(rows)
        size = sum(len(row.body) for row in rows)
        with self._lock:
            if size + sum(each.size for each in self._uploads.values()) > UPLOADS_BYTES:
                self._uploads.pop(upload, None)
                raise HTTPException(
                    507, f"Unfinished uploads may hold {UPLOADS_BYTES >> 20} MB. Send one kernel at a time."
                )
            if upload not in self._uploads:
                self._expire_later(upload)
            kept = self._uploads.setdefault(upload, _Upload())
            kept.size += size * (part not in kept.parts)
            kept.parts[part], kept.touched = rows, time.monotonic()

    def import_(self, rows: Sequence[Row], selection: Selection, dry_run: bool) -> Counts:
        self._refuse_if_read_only()
        delivery = Transfer(self._store).take(MemoryStore("in the body", checked(rows)), selection)
        counts = delivery.counts()
        if not dry_run and (lacking := delivery.rows):
            self._write(lacking)
        return counts

    def _write(self, rows: list[Row]) -> int:
        try:
            added = self._store.add(rows)
        finally:  # A write whose answer was lost may have landed.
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
            raise HTTPException(
                403, "This server's database is an exported file, which is read-only. Serve SQLite or Redis."
            )
