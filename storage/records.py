"""The immutable records that a database is a set of. docs/format.md specifies them."""

from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any, Final, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from veritune.storage.errors import DatabaseError
from veritune.storage.ranges import Grain
from veritune.storage.values import Status, Value, canonical, digest

FORMAT: Final = 1

Values = dict[str, Value]
Time = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Evidence = Literal["reference", "consensus", "imported"]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def newer_format(what: str, found: object) -> DatabaseError:
    return DatabaseError(
        f"{what} has format version {found}, and this veritune reads version {FORMAT}. Upgrade veritune."
    )


class _Model(BaseModel):
    # Schemas are built on first use: `veritune get` would otherwise pay for records that it never reads.
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)

    @cached_property
    def body(self) -> bytes:
        return canonical(self.model_dump(mode="json"))

    @cached_property
    def id(self) -> str:
        return digest(self.body)


class Scope(_Model):
    """All that can change which config is right or best."""

    kernel: str
    code: str
    device: str
    arch: str
    sm_count: int
    compiler: str
    dtype: str | None
    arguments: dict[str, str]


class Record(_Model):
    format: Literal[1] = FORMAT
    scope: Scope

    @classmethod
    def parse(cls, id: str, body: bytes) -> Self:
        """Reads stored bytes, and keeps them: a record's id must not depend on who read it."""
        if digest(body) != id:
            raise DatabaseError(f"Record {id} is damaged: its bytes do not match its id.")
        try:
            record = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            if first["loc"] == ("format",):
                raise newer_format(f"Record {id}", first["input"]) from None
            where = ".".join(map(str, first["loc"]))
            raise DatabaseError(f"Record {id} is not valid: {where}: {first['msg']}.") from None
        record.__dict__.update(body=body, id=id)
        return record


class Origin(_Model):
    """Where an entry came from."""

    tool: str
    host: str
    created: str = Field(default_factory=now)


class Entry(Record):
    """A config that was checked across `bucket`, and won there."""

    kind: Literal["entry"] = "entry"
    bucket: dict[str, tuple[int, int | None] | Value]
    config: Values
    shape: Values
    time_us: Time | None
    default_us: Time | None = None
    reference_us: Time | None = None
    cache: Literal["cold", "warm"] = "cold"
    evidence: Evidence
    judge: str | None = None
    checked: list[Values] = []
    runs: int = 0
    search: str | None = None
    notes: list[str] = []
    origin: Origin
    replaces: list[str] = []

    @property
    def kernel(self) -> str:
        return self.scope.kernel

    @property
    def device(self) -> str:
        return self.scope.device

    @property
    def dtype(self) -> str | None:
        return self.scope.dtype

    def to_json(self) -> dict[str, Any]:
        """The record, with its id and the fields that people search by at the top."""
        headline = {"id": self.id, "kernel": self.kernel, "device": self.device, "dtype": self.dtype}
        return headline | self.model_dump(mode="json")


class Revocation(Record):
    """A config was wrong, or crashed, on `shape`.

    With a `judge`, no config passed there, so the check itself may be at fault: the revocation then holds
    only against that check. Otherwise one mistaken reference would bar every config for good.
    """

    kind: Literal["revocation"] = "revocation"
    config: Values
    shape: Values
    reason: str
    judge: str | None = None


class StoredTrial(Record):
    """One config's outcome on one shape, with the conditions under which it holds."""

    kind: Literal["trial"] = "trial"
    shape: Values
    config: Values
    status: Status
    time_us: Time | None = None
    reason: str | None = None
    traceback: str | None = None
    failed_at: Values | None = None
    compile_s: Time | None = None
    judge: str
    cache: Literal["cold", "warm"] = "cold"
    timeout_s: Time | None = None
    created: str = Field(default_factory=now)


class EntryIndex(Record):
    """Says that a scope has entries filed at this grain."""

    kind: Literal["entry-index"] = "entry-index"
    grain: dict[str, Grain]


class TrialIndex(Record):
    """Says that a scope has trials on this shape."""

    kind: Literal["trial-index"] = "trial-index"
    shape: Values
