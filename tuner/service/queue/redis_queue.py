"""The queue as its clients use it: submitting, listing and cancelling."""

import functools
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from veritune.storage import resolve
from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.records import now
from veritune.storage.stores.redis import RedisStore
from veritune.storage.wording import listing
from veritune.tuner.service.queue import pids
from veritune.tuner.service.queue.board import Board, as_id
from veritune.tuner.service.queue.models import (
    ACTIVE,
    DECLARED_OTHERWISE,
    STATUSES,
    Job,
    Order,
    Status,
    Worker,
)
from veritune.tuner.service.queue.routing import Lane, obstacle
from veritune.tuner.service.queue.stored import State, Stored

_BATCH = 200


class RedisQueue:
    def __init__(self, database: Database) -> None:
        assert isinstance(database.store, RedisStore)
        self.database, self.board = database, Board(database.store._address)

    def submit(self, orders: Sequence[Order]) -> list[Job]:
        distinct = list({order.work_id: order.order for order in orders}.items())
        began, stored = datetime.now(UTC), list[Stored]()
        # A microsecond apart, so that jobs in several lanes keep their order.
        times = (
            (began + timedelta(microseconds=n)).isoformat(timespec="microseconds")
            for n in range(len(distinct))
        )
        fresh = [Stored(id, "queued", order, State(created=next(times))) for id, order in distinct]
        with self.board.errors("written"):
            workers = self.board.workers()
            for start in range(0, len(fresh), _BATCH):
                batch = fresh[start : start + _BATCH]
                stored += self.board.change(
                    [new.id for new in batch], functools.partial(self._add, batch, workers)
                )
            jobs = {job.id: job for job in self._noted(stored)}
        return [jobs[order.work_id] for order in orders]

    def jobs(self, status: Collection[Status] | None = None, limit: int | None = None) -> list[Job]:
        wanted = [each for each in STATUSES if status is None or each in status]
        if limit is not None and limit < 1:
            return []
        with self.board.errors("read"):
            # In the order in which a job moves, so that one on its way is not missed.
            lists = [
                self.board.ids(each, limit) for each in sorted(wanted, key=lambda each: each != "queued")
            ]
            found = self.board.read(list(dict.fromkeys(id for ids in lists for id in ids)))
            jobs = [job for job in self._noted([each for each in found if each]) if job.status in wanted]
        active = sorted(
            (j for j in jobs if not j.is_over), key=lambda j: (ACTIVE.index(j.status), j.created or "")
        )
        over = sorted((j for j in jobs if j.is_over), key=lambda job: job.ended or "", reverse=True)
        return [*active, *over][:limit]

    def job(self, id: str) -> Job | None:
        with self.board.errors("read"):
            stored = self._find(id)
            return self._noted([stored])[0] if stored else None

    def cancel(self, id: str) -> Job:
        def decide(transaction: Any, found: list[Stored | None]) -> Stored | None:
            [old] = found
            if old is None or old.order is None or old.status not in ACTIVE:
                return old
            return self.board.write(transaction, old, old.becoming("cancelled", ended=now(), claim=None))

        with self.board.errors("written"):
            stored = self._find(id)
            if (stored := stored and self.board.change([stored.id], decide)) is None:
                raise InputError(f'There is no job "{id}". `veritune jobs` lists them.')
        return stored.job()

    def workers(self) -> list[Worker]:
        with self.board.errors("read"):
            return self.board.workers()

    def still_holds(self, done: Stored, workers: Sequence[Worker]) -> bool:
        """Whether a done job's shape is still served, for the code and the compiler that workers have now."""
        scope, order = done.state.scope, done.order
        if (
            scope is None
            or order is None
            or (done.state.result and DECLARED_OTHERWISE in done.state.result.notes)
        ):
            return False
        copies = {(w.codes[order.kernel], w.compiler) for w in workers if Lane.of(order).suits(w)}
        if copies and (scope.code, scope.compiler) not in copies:
            return False
        return any(map(resolve.served, self.database.holding(scope, done.state.tuned)))

    def _add(
        self, batch: list[Stored], workers: list[Worker], transaction: Any, found: list[Stored | None]
    ) -> list[Stored]:
        def stands(old: Stored) -> bool:
            if old.order is None or old.order.work_id != old.id:
                return False
            is_done = old.status == "done" and not old.order.retune
            return old.status in ACTIVE or (is_done and self.still_holds(old, workers))

        return [
            old if old and stands(old) else self.board.write(transaction, old, new)
            for old, new in zip(found, batch, strict=True)
        ]

    def _find(self, start: str) -> Stored | None:
        if as_id(start.encode(errors="replace")) is None:
            return None
        if (exact := self.board.read([start])[0]) is not None:
            return exact
        ids = sorted({id for status in STATUSES for id in self.board.ids(status) if id.startswith(start)})
        found = [each for each in self.board.read(ids) if each]
        if len(found) > 1:
            some = listing(each.id for each in found[:3])
            raise InputError(f'{len(found)} jobs start with "{start}", such as {some}. Give more of the id.')
        return found[0] if found else None

    def _noted(self, stored: Sequence[Stored]) -> list[Job]:
        workers = self.board.workers() if any(each.status == "queued" for each in stored) else []
        running = [each for each in stored if each.status == "running"]
        leases = self.board.each("exists", [self.board.key("lease", each.id) for each in running])
        notes = {
            each.id: "Its worker is gone. The next worker takes it over."
            for each, lease in zip(running, leases, strict=True)
            if not lease or pids.is_known_dead(each.state.process)
        }
        by_lane: dict[Lane, str | None] = {}
        for each in stored:
            if each.status == "queued" and each.order is not None:
                if (lane := Lane.of(each.order)) not in by_lane:
                    by_lane[lane] = obstacle(each.order, workers)
                if note := by_lane[lane]:
                    notes[each.id] = note
        return [each.job(notes.get(each.id)) for each in stored]
