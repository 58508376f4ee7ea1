"""The compile pool: a process for each core, none of which touches the GPU."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from veritune.tuner.workers.messages import Order, Verdict
from veritune.tuner.workers.process import Cancelled, Child, Stop, Surroundings
from veritune.tuner.workers.spawner import Spawner

log = logging.getLogger("veritune")
_NICENESS = 10  # The child that feeds the GPU must never wait for a core.


class Compilers:
    def __init__(self, spawner: Spawner, surroundings: Surroundings, size: int) -> None:
        self.size, self._spawner, self._surroundings = size, spawner, surroundings
        self._threads = ThreadPoolExecutor(size, "veritune-compile")
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        self._busy: set[Child] = set()
        self._lock = threading.Lock()
        self._is_paused = False
        self._builds: dict[str, tuple[Future[Verdict], list[Stop]]] = {}

    def start(self) -> None:
        """Forks the processes ahead of the first order."""
        for _ in range(self.size - self._idle.qsize() - len(self._busy)):
            self._idle.put(self._new())

    def build(self, order: Order, timeout: float, stop: Stop) -> Future[Verdict]:
        """Configs that need the same binary share one compile, which ends when none of them wants it."""
        with self._lock:
            if order.key not in self._builds:
                stops: list[Stop] = []
                self._builds[order.key] = self._threads.submit(self._build, order, timeout, stops), stops
            future, stops = self._builds[order.key]
            stops.append(stop)
            return future

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Holds every compile still, for a timing in which the host takes part."""
        self._pause(True)
        try:
            yield
        finally:
            self._pause(False)

    def forget(self) -> None:
        with self._lock:
            self._builds.clear()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while not self._idle.empty():
            self._idle.get().kill()

    def _pause(self, paused: bool) -> None:
        with self._lock:
            self._is_paused = paused
            for child in self._busy:
                child.pause(paused)

    def _new(self) -> Child:
        return Child(self._spawner, self._surroundings, _NICENESS)

    def _build(self, order: Order, timeout: float, stops: list[Stop]) -> Verdict:
        def cancelled() -> bool:
            with self._lock:
                if is_unwanted := all(stop.is_due for stop in stops):
                    self._builds.pop(order.key, None)
                return is_unwanted

        if cancelled():
            raise Cancelled
        try:
            child = self._idle.get_nowait()
        except queue.Empty:
            child = self._new()
        verdict = self._ask(child, order, timeout, cancelled)
        if verdict.status == "crashed":  # It may have been an earlier compile that damaged the process.
            verdict = self._ask(self._new(), order, timeout, cancelled)
        if verdict.status == "unchecked" or (verdict.ok and verdict.value[0] != order.key):
            log.info(
                "A binary could not be compiled in the pool, so its launch will. %s", verdict.reason or ""
            )
            return Verdict(value=0.0)
        if verdict.ok:
            return Verdict(value=verdict.value[1])
        return replace(verdict, reason=f"its compile failed: {verdict.reason}", is_certain=True)

    def _ask(self, child: Child, order: Order, timeout: float, cancelled: Callable[[], bool]) -> Verdict:
        with self._lock:
            self._busy.add(child)
            if self._is_paused:
                child.pause(True)
        try:
            return child.ask("compile", order, timeout=timeout, cancelled=cancelled)
        finally:
            with self._lock:
                self._busy.discard(child)
                if child.is_alive:
                    if child.is_paused:
                        child.pause(False)
                    self._idle.put(child)
