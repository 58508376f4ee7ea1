"""The plan of a job that came from a command line or a file: its tasks, and running them in order."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from veritune.storage.database import Database
from veritune.storage.errors import InputError, located
from veritune.storage.formats.shapes import DTYPE, DeclaredSizes, ShapesFile
from veritune.storage.values import Config, Value, dtype_name
from veritune.storage.wording import refuse_unknown_sizes
from veritune.tuner.budget import LEAST_SHARE_S, Budget
from veritune.tuner.declare.sizes import refuse_arguments, sizes_of
from veritune.tuner.jobs import api
from veritune.tuner.jobs.building import build_workloads, make_specs
from veritune.tuner.jobs.given import MAX_WORKLOADS
from veritune.tuner.jobs.job_file import JobSpec, KernelSpec, Sweep
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.rehearsal import check_narrowing, rehearse
from veritune.tuner.jobs.results import CheckFailed, Progress, Report, Result, kept_on_ctrl_c
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.processes.device import processes_for
from veritune.tuner.scope.devices import parse_device

log = logging.getLogger("veritune")

OnProgress = Callable[[Progress], None]
_Values = dict[str, Sequence[Any]]


@dataclass(frozen=True)
class PlannedWorkload:
    """One workload. `dtype` is None where nobody named one; `place` says where in a file it was given."""

    sizes: dict[str, Value]
    dtype: str | None
    place: str | None


@dataclass(frozen=True)
class Task:
    """One kernel with its workloads. All but `kernel` is plain data; `options` are arguments of `vt.tune`."""

    address: str
    kernel: Kernel
    workloads: list[PlannedWorkload]
    options: Mapping[str, Any]

    def as_given(self) -> list[dict[str, Any]]:
        """The workloads as `vt.tune` takes them."""
        return [{**workload.sizes, "dtype": workload.dtype} for workload in self.workloads]


def plan(job: JobSpec, load: Callable[[str], Kernel]) -> list[Task]:
    """Checks every size, value and dtype against the kernels, which `load` finds by address. Needs no GPU."""
    kernels: dict[str, Kernel] = {}
    tasks: list[Task] = []
    for part in job.parts:
        with located(part.place):
            if part.address not in kernels:
                kernels[part.address] = load(part.address)
            sizes = sizes_of(declaration := kernels[part.address].declaration)
            check_narrowing(declaration, part.options.get("space"))
        for sweep in (part.sizes, *(each for each in part.shapes if isinstance(each, Sweep))):
            with located(sweep.place):
                refuse_arguments(declaration, sweep.values)
        room = MAX_WORKLOADS - sum(len(task.workloads) for task in tasks)
        tasks.append(Task(part.address, kernels[part.address], _workloads(part, sizes, room), part.options))
    return tasks


def _workloads(part: KernelSpec, sizes: DeclaredSizes, room: int) -> list[PlannedWorkload]:
    common = {DTYPE: part.dtypes} if part.dtypes else {}
    common |= _checked(part.sizes, sizes)
    unused = set(common)
    found: dict[str, PlannedWorkload] = {}
    for place, own in _shapes(part, sizes, common):
        values, unused = own | {n: v for n, v in common.items() if n not in own}, unused & own.keys()
        with located(place):
            dtypes = values.pop(DTYPE, [None])
            sizes.check(values)
            is_too_many = len(dtypes) * math.prod(map(len, values.values())) > MAX_WORKLOADS
            for dtype, *chosen in () if is_too_many else itertools.product(dtypes, *values.values()):
                given = dict(zip(values, chosen, strict=True))
                key = repr((dtype or "float32", sorted({**sizes.defaults, **given}.items())))
                in_order = {name: given[name] for name in (*(sizes.names or ()), *given) if name in given}
                found.setdefault(key, PlannedWorkload(in_order, dtype, place))
            if is_too_many or len(found) > room:
                raise InputError(
                    f"A job has at most {MAX_WORKLOADS} workloads, and this makes more. Split it."
                )
    if part.sizes.place is None and (names := sorted(unused - {DTYPE})):
        raise InputError(
            f"{names[0]} is given on the command line, and every row has its own. Leave one of the two out."
        )
    if DTYPE in unused:
        log.warning("Every shape of %s names its own dtype, so no other is used.", sizes.kernel)
    return list(found.values())


def _shapes(part: KernelSpec, sizes: DeclaredSizes, common: _Values) -> Iterator[tuple[str | None, _Values]]:
    if not part.shapes:
        yield part.sizes.place, {}
    for source in part.shapes:
        if isinstance(source, ShapesFile):
            for row in source.rows(sizes, common):
                values = row.sizes | ({DTYPE: row.dtype} if row.dtype else {})
                yield row.place, {name: [value] for name, value in values.items()}
        else:
            yield source.place, _checked(source, sizes)


def _checked(sweep: Sweep, sizes: DeclaredSizes) -> _Values:
    """A sweep's values under the kernel's own names. Those from a command line are taken as they are."""
    checked: _Values = {}
    for title, values in sweep.values.items():
        with located(sweep.place and f"{sweep.place}.{title}"):
            name = (sweep.place and sizes.meaning(title)) or title
            if name != DTYPE and sizes.names is not None and sizes.is_closed:
                refuse_unknown_sizes(sizes.kernel, [name], sizes.names)
            if name in checked:
                raise InputError(f'The size "{name}" is given twice.')
            if not values:
                raise InputError("it is empty. Give a value, or a list of them to sweep.")
            if name == DTYPE:
                checked[name] = [dtype_name(value) for value in values]
            else:
                checked[name] = [sizes.value(name, value) for value in values] if sweep.place else values
    return checked


def tune_job(job: JobSpec, tasks: Sequence[Task], database: Database, progress: OnProgress) -> list[Result]:
    """Tunes the tasks in order. They share the job's `seconds` by their numbers of workloads."""
    budget, left = Budget(job.seconds), sum(len(task.workloads) for task in tasks)
    results: list[Result] = []
    with kept_on_ctrl_c(results):
        if _build_those_from_files(job, tasks):
            budget.allow_for_startup()
        for task, arguments in _calls(job, tasks, progress):
            share = max(budget.seconds_for(len(task.workloads), of=left), LEAST_SHARE_S)
            limit = min(task.options.get("seconds", math.inf), job.seconds or math.inf)
            if limit < math.inf:
                # The timeout follows from the limit, because the share may be far too short for one compile.
                timeout = Options(seconds=limit, timeout=task.options.get("timeout")).timeout_s
                arguments |= {"seconds": min(share, limit), "timeout": timeout}
            results += api.tune(task.kernel, db=database, **arguments)
            left -= len(task.workloads)
    return results


