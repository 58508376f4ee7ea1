"""A job as RQ stores it, and reading one back as data. Nothing that it names is imported or called."""

import zlib
from dataclasses import dataclass, replace
from typing import Any, Literal

import rq.job
from pydantic import BaseModel, ConfigDict, ValidationError
from rq.job import JobStatus
from rq.serializers import JSONSerializer

from veritune.storage.records import Scope
from veritune.tuner.service.queue.models import Job, Order, Outcome, Progress, Status, first_fault

# RQ wants a function's name. No module has this one, so a plain `rq worker` cannot run our jobs either.
FUNCTION = "veritune_worker.tune"
RQ_STATUS: dict[Status, JobStatus] = {
    "queued": JobStatus.QUEUED,
    "running": JobStatus.STARTED,
    "done": JobStatus.FINISHED,
    "failed": JobStatus.FAILED,
    "cancelled": JobStatus.CANCELED,
}
_STATUS = {theirs.value.encode(): ours for ours, theirs in RQ_STATUS.items()}
_CALLBACKS = (b"success_callback_name", b"failure_callback_name", b"stopped_callback_name", b"webhooks")
_MOST_BYTES = 1 << 20


class State(BaseModel):
    """What changes about a job. It is the RQ job's `meta`."""

    model_config = ConfigDict(frozen=True)

    origin: Literal["submitted", "miss"] = "submitted"
    created: str = ""
    started: str | None = None
    ended: str | None = None
    worker: str | None = None
    process: str = ""
    claim: str | None = None  # New for each run. Only who has it may write to a running job.
    attempts: int = 0
    progress: Progress | None = None
    result: Outcome | None = None
    error: str | None = None
    scope: Scope | None = None  # With `tuned`, where the result's entry is.
    tuned: dict[str, Any] = {}


@dataclass(frozen=True)
class Stored:
    """`order` is None for what is no job of ours, and `fault` then says why."""

    id: str
    status: Status
    order: Order | None
    state: State
    fault: str | None = None

    def becoming(self, status: Status, **changes: Any) -> "Stored":
        return replace(self, status=status, state=self.state.model_copy(update=changes))

    def job(self, note: str | None = None) -> Job:
        fields = {name: value for name, value in self.state if name in Job.model_fields}
        if self.order is None:
            fields |= {"kernel": "?", "shape": {}, "error": self.fault, "status": "failed"}
        else:
            fields |= dict(self.order) | {"status": self.status}
        fields |= {"id": self.id, "note": note, "created": self.state.created or None}
        return Job.model_construct(None, **fields)


def decode(id: str, fields: object) -> Stored | None:
    """From the answer to HGETALL, whatever it is."""
    if not isinstance(fields, dict):
        return _foreign(id, "queued", "its key is not a hash")
    if not fields:
        return None
    if b"refused" in fields:
        return Stored(id, "failed", None, State(), fields[b"refused"][:1000].decode(errors="replace"))
    status = _STATUS.get(fields.get(b"status", b""))
    try:
        order = _order(fields)
        if status is None:
            raise ValueError("it has a status that veritune never gives")
        return Stored(id, status, order, State.model_validate_json(fields.get(b"meta") or b"{}"))
    except ValidationError as error:
        return _foreign(id, status or "queued", first_fault(error))
    except ValueError as error:
        return _foreign(id, status or "queued", str(error))


def _order(fields: dict[bytes, bytes]) -> Order:
    if any(map(fields.get, _CALLBACKS)):
        raise ValueError("it names a callback")
    data = fields.get(b"data", b"")
    try:
        data = zlib.decompressobj().decompress(data, _MOST_BYTES)
    except zlib.error:
        data = data[:_MOST_BYTES]
    job = rq.job.Job(connection=True, serializer=JSONSerializer)  # type: ignore[arg-type]
    job.data = data
    try:
        name, instance, args, kwargs = job.func_name, job.instance, job.args, job.kwargs  # Never job.func.
    except Exception:
        raise ValueError("it is pickled" if data[:1] == b"\x80" else "its data is not RQ's JSON") from None
    if name != FUNCTION:
        raise ValueError(f"it asks for the function {ascii(name)[:100]}")
    if instance is not None or kwargs or not isinstance(args, list) or len(args) != 1:
        raise ValueError("its arguments are not one order")
    return Order.model_validate(args[0])


def _foreign(id: str, status: Status, cause: str) -> Stored:
    fault = (
        f"This is not a job that this veritune can read: {cause}. Nothing in it was run. "
        "Queue work with `veritune submit`."
    )
    return Stored(id, status, None, State(), fault)
