"""Waiting for a database that is down: when to try again, and a store that does so while Redis restarts."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from veritune.storage.errors import DatabaseError, NotPrimary, Outage
from veritune.storage.stores.base import Row, Store

log = logging.getLogger("veritune")

T = TypeVar("T")
_STALL_S = 0.2  # An operation that takes longer than this was waiting for the server.


@dataclass(frozen=True)
class RetryPolicy:
    """Delays that start at `first_s` and grow by the factor `growth` up to `longest_s`, for `total_s` in all.

    It `waits_for` one kind of error, and makes `least_retries` even if there is no time for them. Code that
    may block uses `call`. Code with a loop of its own counts its failures and asks for the `delay`.
    """

    first_s: float = 0.25
    growth: float = 2.0
    longest_s: float = 1.0
    total_s: float = math.inf
    least_retries: int = 0
    waits_for: type[DatabaseError] = Outage

    def delay(self, failures: int) -> float:
        """The seconds to wait after this many failures in a row, counted from 1."""
        return min(self.first_s * self.growth ** min(failures - 1, 64), self.longest_s)

    def call(
        self,
        action: Callable[[], T],
        on_outage: Callable[[DatabaseError], object] | None = None,
        pause: Callable[[float], object] = time.sleep,
    ) -> T:
        """Returns what `action` does, and tries it again after each outage. The last one is raised.

        `on_outage` is told of the first, as `log_outage` may be. `pause` spends the seconds between tries.
        """
        deadline, failures = time.monotonic() + self.total_s, itertools.count(1)
        while True:
            try:
                return action()
            except self.waits_for as outage:
                delay = self.delay(count := next(failures))
                if count > self.least_retries and time.monotonic() + delay > deadline:
                    raise
                if on_outage and count == 1:
                    on_outage(outage)
            pause(delay)


def log_outage(outage: DatabaseError) -> None:
    log.warning("%s Trying again.", outage)


# How long any job that has begun to write waits for its server to restart.
RESTART = RetryPolicy(total_s=10.0)
# Any write that a replica refused is tried once more, on a new connection.
FAILOVER = RetryPolicy(first_s=0.05, total_s=0.0, least_retries=1, waits_for=NotPrimary)
# For workers and for those who wait for them, which have nothing else to do.
UNTIL_BACK = RetryPolicy(growth=1.0)


class RetryingStore:
    """Retries a store's operations while its server restarts, so that no job fails for that. One for a job.

    `stalled_s` is the time that was spent waiting.
    """

    def __init__(self, store: Store, policy: RetryPolicy = UNTIL_BACK) -> None:
        self._store, self._policy, self._written = store, policy, list[Row]()
        self.name, self.stalled_s = store.name, 0.0

    def add(self, rows: Sequence[Row]) -> int:
        self._written += rows
        return self._retry(lambda: self._store.add(rows))

    def read(self, partitions: Sequence[str]) -> list[Row]:
        return self._retry(lambda: self._store.read(partitions))

    def scan(self, prefix: str = "") -> Iterator[Row]:
        return iter(self._retry(lambda: list(self._store.scan(prefix))))

    def write_again(self) -> None:
        """Adds every row again, since a server that restarted may have lost its last second of writes."""
        self._retry(lambda: self._store.add(list(dict.fromkeys(self._written))))

    def _retry(self, action: Callable[[], T]) -> T:
        began = time.monotonic()
        answer = self._policy.call(action)
        if (took := time.monotonic() - began) > _STALL_S:
            self.stalled_s += took
        return answer
