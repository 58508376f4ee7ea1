"""The records that a database is made of. docs/format.md specifies them.

A record never changes, and its id is the hash of its bytes. So databases merge by taking the union of their
records, and `resolve` works out the winners on reading.
"""

from datetime import UTC, datetime
from functools import cached_property, lru_cache
from typing import Annotated, Any, Final, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    StrictInt,
    ValidationError,
)

from veritune.storage.bucket import Bucket, Range
from veritune.storage.errors import DatabaseError, NewerFormat
from veritune.storage.values import Status, Value, canonical, digest

FORMAT: Final = 1
# The `arch` of a scope that came from another tool's file, which says little of the device or the code.
IMPORTED: Final = "imported"

# Nearly all values are ints. Trying that alone first halves the time that an entry takes to read.
_Value = Annotated[StrictInt | Annotated[Value, Field()], Field(union_mode="left_to_right")]
Values = dict[str, _Value]
Time = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Id = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
_Parts = dict[str, Annotated[Range | _Value, Field(union_mode="left_to_right")]]
_Bucket = Annotated[Bucket, GetPydanticSchema(lambda _, schema_of: schema_of(_Parts)), AfterValidator(Bucket)]
# How finely one size of a bucket is filed: by its value, by its power of two, or not at all.
Grain = Literal["exact", "pow2", "wide"]
Evidence = Literal["reference", "consensus", "imported"]


def now() -> str:
    """The present time as records hold it. Such strings sort by time."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


def newer_format(what: str, found: object) -> NewerFormat:
    """The error for something that a later veritune wrote."""
    return NewerFormat(
        f"{what} has format version {found}, and this veritune reads version {FORMAT}. Upgrade veritune."
    )


class Model(BaseModel):
    """A frozen value that has one spelling as bytes. It keeps the fields that a later veritune may add."""

    # Schemas are built on first use: `veritune get` would otherwise pay for records that it never reads.
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True, allow_inf_nan=False)

    @cached_property
    def body(self) -> bytes:
        """The bytes that are stored."""
        return canonical(self.model_dump(mode="json"))

    @cached_property
    def id(self) -> str:
        """The hash of those bytes."""
        return digest(self.body)


class Scope(Model):
    """Everything but the shape that can change which config is right or best. A record holds in one scope."""

    kernel: str
    code: str
    device: str
    arch: str
    sm_count: int
    compiler: str
    dtype: str | None
    arguments: dict[str, str]

    @cached_property
    def id(self) -> str:
        if self.model_extra:
            return digest(self.body)
        fields = self.kernel, self.code, self.device, self.arch, self.sm_count, self.compiler, self.dtype
        return _scope_id(fields, tuple(self.arguments.items()))

    @property
    def conditions(self) -> dict[str, str]:
        """The environment variables and other settings that the code reads, by name. Most have none."""
        found = (self.model_extra or {}).get("conditions")
        return {name: str(text) for name, text in found.items()} if isinstance(found, dict) else {}

    def replaced(self, **fields: Any) -> "Scope":
        """A scope with other values for some fields. It leaves out empty `conditions`, so that ids stay."""
        merged = self.model_dump() | fields
        return Scope.model_validate({n: v for n, v in merged.items() if v or n != "conditions"})

    @property
    def is_imported(self) -> bool:
        """Whether it came from another tool's file."""
        return self.arch == IMPORTED

    @property
    def hardware(self) -> tuple[str, str, int]:
        """What identifies a kind of device."""
        return self.device, self.arch, self.sm_count

    def headline(self) -> dict[str, Any]:
        """The fields that people search by, for the top of a JSON object."""
        return {"kernel": self.kernel, "device": self.device, "dtype": self.dtype}


@lru_cache(maxsize=4096)  # Thousands of records share a scope, and each has its own copy.
def _scope_id(fields: tuple[object, ...], arguments: tuple[tuple[str, str], ...]) -> str:
    return digest(canonical(dict(zip(Scope.model_fields, (*fields, dict(arguments)), strict=True))))


