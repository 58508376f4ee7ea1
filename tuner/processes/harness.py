"""The inside of the runner: the child that holds the device, and checks and times configs on it.

Every public method here is a request. A method that runs a config raises if the config fails.
"""

import contextlib
import enum
import functools
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from veritune.storage.bucket import Bucket
from veritune.storage.errors import InputError
from veritune.storage.records import Scope
from veritune.storage.values import Config, Shape
from veritune.tuner.checking.blanks import Blanks, Choices, Fills, names_of, share_not_finite
from veritune.tuner.checking.case import Case, CheckPolicy
from veritune.tuner.checking.copies import map_tensors
from veritune.tuner.checking.gradients import Tape
from veritune.tuner.checking.guards import POISONS
from veritune.tuner.checking.inputs import sample_shapes, shapes_towards
from veritune.tuner.checking.mismatch import Mismatch, Unchecked
from veritune.tuner.checking.reference import Output, SplitVote
from veritune.tuner.checking.roles import Roles, find_roles
from veritune.tuner.declare.call import Arguments
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.lookup.assumptions import Observation
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.processes import pickling
from veritune.tuner.processes.cases import Cases, WorkloadSpec, bytes_in
from veritune.tuner.processes.child import Answer, Request, Watcher
from veritune.tuner.processes.compile_pool import PackedBinary, missing_binaries
from veritune.tuner.processes.recording import Recorder
from veritune.tuner.scope import devices, modes
from veritune.tuner.scope.conditions import Conditions
from veritune.tuner.timing import Clock, GpuClock, Read, TimedCall, WallClock, interleave, measure

_FRESH_SETS = 4  # Sets of new input values, among which a finalist's runs are shared.
_FIRST_KEPT = 2  # The first of those sets that is kept, so that its expected output is computed only once.
_SMALL_BYTES = 1 << 28


class OpenedDevice(NamedTuple):
    """The device that a runner took: its `name`, such as "cuda:0", its kind, and a GPU's UUID and bytes."""

    name: str
    kind: devices.Device
    uuid: str | None
    memory: int


class Description(NamedTuple):
    """What a job learns of a workload from the runner. `Workload` explains the fields."""

    shape: dict[str, Any]
    scope: Scope
    nbytes: int
    gradients: tuple[str, ...]
    extra_checks: list[str]


class Survey(NamedTuple):
    """A workload whose own arguments may hide faults. `stages` say what could be refilled in fresh ones."""

    is_tuned_flat: bool
    is_flat: bool
    stages: list[Choices]


class Outlook(enum.Enum):
    """What the expected output is like on refilled arguments."""

    VARIED = enum.auto()
    FLAT = enum.auto()
    NOT_FINITE = enum.auto()  # More of it is NaN or infinite than before, so the values make no sense.
    SPLIT = enum.auto()  # There is no reference, and the configs disagree.


@dataclass(frozen=True)
class Timing:
    """A config passed its check and was timed.

    Attributes:
        check_s, compile_s: What the check and the compiles cost.
        synchronises: The config waits for the GPU itself, so a busy host would slow it.
        doubt: What went wrong when it first ran, in a process that had run other configs.
    """

    time_us: float
    check_s: float
    synchronises: bool
    compile_s: float = 0.0
    doubt: str | None = None


@dataclass(frozen=True)
class TorchSettings:
    """The caller's settings that change what a kernel computes, or how fast. A workload has its own modes."""

    threads: int
    default_dtype: torch.dtype
    is_deterministic: bool

    @classmethod
    def current(cls) -> "TorchSettings":
        return cls(
            torch.get_num_threads(),
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
        )

    def apply(self) -> None:
        torch.set_num_threads(self.threads)
        torch.set_default_dtype(self.default_dtype)
        if self.is_deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(self.is_deterministic)  # Only if needed: it imports Inductor.


