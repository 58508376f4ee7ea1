"""One device's worker: it takes jobs, hands them to its executor, and keeps the queue told."""

import contextlib
import logging
import os
import socket
import time
import uuid

from veritune.storage.errors import DatabaseError, VerituneError
from veritune.storage.records import Entry, now
from veritune.tuner.jobs import results
from veritune.tuner.service.queue.models import SET_ASIDE, Worker
from veritune.tuner.service.queue.redis_queue import RedisQueue
from veritune.tuner.service.queue.stored import Stored
from veritune.tuner.service.worker.claims import Claims, after_death, put_back
from veritune.tuner.service.worker.executor import Executor
from veritune.tuner.service.worker.messages import Ended, Gone, Misses, Ready, Tune
from veritune.tuner.service.worker.outcomes import ended_as, progress_of
from veritune.tuner.service.worker.rounds import Rounds
from veritune.tuner.service.worker.slots import Slot
from veritune.tuner.service.worker.spare_time import SpareTime
from veritune.tuner.service.worker.terms import Terms

log = logging.getLogger("veritune")

_POLL_S = 0.2
_RESTART_AFTER_S = 30.0  # Of idleness, for an executor that holds a GPU's memory.
_BURST_OUTAGE_S = 300.0
_NEVER = float("inf")


