"""From a stored entry back to a call like the one that it was tuned on, for the kernel as it is now."""

from collections.abc import Sequence
from dataclasses import replace
from inspect import Parameter
from typing import Any

import torch

from veritune.storage.bucket import Bucket
from veritune.storage.errors import InputError
from veritune.storage.formats.imported import size_names
from veritune.storage.formats.moe_tables import is_row
from veritune.storage.records import Entry, Scope
from veritune.storage.values import Shape
from veritune.tuner.compilers import one_line
from veritune.tuner.jobs.described import as_described
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.problems import by_sizes, make_problems
from veritune.tuner.jobs.workloads import Workload, describe
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.workers.messages import Problem
from veritune.tuner.workers.process import Stop
from veritune.tuner.workers.rig import Rig


class Rebuilder:
    """`sizes` fill in for those that an entry lacks. One of `calls` that fits an entry stands for it."""

    def __init__(
        self, kernel: Kernel, rig: Rig, options: Options, sizes: Shape, calls: Sequence[Any], stop: Stop
    ) -> None:
        self._kernel, self._rig, self._options, self._sizes, self._stop = kernel, rig, options, sizes, stop
        self._calls = [self._real(call, options) for call in calls]

    def workload(self, entry: Entry) -> Workload:
        """With as much of the entry's bucket as the kernel allows. An InputError says why there is none."""
        names = self._names(entry)
        shape = {new: entry.shape[old] for old, new in names.items()}
        bucket = Bucket({new: entry.bucket[old] for old, new in names.items() if old in entry.bucket})
        workload = next((call for call in self._calls if _fits(call, entry.scope, bucket)), None)
        workload = workload or self._made(entry, {**self._sizes, **shape})
        if workload.scope.id == entry.scope.id and bucket.holds(workload.shape):
            return replace(workload, bucket=bucket)
        if entry.scope.is_imported:  # Of other tools' sizes, only the M of an MoE table is a range.
            bucket = Bucket({"M": bucket.get("M")} if is_row(entry) else {})
        kept = {
            name: bucket[name]
            for name, size in workload.shape.items()
            if bucket.admits({name: size}) and not self._kernel.declaration.buckets.is_exact(name)
        }
        return replace(workload, bucket=workload.bucket | kept)

    def _names(self, entry: Entry) -> dict[str, str]:
        free = [p for p in self._kernel.declaration.size_parameters() or () if p.name not in self._sizes]
        needed = free if len(free) == len(entry.shape) else [p for p in free if p.default is Parameter.empty]
        return size_names(entry.shape, [parameter.name for parameter in needed])

    def _made(self, entry: Entry, sizes: dict[str, Any]) -> Workload:
        declaration = self._kernel.declaration
        if declaration.inputs is None:
            raise InputError(
                f"{declaration.name} declares no inputs. Give vt.verify real arguments as calls."
            )
        if (taken := declaration.size_parameters()) is not None:
            sizes = {parameter.name: sizes[parameter.name] for parameter in taken if parameter.name in sizes}
        options = replace(self._options, dtype=entry.dtype or self._options.dtype, cache=entry.cache)
        workload = self._describe(by_sizes(declaration, sizes, options), options)
        if not _unlike(workload.scope, entry.scope):
            return workload
        # It was tuned on real arguments, such as views, which `inputs` does not make by itself.
        try:
            dtype = getattr(torch, workload.station.problem.dtype)
            device = torch.device(self._rig.device_name)
            arguments = as_described(declaration.make_arguments(sizes, dtype, device), entry.scope.arguments)
        except Exception as error:
            raise InputError(f"Its arguments could not be made: {one_line(error)}.") from error
        workload = self._real(declaration.signature.unbind(arguments), options)
        if unlike := _unlike(workload.scope, entry.scope):
            name = unlike[0]
            raise InputError(
                f'inputs cannot make "{name}" as {entry.scope.arguments.get(name, "it was")}. '
                "Give vt.verify real arguments as calls."
            )
        return workload

    def _real(self, call: Any, options: Options) -> Workload:
        return self._describe(make_problems(self._kernel, [call], options)[0][0], options)

    def _describe(self, problem: Problem, options: Options) -> Workload:
        try:
            [workload] = describe(self._kernel, [problem], self._rig, options, self._stop)
        finally:
            self._rig.runner.release(problem)
        assert isinstance(workload, Workload), "describe raises if its only workload declines"
        return workload


def _unlike(scope: Scope, stored: Scope) -> list[str]:
    """The arguments that differ. New code may have gained or lost some, and other tools record none."""
    ours, theirs = scope.arguments, stored.arguments
    names = ours.keys() | theirs.keys() if scope.code == stored.code else ours.keys() & theirs.keys()
    return [] if stored.is_imported else sorted(name for name in names if ours.get(name) != theirs.get(name))


def _fits(call: Workload, stored: Scope, bucket: Bucket) -> bool:
    shared = {name: size for name, size in call.shape.items() if name in bucket}
    is_inside = bucket.admits(shared) and bool(shared or not bucket)
    return is_inside and stored.dtype in (None, call.scope.dtype) and not _unlike(call.scope, stored)