class Host:
    """The runner's target. It has a device, a kernel, and a `Harness` for each workload."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._clock: Clock = WallClock()
        self._harnesses: dict[str, Harness] = {}
        self._recorder = Recorder()

    def open(self, name: str | None) -> OpenedDevice:
        """Takes the device that is named, or else a GPU if there is one."""
        device, uuid = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu")), None
        if device.type == "cuda":
            count, index = torch.cuda.device_count(), device.index or 0
            if index >= count:
                gpus = f"{count or 'no'} GPU{'s' * (count != 1)}"
                raise InputError(f'There is no device "{name}": torch sees {gpus}.')
            torch.cuda.set_device(device := torch.device("cuda", index))
            uuid = str(torch.cuda.get_device_properties(device).uuid)
        self._device, kind = device, devices.describe(device)
        if kind.is_gpu and not isinstance(self._clock, GpuClock):
            self._clock = GpuClock(cold=True)
        memory = torch.cuda.get_device_properties(device).total_memory if uuid else 0
        return OpenedDevice(str(device), kind, uuid, memory)

    def load(self, packed_kernel: bytes, settings: TorchSettings) -> tuple[tuple[str, str], Conditions]:
        """Returns the digests of the kernel's code and judge, and its conditions, as they are here."""
        self._harnesses.clear()
        settings.apply()
        self._kernel: Kernel = pickling.unpack(packed_kernel)
        self._recorder.clear()
        return (self._kernel.code.digest, self._kernel.judge.digest), self._kernel.readings.of_process()

    def admit(self, spec: WorkloadSpec, policy: CheckPolicy) -> None:
        if spec.packed is not None:
            spec.packed.receive()
        self._harnesses[spec.key] = Harness(
            self._kernel, spec, self._device, self._watcher, self._clock, self._recorder
        )
        self.set_policy(spec.key, policy)

    def set_policy(self, key: str, policy: CheckPolicy) -> None:
        self._harnesses[key].cases.set_policy(policy)

    def forward(self, key: str, request: Request["Harness", Answer]) -> Answer:
        modes.apply((harness := self._harnesses[key]).spec.modes)
        return request(harness)

    def release(self, key: str) -> None:
        self._harnesses.pop(key, None)

    def release_all(self) -> None:
        """Hands the memory back to the driver too."""
        self._harnesses.clear()
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()


