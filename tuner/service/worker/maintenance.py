"""What every worker does for the whole queue: recovering abandoned jobs, and failing unrunnable ones."""

import contextlib
import functools
import logging
import math
import time
from datetime import datetime

import redis
import rq
from redis.client import Pipeline
from rq import worker_registration

from veritune.tuner.service.queue.models import ENDED, Worker
from veritune.tuner.service.queue.redis_queue import JOBS_PER_TRANSACTION, RedisQueue, is_known_dead
from veritune.tuner.service.queue.routing import Lane, obstacle
from veritune.tuner.service.queue.rq_job import COMMON_QUEUE, RqJob, job_id, registry_key, rq_queue

log = logging.getLogger("veritune")

_LONGEST_START_S = 300
_CLEAN_EVERY_S = 60


class Maintenance:
    """One worker's rounds of the queue. `failed` collects the jobs that it fails, for the worker to report.

    After a restart of Redis every worker looks dead for a moment. So it remembers since when a worker has
    been missing, and acts only after a pause.
    """

    def __init__(self, queue: RedisQueue, lease_s: float) -> None:
        self._queue, self._connection, self._lease_s = queue, queue.connection, lease_s
        self.failed: list[RqJob] = []
        self._clean_at = 0.0
        self.reset()

    def reset(self) -> None:
        """Starts the pauses again, as it must after an outage."""
        self._silent_since: dict[str, float] = {}  # By job.
        self._unserved_since: dict[str, float] = {}  # By lane.

    def recover_abandoned(self, me: Worker) -> dict[str, bytes | None]:
        """Retries the jobs of dead workers. Returns the heartbeats of the other running jobs that suit `me`.

        RQ's `StartedJobRegistry.cleanup` cannot do this: it compares one machine's clock with another's, it
        takes every job from its worker after a long outage, and its lock outlives a killed worker by minutes.
        """
        keys = [registry_key("running", queue.name) for queue in self._queue.rq_queues()]
        lists = self._connection.each("zrange", keys, 0, -1)
        entries = [(key, entry) for key, raws in zip(keys, lists, strict=True) for entry in raws or ()]
        found = self._queue.read([_job_in(entry) for _, entry in entries])
        running = []
        for (key, entry), job in zip(entries, found, strict=True):
            if not _is_running_as(job, entry):
                self._queue.change([_job_in(entry)], functools.partial(_drop_stale_entry, key, entry))
            elif job and (job.id, job.worker_name) != (me.job, me.name):
                running.append(job)

        now, beats = time.monotonic(), dict(zip(running, self._queue.heartbeats(running), strict=True))
        self._silent_since = {job.id: self._silent_since.get(job.id, now) for job in beats if not beats[job]}
        others = {}
        for job, beat in beats.items():
            is_expired = now - self._silent_since.get(job.id, math.inf) > self._lease_s / 5
            if is_expired or job.worker_name == me.name or is_known_dead(job.details.process):
                self._recover(job, me)
            elif job.order and Lane.of(job.order).suits(me):
                others[job.id] = beat
        return others

    def fail_unrunnable(self, me: Worker, *, at_once: bool = False) -> bool:
        """Fails the jobs for `me`'s device whose kernel no live worker has. True if there were any such jobs.

        Unless `at_once`, they first wait for one lease, in case their worker is only restarting.
        """
        lanes = {queue: lane for queue in self._queue.rq_queues() if (lane := Lane.named(queue.name))}
        near = [queue for queue, lane in lanes.items() if lane.is_on(me) and not lane.suits(me)]
        lengths = self._connection.each("llen", [queue.key for queue in near])
        waiting = [queue for queue, length in zip(near, lengths, strict=True) if length]
        workers = [me, *self._queue.live_workers()] if waiting else []
        unserved = [queue for queue in waiting if not any(map(lanes[queue].suits, workers))]
        now = time.monotonic()
        self._unserved_since = {queue.name: self._unserved_since.get(queue.name, now) for queue in unserved}
        if not any(map(_may_yet_start, workers)):
            for queue in unserved:
                if at_once or now - self._unserved_since[queue.name] > self._lease_s:
                    self._fail_first_jobs(queue, workers)
        return bool(unserved)

    def clean_registries_if_due(self) -> None:
        """Forgets dead workers, expired jobs and unused lanes. RQ forgets no lane and no cancelled job."""
        if time.monotonic() < self._clean_at:
            return
        self._clean_at = time.monotonic() + _CLEAN_EVERY_S
        connection, queues = self._connection, self._queue.rq_queues()
        worker_registration.clean_worker_registry(rq_queue(COMMON_QUEUE, connection))
        ended = [registry_key(status, queue.name) for queue in queues for status in ENDED]
        connection.each("zremrangebyscore", ended, 0, time.time())
        keys = [key for queue in queues for key in _keys_of(queue)]
        with contextlib.suppress(redis.WatchError), connection.pipeline() as transaction:
            transaction.watch(*keys)
            exists = dict(zip(keys, connection.each("exists", keys), strict=True))
            transaction.multi()
            for queue in queues:
                if queue.name != COMMON_QUEUE and not any(exists[key] for key in _keys_of(queue)):
                    transaction.srem(rq.Queue.redis_queues_keys, queue.key)
                    transaction.delete(worker_registration.WORKERS_BY_QUEUE_KEY % queue.name)
            transaction.execute()

    def _recover(self, seen: RqJob, me: Worker) -> None:
        def retry(transaction: Pipeline, found: list[RqJob | None]) -> RqJob | None:
            [job] = found
            if job is None or job.status != "running" or job.details != seen.details:
                return None
            if job.worker_name == me.name:  # Redis has lost how it ended, which is not the job's fault.
                job.enqueue(transaction, at_front=True)
                return None
            if self._queue.heartbeats([job])[0] and not is_known_dead(job.details.process):
                return None  # Its worker has just come back.
            job.retry_or_fail(transaction, f"its worker {job.worker_name} died")
            return job

        if (job := self._queue.change([seen.id], retry)) and job.status == "failed":
            self.failed.append(job)
        elif job:
            log.warning("The worker %s is gone, so %s goes back to the queue.", seen.worker_name, job.id)

    def _fail_first_jobs(self, queue: rq.Queue, workers: list[Worker]) -> None:
        [raws] = self._connection.each("lrange", [queue.key], 0, JOBS_PER_TRANSACTION - 1)

        def fail(transaction: Pipeline, found: list[RqJob | None]) -> list[RqJob]:
            for raw in raws:
                transaction.lrem(queue.key, 1, raw)
            jobs = [job for job in found if job and job.status == "queued"]
            for job in jobs:
                if job.order is None:
                    job.reject(transaction)
                elif job.origin == queue.name and (error := obstacle(job.order, workers)):
                    job.fail(transaction, error)
                else:
                    job.enqueue(transaction, at_front=True)  # It was in the wrong queue.
            return [job for job in jobs if job.status == "failed"]

        if raws:
            self.failed += self._queue.change([job_id(raw) or "-" for raw in raws], fail)


def _keys_of(queue: rq.Queue) -> list[str]:
    return [queue.key, *(registry_key(status, queue.name) for status in ("running", *ENDED))]


def _job_in(entry: bytes) -> str:
    """An entry of a registry of running jobs is ID:EXECUTION. The first release wrote only the id."""
    return job_id(entry.partition(b":")[0]) or "-"


def _is_running_as(job: RqJob | None, entry: bytes) -> bool:
    if job is None or job.status != "running" or job.order is None:
        return False
    return entry.decode(errors="replace") == (job.execution.composite_key if job.execution else job.id)


def _drop_stale_entry(key: str, entry: bytes, transaction: Pipeline, found: list[RqJob | None]) -> None:
    [job] = found
    if not _is_running_as(job, entry):
        transaction.zrem(key, entry)
        if job and job.order is None:
            job.reject(transaction)


def _may_yet_start(worker: Worker) -> bool:
    """A worker that hangs as it imports its kernels is not waited for. Both times are by its own clock."""
    try:
        began, last = (datetime.fromisoformat(text or "") for text in (worker.started, worker.heartbeat))
        return worker.state == "starting" and (last - began).total_seconds() < _LONGEST_START_S
    except (ValueError, TypeError):
        return worker.state == "starting"
