"""Work that threads do in turn, and that a fork waits for. No call that has a plan comes here."""

import contextlib
import os
import threading
from collections.abc import Iterator


class Turns:
    """A lock that gives way after `seconds`: its holder may be waiting for an import, or for a dead disk."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._lock, self._forking = seconds, threading.RLock(), threading.local()
        os.register_at_fork(before=self._hold, after_in_parent=self._release, after_in_child=self._renew)

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        lock = self._lock
        is_held = lock.acquire(timeout=self._seconds)
        try:
            yield
        finally:
            if is_held:
                lock.release()

    def _hold(self) -> None:
        self._forking.is_held = self._lock.acquire(timeout=self._seconds)

    def _release(self) -> None:
        if self._forking.is_held:
            self._lock.release()

    def _renew(self) -> None:
        self._lock = threading.RLock()


# Neither pydantic's first use of a model nor Python 3.11's parser is safe in two threads at once.
building = Turns(5.0)
# A child that was forked during a SQLite transaction would find that file locked for good.
writing = Turns(0.25)