class Harness:
    """Runs configs on one workload."""

    def __init__(
        self,
        kernel: Kernel,
        spec: WorkloadSpec,
        device: torch.device,
        watcher: Watcher,
        clock: Clock,
        recorder: Recorder,
    ) -> None:
        self._kernel, self.spec, self._watcher, self._clock = kernel, spec, watcher, clock
        self.cases, self._recorder = Cases(kernel, spec, device, watcher), recorder
        recorder.codes |= kernel.readings.reading({})[0].codes

    def describe(self) -> Description:
        case, kernel, gradients = self.cases.tuned, self._kernel, self.cases.gradients
        scope = kernel.query(kernel.declaration.signature.unbind(case.arguments)).scope
        extra_checks = [f"gradients({','.join(gradients)})"] if gradients else []
        extra_checks += ["blanks"] if Blanks(kernel.declaration, case.arguments) else []
        return Description(self.cases.shape, scope, bytes_in(case.arguments), gradients, extra_checks)

    def observe(self) -> Observation:
        """Returns what the kernel reads beyond its scope, as far as its runs in this process have shown."""
        return self._recorder.observation(self._kernel, self.cases.tuned.arguments)

    def holds_state(self) -> bool:
        """Whether an earlier run in this process may have left something for the next, such as a table."""
        return self._kernel.code.holds_state()

    def trace(self, config: Config, shape: Shape | None) -> list[PackedBinary]:
        """Returns the binaries that a config still needs on a shape. None is the tuned shape."""
        case = self.cases.tuned if shape is None else self.cases.at(shape)
        with self._watcher():
            return missing_binaries(case, config, self._kernel.code.compilers, self.cases.gradients)

    # Finding the expected outputs.

    def run_reference(self, has_time_to_spare: bool) -> bool:
        """Runs it before any config, so that no config is blamed for its failure.

        Returns whether its result is the arguments that it wrote.
        """
        case = self._tuned()
        expected = case.expected
        if has_time_to_spare and bytes_in(case.arguments) < _SMALL_BYTES:
            expected.prepare()
        return expected.output.result is not None and expected.output.returns_its_arguments()

    def check_against_itself(self, config: Config) -> bool:
        """Makes the checks that need no expected output. Returns whether the config has a result."""
        return self._tuned().check_against_itself(config)

    def vote(self, configs: Sequence[Config]) -> list[int]:
        """Returns the indices of the configs that are in the majority."""
        return self._tuned().vote(configs)[1]

    def differentiable(self, config: Config | None) -> dict[str, bool]:
        """Returns whether each float output of a config has a gradient. None stands for the reference."""
        return self._tuned().differentiable(config, self.cases.gradients)

    def vote_on_gradients(self, configs: Sequence[Config]) -> list[int]:
        """Returns the indices of the configs that are in the majority."""
        return self._tuned().vote_on_gradients(configs)[1]

    def outvoted(self) -> dict[str, dict[str, Any]]:
        return self.cases.outvoted()

    def is_random(self, config: Config | None) -> bool:
        return self._tuned().is_random(config)

    def survey(self) -> Survey | None:
        """Returns None for arguments with no blanks and an output that is not flat, as most have."""
        tuned = self._tuned()
        blanks = Blanks(tuned.declaration, tuned.arguments)
        if not (is_flat := blanks.is_flat(tuned.expected.output)) and not blanks:
            return None
        case = self._refilled({})  # `inputs` may make better arguments than a real call had.
        blanks, output = Blanks(case.declaration, case.arguments), case.expected.output
        return Survey(is_flat, blanks.is_flat(output), blanks.stages(output, case.likely_output))

    def outlook(self, fills: Fills) -> Outlook:
        case = self._refilled(fills)
        try:
            output = case.expected.output
        except SplitVote:
            if case.is_random(self.cases.policy.voters[0]):  # As when a dropout's probability was zero.
                raise
            return Outlook.SPLIT
        if share_not_finite(output) > share_not_finite(self._tuned().expected.output):
            return Outlook.NOT_FINITE
        return Outlook.FLAT if Blanks(case.declaration, case.arguments).is_flat(output) else Outlook.VARIED

    def why_blind(self, fills: Fills) -> str | None:
        case = self._refilled(fills)
        return Blanks(case.declaration, case.arguments).why_blind(case.expected.output, case.likely_output)

    def check_refilled(self, config: Config, fills: Fills) -> None:
        with _naming(fills):
            self._refilled(fills).check(config, POISONS[0])

    def run_unchecked(self, config: Config) -> None:
        """Runs a config whose written arguments are not known yet."""
        case = self._tuned()
        case.run_unchecked(case.arena.load(None), config)

    def find_roles(self, configs: Sequence[Config], updated: Sequence[str], poison: bool) -> Roles:
        return find_roles(self._tuned(), configs, updated, poison=poison)

    # Checking.

    def check(self, config: Config) -> bool:
        """Runs a config once under each poison. Returns whether it has a result."""
        case = self._tuned()
        for poison in POISONS:
            has_result = case.check(config, poison)
        if (fills := self.cases.policy.fills) is not None:
            with contextlib.suppress(NotApplicable):  # It may be a config for such blanks alone.
                self.check_refilled(config, fills)
        return has_result

    def repeat(self, config: Config, runs: int, seconds: float) -> int:
        """Checks a config many times on new values. Returns the number of runs that there was time for."""
        began, tuned, done = time.monotonic(), self._tuned(), 0
        tuned.check(config, POISONS[0])
        for turn in range(1, _FRESH_SETS + 1):
            deadline = began + seconds * turn / _FRESH_SETS
            try:
                with _naming(self.cases.policy.fills):
                    done += _check_often(self.cases.fresh(turn), config, runs // _FRESH_SETS, deadline)
            except NotApplicable:
                if not self.cases.policy.fills:
                    raise
                done += _check_often(self.cases.fresh(turn, {}), config, runs // _FRESH_SETS, deadline)
        tuned.check(config, None)  # Once without guards, just as it is timed.
        if tuned.declaration.scratch:
            tuned.check_on_used_scratch(config)
        return done

    def sample_shapes(self, config: Config, bucket: Bucket) -> list[dict[str, Any]]:
        """Returns shapes across the bucket to which a config applies."""

        def realise(shape: Shape) -> dict[str, Any] | None:
            try:
                served = self.cases.served_at(config, shape, bucket)
            except Exception:  # `inputs` did not decline it, so its check will say why it cannot be made.
                return dict(shape)
            return served[1] if served else None

        return sample_shapes(self.cases.shape, bucket, self.spec.seed, realise)

    def check_near(
        self, config: Config, shape: Shape, bucket: Bucket, runs: int, seconds: float
    ) -> dict[str, Any] | None:
        """Checks a config on a shape, or on the nearest that it does not decline. Returns the shape used."""
        for candidate in shapes_towards(shape, self.cases.shape):
            self._watcher.shape = candidate
            self._watcher.leave_config()
            if served := self.cases.served_at(config, candidate, bucket):
                case, self._watcher.shape = served
                with contextlib.suppress(NotApplicable), _naming(self.cases.policy.fills):
                    _check_often(case, config, runs, time.monotonic() + seconds)
                    return self._watcher.shape
        return None

    # Timing.

    def trial(self, config: Config, best_us: float | None) -> Timing:
        """Checks a config and times it. One that is far behind `best_us` gets fewer readings."""
        began = time.monotonic()
        self.check(config)
        check_s = time.monotonic() - began
        [(call, read)] = self._prepare_timing([config])
        return Timing(measure(read, best_us), check_s, call.synchronises)

    def race(self, configs: Sequence[Config | None], seconds: float, limit: float) -> list[list[float]]:
        """Returns each config's times in interleaved rounds. None stands for the reference."""
        return interleave([read for _, read in self._prepare_timing(configs)], seconds, limit)

    def _tuned(self) -> Case:
        self._watcher.shape = dict(self.cases.shape)
        return self.cases.tuned

    def _refilled(self, fills: Fills) -> Case:
        self._watcher.shape = dict(self.cases.shape)
        return self.cases.fresh(_FIRST_KEPT, fills)

    def _prepare_timing(self, configs: Sequence[Config | None]) -> list[tuple[TimedCall, Read]]:
        """Runs each config once, all on one copy of the arguments, and makes a function that times it."""
        case, declaration = self._tuned(), self._kernel.declaration
        arguments = case.arena.load(None)
        call, restore = declaration.signature.unbind(arguments), case.arena.make_reset()
        if isinstance(self._clock, GpuClock):
            self._clock.cold = self.spec.cache == "cold"

        def prepare(config: Config | None) -> tuple[TimedCall, Read]:
            run: Callable[[], object]
            reset = restore
            if case.backward:
                run = step = _TrainingStep(case, arguments, config, restore)
                reset = step.reset
            elif config is None and declaration.reference:
                run = declaration.signature.prepare(declaration.reference, arguments)
            else:
                frozen = declaration.in_order(config or {})
                run = functools.partial(declaration.function, *call.args, **call.kwargs, config=frozen)
            timed, began = TimedCall(run, reset), time.monotonic()
            with self._watcher():  # The first run may load code or grow the allocator.
                if reset:
                    reset()
                run()
                case.synchronise()
            run_s = time.monotonic() - began

            def read(count: int) -> list[float]:
                # The timeout is for one run. A clock takes several, and may take them again.
                with self._watcher(extra_s=6 * count * run_s):
                    return self._clock.read(timed, count)

            return timed, read

        return [prepare(config) for config in configs]


class _TrainingStep:
    """The forward and the backward pass of a config, to be timed as one. None stands for the reference."""

    def __init__(
        self, case: Case, arguments: Arguments, config: Config | None, restore: Callable[[], None] | None
    ) -> None:
        assert case.backward is not None
        if config is None and case.backward.is_voted:
            raise Unchecked("the reference has no backward pass to time")
        self._new_tape = functools.partial(Tape, case.declaration, arguments, case.backward.arguments)
        self._case, self._config, self._restore = case, config, restore
        self._seeds = map_tensors(case.gradient_check.seeds, torch.clone)  # A kernel may overwrite them.

    def reset(self) -> None:
        """Starts a new tape, since an argument that was written in place carries the last run's history."""
        if self._restore:
            self._restore()
        self._tape = self._new_tape()

    def __call__(self) -> None:
        declaration, arguments = self._case.declaration, self._tape.arguments
        if self._config is not None:
            output = Output.of(declaration, declaration.run(arguments, self._config), arguments)
        else:
            assert self._case.expected.rerun is not None
            output = self._case.expected.rerun(arguments)
        self._tape.backward(output, self._seeds)


@contextlib.contextmanager
def _naming(fills: Fills | None) -> Iterator[None]:
    """Has a rejection say which arguments did not have the values that the user gave."""
    try:
        yield
    except Mismatch as mismatch:
        if fills:
            mismatch.what = f"with random values in {names_of(fills)}, {mismatch.what}"
        raise


def _check_often(case: Case, config: Config, runs: int, deadline: float) -> int:
    """Checks under each poison at least once, and then as often as there is time for."""
    done = 0
    while done < len(POISONS) or (done < runs and time.monotonic() < deadline):
        case.check(config, POISONS[done % len(POISONS)])
        done += 1
    if case.backward:
        case.check_without_gradients(config)
    return done
