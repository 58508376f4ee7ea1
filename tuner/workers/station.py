"""One workload on real hardware: compiling, checking and timing its configs, each safely."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from typing import Any

from veritune.storage.bucket import Bucket
from veritune.storage.values import Config, Shape, key_of
from veritune.tuner.workers.messages import Measured, Order, Problem, Verdict
from veritune.tuner.workers.process import Cancelled, Stop
from veritune.tuner.workers.rig import Rig
from veritune.tuner.workers.runner import Ask

# A fault that shows in one run of five escapes this many with a chance below one in a million.
RUNS = 64
REPEAT_S = 20.0
_ELSEWHERE = (10, 0.1)  # runs and seconds on each other shape of the bucket


@dataclass
class Coverage:
    """The shapes on which a config passed, and those that could not be checked, with the reason."""

    checked: list[Shape] = field(default_factory=list)
    unchecked: list[tuple[Shape, str]] = field(default_factory=list)


class Station:
    def __init__(self, rig: Rig, problem: Problem, timeout: float) -> None:
        self.rig, self.problem, self.timeout = rig, problem, timeout
        self._synchronises = False
        self._orders: dict[tuple[str, str], list[Order]] = {}

    def ask(self, request: str, *arguments: Any, stop: Stop, configs: Sequence[Config] = ()) -> Verdict:
        with self.rig.runner.turn(self.problem, configs, self.timeout, stop) as ask:
            return ask(request, *arguments)

    def compiled(self, configs: Sequence[Config], stop: Stop) -> list[Config]:
        """Those of `configs` that need no compile on this shape."""
        return [config for config in configs if not self._trace(config, None, stop)]

    def order(
        self, configs: Sequence[Config], shapes: Sequence[Shape | None], stop: Stop
    ) -> list[Future[Verdict]]:
        """Starts the compiles that these configs need on these shapes. None is the tuned shape."""
        orders = (
            order for config in configs for shape in shapes for order in self._trace(config, shape, stop)
        )
        return [self.rig.compilers.build(order, self.timeout, stop) for order in orders]

    def compile(self, config: Config, shape: Shape | None, stop: Stop) -> Verdict:
        """Waits for a config's binaries. The value is the seconds that they took."""
        futures = self.order([config], [shape], stop)
        while wait(futures, timeout=0.02).not_done:
            if stop.is_due:
                raise Cancelled
        verdicts = [future.result() for future in futures]
        return next((v for v in verdicts if not v.ok), Verdict(value=sum(v.value for v in verdicts if v.ok)))

    def trial(self, config: Config, best_us: Callable[[], float | None], stop: Stop) -> Verdict:
        """Compiles, checks and times a config. The value is a `Measured`."""
        if not (compiled := self.compile(config, None, stop)).ok:
            return compiled

        def steps(ask: Ask, is_second_look: bool) -> Verdict:
            # What was seen once may be a rare fault of its own, so one clean run does not clear it.
            if is_second_look and not (repeated := ask("repeat", dict(config), RUNS, REPEAT_S)).ok:
                return repeated
            was_quiet = self._synchronises
            with self._quiet():
                verdict = ask("trial", dict(config), best_us())
            if not verdict.ok:
                return verdict
            measured: Measured = verdict.value
            if measured.synchronises and not was_quiet:
                self._synchronises = True  # So it is timed again, with the compiles paused.
                return steps(ask, False)
            return replace(verdict, value=replace(measured, compile_s=compiled.value))

        return self.rig.runner.confirmed(self.problem, config, steps, self.timeout, stop)

    def run(self, config: Config, request: str, *arguments: Any, stop: Stop) -> Verdict:
        """One request about one config, compiled first and confirmed if it fails."""
        if not (compiled := self.compile(config, None, stop)).ok:
            return compiled
        return self.rig.runner.confirmed(
            self.problem, config, lambda ask, _: ask(request, *arguments), self.timeout, stop
        )

    def race(self, configs: Sequence[Config | None], seconds: float, limit: float, stop: Stop) -> Verdict:
        """Interleaved times of configs; None is the reference."""
        real = [config for config in configs if config is not None]
        for config in real:
            self.compile(config, None, stop)
        with self.rig.runner.turn(self.problem, real, self.timeout, stop) as ask, self._quiet():
            return ask(
                "race", [None if config is None else dict(config) for config in configs], seconds, limit
            )

    def race_alone(self, config: Config, seconds: float, stop: Stop) -> Verdict:
        return self.run(config, "race", [dict(config)], seconds, 3 * seconds, stop=stop)

    def repeat(self, config: Config, seconds: float, stop: Stop) -> Verdict:
        """Many checked runs on the tuned shape, with fresh inputs. The value is their number."""
        self.compile(config, None, stop)  # Now, so that the child is not held while it waits.
        with self.rig.runner.alone(self.problem, config, stop):
            return self.run(config, "repeat", dict(config), RUNS, min(seconds, REPEAT_S), stop=stop)

    def sweep(self, config: Config, shapes: Sequence[Shape], bucket: Bucket, stop: Stop) -> Verdict:
        """Checks a config on other shapes, up to the first on which it fails. The value is a `Coverage`."""
        self.order([config, *self.rig.runner.standard(self.problem).voters], shapes, stop)
        for shape in shapes:
            if not (compiled := self.compile(config, shape, stop)).ok:
                return replace(compiled, shape=dict(shape))

        suspects: list[Shape] = []

        def steps(ask: Ask, is_second_look: bool) -> Verdict:
            coverage = Coverage()
            # The same history as before: the fault may be something that it keeps from one call to the next.
            if is_second_look and not (first := ask("check", dict(config))).ok:
                return first
            for shape in shapes:
                effort = (RUNS, REPEAT_S) if shape in suspects else _ELSEWHERE
                verdict = ask("check_near", dict(config), dict(shape), bucket, *effort)
                verdict = replace(verdict, shape=verdict.shape or dict(shape))
                if verdict.status == "unchecked" or verdict.is_out_of_memory:
                    coverage.unchecked.append((shape, verdict.why))
                elif not verdict.ok:
                    suspects.append(shape)
                    return verdict
                elif verdict.value and verdict.value not in coverage.checked:
                    coverage.checked.append(verdict.value)
            return Verdict(value=coverage)

        return self.rig.runner.confirmed(self.problem, config, steps, self.timeout, stop)

    def _trace(self, config: Config, shape: Shape | None, stop: Stop) -> list[Order]:
        if not self.rig.compiles:
            return []
        key = key_of(config), key_of(shape or {})
        if key not in self._orders:
            # A trace that fails orders nothing: the run itself then shows what is wrong.
            verdict = self.ask("trace", dict(config), shape and dict(shape), stop=stop, configs=[config])
            self._orders[key] = verdict.value if verdict.ok else []
        return self._orders[key]

    def _quiet(self) -> contextlib.AbstractContextManager[None]:
        return self.rig.compilers.paused() if self._synchronises else contextlib.nullcontext()
