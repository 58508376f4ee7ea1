"""What a worker does with a kernel: the requests that check and time it. Each raises where a config fails."""

import gc
import time
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import torch

from veritune.storage.errors import InputError
from veritune.storage.ranges import Bucket
from veritune.storage.records import Scope
from veritune.storage.values import Config, Shape
from veritune.tuner.checking.case import Case, Watch
from veritune.tuner.checking.guards import POISONS
from veritune.tuner.checking.samples import sample_shapes
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.lookup.scope import make_scope
from veritune.tuner.platform import devices
from veritune.tuner.timing.clock import Clock, Launch, WallClock
from veritune.tuner.timing.gpu import GpuClock
from veritune.tuner.timing.measure import Read, interleave, measure
from veritune.tuner.workers import shipping, tracing
from veritune.tuner.workers.cases import Cases, bytes_in
from veritune.tuner.workers.messages import Order, Problem

_FRESH_SETS = 4
_FEWEST_RUNS = 8
_SMALL_BYTES = 1 << 28


class Bench:
    def __init__(self, watch: Watch) -> None:
        self.at: dict[str, Any] | None = None  # The shape being run, for the evidence.
        self._watch = watch
        self._cases: dict[str, Cases] = {}
        self._clock: Clock = WallClock()

    def open(self, name: str | None) -> tuple[str, devices.Device, str | None]:
        """Takes a device: the one named, else a GPU if there is one. Gives its name, kind and UUID."""
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        uuid = None
        if device.type == "cuda":
            count, index = torch.cuda.device_count(), device.index or 0
            if index >= count:
                raise InputError(
                    f'There is no device "{name}": torch sees {count or "no"} GPU{"s" * (count != 1)}.'
                )
            torch.cuda.set_device(device := torch.device("cuda", index))
            uuid = str(torch.cuda.get_device_properties(device).uuid)
        self._device, self._kind = device, devices.describe(device)
        if self._kind.is_gpu and not isinstance(self._clock, GpuClock):
            self._clock = GpuClock(cold=True)
        return str(device), self._kind, uuid

    def load(
        self, packed: bytes, threads: int, default_dtype: torch.dtype, flags: dict[str, Any]
    ) -> tuple[str, str]:
        """Takes a kernel, and torch's settings in the calling process. Gives its fingerprints here."""
        self.release(None)
        torch.set_num_threads(threads)
        torch.set_default_dtype(default_dtype)
        torch.backends.cuda.matmul.fp32_precision = flags["matmul"]
        if flags["deterministic"] != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(flags["deterministic"])
        self._kernel: Kernel = shipping.unpack(packed)
        return self._kernel.code.digest, self._kernel.judge.digest

    def admit(self, problem: Problem, jury: Sequence[Config]) -> None:
        if problem.key not in self._cases:
            self._cases[problem.key] = Cases(self._kernel.declaration, problem, self._device, self._watch)
        self._cases[problem.key].seat([MappingProxyType(config) for config in jury])

    def release(self, key: str | None) -> None:
        """Frees a workload's memory, or that of them all, which the calling process may want next."""
        self._cases = {k: cases for k, cases in self._cases.items() if key not in (None, k)}
        if key is None and torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()

    def describe(self, key: str, code: str) -> tuple[dict[str, Any], Scope, int]:
        """A workload's shape, its scope, and the bytes of its tensors."""
        cases, kernel = self._cases[key], self._kernel
        scope = make_scope(kernel.name, code, self._kind, cases.tuned.arguments)
        return cases.shape, scope, bytes_in(cases.tuned.arguments)

    def prepare(self, key: str, is_idle: bool) -> None:
        """Runs the reference, so that its failure is never taken for a config's."""
        case = self._case(key)
        oracle = case.oracle
        if is_idle and bytes_in(case.arguments) < _SMALL_BYTES:
            oracle.prepare()  # The first compiles leave the time for it.

    def samples(self, key: str, bucket: Bucket) -> list[dict[str, Any]]:
        cases = self._cases[key]
        return sample_shapes(cases.shape, bucket, cases.problem.seed, cases.makes_sense)

    def trace(self, key: str, config: Config, shape: Shape | None) -> list[Order]:
        case = self._cases[key].at(shape)
        with self._watch():
            return tracing.orders_for(case, MappingProxyType(config)) if case else []

    def check(self, key: str, config: Config, shape: Shape | None) -> bool:
        """One run under each poison. False if the shape is not in this scope, and so needs no check."""
        self.at = dict(shape or self._cases[key].shape)
        if case := self._cases[key].at(shape):
            for poison in POISONS:
                case.check(MappingProxyType(config), poison)
        return case is not None

    def check_alone(self, key: str, config: Config) -> None:
        self._case(key).check_against_itself(MappingProxyType(config))

    def vote(self, key: str, configs: Sequence[Config]) -> list[int]:
        return self._case(key).vote([MappingProxyType(config) for config in configs])[1]

    def repeat(self, key: str, config: Config, runs: int, seconds: float) -> int:
        """Many checked runs, on the tuned values and then fresh ones. Gives how many there was time for."""
        config, began, done = MappingProxyType(config), time.monotonic(), 1
        self._case(key).check(config, POISONS[0])
        for turn in range(1, _FRESH_SETS + 1):
            case = self._cases[key].fresh(turn)
            for run in range(-(-runs // _FRESH_SETS)):
                is_late = time.monotonic() - began > seconds * turn / _FRESH_SETS
                if is_late and run >= _FEWEST_RUNS // _FRESH_SETS:
                    break
                case.check(config, (*POISONS, None)[run % 3])
                done += 1
        return done

    def trial(self, key: str, config: Config, best_us: float | None) -> tuple[float, float, bool]:
        """Checks, then times. Gives the time, the check's seconds, and whether it synchronises."""
        began = time.monotonic()
        self.check(key, config, None)
        check_s = time.monotonic() - began
        [(launch, read)] = self._readers(key, [config])
        return measure(read, best_us), check_s, launch.synchronises

    def race(
        self, key: str, configs: Sequence[Config | None], seconds: float, limit: float
    ) -> list[list[float]]:
        """The times of configs in interleaved rounds. None stands for the reference."""
        return interleave([read for _, read in self._readers(key, configs)], seconds, limit)

    def _case(self, key: str) -> Case:
        self.at = dict(self._cases[key].shape)
        return self._cases[key].tuned

    def _readers(self, key: str, configs: Sequence[Config | None]) -> list[tuple[Launch, Read]]:
        case = self._case(key)
        declaration, arguments, stateful = (
            case.declaration,
            case.arena.load(None),
            case.arena.stateful_views(),
        )
        call = declaration.signature.unbind(arguments)
        if isinstance(self._clock, GpuClock):
            self._clock.cold = self._cases[key].problem.cold

        def reset() -> None:
            for view in stateful:
                view.restore()

        def reader(config: Config | None) -> tuple[Launch, Read]:
            frozen = MappingProxyType(config or {})

            def run() -> object:
                if config is None and declaration.reference:
                    return declaration.signature.call(declaration.reference, arguments)
                return declaration.function(*call.args, **call.kwargs, config=frozen)

            def read(count: int) -> list[float]:
                with self._watch():
                    return self._clock.read(launch, count)

            launch = Launch(run, reset if stateful else None)
            return launch, read

        return [reader(config) for config in configs]
