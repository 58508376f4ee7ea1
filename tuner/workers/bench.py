"""What a worker does with a kernel: the requests that check and time it. Each raises where a config fails."""

import contextlib
import functools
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
from veritune.tuner.checking.case import Case
from veritune.tuner.checking.guards import POISONS
from veritune.tuner.checking.roles import Role, find_roles
from veritune.tuner.checking.samples import sample_shapes, towards
from veritune.tuner.checking.writes import Prober
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.lookup.scope import make_scope
from veritune.tuner.platform import devices
from veritune.tuner.platform.torch_settings import TorchSettings
from veritune.tuner.timing.clock import Clock, Launch, WallClock
from veritune.tuner.timing.gpu import GpuClock
from veritune.tuner.timing.measure import Read, interleave, measure
from veritune.tuner.workers import shipping, tracing
from veritune.tuner.workers.cases import Cases, bytes_in
from veritune.tuner.workers.messages import Order, Problem
from veritune.tuner.workers.watcher import Watcher

_FRESH_SETS = 4
_SMALL_BYTES = 1 << 28


def _check_often(case: Case, config: Config, runs: int, deadline: float) -> int:
    """Under each poison at least once, and then as often as there is time for."""
    done = 0
    while done < len(POISONS) or (done < runs and time.monotonic() < deadline):
        case.check(config, POISONS[done % len(POISONS)])
        done += 1
    return done


class Bench:
    def __init__(self, watch: Watcher) -> None:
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

    def load(self, packed: bytes, settings: TorchSettings) -> tuple[str, str]:
        """Takes a kernel, and torch's settings in the calling process. Gives its fingerprints here."""
        self.release(None)
        settings.apply()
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
        arguments = kernel.declaration.scoped(cases.tuned.arguments)
        scope = make_scope(kernel.name, code, devices.describe(cases.tuned.device), arguments)
        return cases.shape, scope, bytes_in(cases.tuned.arguments)

    def prepare(self, key: str, is_idle: bool) -> None:
        """Runs the reference, so that its failure is never taken for a config's."""
        case = self._case(key)
        oracle = case.oracle
        if is_idle and bytes_in(case.arguments) < _SMALL_BYTES:
            oracle.prepare()  # The first compiles leave the time for it.

    def samples(self, key: str, config: Config, bucket: Bucket) -> list[dict[str, Any]]:
        """Shapes across the bucket to which a config applies."""

        def realise(shape: Shape) -> dict[str, Any] | None:
            try:
                served = cases.serving(config, shape, bucket)
            except Exception:  # It is a real shape, then, and its check will say why it cannot be made.
                return dict(shape)
            return served[1] if served else None

        cases = self._cases[key]
        return sample_shapes(cases.shape, bucket, cases.problem.seed, realise)

    def trace(self, key: str, config: Config, shape: Shape | None) -> list[Order]:
        case = self._cases[key].at(shape)
        with self._watch():
            return tracing.orders_for(case, MappingProxyType(config))

    def check(self, key: str, config: Config) -> None:
        for poison in POISONS:
            self._case(key).check(MappingProxyType(config), poison)

    def check_near(
        self, key: str, config: Config, shape: Shape, bucket: Bucket, runs: int, seconds: float
    ) -> dict[str, Any] | None:
        """Checks a config on a shape, or on the nearest one that it does not decline, and gives that."""
        cases = self._cases[key]
        for candidate in towards(shape, cases.shape):
            self.at = candidate
            self._watch.rest()
            if served := cases.serving(config, candidate, bucket):
                case, self.at = served
                with contextlib.suppress(NotApplicable):
                    _check_often(case, MappingProxyType(config), runs, time.monotonic() + seconds)
                    return self.at
        return None

    def check_alone(self, key: str, config: Config) -> None:
        self._case(key).check_against_itself(MappingProxyType(config))

    def rehearse(self, key: str, config: Config) -> None:
        """Runs a config whose written arguments are not known yet, and judges nothing."""
        case = self._case(key)
        case.run_unchecked(case.arena.load(None), MappingProxyType(config))

    def find_roles(
        self, key: str, configs: Sequence[Config], updated: Sequence[str], spoil: bool
    ) -> dict[str, Role]:
        case = self._case(key)
        tf32 = case.declaration.precision == "tf32"
        return find_roles(Prober(case), configs, updated, spoil=spoil, tf32=tf32)

    def vote(self, key: str, configs: Sequence[Config]) -> list[int]:
        return self._case(key).vote([MappingProxyType(config) for config in configs])[1]

    def repeat(self, key: str, config: Config, runs: int, seconds: float) -> int:
        """Many checked runs, on the tuned values and then fresh ones. Gives how many there was time for."""
        config, began, tuned = MappingProxyType(config), time.monotonic(), self._case(key)
        tuned.check(config, POISONS[0])
        done = 0
        for turn in range(1, _FRESH_SETS + 1):
            deadline = began + seconds * turn / _FRESH_SETS
            done += _check_often(self._cases[key].fresh(turn), config, runs // _FRESH_SETS, deadline)
        tuned.check(config, None)  # Once without guards, just as it is timed.
        if tuned.declaration.scratch:
            tuned.check_on_used_scratch(config)
        return done

    def trial(self, key: str, config: Config, best_us: float | None) -> tuple[float, float, bool]:
        """Checks, then times. Gives the time, the check's seconds, and whether it synchronises."""
        began = time.monotonic()
        self.check(key, config)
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
            if config is None and declaration.reference:
                run = declaration.signature.prepare(declaration.reference, arguments)
            else:
                frozen = MappingProxyType(config or {})
                run = functools.partial(declaration.function, *call.args, **call.kwargs, config=frozen)
            launch, began = Launch(run, reset if stateful else None), time.monotonic()
            with self._watch():  # The first run may load code or grow the allocator.
                reset()
                run()
                case.synchronise()
            run_s = time.monotonic() - began

            def read(count: int) -> list[float]:
                # The timeout is for one run. A clock takes several, and may take them again.
                with self._watch(extra_s=6 * count * run_s):
                    return self._clock.read(launch, count)

            return launch, read

        return [reader(config) for config in configs]
