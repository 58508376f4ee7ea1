"""`tune --gpus`: one job's workloads, spread over this machine's devices with no queue between."""

import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import wait

from veritune.storage.errors import InputError, VerituneError
from veritune.storage.wording import listing
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.results import Interrupted, Progress, Result
from veritune.tuner.service.worker.executor import Executor
from veritune.tuner.service.worker.messages import Ended, Gone, Ready, Setup, Tune
from veritune.tuner.service.worker.slots import Slot

log = logging.getLogger("veritune")

_LEAST_S = 1.0


@dataclass(frozen=True)
class Piece:
    """One workload. Its order's `seconds` limits the `siblings` workloads of its kernel together."""

    request: Tune
    siblings: int


class Spread:
    """Making one starts the devices' processes, so that their imports overlap the caller's."""

    def __init__(self, slots: Sequence[Slot], setup: Setup, seconds: float | None) -> None:
        self._slots, self._setup, self._seconds = slots, setup, seconds
        self._deadline = time.monotonic() + (seconds or math.inf)
        self._executors = [Executor(slot, setup) for slot in slots]
        self._running: dict[int, int] = {}  # The piece of each device.
        self._results: dict[int, Result] = {}
        self._refusals: list[InputError] = []
        self._retried: set[int] = set()
        self._models: set[str] = set()

    def close(self) -> None:
        for executor in self._executors:
            executor.close()

    def tune(self, pieces: Sequence[Piece], progress: Callable[[Progress], None]) -> list[Result]:
        """A result for each piece, in order. Ctrl-C is as in `tune`."""
        self._pieces, self._waiting, self._progress = pieces, deque(range(len(pieces))), progress
        try:
            self._work()
        except KeyboardInterrupt:
            self._waiting.clear()
            self._retried.update(self._running.values())
            for device in self._running:
                self._executors[device].wind_down()
            with contextlib.suppress(KeyboardInterrupt):
                self._work()
            raise Interrupted(self._in_order()) from None
        if len(self._refusals) == len(pieces):
            raise self._refusals[0]
        return self._in_order()

    def _in_order(self) -> list[Result]:
        return [result for _, result in sorted(self._results.items())]

    def _work(self) -> None:
        while self._waiting or self._running:
            for device, executor in enumerate(self._executors):
                if executor.is_free and self._waiting:
                    self._running[device] = self._waiting.popleft()
                    executor.ask(self._timed(self._pieces[self._running[device]]))
            wait([executor.channel for executor in self._executors], 0.2)
            for device, executor in enumerate(self._executors):
                self._hear(device, executor.receive(0))

    def _timed(self, piece: Piece) -> Tune:
        """With its share of what is left of the limits."""
        order, devices = piece.request.order, len(self._executors)
        limit = min(order.seconds or math.inf, self._seconds or math.inf)
        if limit == math.inf:
            return piece.request
        whole = (self._deadline - time.monotonic()) / math.ceil((len(self._waiting) + 1) / devices)
        own = (order.seconds or math.inf) / math.ceil(piece.siblings / devices)
        timeout = Options(seconds=limit, timeout=order.timeout).timeout_s
        changes = {"seconds": max(min(whole, own), min(limit, _LEAST_S)), "timeout": timeout}
        return replace(piece.request, order=order.model_copy(update=changes))

    def _hear(self, device: int, message: object) -> None:
        if isinstance(message, Progress):
            self._progress(
                replace(
                    message, number=self._running[device] + 1, workloads=len(self._pieces), seconds_left=None
                )
            )
        elif isinstance(message, Ready) and message.device not in self._models:
            self._models.add(message.device)
            if len(self._models) > 1:
                log.warning(
                    "The devices differ (%s), and each workload is tuned on one alone.", listing(self._models)
                )
        elif isinstance(message, Ended):
            number = self._running.pop(device)
            if message.result is not None:
                self._results[number] = message.result
            elif isinstance(message.error, InputError):  # Such as sizes that the kernel declines.
                self._refusals.append(message.error)
                self._give_up(number, str(message.error))
            elif message.error is not None:
                raise message.error
        elif isinstance(message, Gone):
            self._replace(device, message)

    def _replace(self, device: int, gone: Gone) -> None:
        if not self._executors[device].has_started:
            raise gone.error or VerituneError(
                f"The process for {self._slots[device].label} {gone.cause} as it started."
            )
        self._executors[device] = Executor(self._slots[device], self._setup)
        if (number := self._running.pop(device, None)) is None:
            return
        if number in self._retried:
            self._give_up(number, f"The process that tuned it {gone.cause}.")
        else:
            self._retried.add(number)
            self._waiting.appendleft(number)

    def _give_up(self, number: int, why: str) -> None:
        order = self._pieces[number].request.order
        self._results[number] = Result(
            kernel=order.kernel,
            shape=order.shape,
            dtype=None,
            device=min(self._models),
            trials=[],
            notes=[why],
        )
