"""A tuning job as RQ stores it: reading one back as plain data, and moving it from status to status.

Whoever can write to Redis can write a job, and RQ imports and calls the function and callbacks that a job
names. `RqJob` reads only an order, a status, times and counts, so RQ never sees the rest.
"""

import re
import time
import zlib
from datetime import UTC, datetime
from typing import Any, Literal, Self

import rq
import rq.job
from pydantic import BaseModel, ConfigDict, ValidationError
from redis import Redis
from redis.client import Pipeline
from rq.exceptions import DeserializationError
from rq.executions import Execution
from rq.job import JobStatus
from rq.job_lifecycle import record_job_failure
from rq.registry import CanceledJobRegistry, FailedJobRegistry, FinishedJobRegistry, StartedJobRegistry
from rq.serializers import JSONSerializer

from veritune.storage.records import Scope
from veritune.tuner.service.queue.models import Job, JobProgress, Lane, Order, Outcome, Status, first_fault

ATTEMPTS = 3
KEPT_S = 7 * 24 * 3600  # How long a job is kept after it has ended.
# An RQ queue to which nothing is submitted. Every worker is registered on it, because `rq info` finds workers
# through their queues. Its registries hold what is in no lane: foreign jobs, and older releases' jobs.
COMMON_QUEUE = "veritune"

# RQ wants a function's name. No module has this one, so a plain `rq worker` cannot run our jobs.
_FUNCTION = "veritune_worker.tune"
_STATUSES: dict[str, Status] = {
    JobStatus.QUEUED: "queued",
    JobStatus.STARTED: "running",
    JobStatus.FINISHED: "done",
    JobStatus.FAILED: "failed",
    JobStatus.CANCELED: "cancelled",
}
_REGISTRIES = {
    "running": StartedJobRegistry,
    "done": FinishedJobRegistry,
    "failed": FailedJobRegistry,
    "cancelled": CanceledJobRegistry,
}
_TEXT_FIELDS = ("status", "worker_name", "retries_left", "created_at", "started_at", "ended_at")
_CALLBACK_FIELDS = (b"success_callback_name", b"failure_callback_name", b"stopped_callback_name", b"webhooks")
_MOST_DATA_BYTES = 1 << 20
# The first release had no `is_declared_otherwise`, but a note that began so. This is a stored format.
_OLD_DECLARED_OTHERWISE = "The worker's copy has another space, default or check"


class JobMeta(BaseModel):
    """What RQ has no field for. It is stored as the job's `meta`.

    The result and the error are also in RQ's stream of results, but a listing reads only the job's hash.
    """

    model_config = ConfigDict(frozen=True)

    origin: Literal["submitted", "miss"] = "submitted"
    execution: str | None = None  # The id of RQ's execution, while the job runs.
    process: str = ""  # The worker's process, as `this_process` names it.
    progress: JobProgress | None = None
    result: Outcome | None = None
    error: str | None = None
    scope: Scope | None = None  # The scope and the shape of the winner's entry.
    tuned: dict[str, Any] = {}
    is_declared_otherwise: bool = False  # Its worker had another space or check than its submitter.


class _OldMeta(BaseModel):
    """What the first release kept in a job's `meta` and not in RQ's fields. Only it wrote `attempts`."""

    attempts: int | None = None
    created: str | None = None
    started: str | None = None
    ended: str | None = None


