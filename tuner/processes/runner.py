"""The runner as a job sees it: the one child that checks and times, replaced when it dies or is suspect."""

import functools
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import replace

from veritune.storage.errors import InputError, VerituneError
from veritune.storage.values import Config, key_of
from veritune.tuner.budget import Budget, Cancelled
from veritune.tuner.checking.case import CheckPolicy
from veritune.tuner.compilers import one_line
from veritune.tuner.failures import Cause, Failure
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.processes import pickling
from veritune.tuner.processes.cases import WorkloadSpec
from veritune.tuner.processes.child import Answer, Child, Request, Surroundings
from veritune.tuner.processes.compile_pool import PackedBinary
from veritune.tuner.processes.forkserver import ForkServer
from veritune.tuner.processes.harness import Harness, Host, OpenedDevice, TorchSettings
from veritune.tuner.processes.transfer import PackedArguments

# A request that is no longer wanted may go on this long, because killing the child costs more. If the kernel
# takes seconds to load, as one of vLLM's does, it may go on for this share of those.
_GRACE_S, _GRACE_SHARE = 0.3, 0.25


class Runner:
    """Brings each new child up to date with the device, the kernel and the workload that a request needs.

    Threads take turns. One that holds `lock` has the child to itself for several requests.
    """

    def __init__(self, server: ForkServer, surroundings: Surroundings, device: str | None) -> None:
        self._server, self._surroundings, self._device = server, surroundings, device
        self.lock = threading.RLock()
        self._policies: dict[str, CheckPolicy] = {}
        self._arguments: set[PackedArguments] = set()
        self._grace_s = _GRACE_S
        self._start()

    def open(self, budget: Budget) -> OpenedDevice:
        with self.lock:
            if not self._child.is_alive:
                self._start()
            if isinstance(opened := self._send(Request(Host.open, self._device), budget), Failure):
                self._child.kill()
                raise opened.error or VerituneError(f"No child process could be started: {opened.reason}.")
            return opened

    def load(self, kernel: Kernel, budget: Budget) -> None:
        """Gives the child a kernel, and makes sure that it has the very code that this process has."""
        with self.lock:
            self._policies.clear()
            self._pack = functools.cache(functools.partial(pickling.pack_kernel, kernel))
            self._settings, self._digests = TorchSettings.current(), (kernel.code.digest, kernel.judge.digest)
            self._conditions = kernel.readings.of_process()
            failure = self._load(budget)
        if failure:
            raise InputError(
                f"{kernel.name} cannot be sent to a child process: {failure.raised or failure.reason}. "
                "Define it, and what it refers to, at the top level of a module that can be imported."
            )

    def ask(
        self,
        spec: WorkloadSpec,
        request: Request[Harness, Answer],
        budget: Budget,
        runs: Collection[Config] = (),
    ) -> Answer | Failure:
        """Makes a request about a workload. `runs` are the configs that the request is about to run.

        If a signal from outside cuts it short, it is made once more.
        """
        keys, is_retry = set(map(key_of, runs)), False
        forwarded: Request[Host, Answer] = Request(Host.forward, spec.key, request)
        forwarded.name = request.name
        with self.lock:
            while True:
                if budget.is_spent:
                    raise Cancelled
                answer: Answer | Failure | None = self._prepare(spec, budget)
                if answer is None:
                    self._has_run |= keys
                    answer = self._send(forwarded, budget, spec.timeout)
                if isinstance(answer, Failure) and answer.was_killed and not is_retry:
                    is_retry = True
                    continue
                if not isinstance(answer, Failure) or answer.voter is None or answer.voter in keys:
                    return answer
                # Another config hung or crashed as it voted. It loses its vote, and this one is not blamed.
                voters = [each for each in self.policy(spec).voters if key_of(each) != answer.voter]
                self.set_policy(spec, replace(self.policy(spec), voters=voters))

    def trace(
        self, spec: WorkloadSpec, config: Config, shape: Config | None, budget: Budget
    ) -> list[PackedBinary]:
        """The binaries that a config still needs. If the trace fails, the run will show what is wrong."""
        with self.lock:
            binaries = self.ask(spec, Request(Harness.trace, config, shape), budget, [config])
            # A trace counts as another config: with no launches, a kernel may cache an unfilled table.
            self._has_run.add("trace")
        return [] if isinstance(binaries, Failure) else binaries

    def confirm(
        self, config: Config, steps: Callable[[Failure | None], Answer | Failure]
    ) -> Answer | Failure:
        """Takes the steps of a check. A failure counts only from a child that has run no other config,
        and a crash only if it happens twice.

        So the steps may be taken again in a new child, and are then given the first failure.
        """
        with self.lock:
            is_shared = self._has_run_others(config)
            first = steps(None)
            if not isinstance(first, Failure) or first.is_certain or first.was_killed:
                return first
            if not is_shared and first.status != "crashed":
                return first
            self._child.kill()
            return steps(first)

    def isolate(self, spec: WorkloadSpec, config: Config, budget: Budget) -> None:
        """Replaces the child if another config may have left something there, such as a table in a cache."""
        with self.lock:
            # A failure to answer counts as a yes.
            if self._has_run_others(config) and self.ask(spec, Request(Harness.holds_state), budget):
                self._child.kill()

    def policy(self, spec: WorkloadSpec) -> CheckPolicy:
        return self._policies.get(spec.key, CheckPolicy())

    def set_policy(self, spec: WorkloadSpec, policy: CheckPolicy) -> None:
        """Sets how configs are judged on a workload, in this child and in any that replaces it."""
        with self.lock:
            self._policies[spec.key] = policy
            if spec.key in self._admitted:
                self._child.post(Request(Host.set_policy, spec.key, policy))

    def release(self, spec: WorkloadSpec) -> None:
        """Frees a workload's memory. A later request builds the workload again."""
        with self.lock:
            self._admitted.discard(spec.key)
            self._child.post(Request(Host.release, spec.key))

    def end_job(self) -> None:
        """Frees all of the job's memory now, here and in the child: the program may need it next."""
        with self.lock:
            self._admitted.clear()
            self._child.post(Request(Host.release_all))
            while self._arguments:
                self._arguments.pop().discard()

    def close(self) -> None:
        self._child.kill()

    def _start(self) -> None:
        self._child = Child(self._server, self._surroundings, Host)
        self._child.post(Request(Host.open, self._device))
        self._is_loaded = False
        self._admitted: set[str] = set()
        self._has_run: set[str] = set()

    def _has_run_others(self, config: Config) -> bool:
        return self._child.is_alive and bool(self._has_run - {key_of(config)})

    def _load(self, budget: Budget) -> Failure | None:
        """Sends the kernel by name, or else by value. Its file may have been edited since the last child."""
        for by_value in (False, True):
            try:
                packed = self._pack(by_value=by_value)
            except Exception as error:
                failure = Failure(Cause.UNCHECKED, one_line(error))
                continue
            if not self._child.is_alive:
                self._start()
            began = time.monotonic()
            loaded = self._send(Request(Host.load, packed, self._settings), budget)
            self._grace_s = max(self._grace_s, _GRACE_SHARE * (time.monotonic() - began))
            if isinstance(loaded, Failure):
                failure = loaded
            # By value it is the same code, even if the state of an installed package differs there.
            elif by_value or (loaded[0] == self._digests and loaded[1].agree_with(self._conditions)):
                self._is_loaded = True
                self._admitted.clear()
                return None
            self._child.kill()
        return failure

    def _prepare(self, spec: WorkloadSpec, budget: Budget) -> Failure | None:
        if not (last := self._child).is_alive:
            self._start()
            last.join()
        if not self._is_loaded and (failure := self._load(budget)):
            return failure
        if spec.key in self._admitted:
            return None
        if spec.packed is not None:
            self._arguments.add(spec.packed)
        failure = self._send(Request(Host.admit, spec, self.policy(spec)), budget)
        if failure is None:
            self._admitted.add(spec.key)
        elif spec.packed is not None and spec.packed.is_shared:
            spec.packed.move_to_host()
            return self._prepare(spec, budget)
        return failure

    def _send(self, request: Request[Host, Answer], budget: Budget, timeout: float = 0.0) -> Answer | Failure:
        spent_at: list[float] = []

        def is_cancelled() -> bool:
            if not spent_at and budget.is_spent:
                spent_at.append(time.monotonic())
            return bool(spent_at) and time.monotonic() - spent_at[0] > self._grace_s

        return self._child.ask(request, timeout=timeout, is_cancelled=is_cancelled)
