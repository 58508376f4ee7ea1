"""The evaluator that uses real hardware. Each config goes its own way, so there are no rounds."""

import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from veritune.storage.values import Config
from veritune.tuner.search.evaluator import Trial
from veritune.tuner.workers.messages import Verdict
from veritune.tuner.workers.process import Cancelled, Stop

Outcome = tuple[Config, Verdict]


class HardwareEvaluator:
    """Runs `attempt` on threads, `width` at a time. `record` stores the outcomes as trials.

    `prepare` is given the first configs, and ends before any is attempted.
    """

    def __init__(
        self,
        prepare: Callable[[list[Config]], None],
        attempt: Callable[[Config], Verdict],
        record: Callable[[list[Outcome]], list[Trial]],
        width: int,
        stop: Stop,
    ) -> None:
        self.width, self._attempt, self._record, self._stop = width, attempt, record, stop
        self._threads = ThreadPoolExecutor(width, "veritune-trial")
        self._ended: queue.SimpleQueue[tuple[Config, Future[Verdict]]] = queue.SimpleQueue()
        self._prepare = prepare
        self._held: list[Config] | None = []
        self.was_cut_short = False

    def submit(self, config: Config) -> None:
        if self._held is not None:
            self._held.append(config)
            return
        self._threads.submit(self._attempt, config).add_done_callback(
            lambda done: self._ended.put((config, done))
        )

    def start(self) -> None:
        if (held := self._held) is not None:
            self._held = None
            self._prepare(held)
            for config in held:
                self.submit(config)

    def collect(self) -> list[Trial]:
        self.start()
        while not self._stop.is_due:
            if trials := self._drain(0.02):
                return trials
        self.was_cut_short = True
        return []

    def close(self) -> None:
        """Drops what is still in flight, and keeps what ended meanwhile."""
        self._stop.request()
        self._threads.shutdown(cancel_futures=True)
        self._drain(0.0)

    def _drain(self, wait: float) -> list[Trial]:
        outcomes: list[Outcome] = []
        while True:
            try:
                config, future = self._ended.get(timeout=0.0 if outcomes else wait)
            except queue.Empty:
                return self._record(outcomes) if outcomes else []
            if not (future.cancelled() or isinstance(future.exception(), Cancelled)):
                outcomes.append((config, future.result()))
