"""An RQ worker's dealings with Redis: its heartbeat, its job, and its share of the queue's maintenance.

RQ's own steps assume that a worker keeps its job until it dies, and that Redis forgets nothing. They would
let a worker that was only paused write over its successor, or over a cancellation. So each step here runs
RQ's commands in a transaction that first checks whose job it is.
"""

import contextlib
import copy
import functools
import itertools
import logging
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import redis
import rq
from redis.client import Pipeline
from rq import worker_registration
from rq.serializers import JSONSerializer
from rq.worker import BaseWorker, WorkerStatus

from veritune.storage.records import now
from veritune.tuner.service.queue.models import ACTIVE, ENDED, Job, Lane, Order, Worker, obstacle
from veritune.tuner.service.queue.redis_queue import (
    JOBS_PER_TRANSACTION,
    RedisQueue,
    is_known_dead,
    this_process,
)
from veritune.tuner.service.queue.rq_job import COMMON_QUEUE, RqJob, job_id, registry_key

log = logging.getLogger("veritune")

_MOST_FAILURES_IN_A_BUCKET = 3
_LONGEST_START_S = 300

JobChange = Callable[[RqJob, Pipeline], object]  # Such as one of RqJob's methods.
Reporter = Callable[[Worker, Job | None], None]  # Gets None when a worker is ready, and then its jobs.


