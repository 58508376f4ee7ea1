"""`veritune worker`: an RQ worker for each device, which hands its jobs to an executor.

RQ forks a process for each job. Importing torch and Triton takes seconds, so here one executor process stays
from job to job, and the worker watches it as RQ watches its fork.
"""

import contextlib
import functools
import logging
import math
import os
import signal
import socket
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass, replace
from typing import Any

import rq
from redis.client import Pipeline
from rq.exceptions import StopRequested

from veritune.storage.errors import DatabaseError, VerituneError
from veritune.storage.records import now
from veritune.storage.retry import UNTIL_BACK, log_outage
from veritune.storage.wording import redact_text
from veritune.tuner.jobs import results
from veritune.tuner.service.queue.models import SET_ASIDE, JobProgress, Order, Outcome, Worker
from veritune.tuner.service.queue.redis_queue import RedisQueue
from veritune.tuner.service.queue.rq_job import RqJob
from veritune.tuner.service.worker.executor import (
    Executor,
    ExecutorExited,
    ExecutorReady,
    ExecutorSetup,
    FindMisses,
    FromExecutor,
    MissesFound,
    OrderEnded,
    TuneOrder,
)
from veritune.tuner.service.worker.rq_worker import Reporter, RqWorker
from veritune.tuner.service.worker.slots import Slot

log = logging.getLogger("veritune")

_POLL_S = 0.2
_FREE_GPU_AFTER_S = 30.0  # An idle executor that has started CUDA is replaced after this long.
_BURST_OUTAGE_S = 300.0
_FIND_MISSES_EVERY_S = 5.0
_SET_MISS_ASIDE_AFTER_S = 2.0  # Long enough for an idle worker to take the waiting job.
_MOST_CHARACTERS = 2000  # Of an error or a note.


@dataclass(frozen=True)
class WorkerOptions:
    """What the command line asks of its workers."""

    setup: ExecutorSetup
    burst: bool
    misses: Mapping[str, Any] | None  # The options to tune misses with, or None to leave them.
    lease_s: float
    report: Reporter


def run_workers(queue: RedisQueue, slots: Sequence[Slot], options: WorkerOptions) -> None:
    """Runs a worker for each device, each in a thread, until SIGTERM, Ctrl-C or the end of a burst.

    A device that cannot start stops them all. One that fails later leaves the others at work.
    """
    stop = threading.Event()
    workers = [DeviceWorker(queue, slot, options, stop) for slot in slots]

    def run(worker: DeviceWorker) -> None:
        try:
            worker.work(options.burst)
        except Exception as error:
            if worker.info.state == "starting":
                stop.set()
            elif len(workers) > 1:
                log.warning("The worker of %s has ended: %s", worker.info.slot, error)
            raise

    signals = (signal.SIGTERM, signal.SIGINT)
    handlers = [signal.signal(number, lambda *_: stop.set()) for number in signals]
    try:
        with ThreadPoolExecutor(len(workers), "veritune-worker") as threads:
            futures = [threads.submit(run, worker) for worker in workers]
            while wait(futures, timeout=0.1).not_done:
                pass  # The waits are short so that signals are handled.
    finally:
        for number, handler in zip(signals, handlers, strict=True):
            signal.signal(number, handler)
    for future in futures:
        future.result()


