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
    """The outcome of trying one config on one shape.

    Attributes:
        config: The config.
        status: "ok" if it passed its check and was timed. "wrong" if it gave a wrong result, or wrote where
            it must not. "failed" if it raised, did not compile or ran out of memory. "crashed" if it ended
            its process, made an illegal access or was killed. "timeout" if it or its compile did not end.
            "skipped" if the kernel declined it with `NotApplicable`.
        time_us: Its time during the search in microseconds, if it is "ok". A `Result` has later, more precise
            times.
        reason: Why it is not "ok", with a command that reproduces that. For one that is "ok", a doubt or
            None.
        compile_s: The seconds that it took to compile: 0 if nothing had to be, and None if it is not "ok".
    """

    config: Config
    status: Status
    time_us: float | None = None
    reason: str | None = None
    compile_s: float | None = None
    cause: Cause | None = field(default=None, repr=False, compare=False)  # A stored trial has none.

    @property
    def is_rejected(self) -> bool:
        """Whether the status is neither "ok" nor "skipped"."""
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
