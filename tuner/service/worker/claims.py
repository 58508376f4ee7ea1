"""A worker's hold on a job. Every write first checks that the job is still its own."""

import uuid
from collections.abc import Mapping
from typing import Any

from veritune.storage.records import now
from veritune.tuner.service.queue import pids
from veritune.tuner.service.queue.board import as_id
from veritune.tuner.service.queue.models import ACTIVE, Order, Worker
from veritune.tuner.service.queue.redis_queue import RedisQueue
from veritune.tuner.service.queue.routing import Lane
from veritune.tuner.service.queue.stored import State, Stored

ATTEMPTS = 3
_FAILURES_OF_A_BUCKET = 3


class Claims:
    def __init__(self, queue: RedisQueue, lease_s: float) -> None:
        self._queue, self._board, self._lease_ms = queue, queue.board, int(lease_s * 1000)
        self._process = pids.this_process()

    def announce(self, worker: Worker) -> None:
        key, body = self._board.key("fleet", worker.name), worker.model_dump_json()
        transaction = self._board.redis.pipeline()
        transaction.hset(key, mapping={"worker": body, "process": self._process}).pexpire(key, self._lease_ms)
        transaction.sadd(self._board.key("fleet"), worker.name).execute()

    def leave(self, worker: Worker) -> None:
        transaction = self._board.redis.pipeline()
        transaction.delete(self._board.key("fleet", worker.name))
        transaction.srem(self._board.key("fleet"), worker.name).execute()

    def heads(self, worker: Worker) -> list[tuple[str, bytes]]:
        """The first id of each lane that suits a worker, or that is not ours and needs clearing."""
        names = [name for name in self._board.lanes() if not (lane := Lane.named(name)) or lane.suits(worker)]
        firsts = self._board.each("lindex", [self._board.key("queue", name) for name in names], 0)
        return [(name, first) for name, first in zip(names, firsts, strict=True) if first is not None]

    def take(self, worker: Worker) -> Stored | None:
        """The oldest job that a worker can run. What is no job is failed on the way."""
        while heads := self.heads(worker):
            found = self._board.read([as_id(raw) or "-" for _, raw in heads])
            ages = [each.state.created if each else "" for each in found]
            _, (lane, raw) = min(zip(ages, heads, strict=True))
            if taken := self._take(worker, lane, raw):
                return taken
        return None

    def take_miss(self, worker: Worker, bucket: Mapping[str, Order]) -> Stored | None:
        """A job for one shape of a bucket. A failed job bars its shape for as long as it is kept."""

        def decide(transaction: Any, found: list[Stored | None]) -> Stored | None:
            statuses = [each.status for each in found if each]
            if set(statuses) & {*ACTIVE, "cancelled"} or statuses.count("failed") >= _FAILURES_OF_A_BUCKET:
                return None
            for (id, order), old in zip(bucket.items(), found, strict=True):
                if old is None or (old.status == "done" and not self._queue.still_holds(old, [worker])):
                    new = Stored(id, "queued", order, State(origin="miss", created=now()))
                    return self._hold(transaction, old, self._claimed(new, worker))
            return None

        return self._board.change(list(bucket), decide)

    def update(self, held: Stored, new: Stored | None) -> bool:
        """Renews the lease, ends the job, or with None removes it. False if it is no longer this worker's."""

        def decide(transaction: Any, found: list[Stored | None]) -> bool:
            [old] = found
            if not _is_still(held, old):
                return False
            if new is None:
                self._board.remove(transaction, old or held)
            elif new.status == "running":
                self._hold(transaction, old, new)
            elif not (old and old.status == new.status == "queued"):
                self._board.write(transaction, old, new)
            return True

        return self._board.change([held.id], decide)

    def _take(self, worker: Worker, lane: str, raw: bytes) -> Stored | None:
        def decide(transaction: Any, found: list[Stored | None]) -> Stored | None:
            [old] = found
            transaction.lrem(self._board.key("queue", lane), 0, raw)
            if old is None or (old.order is not None and old.status != "queued"):
                return None
            if old.order is None:
                self._board.write(transaction, old, old.becoming("failed", ended=now()))
            elif Lane.of(old.order).suits(worker):
                return self._hold(transaction, old, self._claimed(old, worker))
            else:
                self._board.write(transaction, old, old)  # Into the lane where it belongs.
            return None

        if (id := as_id(raw)) is None:
            self._board.redis.lrem(self._board.key("queue", lane), 0, raw)
            return None
        return self._board.change([id], decide)

    def _claimed(self, job: Stored, worker: Worker) -> Stored:
        holder = {"worker": worker.name, "process": self._process, "claim": uuid.uuid4().hex}
        return job.becoming("running", **holder, started=now(), attempts=job.state.attempts + 1)

    def _hold(self, transaction: Any, old: Stored | None, new: Stored) -> Stored:
        self._board.write(transaction, old, new)
        # A new value each time, so that others can see it being renewed without comparing clocks.
        transaction.set(self._board.key("lease", new.id), uuid.uuid4().hex, px=self._lease_ms)
        return new


def put_back(job: Stored, *, is_attempt: bool) -> Stored:
    attempts = job.state.attempts - (not is_attempt)
    unheld = {"worker": None, "process": "", "claim": None, "started": None, "progress": None}
    return job.becoming("queued", **unheld, attempts=attempts)


def after_death(job: Stored, what: str) -> Stored:
    """What becomes of a job whose process died: it may be the job that kills them."""
    if job.state.attempts < ATTEMPTS:
        return put_back(job, is_attempt=True)
    error = (
        f"It was started {job.state.attempts} times and never ended. The last time, {what}. "
        "Its trials are stored: submit it again to go on from them."
    )
    return job.becoming("failed", error=error, ended=now(), claim=None)


def _is_still(held: Stored, found: Stored | None) -> bool:
    """Also where Redis has lost the claim or the whole job, as long as nobody else has it."""
    if found is None:
        return True
    if found.order is None or found.state.created != held.state.created:
        return (
            found.order is not None
            and found.status not in ACTIVE
            and found.state.created < held.state.created
        )
    return found.status == "queued" or (found.status == "running" and found.state.claim == held.state.claim)
