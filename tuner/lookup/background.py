"""Work that no call waits for, and waiting a bounded time for work that one must."""

import atexit
import contextlib
import logging
import multiprocessing.util
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

log = logging.getLogger("veritune")

T = TypeVar("T")
TICK_S = 2.0
_PATIENCE_S, _SLICE_S, _REFUND_S = 0.7, 0.025, 0.01


class Patience:
    """The time that a process will still wait for one database. Quick answers cost none, and earn some."""

    def __init__(self, seconds: float = _PATIENCE_S) -> None:
        self._left_s = seconds

    def run(self, work: Callable[[], T]) -> T:
        """In a thread, as no timeout covers a name lookup, a dribbling server or a dead mount."""
        results: list[T] = []
        errors: list[BaseException] = []
        done = threading.Event()

        def attempt() -> None:
            try:
                results.append(work())
            except BaseException as error:
                errors.append(error)
            done.set()

        thread = threading.Thread(target=attempt, name="veritune-read", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python is shutting down, or may start no more threads.
            return work()
        if not self.wait(done, thread):
            raise TimeoutError
        if errors:
            raise errors[0]
        return results[0]

    def wait(self, done: threading.Event, worker: threading.Thread) -> bool:
        """Time counts while the worker is blocked, not while it parses a large file or awaits the GIL."""
        left_s, then = self._left_s, _Clocks.of(worker)
        if done.wait(_SLICE_S):
            self._left_s = min(_PATIENCE_S, self._left_s + _REFUND_S)
            return True
        while True:
            now = _Clocks.of(worker)
            left_s, then = left_s - now.blocked_since(then), now
            if done.is_set() or left_s <= 0:
                self._left_s = min(self._left_s, left_s)
                return done.is_set()
            done.wait(_SLICE_S)


class _Clocks(NamedTuple):
    wall: float
    process: float
    worker: float

    @classmethod
    def of(cls, worker: threading.Thread) -> "_Clocks":
        return cls(time.monotonic(), time.process_time(), _cpu_seconds(worker))

    def blocked_since(self, then: "_Clocks") -> float:
        wall, process, worker = (now - before for now, before in zip(self, then, strict=True))
        # A thread that waits for the GIL wakes every few milliseconds. One that waits for an answer does not.
        if worker > _SLICE_S / 10 or (worker != 0 and process > wall / 10):
            return 0.0
        return wall if process > wall / 10 else min(wall, 2 * _SLICE_S)  # The process may have been stopped.


def _cpu_seconds(thread: threading.Thread) -> float:
    try:  # Linux's clock for a thread, by its id: pthread_getcpuclockid may crash on one that has ended.
        return time.clock_gettime((~(thread.native_id or 0) << 3) | 6)
    except OSError:
        return 0.0


class Chores:
    """A thread that does what it is given, and calls `tick` now and then; at exit, with True."""

    def __init__(self, tick: Callable[[bool], None], finish: Callable[[], None]) -> None:
        self._tick, self._finish, self._pid = tick, finish, os.getpid()
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="veritune-chores", daemon=True)
        self._starter: dict[None, object] = {}
        self._is_started = self._is_over = False

    def start(self) -> None:
        """Of several threads one starts it, with no lock that a fork could leave held."""
        if self._starter.setdefault(None, token := object()) is token:
            with contextlib.suppress(RuntimeError):
                self._thread.start()
                self._is_started = True
                # A child of multiprocessing leaves without calling what atexit was given.
                multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)
                atexit.register(self._at_exit)

    def add(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)
        self.start()

    def drain(self, patience: Patience) -> None:
        """Waits for all that is left to do, but not for long."""
        if self._is_started:
            done = threading.Event()
            self._jobs.put(lambda: self._tick(True))
            self._jobs.put(done.set)
            patience.wait(done, self._thread)

    def _at_exit(self) -> None:
        if self._pid == os.getpid() and not self._is_over:
            self._is_over = True
            self._finish()

    def _work(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=TICK_S)
            except queue.Empty:
                job = self._tick_in_passing
            try:
                job()
            except Exception as error:  # Nothing that is done here may disturb a program that serves.
                log.debug("A chore was left undone: %r", error)

    def _tick_in_passing(self) -> None:
        self._tick(False)