class DeviceWorker(RqWorker):
    """One device's worker. RQ's `work` is its loop, and calls the steps below."""

    def __init__(self, queue: RedisQueue, slot: Slot, options: WorkerOptions, stop: threading.Event) -> None:
        host = socket.gethostname()
        name = f"{host}-{os.getpid()}-{uuid.uuid4().hex[:4]}"  # Containers share names and pids.
        info = Worker(name=name, host=host, slot=slot.label, misses=options.misses is not None, started=now())
        super().__init__(queue, info, options.lease_s, options.report)
        self._error: Exception | None = None  # What ended its loop, for `teardown` to raise.
        self._slot, self._options, self._stop = slot, options, stop
        self._misses = _MissSchedule(options)
        self._ending: OrderEnded | ExecutorExited | None = None  # How its job ended, until Redis knows.
        self._first_heartbeats: dict[str, bytes | None] = {}  # Of other workers' jobs, for a burst.
        self._beat_at = self._stay_until = 0.0
        self._restart_at, self._has_lost_redis = math.inf, False
        # It also waits for what only an administrator mends, such as a full server: its job is not lost then.
        patience_s = _BURST_OUTAGE_S if options.burst else math.inf
        self._retry = replace(UNTIL_BACK, total_s=patience_s, waits_for=DatabaseError)

    # The steps of RQ's loop.

    def bootstrap(self, *_: object, **__: object) -> None:
        """RQ's own also subscribes to a channel for commands, which the documented ACL denies."""
        self._executor = Executor(self._slot, self._options.setup)

    def _install_signal_handlers(self) -> None:
        """`run_workers` does this, because only the main thread can."""

    def check_for_suspension(self, burst: bool) -> None:
        """RQ's own would end the worker while Redis restarts."""

    def run_maintenance_tasks(self) -> None:
        """`_beat` does this, also during a job."""

    def dequeue_job_and_maintain_ttl(self, *_: object, **__: object) -> tuple[RqJob, rq.Queue]:
        self._poll_until(self._has_taken_a_job)
        assert self.job is not None
        return self.job, self.job.queue

    def execute_job(self, job: rq.job.Job, queue: rq.Queue) -> None:
        assert self.job is not None and self.job.order is not None
        self._executor.ask(TuneOrder(self.job.order.kernel, self.job.order))
        self._report(self.job)
        self._misses.reset()  # The winner may serve some of them.
        self._first_heartbeats, self._beat_at = {}, 0.0
        self._poll_until(self._has_ended_its_job)

    def teardown(self) -> None:
        """Puts its job back without using an attempt. If Redis is away, another worker recovers the job."""
        self._executor.close()
        with contextlib.suppress(DatabaseError), self._queue.errors("written"):
            self._record_ending()
            if job := self.end_job(_put_back):
                self._report(job)
            self.register_death()
        if self._error:
            raise self._error

    # What it does while it waits.

    def _poll_until(self, is_done: Callable[[], bool]) -> None:
        """Alternates between `is_done`, which talks to Redis, and listening to the executor."""

        def ask() -> bool:
            if self._stop.is_set():
                raise StopRequested
            with self._queue.errors("written"):
                answer = is_done()
            if self._has_lost_redis:
                self._has_lost_redis = False
                log.warning("The database answers again.")
            return answer

        try:
            while not self._retry.call(ask, log_outage, self._listen_during_outage):
                self._handle(self._executor.receive(_POLL_S))
        except StopRequested:
            raise
        except Exception as error:  # RQ's loop would only log it.
            self._error = error
            raise StopRequested from None

    def _listen_during_outage(self, seconds: float) -> None:
        self._has_lost_redis = True
        self._silent_since, self._unserved_since = {}, {}  # Their pauses start again.
        self._handle(self._executor.receive(seconds))
        # A burst stays until the other workers have had time to write what Redis lost.
        self._beat_at, self._stay_until = 0.0, time.monotonic() + self.lease_s / 5

    def _has_taken_a_job(self) -> bool:
        self._beat()
        if not self._executor.is_free:
            return False
        if self.take():
            return True
        while self._misses.buckets:
            if self.take_miss(self._misses.buckets.popleft()):
                return True
        if request := self._misses.request_if_due():
            self._executor.ask(request)
        elif self._options.burst:
            if not self._may_get_more_jobs():
                raise StopRequested
        elif time.monotonic() > self._restart_at:
            self._restart_executor()
        return False

    def _has_ended_its_job(self) -> bool:
        self._record_ending()
        self._beat()
        return self.job is None

    def _beat(self) -> None:
        """Tells Redis that it is alive and looks after the queue, about once a second."""
        if time.monotonic() < self._beat_at:
            return
        if job := self.job:
            if not self.keep_job():
                self._drop(job, "It was cancelled, or another worker has taken it over.")
            elif job.details.origin == "miss" and self._misses.must_set_aside(bool(self.heads())):
                self.end_job(RqJob.erase)  # It is found again later, and its trials stay stored.
                self._drop(job, SET_ASIDE)
        self.announce()
        if self.info.state != "starting":
            self.recover_abandoned()
            self.fail_unrunnable()
            if self.should_run_maintenance_tasks:
                self.clean_registries()
        self._beat_at = time.monotonic() + min(1.0, self.lease_s / 5)

    def _may_get_more_jobs(self) -> bool:
        """A burst stays until it has seen a new heartbeat of each running job that it could take over."""
        heartbeats = self.recover_abandoned()
        self._first_heartbeats = heartbeats | self._first_heartbeats
        may_be_abandoned = any(beat in (None, self._first_heartbeats[id]) for id, beat in heartbeats.items())
        if may_be_abandoned or time.monotonic() < self._stay_until:
            return True
        return self.fail_unrunnable(at_once=True) or bool(self.heads())

    # Its executor.

    def _handle(self, message: FromExecutor | None) -> None:
        if isinstance(message, ExecutorReady):
            was_starting, kernels = self.info.state == "starting", sorted(message.codes)
            self.info = self.info.model_copy(update=asdict(message) | {"kernels": kernels, "state": "idle"})
            self._beat_at = 0.0
            if was_starting:
                self._report(None)
        elif isinstance(message, results.Progress) and self.job:
            best_us = message.best.time_us if message.best else None
            self.job.update(progress=JobProgress(**vars(message), best_us=best_us))
        elif isinstance(message, MissesFound):
            self._misses.add(message)
        elif isinstance(message, OrderEnded):
            self._restart_at = time.monotonic() + _FREE_GPU_AFTER_S if message.holds_gpu else math.inf
            self._ending = message if self.job else None
        elif isinstance(message, ExecutorExited):
            self._handle_exit(message)

    def _handle_exit(self, exited: ExecutorExited) -> None:
        if self._stop.wait(0.2):  # A service manager may signal every process at once, and this one last.
            return
        if not self._executor.has_started:
            raise exited.error or VerituneError(f"The worker's tuning process {exited.cause} as it started.")
        if self.job and not self._ending:
            log.warning("The process that tuned %s %s.", self.job.id, exited.cause)
            self._ending = exited
        self._restart_executor()

    def _restart_executor(self) -> None:
        self._executor.close()
        self._executor.start()
        self._restart_at = math.inf

    def _record_ending(self) -> None:
        if (ending := self._ending) is None:
            return
        if job := self.end_job(functools.partial(_end, ending)):
            self._report(job)
        if isinstance(ending, OrderEnded) and ending.result and ending.result.entry:
            self._queue.database.add([ending.result.entry])  # Redis may have just restarted without it.
        self._ending, self._beat_at = None, 0.0

    def _drop(self, job: RqJob, why: str) -> None:
        self._executor.abort()
        self._report(job, why)
        self.job = None


