"""The search's only link to the hardware: it hands configs to an evaluator, and gets trials back.

`vt.Trial` is defined here, so this module must not import Optuna or torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from veritune.storage.values import Config, Shape, Status
from veritune.tuner.failures import Cause


@dataclass(frozen=True)
class Trial:
    """One config's outcome on one shape.

    Attributes:
        config: The config.
        status: "ok", "wrong", "failed" (it raised, or did not compile), "crashed", "timeout" or "skipped"
            (it declined).
        time_us: Its time in the search, if it is "ok". A result's own times come from later rounds.
        reason: Why it is not "ok", with the command that shows that again; or a doubt about one that is.
        compile_s: The seconds that its binaries took to compile: 0 if there were none to, None if not "ok".
    """

    config: Config
    status: Status
    time_us: float | None = None
    reason: str | None = None
    compile_s: float | None = None
    cause: Cause | None = field(default=None, repr=False, compare=False)  # A stored trial has none.

    @property
    def is_rejected(self) -> bool:
        """Whether it neither passed nor declined."""
        return self.status not in ("ok", "skipped")

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "cause"}
        return fields | {"config": dict(self.config)}


@dataclass(frozen=True)
class Prior:
    """Trials of the same kernel on another shape, device or compiler. They only guide the search."""

    shape: Shape
    trials: Sequence[Trial]


class Evaluator(Protocol):
    """Runs configs, several at a time. One evaluator uses real hardware, and another a recording."""

    @property
    def width(self) -> int:
        """How many configs should be in flight to keep it busy."""

    def submit(self, config: Config) -> None:
        """Starts on a config, and returns at once."""

    def collect(self) -> list[Trial]:
        """Waits for a trial to end, and returns all that have. An empty list means that time is up."""