class DeviceWorker:
    def __init__(self, queue: RedisQueue, slot: Slot, terms: Terms) -> None:
        self._queue, self._slot, self._terms = queue, slot, terms
        self._claims, self._rounds = Claims(queue, terms.lease_s), Rounds(queue.board, terms.lease_s)
        host = socket.gethostname()
        name = f"{host}-{os.getpid()}-{uuid.uuid4().hex[:4]}"  # Containers share names and pids.
        self.me = Worker(
            name=name, host=host, slot=slot.label, misses=terms.misses is not None, started=now()
        )
        self._held: Stored | None = None
        self._ending: tuple[Stored, Entry | None] | None = None
        self._spare = SpareTime(terms)
        self._leases: dict[str, bytes | None] | None = None
        self._beat_at = self._calm_at = 0.0
        self._restart_at = self._failing_since = _NEVER

    def run(self) -> None:
        """Until it is stopped, or with `burst` has nothing left to do."""
        self._executor = Executor(self._slot, self._terms.setup)
        try:
            while not self._terms.stop.is_set() and self._survive_a_step():
                if (message := self._executor.receive(_POLL_S)) is not None:
                    self._hear(message)
        finally:
            self._executor.close()
            self._leave()

    def _survive_a_step(self) -> bool:
        try:
            with self._queue.board.errors("written"):
                goes_on = self._step()
        except DatabaseError as error:
            if self._failing_since == _NEVER:
                log.warning("%s Trying again.", error)
                self._failing_since = time.monotonic()
            if self._terms.burst and time.monotonic() - self._failing_since > _BURST_OUTAGE_S:
                raise
            self._rounds.forget()
            self._beat_at, self._calm_at = 0.0, time.monotonic() + self._terms.lease_s / 5
            return True
        if self._failing_since != _NEVER:
            log.warning("The database answers again.")
        self._failing_since = _NEVER
        return goes_on

    def _step(self) -> bool:
        if self._held and self._ending:
            self._finish(self._held, *self._ending)
        if time.monotonic() >= self._beat_at:
            self._beat()
        if self._held or not self._executor.is_free:
            return True
        if job := self._claims.take(self.me) or self._take_miss():
            self._start(job)
        elif question := self._spare.question():
            self._executor.ask(question)
        elif self._terms.burst:
            return self._has_more()
        elif time.monotonic() > self._restart_at:
            self._restart()
        return True

    def _hear(self, message: object) -> None:
        if isinstance(message, Ready):
            is_first = self.me.state == "starting"
            self.me = self.me.model_copy(
                update=vars(message) | {"kernels": sorted(message.codes), "state": "idle"}
            )
            self._beat_at = 0.0
            if is_first:
                self._terms.tell(self.me, None)
        elif isinstance(message, results.Progress) and self._held:
            self._held = self._held.becoming("running", progress=progress_of(message))
        elif isinstance(message, Misses):
            self._spare.learn(message)
        elif isinstance(message, Ended):
            self._restart_at = time.monotonic() + _RESTART_AFTER_S if message.holds_gpu else _NEVER
            if self._held:
                self._ending = ended_as(self._held, message), message.result.entry if message.result else None
        elif isinstance(message, Gone):
            self._lose_executor(message)

    def _lose_executor(self, gone: Gone) -> None:
        # A service manager may signal every process at once, and this one last.
        if self._terms.stop.wait(0.2):
            return
        if not self._executor.has_started:
            raise gone.error or VerituneError(f"The worker's tuning process {gone.cause} as it started.")
        if self._held and not self._ending:
            log.warning("The process that tuned %s %s.", self._held.id, gone.cause)
            self._ending = after_death(self._held, f"the process that tuned it {gone.cause}"), None
        self._restart()

    def _restart(self) -> None:
        self._executor.close()
        self._executor, self._restart_at = Executor(self._slot, self._terms.setup), _NEVER

    def _beat(self) -> None:
        held = self._held
        if held and not self._claims.update(held, held):
            self._drop("It was cancelled, or another worker has taken it over.")
        elif (
            held and held.state.origin == "miss" and self._spare.must_yield(bool(self._claims.heads(self.me)))
        ):
            self._claims.update(held, None)  # It is found again later, and its trials stay stored.
            self._drop(SET_ASIDE)
        self._announce()
        if self.me.state != "starting":
            self._rounds.rescue(self.me)
            self._refuse(at_once=False)
            self._rounds.tidy()
        self._beat_at = time.monotonic() + min(1.0, self._terms.lease_s / 5)

    def _announce(self) -> None:
        state = "busy" if self._held else "starting" if self.me.state == "starting" else "idle"
        job = self._held and self._held.id
        self.me = self.me.model_copy(update={"state": state, "job": job, "heartbeat": now()})
        self._claims.announce(self.me)

    def _refuse(self, *, at_once: bool) -> bool:
        waits = self._rounds.refuse(self.me, at_once=at_once)
        while self._rounds.failed:
            self._terms.tell(self.me, self._rounds.failed.pop(0).job())
        return waits

    def _take_miss(self) -> Stored | None:
        buckets = iter(self._spare.next_bucket, None)
        return next(filter(None, (self._claims.take_miss(self.me, bucket) for bucket in buckets)), None)

    def _start(self, job: Stored) -> None:
        assert job.order is not None
        self._held, self._leases = job, None
        self._spare.begin_again()
        self._executor.ask(Tune(job.order.kernel, job.order))
        self._terms.tell(self.me, job.job())
        self._announce()

    def _drop(self, why: str) -> None:
        assert self._held is not None
        self._executor.drop()
        self._terms.tell(self.me, self._held.job(why))
        self._held = self._ending = None

    def _finish(self, held: Stored, ended: Stored, entry: Entry | None) -> None:
        is_mine = self._claims.update(held, ended)
        if entry is not None:
            self._queue.database.add([entry])  # Redis may have restarted without it just before.
        self._held = self._ending = None
        if is_mine:
            self._terms.tell(self.me, ended.job())
        self._announce()

    def _has_more(self) -> bool:
        """Whether a burst must stay: until each job that it could take over has shown a sign of life."""
        leases = self._rounds.rescue(self.me)
        self._leases = leases | (self._leases or {})
        is_in_doubt = any(lease in (None, self._leases[id]) for id, lease in leases.items())
        if is_in_doubt or time.monotonic() < self._calm_at:
            return True
        return self._refuse(at_once=True) or bool(self._claims.heads(self.me))

    def _leave(self) -> None:
        """If Redis is away, the lease does the same a little later."""
        with contextlib.suppress(DatabaseError), self._queue.board.errors("written"):
            if self._held and self._ending:
                self._finish(self._held, *self._ending)
            elif held := self._held:
                back = put_back(held, is_attempt=False)
                if self._claims.update(held, None if held.state.origin == "miss" else back):
                    self._terms.tell(self.me, back.job())
            self._claims.leave(self.me)
