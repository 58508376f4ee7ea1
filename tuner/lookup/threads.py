"""The threads and locks of a serving process. None of them may hold a call up for long, or break a fork."""

import atexit
import contextlib
import logging
import multiprocessing.util
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

log = logging.getLogger("veritune")

T = TypeVar("T")
_TICK_S = 2.0
_WAIT_LIMIT_S = 0.7
_POLL_S = 0.025  # An answer that comes within this time costs the limit nothing.
_REFUND_S = 0.01  # What such an answer gives back to the limit.


class ForkSafeLock:
    """A lock that a fork waits for, and that the child gets unlocked.

    A thread goes on without it after `timeout_s`, as the holder may be stuck on an import or a dead disk.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s, self._lock, self._forking = timeout_s, threading.RLock(), threading.local()
        os.register_at_fork(
            before=self._before_fork, after_in_parent=self._in_parent, after_in_child=self._in_child
        )

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        lock = self._lock
        is_held = lock.acquire(timeout=self._timeout_s)
        try:
            yield
        finally:
            if is_held:
                lock.release()

    def _before_fork(self) -> None:
        self._forking.is_held = self._lock.acquire(timeout=self._timeout_s)

    def _in_parent(self) -> None:
        if self._forking.is_held:
            self._lock.release()

    def _in_child(self) -> None:
        self._lock = threading.RLock()


# Neither pydantic's first use of a model nor Python 3.11's parser is safe in two threads at once.
parsing_lock = ForkSafeLock(5.0)
# A child that was forked during a SQLite transaction would find that file locked for good.
sqlite_lock = ForkSafeLock(0.25)


class WaitLimit:
    """The time that a process will still wait for one database, summed over all its slow answers."""

    def __init__(self, seconds: float = _WAIT_LIMIT_S) -> None:
        self._left_s = self._most_s = seconds

    def run(self, work: Callable[[], T]) -> T:
        """Returns what `work` does, or raises `TimeoutError` when the limit is used up.

        It runs in a thread, because no socket timeout covers DNS, a trickling server or a dead mount.
        """
        result, done = Future[T](), threading.Event()

        def attempt() -> None:
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)
            done.set()

        thread = threading.Thread(target=attempt, name="veritune-read", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python is shutting down, or may start no more threads.
            return work()
        self.wait(done, thread)
        return result.result(timeout=0)

    def wait(self, done: threading.Event, worker: threading.Thread) -> None:
        """Waits until `done` is set or the limit is used up.

        Only the time that the worker is blocked counts, not the time that it computes or waits for the GIL.
        """
        left_s, then = self._left_s, _Clocks.of(worker)
        if done.wait(_POLL_S):
            self._left_s = min(self._most_s, self._left_s + _REFUND_S)
            return
        while True:
            now = _Clocks.of(worker)
            left_s, then = left_s - now.blocked_since(then), now
            if done.is_set() or left_s <= 0:
                self._left_s = min(self._left_s, left_s)
                return
            done.wait(_POLL_S)


class _Clocks(NamedTuple):
    """The wall clock, with the CPU time of the process and of one worker thread."""

    wall: float
    process: float
    worker: float

    @classmethod
    def of(cls, worker: threading.Thread) -> "_Clocks":
        try:  # Linux's clock for a thread, by its id: pthread_getcpuclockid may crash on one that has ended.
            worker_s = time.clock_gettime((~(worker.native_id or 0) << 3) | 6)
        except OSError:
            worker_s = 0.0
        return cls(time.monotonic(), time.process_time(), worker_s)

    def blocked_since(self, then: "_Clocks") -> float:
        wall, process, worker = (now - before for now, before in zip(self, then, strict=True))
        # A thread that waits for the GIL wakes every few milliseconds. One that waits for an answer does not.
        if worker > _POLL_S / 10 or (worker != 0 and process > wall / 10):
            return 0.0
        return wall if process > wall / 10 else min(wall, 2 * _POLL_S)  # The process may have been stopped.


class BackgroundThread:
    """Runs tasks that no call waits for. It calls `when_idle` every two seconds, and `at_exit` once."""

    def __init__(self, when_idle: Callable[[], None], at_exit: Callable[[], None]) -> None:
        self._when_idle, self._at_exit, self._pid = when_idle, at_exit, os.getpid()
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="veritune-background", daemon=True)
        self._starter: dict[None, object] = {}
        self._is_started = self._has_exited = False

    def start(self) -> None:
        # `setdefault` picks one of several threads, with no lock that a fork could leave held.
        if self._starter.setdefault(None, token := object()) is token:
            with contextlib.suppress(RuntimeError):
                self._thread.start()
                self._is_started = True
                # A child of multiprocessing exits without running atexit's functions.
                multiprocessing.util.Finalize(None, self._exit, exitpriority=0)
                atexit.register(self._exit)

    def submit(self, task: Callable[[], object]) -> None:
        self._tasks.put(task)
        self.start()

    def drain(self, last_task: Callable[[], object], limit: WaitLimit) -> None:
        """Waits, within the limit, for the queued tasks and then for `last_task`."""
        if self._is_started:
            done = threading.Event()
            self._tasks.put(last_task)
            self._tasks.put(done.set)
            limit.wait(done, self._thread)

    def _exit(self) -> None:
        if self._pid == os.getpid() and not self._has_exited:
            self._has_exited = True
            self._at_exit()

    def _work(self) -> None:
        while True:
            try:
                task = self._tasks.get(timeout=_TICK_S)
            except queue.Empty:
                task = self._when_idle
            try:
                task()
            except Exception as error:  # Nothing that is done here may disturb the program that serves.
                log.debug("A background task failed: %r", error)
