"""Counting misses. A call only adds one to a number, and a background thread writes the numbers out."""

import functools
import json
import logging
import time
import uuid
import weakref
from collections.abc import Hashable, Mapping

from veritune.storage import partitions
from veritune.storage.errors import DatabaseError
from veritune.storage.records import Miss
from veritune.storage.retry import RetryPolicy
from veritune.storage.stores.base import Row
from veritune.tuner.declare.call import Arguments
from veritune.tuner.lookup.choice import Query
from veritune.tuner.lookup.database import ServingDatabase
from veritune.tuner.lookup.hints import address_of
from veritune.tuner.lookup.reading_cache import ReadingCache
from veritune.tuner.lookup.threads import BackgroundThread, WaitLimit, parsing_lock
from veritune.tuner.scope.arguments import call_spec

log = logging.getLogger("veritune")

# What is counted for each kernel. Further shapes of a bucket count towards its last shape. Shapes of further
# buckets overflow: they are written only once they prove frequent.
_BUCKETS, _SHAPES_IN_A_BUCKET = 512, 8
_OVERFLOW_STEP = 64  # The calls that an overflowing shape needs double each time this many are kept.
_RETRY = RetryPolicy(first_s=2.0, longest_s=600.0)


class MissCounter:
    """The number of calls that missed on one scope and shape, and how many of them are in the database."""

    __slots__ = ("__weakref__", "count", "fields", "scope", "since", "written", "written_at")

    def __init__(
        self, query: Query, arguments: Arguments, address: str | None, values: Mapping[str, str]
    ) -> None:
        self.scope, self.count, self.written = query.scope, 0, 0
        fields = {"shape": dict(query.shape), "call": call_spec(arguments), "counter": uuid.uuid4().hex}
        fields |= {"assumes": {"values": dict(values)}} if values else {}
        self.fields = json.dumps(fields | {"address": address})  # Text takes less memory.
        self.since = self.written_at = time.monotonic()

    def rows(self, count: int) -> list[Row]:
        """The rows of its record. There are none if it could not be read back, as with invalid Unicode."""
        try:
            miss = Miss(scope=self.scope, count=count, **json.loads(self.fields))
            return list(partitions.rows(Miss.parse(miss.id, miss.body)))
        except (ValueError, DatabaseError):
            return []

    def is_due(self, now: float) -> bool:
        """Whether its count or its age has doubled. A year of misses then takes a few dozen records."""
        return self.count >= 2 * self.written or now - self.written_at >= self.written_at - self.since


class MissRecorder:
    """This process's miss counters for one database, and the thread that writes them to it."""

    def __init__(self, database: ServingDatabase) -> None:
        self.database, self.thread = database, BackgroundThread(self._write, self._at_exit)
        # By kernel, then by scope and bucket, then by shape.
        self._kernels: dict[str, dict[Hashable, dict[Hashable, MissCounter]]] = {}
        self._counters: list[MissCounter] = []
        # A rare shape's counter is freed with its plan, so that endless shapes cannot fill memory.
        self._overflow = weakref.WeakValueDictionary[Hashable, MissCounter]()
        self._kept_overflow: set[MissCounter] = set()
        self._addresses = weakref.WeakKeyDictionary[ReadingCache, str | None]()
        self._failures, self._retry_at = 0, 0.0

    def counter(
        self, query: Query, bucket: Hashable, arguments: Arguments, values: Mapping[str, str]
    ) -> MissCounter:
        """The counter for a call that missed. `bucket` is its bucket's key, and `values` a `Choice`'s."""
        make = functools.partial(self._new_counter, query, arguments, values)
        scope, key = query.scope, (*query.shape.values(),)
        buckets = self._kernels.setdefault(scope.kernel, {})
        bucket = scope.id, bucket, *values.items()
        if (shapes := buckets.get(bucket)) is None:
            if len(buckets) >= _BUCKETS:
                overflow, place = self._overflow, (bucket, key)
                return overflow.get(place) or overflow.setdefault(place, make())
            shapes = buckets.setdefault(bucket, {})
        if key not in shapes:
            if len(shapes) >= _SHAPES_IN_A_BUCKET:
                return [*shapes.values()][-1]
            if shapes.setdefault(key, new := make()) is new:
                self._counters.append(new)
            self.thread.start()
        return shapes[key]

    def _new_counter(self, query: Query, arguments: Arguments, values: Mapping[str, str]) -> MissCounter:
        if query.readings not in self._addresses:  # Finding one looks at each variable of a module.
            self._addresses[query.readings] = address_of(query.declaration)
        return MissCounter(query, arguments, self._addresses[query.readings], values)

    def flush(self, limit: WaitLimit) -> None:
        """Writes every count that has grown, and waits for that within the limit."""
        self.thread.drain(functools.partial(self._write, everything=True), limit)

    def _at_exit(self) -> None:
        if self.database.failure is None:  # A database that has failed is not waited for again.
            self.flush(self.database.wait_limit)

    def _write(self, *, everything: bool = False) -> None:
        self._keep_frequent_overflow()
        now = time.monotonic()
        grown = (counter for counter in self._counters[:] if counter.count > counter.written)
        due = [(counter, counter.count) for counter in grown if everything or counter.is_due(now)]
        if not due or (now < self._retry_at and not everything):
            return
        with parsing_lock.hold():
            rows = [row for counter, count in due for row in counter.rows(count)]
        try:
            self.database.add(rows)
        except DatabaseError as error:
            log.debug("Misses are not recorded. %s", error)
            self._failures += 1
            self._retry_at = now + _RETRY.delay(self._failures)
            return
        self._failures = 0
        for counter, count in due:
            counter.written, counter.written_at = count, now

    def _keep_frequent_overflow(self) -> None:
        # `valuerefs` copies in one step, so calls may add more meanwhile.
        alive = {counter for reference in self._overflow.valuerefs() if (counter := reference())}
        for counter in sorted(alive - self._kept_overflow, key=lambda counter: -counter.count):
            if counter.count < 2 << len(self._kept_overflow) // _OVERFLOW_STEP:
                break
            self._kept_overflow.add(counter)
            self._counters.append(counter)
