"""A job's time: its deadline, each workload's share of it, and Ctrl-C."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator

from veritune.tuner.workers.process import Stop

# After Ctrl-C, how long the best config so far may take to be checked across its bucket.
_WIND_DOWN_S = 15.0


class Pace:
    """`searching` and `finishing` are the parents of every workload's own stops, and `abort` of both."""

    def __init__(self, seconds: float | None) -> None:
        self.abort = Stop()
        self.searching, self.finishing = Stop(self.abort), Stop(self.abort)
        self.began, self._seconds = time.monotonic(), seconds or math.inf
        self._deadline = self.began + self._seconds
        self.is_interrupted = False

    def children_are_ready(self) -> None:
        """A budget that loading torch has used up would give no winner, so a little is always left."""
        self._deadline = max(self._deadline, time.monotonic() + min(self._seconds / 2, 3.0))

    def postpone(self, seconds: float) -> None:
        """Waiting for another job to leave the GPU is not charged to this one."""
        self._deadline += seconds

    def share(self, workloads_left: int) -> float:
        """When the next workload must be done. What one leaves unused goes to those after it."""
        now = time.monotonic()
        return now + (self._deadline - now) / workloads_left

    @contextlib.contextmanager
    def catching_ctrl_c(self) -> Iterator[None]:
        """The first Ctrl-C ends the search and lets the finalists be checked. The second ends everything."""

        def wind_down(number: int, frame: object) -> None:
            if self.is_interrupted:
                self.abort.request()
                raise KeyboardInterrupt
            self.is_interrupted = True
            self.searching.request()
            self.finishing.deadline = time.monotonic() + _WIND_DOWN_S

        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, wind_down)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
