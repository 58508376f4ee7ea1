"""The GPU's own clock.

Events time whatever lies between them, a GPU that waits for the host included. So the GPU is first kept
busy, and a reading counts only if the host had queued every launch before the GPU began. That also makes
readings deaf to the compiles that load the host meanwhile.
"""

import time

import torch

from veritune.tuner.timing.clock import Launch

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

    def read(self, launch: Launch, count: int) -> list[float]:
        if time.monotonic() - self._last_used > _IDLE_S:
            self._wake()
        if launch.host_s is None:
            launch.host_s = self._queue(launch, 1)
        readings: list[float] = []
        while len(readings) < count:
            readings += self._batch(launch, min(count - len(readings), _BATCH))
        self._last_used = time.monotonic()
        return readings

    def _batch(self, launch: Launch, count: int) -> list[float]:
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

    def _queue(self, launch: Launch, count: int) -> float:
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
