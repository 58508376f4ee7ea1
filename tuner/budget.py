"""The time that a piece of work may take, and how a job shares its time out."""

import math
import time

# Work whose turn comes after a job's time is up still gets this long, so that it can find a winner.
LEAST_SHARE_S = 1.0


class Cancelled(Exception):
    """Work was dropped, because its budget was spent."""


class Budget:
    """Time that starts to run now. It is spent at its deadline, on `cancel`, or when its parent is spent."""

    def __init__(self, seconds: float | None = None, parent: "Budget | None" = None) -> None:
        self.began, self._parent, self._is_cancelled = time.monotonic(), parent, False
        self._seconds = math.inf if seconds is None else seconds
        self._deadline = self.began + self._seconds

    def part(self, seconds: float | None = None) -> "Budget":
        """A budget within this one. Cancelling the part leaves the whole as it is."""
        return Budget(seconds, self)

    @property
    def whole(self) -> "Budget":
        """The outermost budget. Work that must not be cut short by a part's deadline runs under this."""
        return self._parent.whole if self._parent else self

    @property
    def seconds_left(self) -> float:
        """Negative once the deadline has passed, and infinite if there is none."""
        if self._is_cancelled:
            return 0.0
        return min(self._deadline - time.monotonic(), self._parent.seconds_left if self._parent else math.inf)

    @property
    def is_spent(self) -> bool:
        return self.seconds_left <= 0

    def seconds_for(self, workloads: int, *, of: int) -> float:
        """The seconds for the next `workloads`, when `of` are left. What they do not use goes to the rest."""
        return self.seconds_left * workloads / of

    def end_in(self, seconds: float) -> None:
        """Moves the deadline, forwards or back."""
        self._deadline = time.monotonic() + seconds

    def allow_for_startup(self) -> None:
        """Leaves at least three seconds, or half the budget, however long the children took to start."""
        self._deadline = max(self._deadline, time.monotonic() + min(self._seconds / 2, 3.0))

    def extend(self, seconds: float) -> None:
        self._deadline += seconds

    def cancel(self) -> None:
        self._is_cancelled = True
