"""From the workloads that a user gave to ones that a child has built and named, before any tuning."""

import functools
import itertools
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from veritune.storage.dtypes import dtype_name
from veritune.storage.errors import InputError
from veritune.storage.formats.places import located
from veritune.storage.records import Scope
from veritune.storage.values import Config, words
from veritune.storage.wording import listing, refuse_unknown_sizes
from veritune.tuner.declare.buckets import rule_from_environment
from veritune.tuner.declare.call import Call
from veritune.tuner.declare.declaration import WALK, Declaration
from veritune.tuner.declare.errors import DeclarationError
from veritune.tuner.declare.space import Space, plain_value
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.sizes import refuse_arguments, sizes_of
from veritune.tuner.lookup import serving
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.lookup.refusals import expect_kernel
from veritune.tuner.lookup.scope import device_of, tensors_in
from veritune.tuner.platform.devices import INTERPRETER, parse_device
from veritune.tuner.workers import shipping
from veritune.tuner.workers.messages import Problem, one_line
from veritune.tuner.workers.process import Stop
from veritune.tuner.workers.rig import Rig
from veritune.tuner.workers.station import Station


@dataclass(frozen=True)
class Workload:
    kernel: Kernel
    station: Station
    shape: dict[str, Any]
    scope: Scope
    bucket: dict[str, Any]
    space: Space
    default: dict[str, Any]
    nbytes: int  # of its tensors

    @property
    def declaration(self) -> Declaration:
        return self.kernel.declaration

    def in_order(self, config: Config) -> dict[str, Any]:
        """With its parameters as they were declared. Records have them sorted."""
        return {name: config[name] for name in (*self._parameters, *config) if name in config}

    @functools.cached_property
    def _parameters(self) -> list[str]:
        return list(dict.fromkeys(name for grid in self.space.grids for name in grid))

    def has_dtype(self, name: str) -> bool:
        return any(name in described.split() for described in self.scope.arguments.values())


@dataclass(frozen=True)
class Declined:
    """A workload of a sweep whose sizes make no sense, such as a k above the number of keys."""

    sizes: dict[str, Any]
    reason: str


def make_problems(
    kernel: Kernel, workloads: Iterable[Any], options: Options
) -> tuple[list[Problem], str | None]:
    """The workloads as they travel, and the device that they ask for, if any."""
    expect_kernel(kernel)
    serving.refresh()  # The job is for the code as it is now.
    rule_from_environment()
    dtype = dtype_name(options.dtype or "float32")
    devices = {parse_device(options.device)} if options.device is not None else set()
    if isinstance(workloads, Mapping | Call):
        workloads = [workloads]
    problems = []
    for workload in workloads:
        sizes, packed, own_dtype = None, None, dtype
        if isinstance(workload, Mapping):
            own_dtype = dtype_name(workload.get("dtype") or dtype)
            sizes = _sizes(kernel.declaration, {n: v for n, v in workload.items() if n != "dtype"})
        else:
            arguments = _arguments(kernel.declaration, workload)
            devices |= {parse_device(device_of(arguments))} if tensors_in(arguments) else set()
            try:
                packed = shipping.pack(arguments)
            except Exception as error:
                raise InputError(
                    f"{kernel.name}'s arguments cannot be sent to a child process: {one_line(error)}."
                ) from error
        problems.append(
            Problem(uuid.uuid4().hex, sizes, packed, own_dtype, int(options.seed), options.cache == "cold")
        )
    if not problems:
        raise InputError(
            f"There are no workloads for {kernel.name}. Give a dict of sizes, or real arguments."
        )
    return problems, _one_device(devices)


def _one_device(devices: set[torch.device]) -> str | None:
    if any(device.index is not None for device in devices):
        devices = devices - {torch.device("cuda")}
    if len(devices) > 1:
        raise InputError(
            f"One job runs on one device, but this one names {listing(sorted(map(str, devices)))}."
        )
    if torch.cuda.is_initialized() and devices <= {torch.device("cuda")}:
        return f"cuda:{torch.cuda.current_device()}"
    return str(devices.pop()) if devices else None


def _arguments(declaration: Declaration, workload: object) -> dict[str, Any]:
    if not isinstance(workload, tuple | list | Call):
        raise InputError(
            f"A workload is a dict of sizes, a tuple of arguments or a vt.Call, "
            f"not a {type(workload).__name__}. For one argument write [(x,)]."
        )
    try:
        return declaration.signature.bind(workload if isinstance(workload, Call) else Call(*workload))
    except TypeError as error:
        raise InputError(f"A workload does not fit {error}.") from None


def _sizes(declaration: Declaration, given: Mapping[str, Any]) -> dict[str, Any]:
    refuse_arguments(declaration, given)
    sizes_of(declaration).check(given)
    return {size: plain_value(value, f'The size "{size}"') for size, value in given.items()}


def describe(
    kernel: Kernel,
    problems: Sequence[Problem],
    rig: Rig,
    options: Options,
    stop: Stop,
    places: Sequence[str] = (),
) -> list[Workload | Declined]:
    """Has a child build each workload once, so that a mistake in the last is not found an hour later.

    `places` say where in a file each was given, for the errors.
    """
    wants_gpu = kernel.code.has_triton and options.device is None and problems[0].sizes is not None
    if wants_gpu and not rig.device.is_gpu and rig.device.name != INTERPRETER:
        raise InputError(
            f"{kernel.name} launches Triton kernels, and torch sees no GPU. "
            "Set TRITON_INTERPRET=1 to run them in Triton's interpreter, at small sizes."
        )
    workloads = []
    for problem, place in itertools.zip_longest(problems, places):
        with located(place):
            workloads.append(_describe(kernel, Station(rig, problem, options.timeout_s), stop))
        if len(problems) > 1:
            rig.runner.release(problem)
    if isinstance(first := workloads[0], Declined) and all(isinstance(each, Declined) for each in workloads):
        with located(next(iter(places), None)):
            raise InputError(first.reason)
    return workloads


def _describe(kernel: Kernel, station: Station, stop: Stop) -> Workload | Declined:
    declaration, sizes, device = kernel.declaration, station.problem.sizes or {}, station.rig.device
    verdict = station.ask("describe", kernel.code.digest, stop=stop)
    if verdict.status == "skipped":
        return Declined(sizes, f"{kernel.name} declines {words(sizes)}: {verdict.why}.")
    if not verdict.ok:
        cause = (verdict.raised or verdict.why).rstrip(".")
        raise verdict.value or InputError(
            f"{kernel.name} has no call for {words(sizes) or 'these arguments'}: {cause}."
        )
    shape, scope, nbytes = verdict.value
    if declaration.size_parameters() is None:
        refuse_unknown_sizes(kernel.name, sizes, list(shape))
    space, default = declaration.space_for(shape, device), next(declaration.untuned(shape, device), None)
    if default is None:
        sampled = f" of the {2 * WALK} tried among {space.bound}. Give it a default, or split it into grids"
        raise DeclarationError(
            f"{kernel.name}'s space is empty at {words(shape)}: "
            f"`where` admits no config{sampled if space.bound > WALK else ''}."
        )
    bucket = declaration.buckets.of(shape, rule_from_environment())
    return Workload(kernel, station, shape, scope, bucket, space, dict(default), nbytes)
