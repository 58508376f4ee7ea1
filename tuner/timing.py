"""Times configs: the clocks for a GPU and a CPU, how many readings to take, and whether a gain is real."""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from veritune.tuner.compilers import streams

# Runs one config this many times, and returns the microseconds that each run took.
Read = Callable[[int], list[float]]

# A trial takes as many readings as fit in this time, up to this number.
_TRIAL_US, _TRIAL_READINGS = 30_000, 15
# A config that is this many times slower than the best gets three readings, or one if it takes this long.
_FAR_BEHIND, _SLOW_US = 1.3, 200_000
# In each round, a finalist gets as many readings as fit in this time, up to this number.
_ROUND_US, _ROUND_READINGS = 5_000, 5
_MIN_ROUNDS, _MAX_ROUNDS = 5, 15
# For normal noise, a median's standard error is this times the median absolute deviation, over sqrt(n).
_ERROR_PER_MAD = 1.4826 * 1.2533
_STEADY_SPAN = 0.01  # A trial's first readings are steady if they are within this share of each other.
_STEADY_ERROR = 0.0025  # A finalist's time is steady if its standard error is below this share of it.

_GPU_BATCH = 16  # The most runs that are queued on the GPU at once.
_GPU_IDLE_S = 0.5  # A GPU that has been idle this long is warmed up again.
_GPU_ATTEMPTS = 4
_GPU_LONG_LEAD_S = 0.05  # A single run that outlasts a second sleep of this length is waiting for the GPU.


def measure(read: Read, best_us: float | None) -> float:
    """A trial's time, as a median. Given `best_us`, it stops early if readings are steady or far slower."""
    readings = read(1)
    if readings[0] < _SLOW_US:
        readings += read(2)
    is_steady = len(readings) > 1 and max(readings) < (1 + _STEADY_SPAN) * min(readings)
    if best_us is None or (min(readings) < _FAR_BEHIND * best_us and not is_steady):
        wanted = min(_TRIAL_READINGS, max(3, int(_TRIAL_US / max(min(readings), 1.0))))
        readings += read(wanted - len(readings))
    return round(statistics.median(readings), 3)


def interleave(reads: Sequence[Read], seconds: float, limit: float) -> list[list[float]]:
    """Times several configs in rounds, and returns each config's time in each round.

    The order is shuffled for one round and reversed for the next, so that drift favours no config. The rounds
    take about `seconds`, or less if the times are steady. If that leaves too few of them, they go on for up
    to `limit` seconds.
    """
    began, rng = time.monotonic(), random.Random(0)
    times: list[list[float]] = [[] for _ in reads]
    order = list(range(len(reads)))
    for done in range(1, _MAX_ROUNDS + 1):
        order = rng.sample(order, len(order)) if done % 2 else order[::-1]
        for at in order:
            fitting = int(_ROUND_US / max(times[at][-1], 1.0)) if times[at] else 1
            readings = reads[at](min(_ROUND_READINGS, max(1, fitting)))
            times[at].append(round(statistics.median(readings), 3))
        next_end = (time.monotonic() - began) * (done + 1) / done
        if next_end > (seconds if done >= _MIN_ROUNDS else limit):
            break
        if done >= _MIN_ROUNDS and all(_error(t) < _STEADY_ERROR * statistics.median(t) for t in times):
            break
    return times


def beats(times: Sequence[float], others: Sequence[float], floor: float) -> bool:
    """Whether `times` are lower than `others` in the same rounds, by more than noise explains.

    The median relative gain must exceed both three standard errors and `floor`.
    """
    gains = [math.log(max(other, 1e-3) / max(own, 1e-3)) for own, other in zip(times, others, strict=False)]
    gain = statistics.median(gains)
    if len(gains) < 3:
        return gain > 10 * floor  # There are too few rounds to estimate the noise.
    return gain > max(floor, 3 * _error(gains))


def _error(values: Sequence[float]) -> float:
    """The standard error of their median."""
    median = statistics.median(values)
    return _ERROR_PER_MAD * statistics.median(abs(each - median) for each in values) / math.sqrt(len(values))


