"""One workload on one device, and all that a job can do with it. `building.py` makes it."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from typing import Any

from veritune.storage import resolve
from veritune.storage.bucket import Bucket
from veritune.storage.records import Entry, Revocation, Scope
from veritune.storage.values import Config, Shape, at_shape, key_of, words
from veritune.tuner.budget import Budget, Cancelled
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.space import Space
from veritune.tuner.failures import Cause, Failure
from veritune.tuner.jobs import narrowing
from veritune.tuner.jobs.options import Options
from veritune.tuner.lookup import assumptions
from veritune.tuner.lookup.assumptions import Observation
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.processes.cases import WorkloadSpec
from veritune.tuner.processes.child import Answer, Request
from veritune.tuner.processes.compile_pool import Compile, PackedBinary
from veritune.tuner.processes.device import DeviceProcesses
from veritune.tuner.processes.harness import Harness, Timing

log = logging.getLogger("veritune")

# A fault that shows in one run of five escapes this many runs with a chance below one in a million.
RUNS = 64
_REPEAT_S = 20.0  # The most that those runs may take.
_SWEEP_RUNS, _SWEEP_S = 10, 0.1  # The same for each other shape of the bucket.


@dataclass
class Coverage:
    """The shapes on which a config passed, and those that could not be checked, each with the reason."""

    checked: list[Shape] = field(default_factory=list)
    unchecked: list[tuple[Shape, str]] = field(default_factory=list)


@dataclass(eq=False)
class Workload:
    """Compiles, checks and times configs on one call of a kernel. No config can harm the calling process.

    A method returns a `Failure` if the config does not pass, and raises `Cancelled` when its budget is spent.
    """

    kernel: Kernel
    processes: DeviceProcesses
    options: Options  # The job's.
    spec: WorkloadSpec
    shape: dict[str, Any]
    scope: Scope
    bucket: Bucket
    space: Space
    default: dict[str, Any]
    nbytes: int  # The size of its tensors.
    gradients: Sequence[str]  # The labels of the arguments that need gradients.
    extra_checks: Sequence[str]  # The names of the checks that its arguments call for, beyond the usual.
    observed: Observation  # What the kernel reads beyond its scope. It grows as configs are checked.
    # The configs that failed while the expected outputs were worked out, by key. They get no second trial.
    early_failures: dict[str, Failure] = field(default_factory=dict, init=False)
    notes: list[str] = field(default_factory=list, init=False)  # Where its checks fall short, for the user.
    _synchronises: bool = field(default=False, init=False)
    _binaries: dict[tuple[str, str], list[PackedBinary]] = field(default_factory=dict, init=False)
    _bucket_shapes: dict[str, Sequence[Shape]] = field(default_factory=dict, init=False)
    _passed_runs: dict[str, int] = field(default_factory=dict, init=False)

    @property
    def declaration(self) -> Declaration:
        return self.kernel.declaration

    @property
    def judge(self) -> str:
        """The kernel's judge and the extra checks. No trial or finished search counts under another."""
        return "+".join([self.kernel.judge.digest, *sorted(self.extra_checks)])

    @functools.cached_property
    def chosen(self) -> Space:
        """The part of its space that the job is to try. Votes, which need many configs, use the whole."""
        wanted = self.options.space
        return self.space.narrowed(functools.partial(narrowing.allows, wanted)) if wanted else self.space

    @property
    def backward(self) -> list[str]:
        """The labels of the arguments whose gradients are checked. None are if the result has no gradient."""
        backward = self.processes.runner.policy(self.spec).backward
        return list(backward.arguments) if backward else []

    @property
    def has_other_shapes(self) -> bool:
        """Whether its bucket has more than its own shape, and `inputs` to make the others with."""
        return self.declaration.inputs is not None and self.bucket != Bucket.exact(self.shape)

    def is_bound_by(self, revocation: Revocation) -> bool:
        """Whether a revocation keeps its config from being served in this bucket."""
        is_ours = revocation.judge == self.judge or resolve.binding(revocation, self.kernel.judge_id)
        return (
            is_ours and self.bucket.holds(revocation.shape) and resolve.holds_under(revocation, self.value_of)
        )

    def value_of(self, name: str) -> str | None:
        """The present value of a condition that the scope leaves out, if the workload has it."""
        return self.kernel.readings.value_of(name, self.observed.values)

    def has_values_of(self, entry: Entry) -> bool:
        """Whether an entry of its scope was checked under the values that the kernel reads now."""
        return assumptions.changed_value(entry, self.kernel.readings, self.observed.values) is None

    def is_served(self, entry: Entry) -> bool:
        """Whether an entry of its scope still holds for all of its bucket."""
        change = assumptions.changed_declaration(entry, self.declaration, self.kernel.readings)
        return resolve.served(entry) and change is None and self.has_values_of(entry)

    def remark(self, note: str) -> None:
        """Adds a doubt about the checks to the notes, and logs it for a caller who reads no result."""
        if note not in self.notes:
            self.notes.append(note)
            log.warning("%s%s: %s", self.kernel.name, at_shape(self.shape), note)

    def outvoted(self, budget: Budget) -> set[str]:
        """The keys of the configs that have lost a vote so far. If the default has, it says so."""
        if self.declaration.reference is not None:
            return set()
        if isinstance(shapes := self.ask(Request(Harness.outvoted), budget), Failure):
            return set()
        if (shape := shapes.get(key_of(self.default))) is not None:
            where = f",{at_shape(shape)}" if shape else ""
            self.remark(
                f"The vote went against the default, {words(self.default)}{where}. If it is "
                "right, most configs share a fault. Give the kernel a `reference` to settle it."
            )
        return set(shapes)

    def in_order(self, config: Config) -> dict[str, Any]:
        """A config with its parameters in the order declared. Records have them sorted."""
        return {name: config[name] for name in (*self._parameters, *config) if name in config}

    @functools.cached_property
    def _parameters(self) -> list[str]:
        return list(dict.fromkeys(name for grid in self.space.grids for name in grid))

    def release(self) -> None:
        """Frees its memory on the device. It can still be used, at the cost of being built again."""
        self.processes.runner.release(self.spec)

    def ask(
        self, request: Request[Harness, Answer], budget: Budget, runs: Sequence[Config] = ()
    ) -> Answer | Failure:
        """Makes one request of the runner. `runs` are the configs that it runs."""
        return self.processes.runner.ask(self.spec, request, budget, runs)

    def run(self, config: Config, request: Request[Harness, Answer], budget: Budget) -> Answer | Failure:
        """Makes a request that runs one config. The config is compiled first, and a failure is confirmed."""
        if isinstance(compiled := self.compile(config, budget), Failure):
            return compiled
        return self.processes.runner.confirm(config, lambda _: self.ask(request, budget, [config]))

    # Compiling. A shape of None is the workload's own.

    def start_compiles(
        self, configs: Iterable[Config], budget: Budget, shapes: Sequence[Shape | None] = (None,)
    ) -> list[Compile]:
        """Has the pool start on what these configs need on these shapes, and does not wait."""
        return [
            self.processes.pool.submit(binary, self.spec.timeout, budget)
            for config, shape in itertools.product(configs, shapes)
            for binary in self.missing_binaries(config, budget, shape)
        ]

    def compile(self, config: Config, budget: Budget, shape: Shape | None = None) -> float | Failure:
        """Waits for a config's binaries, and returns the seconds that they took."""
        compiles = self.start_compiles([config], budget, [shape])
        while wait(compiles, timeout=0.02).not_done:
            if budget.is_spent:
                raise Cancelled
        total = 0.0
        for outcome in [each.result() for each in compiles]:
            if isinstance(outcome, Failure):
                return outcome
            total += outcome
        return total

    def missing_binaries(
        self, config: Config, budget: Budget, shape: Shape | None = None
    ) -> list[PackedBinary]:
        """What the compiler's cache lacked for a config when that was first asked."""
        if not self.processes.compiles:
            return []
        if (key := (key_of(config), key_of(shape or {}))) not in self._binaries:
            self._binaries[key] = self.processes.runner.trace(self.spec, config, shape, budget)
        return self._binaries[key]

    # Checking.

    def check(self, config: Config, budget: Budget) -> bool | Failure:
        """The check that every trial gets. Returns whether the config has a result."""
        return self.run(config, Request(Harness.check, config), budget)

    def repeat(self, config: Config, seconds: float, budget: Budget) -> int | Failure:
        """Checks a config many times on fresh inputs. Returns the number of runs that there was time for."""
        if (key := key_of(config)) not in self._passed_runs:
            self.compile(config, budget)  # First, so that the runner is not held during the wait.
            with self.processes.runner.lock:
                self.processes.runner.isolate(self.spec, config, budget)
                request = Request(Harness.repeat, config, RUNS, min(seconds, _REPEAT_S))
                runs = self.run(config, request, budget)
                if not isinstance(runs, Failure) or runs.cause is Cause.WRONG:
                    self._observe(budget)
            if isinstance(runs, Failure):
                return runs
            self._passed_runs[key] = runs
        return self._passed_runs[key]

    def bucket_shapes(self, config: Config, budget: Budget) -> Sequence[Shape]:
        """The other shapes on which a config is to be checked. Its binaries for them start to compile."""
        if not self.has_other_shapes:
            return []
        if (key := key_of(config)) not in self._bucket_shapes:
            shapes = self.ask(Request(Harness.sample_shapes, config, self.bucket), budget)
            if isinstance(shapes, Failure):
                return []
            self._bucket_shapes[key] = shapes
        self.start_compiles([config], budget, self._bucket_shapes[key])
        return self._bucket_shapes[key]

    def sweep(
        self, config: Config, shapes: Sequence[Shape], budget: Budget, *, are_suspect: bool = False
    ) -> Coverage | Failure:
        """Checks a config on other shapes, up to the first on which it fails. Suspect ones get more runs."""
        self.start_compiles([config, *self.processes.runner.policy(self.spec).voters], budget, shapes)
        for shape in shapes:
            if isinstance(compiled := self.compile(config, budget, shape), Failure):
                return replace(compiled, shape=dict(shape))
        suspects = list(shapes) if are_suspect else []

        def steps(first_failure: Failure | None) -> Coverage | Failure:
            coverage = Coverage()
            # A second look has the same history: the fault may be something that it keeps between calls.
            check = Request(Harness.check, config)
            if first_failure and isinstance(own := self.ask(check, budget, [config]), Failure):
                return own
            for shape in shapes:
                runs, seconds = (RUNS, _REPEAT_S) if shape in suspects else (_SWEEP_RUNS, _SWEEP_S)
                request = Request(Harness.check_near, config, shape, self.bucket, runs, seconds)
                if not isinstance(checked := self.ask(request, budget, [config]), Failure):
                    if checked and checked not in coverage.checked:
                        coverage.checked.append(checked)
                elif checked.cause in (Cause.UNCHECKED, Cause.OUT_OF_MEMORY):
                    coverage.unchecked.append((shape, checked.clause))
                else:
                    suspects.append(shape)
                    return replace(checked, shape=checked.shape or dict(shape))
            self._observe(budget)
            return coverage

        return self.processes.runner.confirm(config, steps)

    def _observe(self, budget: Budget) -> None:
        """Adds what the runner has seen the kernel read. Call it before another child can take its place."""
        if not isinstance(seen := self.ask(Request(Harness.observe), budget.whole), Failure):
            self.observed.add(seen)

    # Timing.

    def trial(
        self, config: Config, budget: Budget, best_us: Callable[[], float | None] = lambda: None
    ) -> Timing | Failure:
        """Compiles, checks and times a config. One that is far behind the best so far gets fewer readings."""
        if failure := self.early_failures.get(key_of(config)):
            return failure
        if isinstance(compile_s := self.compile(config, budget), Failure):
            return compile_s

        def steps(first_failure: Failure | None) -> Timing | Failure:
            # What was seen once may be a rare fault of the config's own, so one clean run does not clear it.
            repeat = Request(Harness.repeat, config, RUNS, _REPEAT_S)
            if first_failure and isinstance(runs := self.ask(repeat, budget, [config]), Failure):
                return runs
            if isinstance(timing := self._time(config, budget, best_us()), Failure):
                if timing.cause is Cause.WRONG:
                    self._observe(budget)  # Its revocation holds only under what it has read.
                return timing
            if first_failure:
                doubt = f"passed in a new process, after this in another: {first_failure.reason}"
                timing = replace(timing, doubt=doubt)
            return replace(timing, compile_s=compile_s)

        return self.processes.runner.confirm(config, steps)

    def race(
        self, configs: Sequence[Config | None], seconds: float, limit: float, budget: Budget
    ) -> list[list[float]] | Failure:
        """Times configs in interleaved rounds, for about `seconds`, up to `limit`. None is the reference."""
        real = [config for config in configs if config is not None]
        for config in real:
            self.compile(config, budget)
        with self.processes.runner.lock, self._quiet_host():
            return self.ask(Request(Harness.race, configs, seconds, limit), budget, real)

    def _time(self, config: Config, budget: Budget, best_us: float | None) -> Timing | Failure:
        was_quiet = self._synchronises
        with self._quiet_host():
            timing = self.ask(Request(Harness.trial, config, best_us), budget, [config])
        if isinstance(timing, Timing) and timing.synchronises and not was_quiet:
            self._synchronises = True
            return self._time(config, budget, best_us)
        return timing

    def _quiet_host(self) -> contextlib.AbstractContextManager[None]:
        """Pauses the compiles if configs wait for the GPU, because the host's work is then timed too."""
        return self.processes.pool.paused() if self._synchronises else contextlib.nullcontext()
