"""Builds a job's workloads: what the user gave becomes a spec, and the runner describes each spec."""

import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from veritune.storage.errors import InputError, VerituneError, located
from veritune.storage.values import Shape, dtype_name, words
from veritune.storage.wording import listing, refuse_unknown_sizes
from veritune.tuner.budget import Budget
from veritune.tuner.compilers import one_line
from veritune.tuner.declare.buckets import override_rule
from veritune.tuner.declare.call import tensors_in
from veritune.tuner.declare.declaration import WALK, Declaration
from veritune.tuner.declare.errors import DeclarationError
from veritune.tuner.failures import Cause, Failure
from veritune.tuner.jobs import narrowing
from veritune.tuner.jobs.given import as_call, bind, sizes_and_dtype
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.results import Result
from veritune.tuner.jobs.workload import Workload
from veritune.tuner.lookup import serving
from veritune.tuner.lookup.kernel import Kernel, expect_kernel
from veritune.tuner.processes.cases import WorkloadSpec
from veritune.tuner.processes.child import Request
from veritune.tuner.processes.device import DeviceProcesses
from veritune.tuner.processes.harness import Harness
from veritune.tuner.processes.transfer import PackedArguments
from veritune.tuner.scope import modes
from veritune.tuner.scope.arguments import device_of
from veritune.tuner.scope.devices import parse_device
from veritune.tuner.scope.tensors import needing_gradients

log = logging.getLogger("veritune")


def make_specs(
    kernel: Kernel, given: Iterable[Any], options: Options
) -> tuple[list[WorkloadSpec], str | None]:
    """Checks the workloads that a user gave. Returns them as they are sent to a child, and their device."""
    expect_kernel(kernel)
    serving.refresh()  # The job is for the code as it is now.
    override_rule(options.buckets)  # A bad rule is refused before any process starts.
    dtype, devices, specs = dtype_name(options.dtype or "float32"), set(), []
    for workload in given:
        if isinstance(workload, Mapping):
            specs.append(spec_for_sizes(kernel.declaration, workload, options))
            continue
        arguments = bind(kernel.declaration, as_call(workload))
        if tensors_in(arguments):
            devices.add(parse_device(device_of(arguments)))
        try:
            packed = PackedArguments(arguments)
        except Exception as error:
            raise InputError(
                f"{kernel.name}'s arguments cannot be sent to a child process: {one_line(error)}."
            ) from error
        # An autotuned function is a bare launch, which autograd knows nothing of.
        gradients = () if kernel.declaration.is_autotuned else needing_gradients(arguments)
        specs.append(replace(_spec(None, packed, dtype, options, gradients), modes=modes.of(workload)))
    if not specs:
        raise InputError(
            f"There are no workloads for {kernel.name}. Give a dict of sizes, or real arguments."
        )
    return specs, job_device(options, devices)


def spec_for_sizes(declaration: Declaration, workload: Mapping[str, Any], options: Options) -> WorkloadSpec:
    sizes, dtype = sizes_and_dtype(declaration, workload, options.dtype)
    return _spec(sizes, None, dtype, options, None if torch.is_grad_enabled() else ())


def job_device(options: Options, of_tensors: Iterable[torch.device] = ()) -> str | None:
    """The one device that a job names. None leaves the choice to the runner, which prefers a GPU."""
    devices = {*of_tensors, *([] if options.device is None else [parse_device(options.device)])}
    if any(device.index is not None for device in devices):
        devices -= {torch.device("cuda")}
    if len(devices) > 1:
        raise InputError(
            f"One job runs on one device, but this one names {listing(sorted(map(str, devices)))}."
        )
    if torch.cuda.is_initialized() and devices <= {torch.device("cuda")}:
        return f"cuda:{torch.cuda.current_device()}"
    return str(devices.pop()) if devices else None


def build_workloads(
    kernel: Kernel,
    specs: Sequence[WorkloadSpec],
    processes: DeviceProcesses,
    options: Options,
    budget: Budget,
    places: Sequence[str] = (),
) -> list[Workload | Result]:
    """Has the runner build every workload once, so that a mistake in the last is not found an hour later.

    One whose sizes make no sense, such as a k above the number of keys, is declined: it gets a `Result` that
    says so. It is an error if all are declined. `places` say where in a file each was given, for the errors.
    """
    if options.device is None and specs[0].sizes is not None and processes.device.is_cpu:
        _refuse_gpu_kernel(kernel)
    workloads = []
    for spec, place in itertools.zip_longest(specs, places):
        with located(place):
            workloads.append(_build(kernel, spec, processes, options, budget))
        if len(specs) > 1:
            processes.runner.release(spec)
    if options.space and (spaces := [each.space for each in workloads if isinstance(each, Workload)]):
        grids = (grid for space in spaces for grid in space.grids)
        narrowing.refuse_unknown(options.space, kernel.name, grids, of_values=not options.is_split_off)
        workloads = [_unless_empty(each) if isinstance(each, Workload) else each for each in workloads]
    if isinstance(first := workloads[0], Result) and all(isinstance(each, Result) for each in workloads):
        with located(next(iter(places), None)):
            raise InputError(first.notes[0])
    return workloads