def check_job(
    job: JobSpec, tasks: Sequence[Task], config: Config | None, progress: OnProgress, *, quick: bool
) -> list[Report]:
    """Checks the tasks in order, and goes on after one that fails."""
    _build_those_from_files(job, tasks)
    reports: list[Report] = []
    for task, arguments in _calls(job, tasks, progress):
        for name in ("seconds", "cache", "retune", "exhaustive", *["space"] * (config is not None)):
            arguments.pop(name, None)
        try:
            reports += api.check(task.kernel, config=config, quick=quick, **arguments)
        except CheckFailed as failure:
            reports += failure.reports
    return reports


def rehearse_job(job: JobSpec, tasks: Sequence[Task]) -> None:
    """Refuses what a run would refuse before it tunes, as far as that shows with no device. For --dry-run."""
    check_device(job)
    for task in tasks:
        options, declined = Options(device=job.device, **task.options), []
        specs, _ = make_specs(task.kernel, task.as_given(), options)
        for workload, spec in zip(task.workloads, specs, strict=True):
            with located(workload.place):
                if reason := rehearse(task.kernel, spec.sizes or {}, spec.dtype, options.space):
                    declined.append(f"{workload.place}: {reason}" if workload.place else reason)
        if len(declined) == len(specs):
            raise InputError(declined[0])
        for reason in declined:
            log.warning("%s", reason)


def check_device(job: JobSpec) -> None:
    if job.device is not None:
        with located(job.device_place):
            parse_device(job.device)


def _calls(
    job: JobSpec, tasks: Sequence[Task], progress: OnProgress
) -> Iterator[tuple[Task, dict[str, Any]]]:
    """The arguments of `tune` for each task, with its progress counted across the whole job."""
    total, before = sum(len(task.workloads) for task in tasks), 0
    for task in tasks:

        def tell(step: Progress, before: int = before) -> None:
            progress(replace(step, number=before + step.number, workloads=total))

        dtype, *others = {workload.dtype for workload in task.workloads}
        common = {"dtype": None if others else dtype, "device": job.device, "progress": tell}
        yield task, {"workloads": task.as_given(), **common, **task.options}
        before += len(task.workloads)


def _build_those_from_files(job: JobSpec, tasks: Sequence[Task]) -> bool:
    """Finds a file's mistakes before anything is tuned. Returns whether any workload came from a file.

    Only a kernel's own code knows which dtypes and values it takes, so a child builds each workload.
    """
    check_device(job)
    from_files = [task for task in tasks if any(workload.place for workload in task.workloads)]
    for task in from_files:
        options, budget = Options(device=job.device, **task.options), Budget()
        places = [workload.place or "" for workload in task.workloads]
        specs, device = make_specs(task.kernel, task.as_given(), options)
        with processes_for(task.kernel, device, budget) as processes:
            workloads = build_workloads(task.kernel, specs, processes, options, budget, places)
        for place, workload in zip(places, workloads, strict=True):
            if isinstance(workload, Result):
                log.warning("%s: %s", place, workload.notes[0])
    return bool(from_files)
