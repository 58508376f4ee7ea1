"""When an idle worker looks for misses, and when it leaves one for a submitted job."""

import math
import time

from veritune.tuner.service.queue.models import Order
from veritune.tuner.service.worker.messages import FindMisses, Misses
from veritune.tuner.service.worker.terms import Terms

_EVERY_S, _YIELD_S = 5.0, 2.0


class SpareTime:
    def __init__(self, terms: Terms) -> None:
        self._terms, self._asked_at = terms, 0.0
        self.begin_again()

    def begin_again(self) -> None:
        """As a job starts: its winner may serve some of the misses."""
        self._buckets: list[dict[str, Order]] = []
        self._due_at, self._yield_at = 0.0, math.inf

    def question(self) -> FindMisses | None:
        """If it is time to look."""
        if self._terms.misses is None or time.monotonic() < self._due_at:
            return None
        self._asked_at = time.monotonic()
        return FindMisses(self._terms.misses)

    def learn(self, misses: Misses) -> None:
        # Looking must not load a large database for more than a twentieth of the time.
        pause = math.inf if self._terms.burst else max(_EVERY_S, 20 * (time.monotonic() - self._asked_at))
        self._buckets, self._due_at = misses.buckets[::-1], time.monotonic() + pause

    def next_bucket(self) -> dict[str, Order] | None:
        return self._buckets.pop() if self._buckets else None

    def must_yield(self, is_wanted: bool) -> bool:
        """After a pause in which an idle worker would have taken the job."""
        self._yield_at = min(self._yield_at, time.monotonic() + _YIELD_S) if is_wanted else math.inf
        return time.monotonic() > self._yield_at