def build_workload(
    kernel: Kernel, spec: WorkloadSpec, processes: DeviceProcesses, options: Options, budget: Budget
) -> Workload:
    [workload] = build_workloads(kernel, [spec], processes, options, budget)
    assert isinstance(workload, Workload)
    return workload


def _build(
    kernel: Kernel, spec: WorkloadSpec, processes: DeviceProcesses, options: Options, budget: Budget
) -> Workload | Result:
    declaration, sizes, device = kernel.declaration, spec.sizes or {}, processes.device
    if isinstance(described := processes.runner.ask(spec, Request(Harness.describe), budget), Failure):
        if described.cause is Cause.DECLINED:
            return _declined(kernel, sizes, processes, described.clause)
        why = (described.raised or described.reason).rstrip(".")
        raise described.error or InputError(
            f"{kernel.name} has no call for {words(sizes) or 'these arguments'}: {why}."
        )
    shape, scope = described.shape, described.scope
    if isinstance(observed := processes.runner.ask(spec, Request(Harness.observe), budget), Failure):
        raise VerituneError(f"What {kernel.name} reads could not be worked out: {observed.clause}.")
    # Lookups go by this process's fingerprint. The runner's can differ, if the kernel was sent by value.
    scope = scope.replaced(
        code=kernel.code.digest,
        compiler=kernel.code.compiler_version(device),
        conditions=_checked_settings(kernel, scope.conditions | observed.values),
    )
    if declaration.size_parameters() is None:
        refuse_unknown_sizes(kernel.name, sizes, list(shape))
    space, default = declaration.space_for(shape, device), next(declaration.untuned(shape, device), None)
    if default is None:
        sampled = f" of the {2 * WALK} tried among {space.bound}. Give it a default, or split it into grids"
        raise DeclarationError(
            f"{kernel.name}'s space is empty at {words(shape)}: "
            f"`where` admits no config{sampled if space.bound > WALK else ''}."
        )
    return Workload(
        kernel=kernel,
        processes=processes,
        options=options,
        spec=spec,
        shape=shape,
        scope=scope,
        bucket=declaration.buckets.of(shape, override_rule(options.buckets)),
        space=space,
        default=dict(default),
        nbytes=described.nbytes,
        gradients=described.gradients,
        extra_checks=described.extra_checks,
        observed=observed,
    )


def _unless_empty(workload: Workload) -> Workload | Result:
    if not workload.chosen.seems_empty:
        return workload
    why = f"no config that applies there has {narrowing.describe(workload.options.space)}"
    return _declined(workload.kernel, workload.shape, workload.processes, why)


def _declined(kernel: Kernel, sizes: Shape, processes: DeviceProcesses, why: str) -> Result:
    notes, device = [f"{kernel.name} declines {words(sizes)}: {why}."], processes.device.name
    return Result(kernel=kernel.name, shape=dict(sizes), dtype=None, device=device, trials=[], notes=notes)


def _checked_settings(kernel: Kernel, in_child: Mapping[str, str]) -> dict[str, str]:
    """This process's settings. One that a child has otherwise is as it is there, since that gets checked."""
    settings = kernel.readings.of_process().settings
    for name in sorted(name for name, text in settings.items() if in_child.get(name, text) != text):
        log.warning(
            "%s is tuned with %s as %s, and not %s: the processes that run configs import installed "
            "packages again. Set it where they see it, such as in the kernel's module.",
            *(kernel.name, name, in_child[name], settings[name]),
        )
    return {name: in_child.get(name, text) for name, text in settings.items()}


def _refuse_gpu_kernel(kernel: Kernel) -> None:
    for compiler in filter(lambda compiler: compiler.builds_binaries, kernel.code.compilers):
        message = f"{kernel.name} launches {compiler.title} kernels, and torch sees no GPU."
        if interpreter := compiler.interpreter:
            message += f" Set {interpreter.switch} to run them in {interpreter.title}, at small sizes."
        raise InputError(message)


def _spec(
    sizes: dict[str, Any] | None,
    packed: PackedArguments | None,
    dtype: str,
    options: Options,
    gradients: tuple[str, ...] | None,
) -> WorkloadSpec:
    return WorkloadSpec(sizes, packed, dtype, int(options.seed), options.cache, options.timeout_s, gradients)
