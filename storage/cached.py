"""A database that parses each record once, for serving processes and the HTTP server."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from veritune.storage.bounded import Bounded
from veritune.storage.database import Database
from veritune.storage.queries import R
from veritune.storage.records import Record
from veritune.storage.stores.base import Row, Store


class CachedDatabase(Database):
    """Keeps up to `limit` parsed records. A record never changes, so a cached one is never stale.

    It reads the store as often as `Database` does. `lock` is entered around each parse, and not for a hit.
    """

    def __init__(
        self,
        store: Store,
        limit: int = 8192,
        lock: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        super().__init__(store)
        self._records, self._parsing_lock = Bounded[tuple[type, str], Record](limit), lock

    def _record(self, kind: type[R], row: Row) -> R:
        record = self._records.get((kind, row.id))
        if not isinstance(record, kind):
            with self._parsing_lock():
                self._records.put((kind, row.id), record := super()._record(kind, row))
        return record
