"""Running a planned job on this machine, one kernel after another."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from veritune.storage.database import Database
from veritune.storage.errors import located
from veritune.storage.values import Config
from veritune.tuner.jobs import api
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.pace import Pace
from veritune.tuner.jobs.plan import Task
from veritune.tuner.jobs.problems import make_problems
from veritune.tuner.jobs.request import Request
from veritune.tuner.jobs.results import CheckFailed, Interrupted, Progress, Report, Result
from veritune.tuner.jobs.workloads import Declined, describe
from veritune.tuner.scope.devices import parse_device
from veritune.tuner.workers.process import Stop
from veritune.tuner.workers.rig import rig_for

log = logging.getLogger("veritune")

Tell = Callable[[Progress], None]
_LEAST_S = 1.0  # For a kernel whose turn comes after the job's time is up: it still gets a winner.


def tune_job(request: Request, tasks: Sequence[Task], database: Database, progress: Tell) -> list[Result]:
    """A result for each workload, in order. The kernels share `seconds` by their numbers of workloads."""
    pace, left = Pace(request.seconds), sum(len(task.workloads) for task in tasks)
    results: list[Result] = []
    try:
        if _rehearse(request, tasks):
            pace.children_are_ready()
        for task, arguments in _calls(request, tasks, progress):
            share = max((pace.share(left) - time.monotonic()) * len(task.workloads), _LEAST_S)
            limit = min(task.options.get("seconds", math.inf), request.seconds or math.inf)
            if limit < math.inf:
                # The timeout follows from the limit, not from the share, which may be far too short for it.
                timeout = Options(seconds=limit, timeout=task.options.get("timeout")).timeout_s
                arguments |= {"seconds": min(share, limit), "timeout": timeout}
            results += api.tune(task.kernel, db=database, **arguments)
            left -= len(task.workloads)
    except KeyboardInterrupt as interrupt:
        raise Interrupted([*results, *getattr(interrupt, "results", ())]) from None
    return results


def check_job(
    request: Request, tasks: Sequence[Task], config: Config | None, progress: Tell, *, quick: bool
) -> list[Report]:
    _rehearse(request, tasks)
    reports: list[Report] = []
    for task, arguments in _calls(request, tasks, progress):
        for name in ("seconds", "cache", "retune", "exhaustive"):
            arguments.pop(name, None)
        try:
            reports += api.check(task.kernel, config=config, quick=quick, **arguments)
        except CheckFailed as failure:
            reports += failure.reports
    return reports


def check_device(request: Request) -> None:
    if request.device is not None:
        with located(request.device_place):
            parse_device(request.device)


def _workloads(task: Task) -> list[dict[str, Any]]:
    return [{**workload.sizes, "dtype": workload.dtype} for workload in task.workloads]


def _calls(request: Request, tasks: Sequence[Task], progress: Tell) -> Iterator[tuple[Task, dict[str, Any]]]:
    """The arguments of `tune` for each task, with its progress counted across the job."""
    total, before = sum(len(task.workloads) for task in tasks), 0
    for task in tasks:

        def tell(step: Progress, before: int = before) -> None:
            progress(replace(step, number=before + step.number, workloads=total))

        dtype, *others = {workload.dtype for workload in task.workloads}
        usual = {"dtype": None if others else dtype, "device": request.device, "progress": tell}
        yield task, {"workloads": _workloads(task), **usual, **task.options}
        before += len(task.workloads)


def _rehearse(request: Request, tasks: Sequence[Task]) -> bool:
    """Has a child build every workload of a file before the first is tuned: only the kernel's own code
    knows which dtypes and values it takes. Says whether there were any."""
    check_device(request)
    from_files = [task for task in tasks if any(workload.place for workload in task.workloads)]
    for task in from_files:
        options, stop = Options(device=request.device, **task.options), Stop()
        places = [workload.place or "" for workload in task.workloads]
        problems, device = make_problems(task.kernel, _workloads(task), options)
        with rig_for(task.kernel, device, stop) as rig:
            described = describe(task.kernel, problems, rig, options, stop, places)
        for place, workload in zip(places, described, strict=True):
            if isinstance(workload, Declined):
                log.warning("%s: %s", place, workload.reason)
    return bool(from_files)
