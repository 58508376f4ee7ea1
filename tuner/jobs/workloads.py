"""A workload once a child has built it: its shape, scope, bucket and space are known."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from veritune.storage.bucket import Bucket
from veritune.storage.errors import InputError, located
from veritune.storage.records import Scope
from veritune.storage.values import Config, words
from veritune.storage.wording import refuse_unknown_sizes
from veritune.tuner.declare.buckets import rule_from_environment
from veritune.tuner.declare.declaration import WALK, Declaration
from veritune.tuner.declare.errors import DeclarationError
from veritune.tuner.declare.space import Space
from veritune.tuner.jobs.options import Options
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.workers.messages import Problem
from veritune.tuner.workers.process import Stop
from veritune.tuner.workers.rig import Rig
from veritune.tuner.workers.station import Station


@dataclass(frozen=True)
class Workload:
    kernel: Kernel
    station: Station
    shape: dict[str, Any]
    scope: Scope
    bucket: Bucket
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
    wants_gpu = kernel.code.builds_binaries and options.device is None and problems[0].sizes is not None
    if wants_gpu and rig.device.is_cpu:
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