class RqWorker(BaseWorker):
    """A worker as Redis sees it. `info` is what it says of itself, and `job` is the job that it has.

    `DeviceWorker` adds the loop and the process that tunes.
    """

    last_cleaned_at: Any
    connection_timeout = 0  # It never blocks in Redis, so RQ need not lengthen the connection's timeout.

    def __init__(self, queue: RedisQueue, info: Worker, lease_s: float, report: Reporter) -> None:
        super().__init__(
            COMMON_QUEUE,
            info.name,
            connection=queue.connection,
            worker_ttl=math.ceil(lease_s),
            job_monitoring_interval=math.ceil(lease_s),
            maintenance_interval=60,
            job_class=RqJob,
            serializer=JSONSerializer,
            prepare_for_work=False,  # That would send CLIENT SETNAME, which the documented ACL denies.
        )
        self._queue, self.info, self.lease_s, self._reporter = queue, info, lease_s, report
        self.hostname, self.pid, self.birth_date = info.host, os.getpid(), datetime.now(UTC)
        self._process = this_process()
        self.job: RqJob | None = None
        # After a restart of Redis every worker looks dead for a moment, so it acts only after a pause.
        self._silent_since: dict[str, float] = {}  # By job.
        self._unserved_since: dict[str, float] = {}  # By lane.

    def announce(self) -> None:
        """Registers it with RQ for another lease. RQ registers a worker once, but Redis may lose that."""
        is_starting = self.info.state == "starting"
        state = "starting" if is_starting else "busy" if self.job else "idle"
        news = {"state": state, "job": self.job and self.job.id, "heartbeat": now()}
        self.info = self.info.model_copy(update=news)
        self.queues[1:] = filter(self._suits, self._queue.rq_queues())  # The common queue stays first.
        with self.connection.pipeline() as pipeline:
            self.heartbeat(pipeline=pipeline)
            ours = {"worker": self.info.model_dump_json(), "process": self._process}
            pipeline.hset(self.key, mapping=self.serialize() | ours)
            self.set_state(WorkerStatus.STARTED if is_starting else state, pipeline)
            worker_registration.register(self, pipeline)
            pipeline.sadd(rq.Queue.redis_queues_keys, self.queues[0].key)
            pipeline.execute()

    def heartbeat(self, timeout: int | None = None, pipeline: Pipeline | None = None) -> None:
        """Makes its hash last for one lease, where RQ would add a minute."""
        with contextlib.suppress(redis.RedisError):  # RQ's loop calls this, and would end at an outage.
            super().heartbeat(self.worker_ttl, pipeline)

    def _report(self, job: RqJob | None, note: str | None = None) -> None:
        self._reporter(self.info, job.public(note) if job else None)

    # Taking a job.

    def take(self) -> RqJob | None:
        """Starts the oldest job that it can run.

        RQ's `dequeue_any` prefers the first queue, and loses a job if the worker dies just after popping it.
        """
        while heads := self.heads():
            found = self._queue.read([job_id(entry) for _, entry in heads])
            created = [job.created_at.timestamp() if job and job.order else 0 for job in found]
            _, (queue, entry) = min(zip(created, heads, strict=True))
            for job in self._pop(queue, [entry], self._start):
                if job.status == "running":
                    self.job = job
                    return job
        return None

    def heads(self) -> list[tuple[rq.Queue, bytes]]:
        """The first id in each lane that suits it, and in each queue that is no lane and must be cleared."""
        queues = [q for q in self._queue.rq_queues() if Lane.named(q.name) is None or self._suits(q)]
        firsts = self._queue.each("lindex", [queue.key for queue in queues], 0)
        return [(queue, first) for queue, first in zip(queues, firsts, strict=True) if first is not None]

    def take_miss(self, bucket: Mapping[str, Order]) -> RqJob | None:
        """Starts a job for one of a bucket's missed shapes, which are given by the ids of their jobs.

        It leaves a bucket that another worker has, that was cancelled, or in which too many shapes failed.
        """

        def start_one(transaction: Pipeline, *found: RqJob | None) -> RqJob | None:
            statuses = [job.status for job in found if job]
            if {*ACTIVE, "cancelled"} & {*statuses} or statuses.count("failed") >= _MOST_FAILURES_IN_A_BUCKET:
                return None
            for (id, order), old in zip(bucket.items(), found, strict=True):
                if old and (old.status != "done" or self._queue.is_still_served(old, [self.info])):
                    continue
                if old:
                    old.erase(transaction)
                job = RqJob.of(order, id, self.connection, datetime.now(UTC))
                job.update(origin="miss")
                self._start(job, transaction)
                return job
            return None

        self.job = self._queue.change(list(bucket), start_one)
        return self.job

    def _pop(self, queue: rq.Queue, entries: Sequence[bytes], change: JobChange) -> list[RqJob]:
        """Takes entries out of a queue, and changes and returns the jobs that were waiting there.

        A foreign job is rejected instead, and one that is in the wrong queue is moved to its lane.
        """

        def pop(transaction: Pipeline, *found: RqJob | None) -> list[RqJob]:
            for entry in entries:
                transaction.lrem(queue.key, 1, entry)  # type: ignore[arg-type]
            jobs = [job for job in found if job and (job.status == "queued" or job.order is None)]
            for job in jobs:
                if job.order is None:
                    job.reject(transaction)
                elif job.origin != queue.name:
                    job.put_back(transaction)
                else:
                    change(job, transaction)
            return jobs

        return self._queue.change([*map(job_id, entries)], pop)

    def _suits(self, queue: rq.Queue) -> bool:
        lane = Lane.named(queue.name)
        return lane is not None and lane.suits(self.info)

    def _start(self, job: RqJob, transaction: Pipeline) -> None:
        job.start(transaction, self.name, self._process, self.get_heartbeat_ttl(job))

    # Keeping and ending it.

    def keep_job(self) -> bool:
        """Stores the job's progress and heartbeat. False if the job is no longer its own."""
        if (job := self._change_job(RqJob.save_in_lane)) and job.execution:
            self.job = job
            self.maintain_heartbeats(job, job.execution)
        return job is not None

    def end_job(self, end: JobChange) -> RqJob | None:
        """Ends its job, and returns it. None if the job was no longer its own."""
        job = self._change_job(end)
        self.job = None
        return job

    def _change_job(self, change: JobChange) -> RqJob | None:
        def change_if_own(transaction: Pipeline, stored: RqJob | None) -> RqJob | None:
            job = copy.copy(self.job)  # The transaction may fail, and be tried again.
            if job is None or not _is_still_held(job, stored):
                return None
            if stored is None or stored.execution != job.execution:  # Redis has lost the job, or its start.
                (stored or job).erase(transaction)
                self._start(job, transaction)
            change(job, transaction)
            if job.status == "done":
                self.increment_successful_job_count(transaction)
            elif job.status == "failed":
                self.increment_failed_job_count(transaction)
            return job

        return self.job and self._queue.change([self.job.id], change_if_own)

    # Maintenance, which every worker does for the whole queue.

    def recover_abandoned(self) -> dict[str, bytes | None]:
        """Retries the jobs of dead workers. Returns the heartbeats of the other running jobs that suit it.

        RQ's `StartedJobRegistry.cleanup` cannot do this: it compares one machine's clock with another's, it
        takes every job from its worker after a long outage, and its lock outlives a killed worker by minutes.
        """
        running = [job for job in self._running() if (job.id, job.worker_name) != (self.info.job, self.name)]
        now, beats = time.monotonic(), dict(zip(running, self._queue.heartbeats(running), strict=True))
        self._silent_since = {job.id: self._silent_since.get(job.id, now) for job in beats if not beats[job]}
        others = {}
        for job, beat in beats.items():
            is_expired = now - self._silent_since.get(job.id, math.inf) > self.lease_s / 5
            if is_expired or job.worker_name == self.name or is_known_dead(job.details.process):
                self._recover(job)
            elif self._suits(job.queue):
                others[job.id] = beat
        return others

    def fail_unrunnable(self, *, at_once: bool = False) -> bool:
        """Fails the jobs for its device whose kernel no live worker has. True if there were any such jobs.

        Unless `at_once`, they first wait for one lease, in case their worker is only restarting.
        """
        lanes = {queue: lane for queue in self._queue.rq_queues() if (lane := Lane.named(queue.name))}
        near = [queue for queue, lane in lanes.items() if lane.is_on(self.info) and not lane.suits(self.info)]
        firsts = self._queue.each("lrange", [queue.key for queue in near], 0, JOBS_PER_TRANSACTION - 1)
        waiting = {queue: entries for queue, entries in zip(near, firsts, strict=True) if entries}
        workers = [self.info, *self._queue.live_workers()] if waiting else []
        unserved = [queue for queue in waiting if not any(map(lanes[queue].suits, workers))]
        now = time.monotonic()
        self._unserved_since = {queue.name: self._unserved_since.get(queue.name, now) for queue in unserved}

        def fail(job: RqJob, transaction: Pipeline) -> None:
            job.fail(transaction, str(job.order and obstacle(job.order, workers)))

        for queue in unserved:
            is_due = at_once or now - self._unserved_since[queue.name] > self.lease_s
            if is_due and not any(map(_may_yet_start, workers)):
                for job in self._pop(queue, waiting[queue], fail):
                    if job.status == "failed":
                        self._report(job)
        return bool(unserved)

    def clean_registries(self) -> None:
        """Forgets dead workers, expired jobs and unused lanes. RQ's own keeps lanes and cancelled jobs."""
        self.last_cleaned_at = datetime.now(UTC)
        common, queues = self.queues[0], self._queue.rq_queues()
        worker_registration.clean_worker_registry(common)
        ended = [registry_key(status, queue.name) for queue in queues for status in ENDED]
        self._queue.each("zremrangebyscore", ended, 0, time.time())
        owners = {queue.key: queue for queue in queues}
        owners |= {registry_key(status, q.name): q for q in queues for status in ("running", *ENDED)}
        with contextlib.suppress(redis.WatchError), self.connection.pipeline() as transaction:
            transaction.watch(*owners)
            used = set(itertools.compress(owners.values(), self._queue.each("exists", owners)))
            transaction.multi()
            for lane in set(queues) - used - {common}:
                transaction.srem(rq.Queue.redis_queues_keys, lane.key)
                transaction.delete(worker_registration.WORKERS_BY_QUEUE_KEY % lane.name)
            transaction.execute()

    def _running(self) -> list[RqJob]:
        """The jobs in RQ's registries of running jobs. It removes the entries that are no running job's."""
        keys = [registry_key("running", queue.name) for queue in self._queue.rq_queues()]
        lists = self._queue.each("zrange", keys, 0, -1)
        entries = [(key, entry) for key, raws in zip(keys, lists, strict=True) for entry in raws or ()]
        found, running = self._queue.read([job_id(entry) for _, entry in entries]), []
        for (key, entry), job in zip(entries, found, strict=True):
            if job and job.is_listed_as(entry):
                running.append(job)
            else:
                self._queue.change([job_id(entry)], functools.partial(_drop_stale_entry, key, entry))
        return running

    def _recover(self, seen: RqJob) -> None:
        def retry(transaction: Pipeline, job: RqJob | None) -> RqJob | None:
            if job is None or job.status != "running" or job.details != seen.details:
                return None
            if job.worker_name == self.name:  # Redis has lost how it ended, which is not the job's fault.
                job.put_back(transaction)
                return None
            if self._queue.heartbeats([job])[0] and not is_known_dead(job.details.process):
                return None  # Its worker has just come back.
            job.retry_or_fail(transaction, f"its worker {job.worker_name} died")
            return job

        if (job := self._queue.change([seen.id], retry)) and job.status == "failed":
            self._report(job)
        elif job:
            log.warning("The worker %s is gone, so %s goes back to the queue.", seen.worker_name, job.id)


def _is_still_held(held: RqJob, stored: RqJob | None) -> bool:
    """Whether a worker may write its job. It may even if Redis lost it, as long as no one else has it."""
    if stored is None:
        return True
    if stored.order is None:
        return False
    if stored.created_at != held.created_at:  # The same work was submitted at another time.
        return stored.status not in ACTIVE and stored.created_at < held.created_at
    return stored.status == "queued" or (
        stored.status == "running" and stored.worker_name == held.worker_name
    )


def _drop_stale_entry(key: str, entry: bytes, transaction: Pipeline, job: RqJob | None) -> None:
    if not (job and job.is_listed_as(entry)):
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
