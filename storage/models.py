"""The parts of records: the scope in which one holds, and where an entry came from."""

from datetime import UTC, datetime
from functools import cached_property, lru_cache
from typing import Any, Final

from pydantic import BaseModel, ConfigDict, Field

from veritune.storage.values import canonical, digest

# The `arch` of a scope that came from another tool's file, which says little of the device or the code.
IMPORTED: Final = "imported"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


class Model(BaseModel):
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
    """All that can change which config is right or best."""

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
    def is_imported(self) -> bool:
        """Whether it came from another tool's file."""
        return self.arch == IMPORTED

    @property
    def hardware(self) -> tuple[str, str, int]:
        """Equal for devices of one kind."""
        return self.device, self.arch, self.sm_count

    def headline(self) -> dict[str, Any]:
        """The fields that people search by, for the top of a JSON object."""
        return {"kernel": self.kernel, "device": self.device, "dtype": self.dtype}


@lru_cache(maxsize=4096)  # Thousands of records share a scope, and each has its own copy.
def _scope_id(fields: tuple[object, ...], arguments: tuple[tuple[str, str], ...]) -> str:
    return digest(canonical(dict(zip(Scope.model_fields, (*fields, dict(arguments)), strict=True))))


class Origin(Model):
    """Where an entry came from."""

    tool: str
    host: str
    created: str = Field(default_factory=now)

    @property
    def declared_in(self) -> str | None:
        """The kernel's module, or a script's file name. Imported and older entries do not say."""
        module = (self.model_extra or {}).get("module")
        return module if isinstance(module, str) else None

    @property
    def package(self) -> str | None:
        """Empty for a module that is in none."""
        if self.declared_in is None:
            return None
        package, is_inside, _ = self.declared_in.removesuffix(".py").partition(".")
        return package if is_inside else ""

    @property
    def is_autotuned(self) -> bool:
        """Whether the kernel is one for `triton.autotune`, which only its own program can call."""
        return (self.model_extra or {}).get("autotuned") is True

    def is_same_project(self, other: "Origin") -> bool:
        """Kernels of one name in two packages, or two modules of one, are not versions of one kernel."""
        if None in (self.package, other.package):
            return True
        return self.declared_in == other.declared_in if self.package else not other.package
