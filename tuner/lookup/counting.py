"""Counting misses. A call adds one to a number, and a thread writes the numbers down."""

import json
import logging
import time
import uuid
import weakref

from veritune.storage import partitions, settings
from veritune.storage.errors import DatabaseError
from veritune.storage.records import Miss
from veritune.storage.stores.base import Row
from veritune.storage.values import key_of
from veritune.tuner.declare.call import Arguments
from veritune.tuner.lookup.background import Chores, Patience
from veritune.tuner.lookup.choice import Query
from veritune.tuner.lookup.database import ServingDatabase
from veritune.tuner.lookup.turns import building
from veritune.tuner.scope.arguments import call_spec

log = logging.getLogger("veritune")

# What is counted for each kernel. Further shapes of a bucket count towards its last. Shapes of further
# buckets are "late": they are written only if they prove frequent.
_BUCKETS, _SHAPES_IN_A_BUCKET = 512, 8
_LATE_IN_A_STEP = 64  # Each time so many late shapes are kept, the next need twice the calls.
_RETRY_S, _LONGEST_RETRY_S = 2.0, 600.0


class Tally:
    """The calls that missed on one scope and shape."""

    __slots__ = ("__weakref__", "count", "fields", "scope", "since", "written", "written_at")

    def __init__(self, question: Query, arguments: Arguments) -> None:
        self.scope, self.count, self.written = question.scope, 0, 0
        fields = {"shape": dict(question.shape), "call": call_spec(arguments), "counter": uuid.uuid4().hex}
        self.fields = json.dumps(fields | {"address": question.declaration.address})  # Smaller than dicts.
        self.since = self.written_at = time.monotonic()

    def rows(self, count: int) -> list[Row]:
        """Empty if it would not read back, as with a string that is not Unicode."""
        try:
            miss = Miss(scope=self.scope, count=count, **json.loads(self.fields))
            return list(partitions.rows(Miss.parse(miss.id, miss.body)))
        except (ValueError, DatabaseError):
            return []

    def is_due(self, now: float) -> bool:
        """Ever more seldom, so that a year of missing takes some dozens of records."""
        return self.count >= 2 * self.written or now - self.written_at >= self.written_at - self.since


class _Misses:
    """This process's misses in one database."""

    def __init__(self, source: ServingDatabase) -> None:
        self.source, self.chores = source, Chores(self._write, self.finish)
        self._kernels: dict[str, dict[tuple[str, str], dict[str, Tally]]] = {}
        self._tallies: list[Tally] = []
        # Weak: a late tally goes with its plan unless it is kept, so endless shapes cannot fill memory.
        self._late = weakref.WeakValueDictionary[tuple[str, str], Tally]()
        self._kept_late: set[Tally] = set()
        self._retry_at, self._retry_s = 0.0, _RETRY_S

    def tally(self, question: Query, arguments: Arguments) -> Tally:
        declaration, scope, shape = question.declaration, question.scope, question.shape
        buckets = self._kernels.setdefault(scope.kernel, {})
        bucket = scope.id, key_of(declaration.buckets.of(shape))
        if bucket not in buckets and len(buckets) >= _BUCKETS:
            late = scope.id, key_of(shape)
            return self._late.get(late) or self._late.setdefault(late, Tally(question, arguments))
        shapes, key = buckets.setdefault(bucket, {}), key_of(shape)
        if key not in shapes and len(shapes) >= _SHAPES_IN_A_BUCKET:
            return list(shapes.values())[-1]
        if key not in shapes:
            new = Tally(question, arguments)
            if shapes.setdefault(key, new) is new:
                self._tallies.append(new)
            self.chores.start()
        return shapes[key]

    def finish(self) -> None:
        if self.source.failure is None:  # A database that has failed is not waited for again.
            self.chores.drain(self.source.patience)

    def _keep_the_frequent(self) -> None:
        # `valuerefs` copies in one step, so calls may add more meanwhile.
        alive = {tally for reference in self._late.valuerefs() if (tally := reference())}
        for tally in sorted(alive - self._kept_late, key=lambda tally: -tally.count):
            if tally.count < 2 << len(self._kept_late) // _LATE_IN_A_STEP:
                break
            self._kept_late.add(tally)
            self._tallies.append(tally)

    def _write(self, is_last: bool) -> None:
        self._keep_the_frequent()
        now = time.monotonic()
        due = [(t, t.count) for t in self._tallies[:] if t.count > t.written and (is_last or t.is_due(now))]
        if not due or (now < self._retry_at and not is_last):
            return
        with building.take():
            rows = [row for tally, count in due for row in tally.rows(count)]
        try:
            self.source.add(rows)
        except DatabaseError as error:
            log.debug("Misses are not recorded. %s", error)
            self._retry_at, self._retry_s = now + self._retry_s, min(2 * self._retry_s, _LONGEST_RETRY_S)
            return
        for tally, count in due:
            tally.written, tally.written_at = count, now


_by_database: dict[str, _Misses] = {}


def _misses_in(source: ServingDatabase) -> _Misses:
    misses = _by_database.get(source.name) or _by_database.setdefault(source.name, _Misses(source))
    misses.source = source  # Counts go on across a refresh.
    return misses


def chores_for(source: ServingDatabase) -> Chores:
    return _misses_in(source).chores


def tally(source: ServingDatabase, question: Query, arguments: Arguments) -> Tally | None:
    """Where to count a miss, if anywhere."""
    return _misses_in(source).tally(question, arguments) if settings.records_misses() else None


def flush() -> None:
    """Writes all that is counted, and waits longer for that than an exit does."""
    for misses in list(_by_database.values()):
        misses.chores.drain(Patience(30))


def forked() -> None:
    """The parent writes what it has counted, and its threads are not in the child."""
    _by_database.clear()