class Origin(Model):
    """Where and when an entry was made."""

    tool: str
    host: str
    created: str = Field(default_factory=now)

    @property
    def declared_in(self) -> str | None:
        """The kernel's module, or its script's file name. None for imported entries and early ones."""
        module = (self.model_extra or {}).get("module")
        return module if isinstance(module, str) else None

    @property
    def defaults(self) -> dict[str, Any]:
        """The entry's sizes that are the defaults of the kernel's `inputs`. Early entries name none."""
        defaults = (self.model_extra or {}).get("defaults")
        return defaults if isinstance(defaults, dict) else {}

    @property
    def package(self) -> str | None:
        """The top package of that module: empty if it is in none, and None if the module is unknown."""
        if self.declared_in is None:
            return None
        package, is_inside, _ = self.declared_in.removesuffix(".py").partition(".")
        return package if is_inside else ""

    @property
    def is_autotuned(self) -> bool:
        """Whether the kernel is one for `triton.autotune`, which only its own program can call."""
        return (self.model_extra or {}).get("autotuned") is True

    @property
    def configs(self) -> list[str] | None:
        """A digest of each config that an autotuned kernel's search could choose from, if that is known."""
        configs = (self.model_extra or {}).get("configs")
        return configs if isinstance(configs, list) else None

    @property
    def disputed(self) -> tuple[str, ...]:
        """The inputs that only some configs overwrite. Where those are dead, another entry may be served."""
        names = (self.model_extra or {}).get("disputed")
        return tuple(map(str, names)) if isinstance(names, list) else ()

    def is_same_project(self, other: "Origin") -> bool:
        """Whether two kernels of one name may be versions of the same kernel.

        They are not if they come from two packages, or from two modules of one package.
        """
        # A built-in kernel's name is unique, and its module differs between releases.
        if None in (self.package, other.package) or self.package == other.package == "veritune":
            return True
        return self.declared_in == other.declared_in if self.package else not other.package


class Record(Model):
    """What all kinds of record have: the version of their format, and the scope in which they hold."""

    format: Literal[1] = FORMAT
    scope: Scope

    @property
    def kernel(self) -> str:
        """The kernel's name in the database."""
        return self.scope.kernel

    @property
    def device(self) -> str:
        """The device's model, such as "NVIDIA H200"."""
        return self.scope.device

    @property
    def dtype(self) -> str | None:
        """The dtype of the first floating-point tensor, or else of the first tensor."""
        return self.scope.dtype

    @property
    def backward(self) -> list[str]:
        """The arguments whose gradients were checked. An entry's times then include the backward pass."""
        labels = (self.__pydantic_extra__ or {}).get("backward")  # `model_extra` is a call, and lookups ask.
        return [*map(str, labels)] if isinstance(labels, list) else []

    @property
    def assumed_values(self) -> dict[str, str]:
        """The conditions that its scope leaves out, as they were during the check."""
        assumes = (self.__pydantic_extra__ or {}).get("assumes")
        values = assumes.get("values") if isinstance(assumes, dict) else None
        return values if isinstance(values, dict) else {}

    @classmethod
    def parse(cls, id: str, body: bytes) -> Self:
        """Checks and reads stored bytes. It keeps them, so that the id does not depend on who read them."""
        if digest(body) != id:
            raise DatabaseError(f"Record {id} is damaged: its bytes do not match its id.")
        try:
            record = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            if first["loc"] == ("format",):
                raise newer_format(f"Record {id}", first["input"]) from None
            where = ".".join(map(str, first["loc"][:2])) or "its bytes"
            raise DatabaseError(f"Record {id} is not valid: {where}: {first['msg']}.") from None
        record.__dict__.update(body=body, id=id)
        return record

    def to_json(self) -> dict[str, Any]:
        """The record, with its id and the fields that people search by at the top."""
        return {"id": self.id} | self.scope.headline() | self.model_dump(mode="json")


