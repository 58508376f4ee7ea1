"""One child as its parent sees it: a request ends in a verdict, whatever becomes of the process."""

import contextlib
import logging
import math
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from veritune.tuner.workers.messages import Tick, Verdict
from veritune.tuner.workers.spawner import Spawner, search_path

log = logging.getLogger("veritune")

# Imports, inputs and references are not the config's doing, so its timeout does not hold for them.
_OWN_WORK_S = 600.0


class Cancelled(Exception):
    """Nobody wants the answer any longer."""


@dataclass
class Stop:
    """Says when work should end: at a deadline, on request, or when its parent does."""

    parent: "Stop | None" = None
    deadline: float = math.inf
    _is_requested: bool = False

    def request(self) -> None:
        self._is_requested = True

    @property
    def seconds_left(self) -> float:
        if self._is_requested:
            return 0.0
        return min(self.deadline - time.monotonic(), self.parent.seconds_left if self.parent else math.inf)

    @property
    def is_due(self) -> bool:
        return self.seconds_left <= 0


@dataclass(frozen=True)
class Surroundings:
    """What a child takes over from the calling process."""

    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    folder: str = field(default_factory=os.getcwd)
    path: list[str] = field(default_factory=search_path)


class Child:
    def __init__(self, spawner: Spawner, surroundings: Surroundings, niceness: int = 0) -> None:
        self._spawner = spawner
        self._token, self._channel = spawner.spawn()
        self._unread = 0
        self.is_alive, self.is_paused = True, False
        self.post("adopt", surroundings.environment, surroundings.folder, surroundings.path, niceness)

    def post(self, request: str, *arguments: Any) -> None:
        """Sends a request whose answer nobody waits for."""
        self._unread += 1
        with contextlib.suppress(OSError):  # The child's death shows when its answer is read.
            self._channel.send((request, arguments))

    def ask(self, request: str, *arguments: Any, timeout: float, cancelled: Callable[[], bool]) -> Verdict:
        """`timeout` is for each stretch of the config's own code. A cancelled request kills the child."""
        began = time.monotonic()
        try:
            self.post(request, *arguments)
            verdict = self._wait(timeout, cancelled)
        except BaseException:
            self.kill()
            raise
        log.debug("%s: %s after %.4f s", request, verdict.status, time.monotonic() - began)
        if verdict.ends_child:
            self.kill()
        return verdict

    def pause(self, paused: bool) -> None:
        self.is_paused = paused
        self._spawner.signal(self._token, "SIGSTOP" if paused else "SIGCONT")

    def kill(self) -> None:
        if self.is_alive:
            self.is_alive = False
            self._spawner.signal(self._token, "SIGKILL")
            self._channel.close()

    def join(self) -> None:
        """Waits for a killed child to be gone, and its memory with it."""
        self._spawner.exit_code(self._token)

    def _wait(self, timeout: float, cancelled: Callable[[], bool]) -> Verdict:
        tick, waited = Tick(False), 0.0
        while True:
            began = time.monotonic()
            try:
                message = self._channel.recv() if self._channel.poll(0.02) else None
            except (EOFError, OSError):
                return self._lost(tick, "crashed", _cause_of_death(self._spawner.exit_code(self._token)))
            if isinstance(message, Verdict):
                self._unread -= 1
                if not self._unread:
                    return message
            elif isinstance(message, Tick):
                tick, waited = message, -message.extra_s
            elif not self.is_paused:
                waited += min(time.monotonic() - began, 1.0)  # Not the time for which the job was suspended.
            limit = timeout if tick.in_config else max(timeout, _OWN_WORK_S)
            if waited > limit:
                return self._lost(tick, "timeout", f"did not end within {limit:g} s")
            if cancelled():
                raise Cancelled

    def _lost(self, tick: Tick, status: Any, cause: str) -> Verdict:
        if tick.in_config:
            return Verdict(status, f"it {cause}", ends_child=True, voter=tick.voter)
        where = f"; see {self._spawner.log}" if status == "crashed" else ""
        return Verdict(
            "unchecked", f"outside the config's own code, its process {cause}{where}", ends_child=True
        )


def _cause_of_death(code: int | None) -> str:
    if code is None or code >= 0:
        return "exited" if code is None else f"exited with status {code}"
    hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name}{hint}"
