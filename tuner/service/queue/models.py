"""Orders, jobs and workers as plain data, and which worker can run which job.

They are also HTTP bodies, so every size has a limit.
"""

from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self
from urllib.parse import quote, unquote

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    ValidationError,
    field_validator,
    model_validator,
)

from veritune.storage.errors import InputError
from veritune.storage.selection import model_name
from veritune.storage.values import canonical, digest, dtype_name, words
from veritune.storage.wording import listing
from veritune.tuner.declare.buckets import rule_in
from veritune.tuner.jobs.narrowing import Narrowing, parse_narrowing

Status = Literal["queued", "running", "done", "failed", "cancelled"]
ACTIVE: tuple[Status, ...] = ("running", "queued")
ENDED: tuple[Status, ...] = ("done", "failed", "cancelled")
STATUSES = (*ACTIVE, *ENDED)
ANY = "any"
SET_ASIDE = "This miss was set aside. An idle worker goes on with it later."

_Name = Annotated[str, Field(min_length=1, max_length=200)]
_Text = Annotated[str, Field(max_length=1000)]
_Size = bool | Annotated[int, Field(gt=-(2**64), lt=2**64)] | float | _Text | None
_Seconds = Annotated[float, Field(gt=0, le=1e9)]
_Values = dict[str, bool | int | float | str | None]
_CALL_BYTES = 20_000


class _QueueModel(BaseModel):
    """Frozen, strict and finite, because anyone may have written what is read from the queue."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, defer_build=True)

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


class Order(_QueueModel):
    """One workload, as it was submitted."""

    model_config = ConfigDict(extra="forbid")

    kernel: _Name = Field(description="The kernel's name. A worker looks it up, and never imports it.")
    code: Annotated[str, Field(pattern="^[0-9a-f]{1,64}$")] | None = Field(
        default=None, description="The kernel's fingerprint. Left out: whichever copy the worker has."
    )
    declared: _Name | None = Field(
        default=None, description="A digest of the kernel's space and checks: with others, it is other work."
    )
    shape: Annotated[dict[_Name, _Size], Field(max_length=64)]
    dtype: _Name = "float32"
    device: _Name = Field(
        default=ANY, description='A model such as "H200", "cuda" for any GPU, "cpu" or "any".'
    )
    trials: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    seconds: _Seconds | None = Field(
        default=None, description="A limit for this job, from when a worker starts it."
    )
    timeout: _Seconds | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    cache: Literal["cold", "warm"] = "cold"
    retune: bool = False
    exhaustive: bool = False
    buckets: _Text | None = Field(default=None, description="A bucket rule, as in VERITUNE_BUCKETS.")
    space: (
        Annotated[dict[_Name, Annotated[list[_Size], Field(max_length=1024)]], Field(max_length=64)] | None
    ) = Field(default=None, description="The only values to try for some parameters.")
    call: dict[str, Any] | None = Field(
        default=None, description="The sketch of real arguments, as a miss has it."
    )
    arguments: Annotated[dict[_Name, _Text], Field(max_length=256)] | None = Field(
        default=None,
        description="With `call`: what the scope must say of the arguments once they are rebuilt.",
    )

    @field_validator("dtype")
    @classmethod
    def _check_dtype(cls, dtype: str) -> str:
        return dtype_name(dtype)

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        word = model_name(device)
        if not word or "://" in word or not word.isprintable():
            raise ValueError('a device is a model such as "H200", "cuda", "cpu" or "any"')
        if word.partition(":")[0] in ("cuda", "gpu"):
            return "cuda"
        return word if word in ("cpu", ANY) else device.strip()

    @field_validator("buckets")
    @classmethod
    def _check_buckets(cls, text: str | None) -> str | None:
        if text is not None:
            rule_in(text, "it")
        return text

    @field_validator("space")
    @classmethod
    def _check_space(cls, space: Narrowing | None) -> Narrowing | None:
        return parse_narrowing(space)

    @model_validator(mode="after")
    def _check_budget_and_call(self) -> Self:
        if self.exhaustive and self.trials is not None:
            raise ValueError("exhaustive tries every config, so it cannot be given with trials")
        try:
            call = self.model_dump_json(include={"call"})  # Raises for what could not be written back.
            canonical(self.call)
        except (ValueError, TypeError, RecursionError):
            raise ValueError("its call is not plain JSON, or is nested too deeply") from None
        if len(call) > _CALL_BYTES:
            raise ValueError(f"a call has at most {_CALL_BYTES} bytes")
        return self

    @classmethod
    def of(cls, **fields: Any) -> Self:
        """An order from these fields. A bad one raises InputError, not pydantic's error."""
        try:
            return cls(**fields)
        except ValidationError as error:
            raise InputError(f"This cannot be queued: {first_fault(error)}.") from None

    def to_json(self) -> dict[str, Any]:
        """It leaves out an empty `space`, so that ids stay and an earlier veritune can read the order."""
        return self.model_dump(mode="json", exclude=None if self.space else {"space"})

    @property
    def order(self) -> "Order":
        """The order alone, without the fields that a Job adds."""
        return Order.model_construct(**{name: getattr(self, name) for name in Order.model_fields})

    @property
    def work_id(self) -> str:
        """The id of its job: the same work has the same one, whoever submits it."""
        return digest(canonical(self.order.to_json() | {"device": model_name(self.device)}))[:16]

    @property
    def title(self) -> str:
        return f"{self.kernel} {words(self.shape)}".strip()


