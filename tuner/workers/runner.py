"""The one child that checks and times, replaced whenever it dies or its word is in doubt."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from veritune.storage.errors import InputError, VerituneError
from veritune.storage.values import Config, key_of
from veritune.tuner.checking.case import CheckPolicy
from veritune.tuner.compilers import one_line
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.scope.devices import Device
from veritune.tuner.workers import shipping
from veritune.tuner.workers.messages import Problem, Verdict
from veritune.tuner.workers.process import Cancelled, Child, Stop, Surroundings
from veritune.tuner.workers.spawner import Spawner
from veritune.tuner.workers.torch_settings import TorchSettings

Ask = Callable[..., Verdict]
# A request that is no longer wanted may go on this long, because killing the child costs more.
_GRACE_S = 0.3


class Runner:
    def __init__(self, spawner: Spawner, surroundings: Surroundings, device: str | None) -> None:
        self._spawner, self._surroundings, self._wanted = spawner, surroundings, device
        self._lock = threading.RLock()
        self._standards: dict[str, CheckPolicy] = {}
        self._start()

    def open(self, stop: Stop) -> tuple[str, Device, str | None]:
        """The device that the child took: its name, its kind and its UUID."""
        with self._lock:
            if not self._child.is_alive:
                self._start()
            verdict = self._send(stop, 0.0, "open", self._wanted)
            if not verdict.ok:
                self._child.kill()
                raise verdict.value or VerituneError(f"No child process could be started: {verdict.reason}.")
            return verdict.value  # type: ignore[no-any-return]

    def load(self, kernel: Kernel, stop: Stop) -> None:
        """Gives the child a kernel, and makes sure that it has the very code that this process has."""
        with self._lock:
            self._standards.clear()
            self._pack = functools.cache(functools.partial(shipping.pack_kernel, kernel))
            self._settings, self._digests = TorchSettings.current(), (kernel.code.digest, kernel.judge.digest)
            verdict = self._load(stop)
        if not verdict.ok:
            raise InputError(
                f"{kernel.name} cannot be sent to a child process: {verdict.raised or verdict.reason}. "
                "Define it, and what it refers to, at the top level of a module that can be imported."
            )

    def hold_to(self, problem: Problem, standard: CheckPolicy) -> None:
        """Sets what configs are judged by on a problem, in this child and in any that replaces it."""
        with self._lock:
            if standard != self.standard(problem):
                self._standards[problem.key] = replace(
                    standard, voters=[dict(each) for each in standard.voters]
                )
                self._admitted.discard(problem.key)

    def standard(self, problem: Problem) -> CheckPolicy:
        return self._standards.get(problem.key, CheckPolicy())

    def release(self, problem: Problem | None) -> None:
        with self._lock:
            self._admitted -= {problem.key} if problem else set(self._admitted)
            self._child.post("release", problem and problem.key)

    @contextlib.contextmanager
    def turn(self, problem: Problem, configs: Sequence[Config], timeout: float, stop: Stop) -> Iterator[Ask]:
        """Has the child to oneself, to run `configs` on a problem."""

        def ask(request: str, *arguments: Any) -> Verdict:
            if stop.is_due:
                raise Cancelled
            if not (ready := self._make_ready(problem, stop)).ok:
                return ready
            own = set(map(key_of, configs))
            # A trace counts as another config: with no launches, the kernel may cache an unfilled table.
            self._has_run |= own | ({request} if request == "trace" else set())
            verdict = self._send(stop, timeout, request, problem.key, *arguments)
            if verdict.voter is None or verdict.voter in own:
                return verdict
            # Another config hung or crashed while it voted. It loses its vote, and this one is not blamed.
            standard = self.standard(problem)
            voters = [voter for voter in standard.voters if key_of(voter) != verdict.voter]
            self.hold_to(problem, replace(standard, voters=voters))
            return ask(request, *arguments)

        with self._lock:
            yield ask

    def confirmed(
        self,
        problem: Problem,
        config: Config,
        steps: Callable[[Ask, bool], Verdict],
        timeout: float,
        stop: Stop,
    ) -> Verdict:
        """The verdict of `steps`. A failure counts only from a child that ran no other config.

        Otherwise they are taken again in a new one, and told that this is a second look.
        """
        with self.turn(problem, [config], timeout, stop) as ask:
            is_shared = self._child.is_alive and bool(self._has_run - {key_of(config)})
            verdict = steps(ask, False)
            if verdict.ok or verdict.is_certain or not is_shared:
                return verdict
            self._child.kill()
            second = steps(ask, True)
            if not second.ok:
                return second
            return replace(second, reason=f"passed alone, after this beside other configs: {verdict.reason}")

    @contextlib.contextmanager
    def alone(self, problem: Problem, config: Config, stop: Stop) -> Iterator[None]:
        """Has a child to oneself in which no other config has left anything, such as a table in a cache."""
        with self.turn(problem, [], 0.0, stop) as ask:
            if self._has_run - {key_of(config)} and ask("holds_state").value is not False:
                self._child.kill()
            yield

    def close(self) -> None:
        self._child.kill()

    def _start(self) -> None:
        self._child = Child(self._spawner, self._surroundings)
        self._child.post("open", self._wanted)
        self._is_loaded = False
        self._admitted: set[str] = set()
        self._has_run: set[str] = set()

    def _load(self, stop: Stop) -> Verdict:
        """By name, else by value. Each new child is asked: the file may have been edited since the last."""
        for by_value in (False, True):
            try:
                packed = self._pack(by_value=by_value)
            except Exception as error:
                verdict = Verdict("unchecked", one_line(error))
                continue
            if not self._child.is_alive:
                self._start()
            verdict = self._send(stop, 0.0, "load", packed, self._settings)
            # By value it is the same code, even if the state of an installed package differs there.
            if verdict.ok and (by_value or verdict.value == self._digests):
                self._is_loaded = True
                self._admitted.clear()
                break
            self._child.kill()
        return verdict

    def _make_ready(self, problem: Problem, stop: Stop) -> Verdict:
        if not (last := self._child).is_alive:
            self._start()
            last.join()
        if not self._is_loaded and not (verdict := self._load(stop)).ok:
            return verdict
        if problem.key not in self._admitted:
            self._child.post("admit", problem, self.standard(problem))
            self._admitted.add(problem.key)
        return Verdict()

    def _send(self, stop: Stop, timeout: float, request: str, *arguments: Any) -> Verdict:
        due: list[float] = []

        def cancelled() -> bool:
            if not due and stop.is_due:
                due.append(time.monotonic())
            return bool(due) and time.monotonic() - due[0] > _GRACE_S

        return self._child.ask(request, *arguments, timeout=timeout, cancelled=cancelled)
