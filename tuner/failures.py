"""Why a config did not pass. Decisions read the `cause`; the `reason` is only ever shown to people."""

import enum
import signal
from dataclasses import dataclass, field
from typing import Any

from veritune.storage.errors import InputError
from veritune.storage.values import Status

# The signals that a process brings on itself.
_FAULTS = (
    signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP, signal.SIGSYS
)  # fmt: skip

NO_ROOM = "the copies of its arguments that a check needs do not fit in memory"


def is_outside_signal(exit_code: int) -> bool:
    """Whether a process was ended by a person, a scheduler or the OOM killer, and not by its own code."""
    return exit_code < 0 and -exit_code not in _FAULTS


class Cause(enum.Enum):
    """What went wrong. NO_MAJORITY and UNCHECKED say nothing about the config, for it or against it."""

    WRONG = enum.auto()  # It gave a wrong result, or wrote where it must not.
    OUTVOTED = enum.auto()  # There is no reference, and its result differs from that of most configs.
    REVOKED = enum.auto()  # It passed today, but an earlier job found it wrong.
    DECLINED = enum.auto()  # It raised NotApplicable.
    RAISED = enum.auto()
    COMPILE_ERROR = enum.auto()
    COMPILE_TIMEOUT = enum.auto()
    DOES_NOT_FIT = enum.auto()  # It needs more shared memory, threads or registers than the GPU has.
    OUT_OF_MEMORY = enum.auto()  # In its own run, or in the copies that its check makes.
    CRASHED = enum.auto()  # It ended its process, or left CUDA unusable.
    TIMEOUT = enum.auto()  # A run of it did not end.
    NO_MAJORITY = enum.auto()  # There is no reference, and the configs disagree.
    UNCHECKED = enum.auto()  # The inputs, the reference or the check itself failed.


_STATUSES: dict[Cause, Status] = {
    Cause.WRONG: "wrong",
    Cause.OUTVOTED: "wrong",
    Cause.NO_MAJORITY: "wrong",
    Cause.REVOKED: "wrong",
    Cause.DECLINED: "skipped",
    Cause.CRASHED: "crashed",
    Cause.TIMEOUT: "timeout",
    Cause.COMPILE_TIMEOUT: "timeout",
}


@dataclass(frozen=True)
class Failure:
    """What a request to a child process gives in place of its answer.

    Attributes:
        shape: The shape that was running, if that is known.
        trace: The traceback, if there was an exception.
        raised: That exception in one line, if it came from the inputs or the reference.
        error: The user's own mistake, for the caller to raise again.
        is_certain: Nothing that ran earlier in the same process can have caused it.
        ends_child: The process is gone, or can no longer be used.
        was_killed: A signal from outside ended or stopped the process. That says nothing about the config.
        is_backward: The config was wrong in its backward pass alone.
        voter: The key of the config that hung or crashed, if that config ran only to vote.
    """

    cause: Cause
    reason: str
    shape: dict[str, Any] | None = None
    trace: str | None = field(default=None, repr=False)
    raised: str | None = None
    error: InputError | None = None
    is_certain: bool = False
    ends_child: bool = False
    was_killed: bool = False
    is_backward: bool = False
    voter: str | None = None

    @property
    def status(self) -> Status:
        """The status of the trial that ends with this failure."""
        if self.cause is Cause.UNCHECKED and self.ends_child:
            return "crashed"
        return _STATUSES.get(self.cause, "failed")

    @property
    def revokes(self) -> bool:
        """Whether this is new evidence that the config must not be served where it happened."""
        return self.cause in (Cause.WRONG, Cause.OUTVOTED, Cause.CRASHED) and not self.was_killed

    @property
    def is_by_vote(self) -> bool:
        """Whether all that is known against the config is that others give another result."""
        return self.cause in (Cause.OUTVOTED, Cause.NO_MAJORITY)

    @property
    def clause(self) -> str:
        """The reason without its full stop, for use inside a sentence."""
        return self.reason.rstrip(".")