class _MissSchedule:
    """Decides when an idle worker looks for misses, and when it leaves one for a submitted job."""

    def __init__(self, options: WorkerOptions) -> None:
        self._options, self._asked_at = options, 0.0
        self.reset()

    def reset(self) -> None:
        self.buckets = deque[dict[str, Order]]()  # The misses that are left, the most frequent first.
        self._due_at, self._set_aside_at = 0.0, math.inf

    def request_if_due(self) -> FindMisses | None:
        if self._options.misses is None or time.monotonic() < self._due_at:
            return None
        self._asked_at = time.monotonic()
        return FindMisses(self._options.misses)

    def add(self, found: MissesFound) -> None:
        # Looking must not keep a large database busy for more than a twentieth of the time.
        pause = max(_FIND_MISSES_EVERY_S, 20 * (time.monotonic() - self._asked_at))
        self.buckets = deque(found.buckets)
        self._due_at = math.inf if self._options.burst else time.monotonic() + pause

    def must_set_aside(self, is_job_waiting: bool) -> bool:
        soon = time.monotonic() + _SET_MISS_ASIDE_AFTER_S
        self._set_aside_at = min(self._set_aside_at, soon) if is_job_waiting else math.inf
        return time.monotonic() > self._set_aside_at


def _end(ending: OrderEnded | ExecutorExited, job: RqJob, transaction: Pipeline) -> None:
    if isinstance(ending, ExecutorExited):
        job.retry_or_fail(transaction, f"the process that tuned it {ending.cause}")
    elif (result := ending.result) is None:
        job.fail(transaction, _storable(str(ending.error or "It was interrupted.")))
    elif result.winner is None or result.entry is None:
        job.fail(transaction, _storable(" ".join(result.notes)))
    else:
        outcome = Outcome(
            winner=dict(result.winner),
            time_us=result.time_us,
            default_us=result.default_us,
            trials=len(result.trials),
            entry=result.entry.id,
            device=result.device,
            notes=[_storable(note) for note in result.notes],
        )
        job.update(is_declared_otherwise=ending.is_declared_otherwise)
        job.finish(transaction, outcome, result.entry.scope, dict(result.shape))


def _put_back(job: RqJob, transaction: Pipeline) -> None:
    job.put_back(transaction)
    if job.details.origin == "miss":  # A miss does not stay queued: an idle worker finds it again.
        job.erase(transaction)


def _storable(text: str) -> str:
    """Without passwords, of limited length, and valid as UTF-8."""
    return redact_text(text)[:_MOST_CHARACTERS].encode(errors="replace").decode()
