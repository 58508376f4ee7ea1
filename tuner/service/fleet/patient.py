"""A store that waits for its server to come back, so that no job fails for a restart."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import redis

from veritune.storage.errors import DatabaseError
from veritune.storage.stores.base import Row, Store

T = TypeVar("T")
_PAUSE_S, _SLOW_S = 0.25, 0.2


def is_outage(error: DatabaseError) -> bool:
    """Whether it will pass by itself, as a wrong password or a damaged record will not."""
    cause = error.__context__
    passing = (redis.ConnectionError, redis.TimeoutError, redis.ReadOnlyError, OSError)
    return isinstance(cause, passing) and not isinstance(cause, redis.AuthenticationError)


class PatientStore:
    """For one job."""

    def __init__(self, store: Store) -> None:
        self._store, self._written, self.stalled_s = store, list[Row](), 0.0

    @property
    def name(self) -> str:
        return self._store.name

    def add(self, rows: Sequence[Row]) -> int:
        self._written += rows
        return self._patiently(lambda: self._store.add(rows))

    def read(self, partitions: Sequence[str]) -> list[Row]:
        return self._patiently(lambda: self._store.read(partitions))

    def scan(self, prefix: str = "") -> Iterator[Row]:
        return iter(self._patiently(lambda: list(self._store.scan(prefix))))

    def write_again(self) -> None:
        """A server that restarted may have lost its last second of writes, and nothing says that it did."""
        self._patiently(lambda: self._store.add(list(dict.fromkeys(self._written))))

    def _patiently(self, action: Callable[[], T]) -> T:
        began = time.monotonic()
        while True:
            try:
                answer = action()
            except DatabaseError as error:
                if not is_outage(error):
                    raise
                time.sleep(_PAUSE_S)
            else:
                took = time.monotonic() - began
                self.stalled_s += took if took > _SLOW_S else 0.0
                return answer
