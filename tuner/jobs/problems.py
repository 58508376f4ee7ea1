"""From the workloads that a user gave to the problems that travel to a child, and their device."""

import uuid
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from veritune.storage.errors import InputError
from veritune.storage.values import dtype_name
from veritune.storage.wording import listing
from veritune.tuner.compilers import one_line
from veritune.tuner.declare.buckets import rule_from_environment
from veritune.tuner.declare.call import Call, tensors_in
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.sizes import refuse_arguments, sizes_of
from veritune.tuner.declare.space import plain_value
from veritune.tuner.jobs.options import Options
from veritune.tuner.lookup import serving
from veritune.tuner.lookup.kernel import Kernel, expect_kernel
from veritune.tuner.scope.arguments import device_of
from veritune.tuner.scope.devices import parse_device
from veritune.tuner.workers import shipping
from veritune.tuner.workers.messages import Problem


def make_problems(
    kernel: Kernel, workloads: Iterable[Any], options: Options
) -> tuple[list[Problem], str | None]:
    """The workloads as they travel, and the device that they ask for, if any."""
    expect_kernel(kernel)
    serving.refresh()  # The job is for the code as it is now.
    rule_from_environment()  # Refuses a bad VERITUNE_BUCKETS before any process starts.
    options = replace(options, dtype=dtype_name(options.dtype or "float32"))
    devices, problems = set(), []
    for workload in [workloads] if isinstance(workloads, Mapping | Call) else workloads:
        if isinstance(workload, Mapping):
            problems.append(by_sizes(kernel.declaration, workload, options))
            continue
        arguments = _arguments(kernel.declaration, workload)
        if tensors_in(arguments):
            devices.add(parse_device(device_of(arguments)))
        problems.append(_problem(None, _packed(kernel, arguments), options.dtype, options))
    if not problems:
        raise InputError(
            f"There are no workloads for {kernel.name}. Give a dict of sizes, or real arguments."
        )
    return problems, one_device(options, devices)


def by_sizes(declaration: Declaration, workload: Mapping[str, Any], options: Options) -> Problem:
    given = {name: value for name, value in workload.items() if name != "dtype"}
    refuse_arguments(declaration, given)
    sizes_of(declaration).check(given)
    sizes = {name: plain_value(value, f'The size "{name}"') for name, value in given.items()}
    return _problem(sizes, None, workload.get("dtype") or options.dtype, options)


def one_device(options: Options, of_tensors: Iterable[torch.device] = ()) -> str | None:
    """The job's device. None leaves the choice to the child, which takes a GPU if there is one."""
    devices = {*of_tensors, *([] if options.device is None else [parse_device(options.device)])}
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


def _packed(kernel: Kernel, arguments: dict[str, Any]) -> bytes:
    try:
        return shipping.pack(arguments)
    except Exception as error:
        raise InputError(
            f"{kernel.name}'s arguments cannot be sent to a child process: {one_line(error)}."
        ) from error


def _problem(sizes: dict[str, Any] | None, packed: bytes | None, dtype: object, options: Options) -> Problem:
    is_cold = options.cache == "cold"
    return Problem(
        uuid.uuid4().hex, sizes, packed, dtype_name(dtype or "float32"), int(options.seed), is_cold
    )
