"""What a clock is, and the wall clock."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol


@dataclass
class Launch:
    """A function to time. `reset` undoes what a run changed, and is never part of a reading."""

    run: Callable[[], object]
    reset: Callable[[], None] | None = None
    # What the GPU's clock has learnt of it: how long the host takes to queue it, and whether it waits.
    host_s: float | None = None
    synchronises: bool = False


class Clock(Protocol):
    def read(self, launch: Launch, count: int) -> list[float]:
        """Microseconds that each of `count` runs took."""


class WallClock:
    def read(self, launch: Launch, count: int) -> list[float]:
        readings = []
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            for _ in range(count):
                if launch.reset:
                    launch.reset()
                start = time.perf_counter_ns()
                launch.run()
                readings.append((time.perf_counter_ns() - start) / 1e3)
        finally:
            if was_collecting:
                gc.enable()
        return readings