class Entry(Record):
    """A stored winner: a config that was checked across a bucket of shapes, and was the fastest.

    Attributes:
        id: The hash of the record.
        kernel: The kernel's name.
        device: The device's model, such as "NVIDIA H200".
        dtype: The dtype of the call's first floating-point tensor, or else of its first tensor.
        scope: Everything but the shape that a call must share with it: the kernel's code, the device, the
            compiler, and the arguments' dtypes and layouts.
        bucket: The shapes that it covers. Each int size has an inclusive `(low, high)`, with None for no top.
        config: The winning config.
        shape: The shape on which it was timed.
        time_us: Its time there, in microseconds.
        default_us: The default config's time, or None.
        reference_us: The reference's time, or None.
        cache: Whether it was timed with the GPU's L2 cache "cold" or "warm".
        evidence: What it was checked against: "reference", or "consensus" for the other configs. An
            "imported" entry has not been checked, and is never served.
        checked: The shapes on which it passed.
        runs: How many checked runs it passed on `shape`.
        backward: The arguments whose gradients were checked. The times then include the backward pass.
        notes: Any doubts about it.
        origin: The `tool` and `host` that made it, and when it was `created`.
    """

    kind: Literal["entry"] = "entry"
    bucket: _Bucket
    config: Values
    shape: Values
    time_us: Time | None
    default_us: Time | None = None
    reference_us: Time | None = None
    cache: Literal["cold", "warm"] = "cold"
    evidence: Evidence
    judge: str | None = None
    checked: list[Values] = Field(default_factory=list)
    runs: int = 0
    search: str | None = None
    notes: list[str] = Field(default_factory=list)
    origin: Origin
    replaces: list[Id] = Field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"backward": self.backward}


class Revocation(Record):
    """A config was wrong, or crashed, on `shape`. It ends that config's entries whose buckets hold the shape.

    It has a `judge` if no config passed there, because the check itself may then be at fault. Such a
    revocation holds only against that check, so that one mistaken reference does not bar every config for
    good.
    """

    kind: Literal["revocation"] = "revocation"
    config: Values
    shape: Values
    reason: str
    judge: str | None = None

    @property
    def is_voted(self) -> bool:
        """Whether the config only differed from most others, with no reference to say which was right."""
        return (self.model_extra or {}).get("voted") is True


class Lift(Record):
    """Ends the revocation with this id: its `config` was checked again where it had failed, and passed."""

    kind: Literal["lift"] = "lift"
    config: Values
    revocation: Id

    @classmethod
    def of(cls, revocation: Revocation) -> Self:
        return cls(scope=revocation.scope, config=revocation.config, revocation=revocation.id)


class Replacement(Record):
    """Ends the entry with this id. It is written when a successor is pruned, or an imported file changes."""

    kind: Literal["replacement"] = "replacement"
    entry: Id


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


class Miss(Record):
    """Calls that found no entry for `shape`: `count` of them so far, by the process with this `counter`.

    A process writes new records as its count grows, and the highest count of each counter is the true one.
    """

    kind: Literal["miss"] = "miss"
    shape: Values
    call: dict[str, Any] | None = None
    address: str | None = None
    counter: Id
    count: Annotated[int, Field(ge=1)]
    created: str = Field(default_factory=now)


class EntryIndex(Record):
    """Says that a scope has entries filed at this grain."""

    kind: Literal["entry-index"] = "entry-index"
    grain: dict[str, Grain]


class TrialIndex(Record):
    """Says that a scope has trials on this shape."""

    kind: Literal["trial-index"] = "trial-index"
    shape: Values


class UnknownRecord(Record):
    """A record of a kind that a later veritune added. It is carried along, and never acted on."""

    kind: str


# The records that say something of their own. The indexes follow from these.
Fact = Entry | Revocation | Lift | Replacement | StoredTrial | Miss


FACTS: dict[str, type[Fact]] = {
    "entry": Entry,
    "revocation": Revocation,
    "lift": Lift,
    "replacement": Replacement,
    "trial": StoredTrial,
    "miss": Miss,
}