class RqJob(rq.job.Job):
    """RQ's job class for our queues. Its only work is an order, which a worker gives to its executor.

    A foreign job is one that is pickled, malformed or another program's. It has a `fault` and no order.
    The methods that change a job only add commands to a transaction of `RedisQueue.change`.
    """

    func = None  # RQ's own would import `func_name`.

    def __init__(self, id: str | None = None, connection: Redis | None = None, serializer: Any = None):
        super().__init__(id, connection, JSONSerializer)  # Never pickle, which is RQ's default.
        self.order: Order | None = None
        self.fault: str | None = None
        self.details = JobMeta()

    @classmethod
    def of(cls, order: Order, id: str, connection: Redis, created: datetime) -> Self:
        """A new job, which is not stored yet."""
        job = cls(id, connection)
        job.func_name, job.args, job.created_at = _FUNCTION, [order.to_json()], created
        job._status = JobStatus.QUEUED
        job._set_order(order)
        return job

    @property
    def status(self) -> Status:
        return _STATUSES.get(self._status, "queued")

    @property
    def attempts(self) -> int:
        """How often it was started, without the times that a stopping worker put it back."""
        return ATTEMPTS - 1 - (self.retries_left or 0) + (self.started_at is not None)

    @property
    def queue(self) -> rq.Queue:
        return rq_queue(self.origin, self.connection)

    @property
    def execution(self) -> Execution | None:
        if self.details.execution is None:
            return None
        return Execution(self.details.execution, self.id, self.connection, self.worker_name or "")

    def is_listed_as(self, entry: bytes) -> bool:
        """Whether an entry in a registry of running jobs is its own. The first release wrote only the id."""
        own = self.execution.composite_key if self.execution else self.id
        return self.order is not None and self.status == "running" and entry == own.encode(errors="replace")

    def public(self, note: str | None = None) -> Job:
        """The job as users see it."""
        if self.order is None:
            return Job(kernel="?", shape={}, id=self.id, status="failed", error=self.fault)
        fields = dict(self.order) | {name: value for name, value in self.details if name in Job.model_fields}
        if self.status == "failed" and self.details.error is None:  # `rq info` has found it abandoned.
            fields["error"] = self._out_of_attempts(f"its worker {self.worker_name} died")
        times = {"created": self.created_at, "started": self.started_at, "ended": self.ended_at}
        fields |= {name: at and at.isoformat(timespec="microseconds") for name, at in times.items()}
        fields |= {"id": self.id, "status": self.status, "worker": self.worker_name}
        return Job.model_construct(None, **fields, attempts=self.attempts, note=note)

    def update(self, **details: Any) -> None:
        """Changes its `meta`, in this process only."""
        self.details = self.details.model_copy(update=details)

    # Moving from status to status.

    def put_back(self, transaction: Pipeline) -> None:
        """Puts it at the front of its lane. If it was running, this does not use an attempt."""
        self._withdraw(transaction)
        self._forget_worker()
        self.queue.enqueue_job(self, transaction, at_front=True)

    def start(self, transaction: Pipeline, worker: str, process: str, ttl: int) -> None:
        self._withdraw(transaction)
        started_at = self.started_at  # It has one if it is being written again after Redis lost it.
        self.prepare_for_execution(worker, transaction)
        self.started_at = started_at or self.started_at
        self.update(execution=Execution.create(self, ttl, transaction, worker).id, process=process)
        self.save_in_lane(transaction)

    def finish(self, transaction: Pipeline, result: Outcome, scope: Scope, shape: dict[str, Any]) -> None:
        self._withdraw(transaction)
        self.update(result=result, scope=scope, tuned=shape)
        self._result = result.to_json()
        self._handle_success(KEPT_S, transaction, self.worker_name or "")
        self._keep_for_a_week(transaction)

    def fail(self, transaction: Pipeline, error: str) -> None:
        self._withdraw(transaction)
        self.update(error=error)
        record_job_failure(self, error, transaction)
        self._keep_for_a_week(transaction)

    def retry_or_fail(self, transaction: Pipeline, cause: str) -> None:
        """For a job whose process has died. Its attempts are limited because it may be what kills them."""
        if not self.should_retry:
            self.fail(transaction, self._out_of_attempts(cause))
            return
        self._withdraw(transaction)
        self._forget_worker()
        self.retry(self.queue, transaction)
        self.save_in_lane(transaction)

    def cancel_and_keep(self, transaction: Pipeline) -> None:
        self._withdraw(transaction)
        self.cancel(transaction)
        self._keep_for_a_week(transaction)

    def reject(self, transaction: Pipeline) -> None:
        """Fails a foreign job. Only its fault is kept, so that RQ's tools cannot run it either."""
        self.erase(transaction)
        self._status = JobStatus.FAILED
        transaction.hset(self.key, mapping={"refused": self.fault or "", "status": self._status})
        transaction.expire(self.key, KEPT_S)
        transaction.zadd(registry_key("failed", COMMON_QUEUE), {self.id: time.time() + KEPT_S})

    def erase(self, transaction: Pipeline) -> None:
        """Removes it. RQ's `delete` would take several round trips, and raises for a foreign job."""
        self._withdraw(transaction)
        transaction.delete(self.key)

    def _withdraw(self, transaction: Pipeline) -> None:
        """Takes it out of the queue or the registry that it is in."""
        if self.status == "queued":
            self.queue.remove(self.id, transaction)
        elif self.status == "running" and (execution := self.execution):
            execution.delete(self, transaction)
        else:
            for name in {self.origin, COMMON_QUEUE}:
                transaction.zrem(registry_key(self.status, name), self.id)

    def save_in_lane(self, transaction: Pipeline) -> None:
        """Saves it and registers its lane, by which listings find it. RQ does that only on submitting."""
        self.save(transaction, include_result=False)
        transaction.sadd(rq.Queue.redis_queues_keys, self.queue.key)

    def _forget_worker(self) -> None:
        self.worker_name = self.started_at = None
        self.update(execution=None, process="", progress=None, error=None)

    def _keep_for_a_week(self, transaction: Pipeline) -> None:
        self.ended_at = datetime.now(UTC)
        self.save_in_lane(transaction)
        self.cleanup(KEPT_S, transaction)
        # RQ's own score is in whole seconds, too coarse to list jobs in the order in which they ended.
        transaction.zadd(registry_key(self.status, self.origin), {self.id: time.time() + KEPT_S})

    def _out_of_attempts(self, cause: str) -> str:
        return (
            f"It was started {self.attempts} times and never ended. The last time, {cause}. "
            "Its trials are stored: submit it again to resume."
        )

    # Writing and reading its hash.

    def to_dict(self, include_meta: bool = True, include_result: bool = True) -> dict[str, Any]:
        self.meta = self.details.model_dump(mode="json")
        return super().to_dict(include_meta, include_result)

    def restore(self, raw_data: dict[bytes, bytes] | None) -> None:
        """Reads the answer to HGETALL, or None for a key of another type.

        RQ's own would also read callbacks, dependencies, repeats and rate limits, and raise at a bad field.
        """
        self.origin = COMMON_QUEUE
        if raw_data and b"refused" in raw_data:
            self._status = JobStatus.FAILED
            self.fault = raw_data[b"refused"][:1000].decode(errors="replace")
            return
        try:
            self._read(raw_data)
        except (ValueError, OverflowError) as error:
            cause = first_fault(error) if isinstance(error, ValidationError) else str(error)[:300]
            self.details = JobMeta()
            self.fault = (
                f"This is not a job that this veritune can read: {cause}. Nothing in it was run. "
                "Queue work with `veritune submit`."
            )

    def _read(self, fields: dict[bytes, bytes] | None) -> None:
        if fields is None:
            raise ValueError("its key is not a hash")
        if any(map(fields.get, _CALLBACK_FIELDS)):
            raise ValueError("it names a callback")
        order = self._read_order(fields.get(b"data", b""))
        text = {name: fields.get(name.encode(), b"").decode(errors="replace") for name in _TEXT_FIELDS}
        if text["status"] not in _STATUSES:
            raise ValueError("it has a status that veritune never gives")
        meta = fields.get(b"meta") or b"{}"
        self.details, old = JobMeta.model_validate_json(meta), _OldMeta.model_validate_json(meta)
        self._status, self.worker_name = JobStatus(text["status"]), text["worker_name"] or None
        self.created_at = _time(old.created or text["created_at"]) or self.created_at
        self.started_at = _time(old.started or text["started_at"])
        self.ended_at = _time(old.ended or text["ended_at"])
        if old.attempts is not None:
            self.retries_left = ATTEMPTS - 1 - old.attempts + (self.started_at is not None)
            notes = self.details.result.notes if self.details.result else []
            self.update(is_declared_otherwise=any(note.startswith(_OLD_DECLARED_OTHERWISE) for note in notes))
        elif text["retries_left"]:
            self.retries_left = int(text["retries_left"])
        if self.status == "queued":  # RQ's tools leave the last worker in a job that they queue again.
            self._forget_worker()
        self._set_order(order)

    def _read_order(self, data: bytes) -> Order:
        try:
            self.data = zlib.decompressobj().decompress(data, _MOST_DATA_BYTES)
        except zlib.error:
            self.data = data[:_MOST_DATA_BYTES]
        try:
            name, instance, args, kwargs = self.func_name, self.instance, self.args, self.kwargs
        except DeserializationError:
            is_pickled = self.data[:1] == b"\x80"
            raise ValueError("it is pickled" if is_pickled else "its data is not RQ's JSON") from None
        if name != _FUNCTION:
            raise ValueError(f"it asks for the function {ascii(name)[:100]}")
        if instance is not None or kwargs or not isinstance(args, list) or len(args) != 1:
            raise ValueError("its arguments are not one order")
        return Order.model_validate(args[0])

    def _set_order(self, order: Order) -> None:
        """Also sets RQ's options, which are the same for every job whatever its hash says."""
        self.order, self.origin, self.description = order, Lane.of(order).name, order.title
        self.timeout, self.result_ttl, self.failure_ttl = -1, KEPT_S, KEPT_S
        retries = ATTEMPTS - 1
        self.retries_left = retries if self.retries_left is None else max(0, min(self.retries_left, retries))
        self.enqueue_at_front_on_retry = True


def rq_queue(name: str, connection: Redis) -> rq.Queue:
    return rq.Queue(name, connection, job_class=RqJob, serializer=JSONSerializer)


def registry_key(status: Status, queue_name: str) -> str:
    """The sorted set in which RQ lists a queue's running, done, failed or cancelled jobs."""
    return _REGISTRIES[status].key_template.format(queue_name)


def job_id(entry: bytes) -> str:
    """The id in an entry of a queue or a registry, where a running job is ID:EXECUTION.

    If RQ would not accept it as an id, this gives one that no job has.
    """
    text = entry.partition(b":")[0].decode(errors="replace")
    return text if re.fullmatch(r"[\w-]{1,200}", text, re.ASCII) else "-"


def _time(text: str) -> datetime | None:
    return datetime.fromisoformat(text).astimezone(UTC) if text else None
