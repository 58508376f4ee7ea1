"""`tune --gpus`: one job's workloads, shared out among this machine's devices with no queue between."""

import contextlib
import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import wait

from veritune.storage.errors import InputError, VerituneError
from veritune.storage.wording import listing
from veritune.tuner.budget import LEAST_SHARE_S, Budget
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.results import Interrupted, Progress, Result
from veritune.tuner.service.worker.executor import (
    Executor,
    ExecutorExited,
    ExecutorReady,
    ExecutorSetup,
    FromExecutor,
    OrderEnded,
    TuneOrder,
)
from veritune.tuner.service.worker.slots import Slot

log = logging.getLogger("veritune")


class MultiGpuJob:
    """Gives each device the next workload when it is free.

    The executors start when it is made, so that their imports overlap the caller's.
    """

    def __init__(self, slots: Sequence[Slot], setup: ExecutorSetup, seconds: float | None) -> None:
        self._seconds, self._budget = seconds, Budget(seconds)
        self._executors = [Executor(slot, setup) for slot in slots]
        self._running: dict[Executor, int] = {}  # Workloads are known by their positions.
        self._results: dict[int, Result] = {}
        self._on_last_attempt: set[int] = set()
        self._refusals: list[InputError] = []
        self._models: set[str] = set()

    def tune(
        self, orders: Sequence[tuple[TuneOrder, int]], progress: Callable[[Progress], None]
    ) -> list[Result]:
        """A result for each order. As in `tune`, one Ctrl-C stores the best so far, and two abort.

        Each order comes with the number of its kernel's workloads, which share its `seconds`.
        """
        self._orders, self._waiting, self._progress = orders, deque(range(len(orders))), progress
        try:
            self._work()
        except KeyboardInterrupt:
            self._waiting.clear()
            self._on_last_attempt.update(self._running.values())
            for executor in self._running:
                executor.wind_down()
            with contextlib.suppress(KeyboardInterrupt):
                self._work()
            raise Interrupted(self._sorted_results()) from None
        if len(self._refusals) == len(orders):
            raise self._refusals[0]
        return self._sorted_results()

    def close(self) -> None:
        for executor in self._executors:
            executor.close()

    def _sorted_results(self) -> list[Result]:
        return [result for _, result in sorted(self._results.items())]

    def _work(self) -> None:
        while self._waiting or self._running:
            for executor in self._executors:
                if executor.is_free and self._waiting:
                    self._running[executor] = self._waiting.popleft()
                    executor.ask(self._with_time_share(*self._orders[self._running[executor]]))
            wait([executor.channel for executor in self._executors], 0.2)
            for executor in self._executors:
                self._handle(executor, executor.receive(0))

    def _with_time_share(self, request: TuneOrder, siblings: int) -> TuneOrder:
        """Limits a workload to its share of the job's remaining time, and of its kernel's."""
        order, devices = request.order, len(self._executors)
        limit = min(order.seconds or math.inf, self._seconds or math.inf)
        if limit == math.inf:
            return request
        of_job = self._budget.seconds_for(1, of=math.ceil((len(self._waiting) + 1) / devices))
        of_kernel = (order.seconds or math.inf) / math.ceil(siblings / devices)
        timeout = Options(seconds=limit, timeout=order.timeout).timeout_s
        changes = {"seconds": max(min(of_job, of_kernel), min(limit, LEAST_SHARE_S)), "timeout": timeout}
        return replace(request, order=order.model_copy(update=changes))

    def _handle(self, executor: Executor, message: FromExecutor | None) -> None:
        if isinstance(message, Progress):
            number = self._running[executor] + 1
            self._progress(replace(message, number=number, workloads=len(self._orders), seconds_left=None))
        elif isinstance(message, ExecutorReady) and message.device not in self._models:
            self._models.add(message.device)
            if len(self._models) > 1:
                models = listing(self._models)
                log.warning("The devices differ (%s), and each workload is tuned on one alone.", models)
        elif isinstance(message, OrderEnded):
            workload = self._running.pop(executor)
            if message.result is not None:
                self._results[workload] = message.result
            elif isinstance(message.error, InputError):  # Such as sizes that the kernel declines.
                self._refusals.append(message.error)
                self._give_up(workload, str(message.error))
            elif message.error is not None:
                raise message.error
        elif isinstance(message, ExecutorExited):
            self._restart_executor(executor, message)

    def _restart_executor(self, executor: Executor, exited: ExecutorExited) -> None:
        """The workload that it died on gets one more attempt."""
        if not executor.has_started:
            label = executor.slot.label
            raise exited.error or VerituneError(f"The process for {label} {exited.cause} as it started.")
        executor.start()
        if (workload := self._running.pop(executor, None)) is None:
            return
        if workload in self._on_last_attempt:
            self._give_up(workload, f"The process that tuned it {exited.cause}.")
        else:
            self._on_last_attempt.add(workload)
            self._waiting.appendleft(workload)

    def _give_up(self, workload: int, why: str) -> None:
        request, _ = self._orders[workload]
        order, model = request.order, min(self._models)
        self._results[workload] = Result(
            kernel=order.kernel, shape=order.shape, dtype=None, device=model, trials=[], notes=[why]
        )
