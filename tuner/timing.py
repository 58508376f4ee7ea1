"""What a clock is, and the wall clock."""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch


@dataclass
class TimedCall:
    """A function to time. `reset` undoes what a run changed, and is never part of a reading."""

    run: Callable[[], object]
    reset: Callable[[], None] | None = None
    # What the GPU's clock has learnt of it: how long the host takes to queue it, and whether it waits.
    host_s: float | None = None
    synchronises: bool = False


class Clock(Protocol):
    def read(self, launch: TimedCall, count: int) -> list[float]:
        """Microseconds that each of `count` runs took."""


class WallClock:
    def read(self, launch: TimedCall, count: int) -> list[float]:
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


_BATCH = 16
_IDLE_S = 0.5
_ATTEMPTS = 4


class GpuClock:
    def __init__(self, *, cold: bool) -> None:
        self.cold = cold
        l2 = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        # Over twice the cache, whose replacement is not strictly by age.
        self._flush = torch.zeros(max(128 << 20, l2 * 5 // 2) // 4, dtype=torch.int32, device="cuda")
        self._flush.max()  # Loads its code now: that waits for the GPU.
        self._gate = torch.cuda.Event()
        self._events = [(_event(), _event()) for _ in range(_BATCH)]
        self._cycles_per_s, self._last_used = 0.0, -_IDLE_S

    def read(self, launch: TimedCall, count: int) -> list[float]:
        if time.monotonic() - self._last_used > _IDLE_S:
            self._wake()
        if launch.host_s is None:
            launch.host_s = self._queue(launch, 1)
        readings: list[float] = []
        while len(readings) < count:
            readings += self._batch(launch, min(count - len(readings), _BATCH))
        self._last_used = time.monotonic()
        return readings

    def _batch(self, launch: TimedCall, count: int) -> list[float]:
        assert launch.host_s is not None
        # A kernel of many launches would fill the driver's queue, and the host would wait there.
        count = max(1, min(count, int(0.004 / launch.host_s)))
        lead = 1.3 * launch.host_s * count + 1e-4
        for attempt in range(0 if launch.synchronises else _ATTEMPTS):
            torch.cuda._sleep(int(lead * 4**attempt * self._cycles_per_s))
            self._gate.record()
            self._queue(launch, count)
            if not self._gate.query():
                return self._elapsed(count)
            torch.cuda.synchronize()
            count = count if attempt < _ATTEMPTS - 2 else 1
        launch.synchronises = True  # It waits for the GPU itself, so the host's part is truly its cost.
        self._queue(launch, count)
        return self._elapsed(count)

    def _queue(self, launch: TimedCall, count: int) -> float:
        began = time.perf_counter()
        for start, end in self._events[:count]:
            if launch.reset:
                launch.reset()
            if self.cold:
                self._flush.max()  # Read, don't write: dirty lines would be charged to the kernel.
            start.record()
            launch.run()
            end.record()
        return time.perf_counter() - began

    def _elapsed(self, count: int) -> list[float]:
        torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in self._events[:count]]

    def _wake(self) -> None:
        """Works until the clock rate stops rising: an idle GPU would make the first configs look slow."""
        (start, end), cycles, steady = self._events[0], 2_000_000, 0
        for _ in range(200):
            for _ in range(20):
                self._flush.max()
            start.record()
            torch.cuda._sleep(cycles)
            end.record()
            rate = cycles / self._elapsed(1)[0] * 1e6
            steady = steady + 1 if rate < 1.01 * self._cycles_per_s else 0
            self._cycles_per_s = rate
            if steady == 8:
                return


def _event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)


Read = Callable[[int], list[float]]

_FAR_BEHIND = 1.3
_SLOW_US = 200_000
_READINGS, _TRIAL_US = 15, 30_000
_ROUNDS, _FEWEST_ROUNDS, _PER_ROUND, _ROUND_US = 15, 5, 5, 5_000


def measure(read: Read, best_us: float | None) -> float:
    """A trial's time. A config whose luckiest reading is far behind the best is not worth more of them."""
    readings = read(1)
    if readings[0] < _SLOW_US:
        readings += read(2)
    if best_us is None or min(readings) < _FAR_BEHIND * best_us:
        wanted = min(_READINGS, max(3, int(_TRIAL_US / max(min(readings), 1.0))))
        readings += read(wanted - len(readings))
    return round(statistics.median(readings), 3)


def interleave(reads: Sequence[Read], seconds: float, limit: float) -> list[list[float]]:
    """Each one's time in each round. Orders are shuffled and then reversed, so that drift favours none.

    It takes about `seconds`, or longer if that leaves too few rounds, but stops after `limit`.
    """
    began, rng = time.monotonic(), random.Random(0)
    times: list[list[float]] = [[] for _ in reads]
    order = list(range(len(reads)))
    for done in range(1, _ROUNDS + 1):
        order = rng.sample(order, len(order)) if done % 2 else order[::-1]
        for at in order:
            count = min(_PER_ROUND, max(1, int(_ROUND_US / max(times[at][-1], 1.0)))) if times[at] else 1
            times[at].append(round(statistics.median(reads[at](count)), 3))
        next_end = (time.monotonic() - began) * (done + 1) / done
        if next_end > (seconds if done >= _FEWEST_ROUNDS else limit):
            break
    return times


# The standard error of a median, from the median absolute deviation of normal noise.
_ERROR_PER_MAD = 1.4826 * 1.2533


def beats(times: Sequence[float], others: Sequence[float], floor: float) -> bool:
    """Whether `times` are lower, round for round, by more than three standard errors and than `floor`."""
    gains = [math.log(max(other, 1e-3) / max(time, 1e-3)) for time, other in zip(times, others, strict=False)]
    gain = statistics.median(gains)
    if len(gains) < 3:
        return gain > 10 * floor  # Too few rounds to know the noise.
    spread = statistics.median(abs(each - gain) for each in gains)
    return gain > max(floor, 3 * _ERROR_PER_MAD * spread / math.sqrt(len(gains)))