class JobProgress(_QueueModel):
    """How far a running job has come, in trials."""

    model_config = ConfigDict(title="Progress")

    stage: str  # "search" or "finalists"
    done: int
    expected: int
    rejected: int
    best_us: float | None = None

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        """Names it Progress in the OpenAPI document. In Python, that name is `vt.Progress`."""
        return {**handler.resolve_ref_schema(handler(source)), "ref": "Progress"}


class Outcome(_QueueModel):
    """What a job found. `entry` is the stored entry's id, and `device` the model that it is for."""

    winner: _Values
    time_us: float | None = None
    default_us: float | None = None
    trials: int = 0
    entry: str | None = None
    device: str | None = None
    notes: list[str] = []


class Job(Order):
    """An order, and what has become of it. Times are ISO 8601, in UTC."""

    model_config = ConfigDict(extra="ignore")

    id: str
    status: Status
    origin: Literal["submitted", "miss"] = "submitted"
    created: str | None = None
    started: str | None = None
    ended: str | None = None
    worker: str | None = None
    attempts: int = 0
    progress: JobProgress | None = None
    result: Outcome | None = None
    error: str | None = None
    note: str | None = Field(default=None, description="Why it waits.")

    @property
    def is_over(self) -> bool:
        return self.status not in ACTIVE


class Worker(_QueueModel):
    """One device's worker. While it is starting, it knows neither its device nor its kernels."""

    name: str
    host: str
    slot: str | None = Field(default=None, description="Which of its host's devices it has, such as cuda:1.")
    device: str = ""
    arch: str = ""
    is_gpu: bool = False
    compiler: str = ""
    kernels: list[str] = []
    codes: dict[str, str] = Field(default={}, description="Each kernel's fingerprint.")
    needs_gpu: list[str] = Field(default=[], description="On a plain CPU, the kernels that need a GPU.")
    state: Literal["starting", "idle", "busy"] = "starting"
    job: str | None = None
    misses: bool = Field(default=False, description="Whether it tunes misses when it is idle.")
    started: str | None = None
    heartbeat: str | None = None


class Queue(Protocol):
    """A queue as its clients use it, from any thread. Every failure is a DatabaseError or an InputError."""

    def submit(self, orders: Sequence[Order]) -> list[Job]:
        """A job for each order. Work that is queued, running or done already gives that job."""

    def jobs(self, status: Collection[Status] | None = None, limit: int | None = None) -> list[Job]:
        """The running ones, then the queued, oldest first, then the rest, the last to end first."""

    def job(self, id: str) -> Job | None:
        """Finds a job by its id, or the start of it. Raises InputError if that fits several."""

    def cancel(self, id: str) -> Job:
        """Cancels a job, unless it has ended. Raises InputError if there is no such job."""

    def workers(self) -> list[Worker]:
        """The live workers, sorted by name."""


class Lane(NamedTuple):
    """What a job needs of a worker. Each lane is one RQ queue, so a job never waits behind another kind."""

    device: str
    kernel: str
    code: str  # The fingerprint. Empty if any copy of the kernel will do.

    @classmethod
    def of(cls, order: Order) -> "Lane":
        return cls(model_name(order.device), order.kernel, order.code or "")

    @classmethod
    def named(cls, name: str) -> "Lane | None":
        """The lane of an RQ queue, or None if that queue is not one of ours."""
        parts = name.split("/")
        return cls(*map(unquote, parts)) if len(parts) == 3 else None

    @property
    def name(self) -> str:
        return "/".join(quote(part, safe="") for part in self)

    def is_on(self, worker: Worker) -> bool:
        """Whether the worker has the device that these jobs ask for."""
        if worker.state == "starting" or (self.device == ANY and self.kernel in worker.needs_gpu):
            return False
        kind = "cuda" if worker.is_gpu else "cpu"
        return self.device in (ANY, kind, model_name(worker.device), worker.arch.lower())

    def suits(self, worker: Worker) -> bool:
        """Whether the worker has their device, their kernel and their fingerprint."""
        code = worker.codes.get(self.kernel)
        return self.is_on(worker) and code is not None and self.code in ("", code)


def obstacle(order: Order, workers: Sequence[Worker]) -> str | None:
    """Why none of these workers can run an order. None if one can."""
    lane = Lane.of(order)
    if any(map(lane.suits, workers)):
        return None
    if not (near := [worker for worker in workers if lane.is_on(worker)]):
        kinds = sorted({worker.device for worker in workers if worker.device})
        wanted = {ANY: "has a GPU" if kinds else "is running", "cuda": "has a GPU (cuda)"}.get(
            lane.device, f"has the device {order.device}"
        )
        if kinds:
            return f"No worker {wanted}. The workers have {listing(kinds)}."
        start = ". Start one with `veritune worker`, and --allow for a kernel of your own"
        return f"No worker {wanted}{' yet' if workers else start}."
    on = "" if lane.device == ANY else f" on {order.device}"
    if not (copies := sorted({worker.codes[lane.kernel] for worker in near if lane.kernel in worker.codes})):
        return (
            f'No worker{on} allows the kernel "{order.kernel}". '
            "Start one with --allow and the module or file that declares it."
        )
    return (
        f"{order.kernel} was submitted with the fingerprint {order.code}, and the worker's copy{on} has "
        f"{listing(copies)}. Give both the same code, and restart the worker."
    )


def first_fault(error: ValidationError) -> str:
    """The first of pydantic's complaints, as "field: cause"."""
    fault = error.errors()[0]
    cause = fault["msg"].removeprefix("Value error, ").rstrip(".")
    return ": ".join(filter(None, [".".join(map(str, fault["loc"][:2]))[:100], cause[:300]]))