@dataclass
class TimedCall:
    """A function to time. `reset` undoes what a run changed, and is never part of a reading."""

    run: Callable[[], object]
    reset: Callable[[], None] | None = None
    # `GpuClock` fills these in: how long the host takes to queue a run, and whether a run waits for the GPU.
    host_s: float | None = None
    synchronises: bool = False


class Clock(Protocol):
    """Times runs of a call on one kind of device."""

    def read(self, call: TimedCall, count: int) -> list[float]:
        """The microseconds that each of `count` runs took."""


class WallClock:
    """Times runs on the CPU, with the garbage collector paused."""

    def read(self, call: TimedCall, count: int) -> list[float]:
        readings = []
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            for _ in range(count):
                if call.reset:
                    call.reset()
                start = time.perf_counter_ns()
                call.run()
                readings.append((time.perf_counter_ns() - start) / 1e3)
        finally:
            if was_collecting:
                gc.enable()
        return readings


class GpuClock:
    """Times runs with CUDA events. If `cold`, the L2 cache is flushed before each run.

    The time between two events includes any time for which the GPU waited for the host. So the GPU is first
    kept busy, and a reading counts only if the host had queued every launch before the GPU started on them.
    Compiles that load the host meanwhile then have no effect on the readings.
    """

    def __init__(self, *, cold: bool) -> None:
        self.cold = cold
        l2 = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        # The buffer is over twice the cache's size, since the cache does not always evict its oldest line.
        self._flush = torch.zeros(max(128 << 20, l2 * 5 // 2) // 4, dtype=torch.int32, device="cuda")
        self._flush.max()  # Load this kernel now, because loading one waits for the GPU.
        self._started = torch.cuda.Event()
        self._events = [(_timing_event(), _timing_event()) for _ in range(_GPU_BATCH)]
        self._cycles_per_s, self._last_used = 0.0, -_GPU_IDLE_S

    def read(self, call: TimedCall, count: int) -> list[float]:
        if time.monotonic() - self._last_used > _GPU_IDLE_S:
            self._warm_up()
        if call.host_s is None:
            call.host_s = self._queue(call, 1)
        readings: list[float] = []
        while len(readings) < count:
            readings += self._read_batch(call, min(count - len(readings), _GPU_BATCH))
        self._last_used = time.monotonic()
        return readings

    def _read_batch(self, call: TimedCall, count: int) -> list[float]:
        """Takes up to `count` readings behind a GPU sleep, which is lengthened until the host stays ahead."""
        assert call.host_s is not None
        # Many runs of a kernel with many launches would fill the driver's queue, and block the host.
        count = max(1, min(count, int(0.004 / call.host_s)))
        lead_s = 1.5 * call.host_s * count + 1e-4
        for attempt in range(0 if call.synchronises else _GPU_ATTEMPTS):
            torch.cuda._sleep(int(lead_s * 4**attempt * self._cycles_per_s))
            self._started.record()
            queued_s = self._queue(call, count)
            if not self._started.query():
                call.host_s = queued_s / count  # The first run is the slowest, and would set long sleeps.
                return self._elapsed(count)
            torch.cuda.synchronize()
            if attempt and count == 1 and lead_s * 4**attempt > _GPU_LONG_LEAD_S:
                break
            count = count if attempt < _GPU_ATTEMPTS - 2 else 1
        call.synchronises = True  # The call itself waits for the GPU, so the host's time is part of its cost.
        self._queue(call, count)
        return self._elapsed(count)

    def _queue(self, call: TimedCall, count: int) -> float:
        """Queues runs between pairs of events, and returns the seconds that this took the host."""
        # Finding the stream takes torch as long as a launch does, so it is not left to each event.
        began, stream = time.perf_counter(), torch.cuda.current_stream()
        for start, end in self._events[:count]:
            if call.reset:
                call.reset()
            if self.cold:
                self._flush.max()  # Read, don't write: dirty lines would be charged to the kernel.
            start.record(stream)
            call.run()
            streams.join()
            end.record(stream)
        return time.perf_counter() - began

    def _elapsed(self, count: int) -> list[float]:
        torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in self._events[:count]]

    def _warm_up(self) -> None:
        """Loads the GPU until its clock rate stops rising. An idle one makes the first configs look slow."""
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


def _timing_event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)
