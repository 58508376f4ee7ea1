"""What passes between a job and its children."""

import traceback
from dataclasses import dataclass, field
from typing import Any, Literal

from veritune.storage.values import Status


@dataclass(frozen=True)
class Problem:
    """A workload as a child needs it: sizes for `inputs`, or packed real arguments."""

    key: str
    sizes: dict[str, Any] | None
    packed: bytes | None = field(repr=False)
    dtype: str
    seed: int
    cold: bool


@dataclass(frozen=True)
class Verdict:
    """How a request about one config ended.

    "unchecked" is no status of a trial. It says that the inputs, the reference or the check itself failed,
    which is nothing against the config, and nothing for it.
    """

    status: Status | Literal["unchecked"] = "ok"
    reason: str | None = None
    value: Any = None
    raised: str | None = None  # The exception alone, in one line, if it came from outside the config.
    trace: str | None = None
    shape: dict[str, Any] | None = None
    is_certain: bool = False  # Nothing that ran earlier in the child can have caused it.
    ends_child: bool = False
    voter: str | None = None  # The key of the config that hung or crashed, if it ran only to vote.

    @property
    def why(self) -> str:
        """The reason with no full stop, for use inside a sentence."""
        return str(self.reason).rstrip(".")

    @property
    def is_out_of_memory(self) -> bool:
        return self.status == "failed" and str(self.reason).startswith(("OutOfMemoryError", "MemoryError"))

    @property
    def ok(self) -> bool:
        return self.status == "ok"


@dataclass(frozen=True)
class Measured:
    """A config that passed its check: its time, and the seconds spent on it."""

    time_us: float
    check_s: float
    synchronises: bool  # It waits for the GPU itself, so that a busy host would slow it.
    compile_s: float = 0.0


@dataclass(frozen=True)
class Tick:
    """A sign of life, which starts the timeout again and says whose code runs now."""

    in_config: bool
    extra_s: float = 0.0
    voter: str | None = None


@dataclass(frozen=True)
class Order:
    """A binary for the compile pool to build."""

    key: str
    function: bytes = field(repr=False)
    recipe: bytes = field(repr=False)


def trace_of(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error))
    return text if len(text) < 8000 else f"{text[:5000]}\n...\n{text[-3000:]}"
