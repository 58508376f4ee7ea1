"""Makes again the workloads that stored entries were tuned on, for `verify` and `verify --revoked`."""

import contextlib
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from inspect import Parameter
from typing import Any

import torch

from veritune.storage.bucket import Bucket
from veritune.storage.errors import InputError
from veritune.storage.formats.imported import size_names
from veritune.storage.formats.table_rows import is_row
from veritune.storage.records import Entry, Scope
from veritune.storage.values import Shape
from veritune.tuner.budget import Budget
from veritune.tuner.compilers import one_line
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.jobs.building import build_workload, job_device, make_specs, spec_for_sizes
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.rebuild import as_described
from veritune.tuner.jobs.workload import Workload
from veritune.tuner.lookup import serving
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.processes.cases import WorkloadSpec
from veritune.tuner.processes.device import DeviceProcesses, processes_for
from veritune.tuner.scope import modes
from veritune.tuner.scope.conditions import is_attribute
from veritune.tuner.scope.overlaps import is_overlap

GIVE_CALLS = "Give vt.verify real arguments, as in calls=[(x,)]."


class Rebuilder:
    """Makes a workload like the one that an entry was tuned on, for the kernel as it is now.

    `sizes` fill in for those that an entry lacks. Real arguments in `calls` are used where they fit.
    """

    def __init__(
        self,
        kernel: Kernel,
        processes: DeviceProcesses,
        options: Options,
        sizes: Shape,
        calls: Sequence[WorkloadSpec],
        budget: Budget,
    ) -> None:
        self._kernel, self._options, self._sizes = kernel, options, sizes
        self.processes, self.budget = processes, budget
        self._calls = [self._build(spec) for spec in calls]

    def workload(self, entry: Entry) -> Workload:
        """It has as much of the entry's bucket as the kernel allows. An InputError says why there is none."""
        names = self._size_names(entry)
        shape = {new: entry.shape[old] for old, new in names.items()}
        bucket = Bucket({new: entry.bucket[old] for old, new in names.items() if old in entry.bucket})
        fitting = (call for call in self._calls if _fits(call, entry.scope, bucket))
        workload = min(fitting, key=lambda call: call.scope.arguments != entry.scope.arguments, default=None)
        workload = workload or self._from_inputs(entry, {**self._sizes, **shape})
        if not {*workload.gradients} >= {*entry.backward}:  # It was tuned on real ones that required grad.
            workload = self._build(replace(workload.spec, gradients=(*entry.backward,), key=uuid.uuid4().hex))
        if workload.scope.id == entry.scope.id and bucket.holds(workload.shape):
            return replace(workload, bucket=bucket)
        if entry.scope.is_imported:  # Of other tools' sizes, only the M of an MoE table is a range.
            bucket = Bucket({"M": bucket.get("M")} if is_row(entry) else {})
        rules = self._kernel.declaration.buckets
        kept = [n for n, size in workload.shape.items() if bucket.admits({n: size}) and not rules.is_exact(n)]
        return replace(workload, bucket=workload.bucket | {name: bucket[name] for name in kept})

    def _size_names(self, entry: Entry) -> dict[str, str]:
        free = [p for p in self._kernel.declaration.size_parameters() or () if p.name not in self._sizes]
        needed = free if len(free) == len(entry.shape) else [p for p in free if p.default is Parameter.empty]
        return size_names(entry.shape, [parameter.name for parameter in needed])

    def _from_inputs(self, entry: Entry, sizes: dict[str, Any]) -> Workload:
        declaration = self._kernel.declaration
        if declaration.inputs is None:
            raise InputError(f"{declaration.name} declares no `inputs`. {GIVE_CALLS}")
        if (taken := declaration.size_parameters()) is not None:
            sizes = {parameter.name: sizes[parameter.name] for parameter in taken if parameter.name in sizes}
        options = replace(self._options, dtype=entry.dtype or self._options.dtype, cache=entry.cache)
        in_modes = modes.among(entry.scope.arguments) or modes.current()
        workload = self._build(replace(spec_for_sizes(declaration, sizes, options), modes=in_modes))
        if not _differing_arguments(workload.scope, entry.scope):
            return workload
        # It was tuned on real arguments, such as views, which `inputs` does not make by itself.
        try:
            dtype, device = getattr(torch, workload.spec.dtype), torch.device(self.processes.device_name)
            arguments = as_described(declaration.make_arguments(sizes, dtype, device), entry.scope.arguments)
        except NotApplicable as error:
            raise InputError(f"{error}. {GIVE_CALLS}") from None
        except Exception as error:
            raise InputError(f"Its arguments could not be made: {one_line(error)}.") from error
        [spec], _ = make_specs(self._kernel, [declaration.signature.unbind(arguments)], options)
        workload = self._build(replace(spec, modes=in_modes))
        if differing := _differing_arguments(workload.scope, entry.scope):
            wanted = entry.scope.arguments.get(differing[0], "it was")
            raise InputError(f'inputs cannot make "{differing[0]}" as {wanted}. {GIVE_CALLS}')
        return workload

    def _build(self, spec: WorkloadSpec) -> Workload:
        try:
            return build_workload(self._kernel, spec, self.processes, self._options, self.budget)
        finally:
            self.processes.runner.release(spec)


@contextlib.contextmanager
def rebuilding(kernel: Kernel, options: Options, sizes: Shape, calls: Sequence[Any]) -> Iterator[Rebuilder]:
    """Holds the device for a job that checks stored records. Afterwards, lookups see what the job wrote."""
    specs, device = make_specs(kernel, calls, options) if calls else ([], job_device(options))
    budget = Budget(options.seconds_to_deadline)
    try:
        with processes_for(kernel, device, budget) as processes:
            yield Rebuilder(kernel, processes, options, sizes, specs, budget)
    finally:
        budget.cancel()  # Ends the compiles that were not needed.
        serving.refresh()


def _differing_arguments(scope: Scope, stored: Scope) -> list[str]:
    """The names of the arguments that a call's scope describes otherwise than a stored one.

    An argument that new code has gained or lost does not count. Nor does what was not recorded: other tools
    record no arguments, and the first release no attributes, overlaps or modes.
    """
    ours, theirs = scope.arguments, stored.arguments
    gained = {
        n for n in ours.keys() - theirs.keys() if not (is_attribute(n) or is_overlap(n) or modes.kind_of(n))
    }
    names = theirs.keys() | gained if scope.code == stored.code else ours.keys() & theirs.keys()
    names |= set(filter(is_overlap, theirs))
    return [] if stored.is_imported else sorted(name for name in names if ours.get(name) != theirs.get(name))


def _fits(call: Workload, stored: Scope, bucket: Bucket) -> bool:
    shared = {name: size for name, size in call.shape.items() if name in bucket}
    is_inside = bucket.admits(shared) and bool(shared or not bucket)
    is_alike = stored.dtype in (None, call.scope.dtype) and not _differing_arguments(call.scope, stored)
    return is_inside and is_alike
