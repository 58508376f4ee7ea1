"""An RQ worker's dealings with Redis: its heartbeat, and taking, keeping and ending one job at a time.

RQ's own steps assume that a worker keeps its job until it dies, and that Redis forgets nothing. They would
let a worker that was only paused write over its successor, or over a cancellation. So each step here runs
RQ's commands in a transaction that first checks whose job it is.
"""

import contextlib
import copy
import math
import os
from collections.abc import Callable, Mapping
from datetime import UTC, datetime

import redis
import rq
from redis.client import Pipeline
from rq import worker_registration
from rq.serializers import JSONSerializer
from rq.worker import BaseWorker, WorkerStatus

from veritune.storage.records import now
from veritune.tuner.service.queue.models import ACTIVE, Order, Worker
from veritune.tuner.service.queue.redis_queue import RedisQueue, this_process
from veritune.tuner.service.queue.routing import Lane
from veritune.tuner.service.queue.rq_job import COMMON_QUEUE, RqJob, job_id, rq_queue

_MOST_FAILURES_IN_A_BUCKET = 3


class RqWorker(BaseWorker):
    """A worker as Redis sees it. `info` is what it says of itself, and `job` is the job that it has.

    `DeviceWorker` adds the loop and the process that tunes.
    """

    connection_timeout = 0  # It never blocks in Redis, so RQ need not lengthen the connection's timeout.

    def __init__(self, queue: RedisQueue, info: Worker, lease_s: float) -> None:
        super().__init__(
            COMMON_QUEUE,
            info.name,
            connection=queue.connection,
            worker_ttl=math.ceil(lease_s),
            job_monitoring_interval=math.ceil(lease_s),
            job_class=RqJob,
            serializer=JSONSerializer,
            prepare_for_work=False,  # That would send CLIENT SETNAME, which the documented ACL denies.
        )
        self.redis_queue, self.info, self._process = queue, info, this_process()
        self.hostname, self.pid, self.birth_date = info.host, os.getpid(), datetime.now(UTC)
        self.job: RqJob | None = None

    def announce(self) -> None:
        """Registers it with RQ for another lease. RQ registers a worker once, but Redis may lose that."""
        is_starting = self.info.state == "starting"
        state = "starting" if is_starting else "busy" if self.job else "idle"
        news = {"state": state, "job": self.job and self.job.id, "heartbeat": now()}
        self.info = self.info.model_copy(update=news)
        lanes = [each for each in self.redis_queue.rq_queues() if self._suits(each)]
        self.queues = [rq_queue(COMMON_QUEUE, self.connection), *lanes]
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

    # Taking a job.

    def take(self) -> RqJob | None:
        """Starts the oldest job that it can run, and rejects the foreign jobs on its way.

        RQ's `dequeue_any` prefers the first queue, and loses a job if the worker dies just after popping it.
        """
        while heads := self.heads():
            found = self.redis_queue.read([job_id(raw) or "-" for _, raw in heads])
            created = [job.created_at.timestamp() if job and job.order else 0 for job in found]
            _, (queue, raw) = min(zip(created, heads, strict=True))
            if job := self._take(queue, raw):
                self.job = job
                return job
        return None

    def heads(self) -> list[tuple[rq.Queue, bytes]]:
        """The first id in each lane that suits it, and in each queue that is no lane and must be cleared."""
        queues = [q for q in self.redis_queue.rq_queues() if Lane.named(q.name) is None or self._suits(q)]
        firsts = self.redis_queue.connection.each("lindex", [queue.key for queue in queues], 0)
        return [(queue, first) for queue, first in zip(queues, firsts, strict=True) if first is not None]

    def take_miss(self, bucket: Mapping[str, Order]) -> RqJob | None:
        """Starts a job for one of a bucket's missed shapes, which are given by the ids of their jobs.

        It leaves a bucket that another worker has, that was cancelled, or in which too many shapes failed.
        """

        def start_one(transaction: Pipeline, found: list[RqJob | None]) -> RqJob | None:
            statuses = [job.status for job in found if job]
            if {*ACTIVE, "cancelled"} & {*statuses} or statuses.count("failed") >= _MOST_FAILURES_IN_A_BUCKET:
                return None
            for (id, order), old in zip(bucket.items(), found, strict=True):
                if old and (old.status != "done" or self.redis_queue.is_still_served(old, [self.info])):
                    continue
                if old:
                    old.erase(transaction)
                job = RqJob.of(order, id, self.connection, datetime.now(UTC))
                job.update(origin="miss")
                self._start(job, transaction)
                return job
            return None

        self.job = self.redis_queue.change(list(bucket), start_one)
        return self.job

    def _take(self, queue: rq.Queue, raw: bytes) -> RqJob | None:
        def start_if_suited(transaction: Pipeline, found: list[RqJob | None]) -> RqJob | None:
            [job] = found
            transaction.lrem(queue.key, 0, raw)  # type: ignore[arg-type]
            if job is None or (job.order and job.status != "queued"):
                return None
            if job.order is None:
                job.reject(transaction)
            elif self._suits(job.queue):
                self._start(job, transaction)
                return job
            else:
                job.enqueue(transaction, at_front=True)  # It was in the wrong queue.
            return None

        return self.redis_queue.change([job_id(raw) or "-"], start_if_suited)

    def _suits(self, queue: rq.Queue) -> bool:
        lane = Lane.named(queue.name)
        return lane is not None and lane.suits(self.info)

    def _start(self, job: RqJob, transaction: Pipeline) -> None:
        job.start(transaction, self.name, self._process, self.get_heartbeat_ttl(job))

    # Keeping and ending it.

    def keep_job(self) -> bool:
        """Stores the job's progress and heartbeat. False if the job is no longer its own."""

        def save(job: RqJob, stored: RqJob | None, transaction: Pipeline) -> None:
            if stored and stored.execution == job.execution:
                job.save_in_lane(transaction)
                return
            if stored:
                stored.erase(transaction)
            self._start(job, transaction)  # Redis has lost the job, or that it was started.

        if (job := self._change_job(save)) is None:
            return False
        self.job = job
        assert job.execution is not None
        self.maintain_heartbeats(job, job.execution)
        return True

    def end_job(self, end: Callable[[RqJob, Pipeline], object]) -> RqJob | None:
        """Ends its job with one of RqJob's methods. Returns the job, or None if it was no longer its own."""

        def replace(job: RqJob, stored: RqJob | None, transaction: Pipeline) -> None:
            if stored:
                stored.erase(transaction)
            end(job, transaction)
            if job.status == "done":
                self.increment_successful_job_count(transaction)
            elif job.status == "failed":
                self.increment_failed_job_count(transaction)

        job = self._change_job(replace)
        self.job = None
        return job

    def _change_job(self, change: Callable[[RqJob, RqJob | None, Pipeline], None]) -> RqJob | None:
        held = self.job
        assert held is not None

        def change_if_own(transaction: Pipeline, found: list[RqJob | None]) -> RqJob | None:
            if not _is_still_held(held, found[0]):
                return None
            job = copy.copy(held)  # The transaction may fail, and be tried again.
            change(job, found[0], transaction)
            return job

        return self.redis_queue.change([held.id], change_if_own)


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
