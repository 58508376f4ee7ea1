"""What the runner's child does with one workload. Each method is a request, and raises if a config fails."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from veritune.storage.bucket import Bucket
from veritune.storage.records import Scope
from veritune.storage.values import Config, Shape
from veritune.tuner.checking.case import Case
from veritune.tuner.checking.guards import POISONS
from veritune.tuner.checking.inputs import is_constant_batch
from veritune.tuner.checking.roles import Role, find_roles
from veritune.tuner.checking.shapes import sample_shapes, shapes_towards
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.scope import devices
from veritune.tuner.scope.arguments import make_scope
from veritune.tuner.scope.fingerprint import Fingerprint
from veritune.tuner.timing import Clock, GpuClock, interleave, measure
from veritune.tuner.workers import tracing
from veritune.tuner.workers.cases import Cases, bytes_in
from veritune.tuner.workers.messages import Measured, Order
from veritune.tuner.workers.readers import Reader, readers_for
from veritune.tuner.workers.watcher import Watcher

_FRESH_SETS = 4
_SMALL_BYTES = 1 << 28


class Bench:
    def __init__(self, cases: Cases, watch: Watcher, clock: Clock) -> None:
        self.cases, self._watch, self._clock = cases, watch, clock

    def describe(self, code: str) -> tuple[dict[str, Any], Scope, int]:
        """The workload's shape, its scope, and the bytes of its tensors."""
        case = self.cases.tuned
        arguments = case.declaration.scoped(case.arguments)
        scope = make_scope(case.declaration.name, Fingerprint(), devices.describe(case.device), arguments)
        scope = Scope.model_validate(scope.model_dump() | {"code": code})
        return self.cases.shape, scope, bytes_in(case.arguments)

    def prepare(self, is_idle: bool) -> bool:
        """Runs the reference, so that its failure is never taken for a config's.

        Gives whether its result is the arguments that it wrote.
        """
        case = self._tuned()
        expected = case.expected
        if is_idle and bytes_in(case.arguments) < _SMALL_BYTES:
            expected.prepare()  # The first compiles leave the time for it.
        return expected.output.result is not None and expected.output.returns_its_arguments()

    def samples(self, config: Config, bucket: Bucket) -> list[dict[str, Any]]:
        """Shapes across the bucket to which a config applies."""

        def realise(shape: Shape) -> dict[str, Any] | None:
            try:
                served = self.cases.serving(config, shape, bucket)
            except Exception:  # `inputs` did not decline it, so its check will say why it cannot be made.
                return dict(shape)
            return served[1] if served else None

        return sample_shapes(self.cases.shape, bucket, self.cases.problem.seed, realise)

    def trace(self, config: Config, shape: Shape | None) -> list[Order]:
        case = self.cases.at(shape)
        with self._watch():
            return tracing.orders_for(case, config)

    def check(self, config: Config) -> bool:
        """One run under each poison. Gives whether the config returns anything."""
        case = self._tuned()
        for poison in POISONS:
            has_result = case.check(config, poison)
        return has_result

    def check_near(
        self, config: Config, shape: Shape, bucket: Bucket, runs: int, seconds: float
    ) -> dict[str, Any] | None:
        """Checks a config on a shape, or on the nearest one that it does not decline, and gives that."""
        for candidate in shapes_towards(shape, self.cases.shape):
            self._watch.shape = candidate
            self._watch.rest()
            if served := self.cases.serving(config, candidate, bucket):
                case, self._watch.shape = served
                with contextlib.suppress(NotApplicable):
                    _check_often(case, config, runs, time.monotonic() + seconds)
                    return self._watch.shape
        return None

    def is_constant_batch(self) -> bool:
        case = self._tuned()
        return is_constant_batch(case.arguments, case.declaration, case.expected.output)

    def check_lively(self, config: Config) -> None:
        for turn in range(2, _FRESH_SETS + 1, 2):
            self.cases.lively(turn).check(config, POISONS[0])

    def check_alone(self, config: Config) -> bool:
        """Gives whether the config returns anything."""
        return self._tuned().check_against_itself(config)

    def rehearse(self, config: Config) -> None:
        """Runs a config whose written arguments are not known yet, and judges nothing."""
        case = self._tuned()
        case.run_unchecked(case.arena.load(None), config)

    def find_roles(self, configs: Sequence[Config], updated: Sequence[str], poison: bool) -> dict[str, Role]:
        return find_roles(self._tuned(), configs, updated, poison=poison)

    def vote(self, configs: Sequence[Config]) -> list[int]:
        """The places among `configs` of those in the majority."""
        return self._tuned().vote(configs)[1]

    def repeat(self, config: Config, runs: int, seconds: float) -> int:
        """Many checked runs, on the tuned values and then fresh ones. Gives how many there was time for."""
        began, tuned = time.monotonic(), self._tuned()
        tuned.check(config, POISONS[0])
        done = 0
        for turn in range(1, _FRESH_SETS + 1):
            deadline = began + seconds * turn / _FRESH_SETS
            done += _check_often(self.cases.fresh(turn), config, runs // _FRESH_SETS, deadline)
        tuned.check(config, None)  # Once without guards, just as it is timed.
        if tuned.declaration.scratch:
            tuned.check_on_used_scratch(config)
        return done

    def trial(self, config: Config, best_us: float | None) -> Measured:
        began = time.monotonic()
        self.check(config)
        check_s = time.monotonic() - began
        [reader] = self._readers([config])
        time_us = measure(reader.read, best_us)
        return Measured(time_us, check_s, reader.launch.synchronises)

    def race(self, configs: Sequence[Config | None], seconds: float, limit: float) -> list[list[float]]:
        """The times of configs in interleaved rounds. None stands for the reference."""
        return interleave([reader.read for reader in self._readers(configs)], seconds, limit)

    def _tuned(self) -> Case:
        self._watch.shape = dict(self.cases.shape)
        return self.cases.tuned

    def _readers(self, configs: Sequence[Config | None]) -> list[Reader]:
        if isinstance(self._clock, GpuClock):
            self._clock.cold = self.cases.problem.cold
        return readers_for(self._tuned(), configs, self._clock, self._watch)


def _check_often(case: Case, config: Config, runs: int, deadline: float) -> int:
    """Under each poison at least once, and then as often as there is time for."""
    done = 0
    while done < len(POISONS) or (done < runs and time.monotonic() < deadline):
        case.check(config, POISONS[done % len(POISONS)])
        done += 1
    return done
