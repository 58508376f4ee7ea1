"""The commands that start an executor for each device of this machine: `worker`, and `tune --gpus`."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from veritune.storage import settings
from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.wording import listing
from veritune.tuner.cli.arguments import Device, Gpus, Json, QueueDb, refuse_url
from veritune.tuner.cli.loading import (
    addressed_kernels,
    built_in_kernels,
    import_module,
    kernels_in,
    load_kernel,
    planned,
)
from veritune.tuner.cli.output import print_json, say
from veritune.tuner.cli.queue import job_detail, orders_of

if TYPE_CHECKING:
    from veritune.tuner.jobs.job_file import JobSpec
    from veritune.tuner.jobs.results import Progress, Result
    from veritune.tuner.lookup.kernel import Kernel
    from veritune.tuner.service.queue.models import Job, Worker

log = logging.getLogger("veritune")


def worker(
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODULE_OR_FILE",
            help="Also run the kernels of this module or file, or the one kernel module:name. May be "
            "repeated.",
        ),
    ] = None,
    device: Device = None,
    gpus: Gpus = None,
    burst: Annotated[bool, typer.Option("--burst", help="Exit when there is nothing left to do.")] = False,
    misses: Annotated[
        bool, typer.Option("--misses", help="When idle, tune the calls that most often found no entry.")
    ] = False,
    trials: Annotated[
        int | None, typer.Option(help="With --misses: how many configs to try for each shape.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="With --misses: a time limit for each shape, in seconds.")
    ] = None,
    lease: Annotated[
        float,
        typer.Option(
            help="If this worker is not heard from for this many seconds, another takes over its job."
        ),
    ] = 15.0,
    db: QueueDb = None,
    as_json: Json = False,
) -> None:
    """Run queued tuning jobs on this machine.

    The database must be Redis. A worker runs only the built-in kernels and those that --allow names.

    Example: `veritune worker --allow my_kernels.py --gpus all`
    """
    from veritune.tuner.jobs.options import Options
    from veritune.tuner.service.queue.client import required_queue
    from veritune.tuner.service.queue.redis_queue import RedisQueue
    from veritune.tuner.service.worker.device_worker import WorkerOptions, run_workers
    from veritune.tuner.service.worker.executor import ExecutorSetup
    from veritune.tuner.service.worker.slots import slots_for

    Options(trials=trials, seconds=seconds)  # Checks them.
    if (trials or seconds) and not misses:
        raise InputError("A job has its own budget. A worker's --trials and --seconds are for --misses.")
    if not (math.isfinite(lease) and 1 <= lease <= 86_400):
        raise InputError(f"--lease must be from 1 to 86400 seconds, not {lease:g}.")
    for where in allow or ():
        refuse_url(where, "a module or a file")
    slots, database = slots_for(gpus, device), Database(db, timeout=2)
    if not isinstance(queue := required_queue(database), RedisQueue):
        raise InputError(
            f"A worker needs Redis itself, and {database.store.name} is a server. Give Redis's URL."
        )
    database.add([])  # A worker that cannot write or list fails here, at once.
    queue.workers()
    ended: dict[str, Job] = {}

    def report(me: "Worker", job: "Job | None") -> None:
        lead = f"{me.slot}: " if len(slots) > 1 else ""
        if job is None:
            say(f"{lead}{me.name} serves {me.device} with {listing(me.kernels)}, for {database.store.name}.")
            return
        news = job.note or ": ".join(filter(None, [job.status, job_detail(job, whole=True)]))
        say(f"{lead}{job.id} {job.title}: {news}")
        if as_json and job.is_over:
            ended[job.id] = job

    budget = {"trials": trials, "seconds": seconds, "buckets": settings.buckets()} if misses else None
    setup = ExecutorSetup(functools.partial(allowed_kernels, allow or []), db)
    run_workers(queue, slots, WorkerOptions(setup, burst, budget, lease, report))
    if as_json:
        print_json([job.to_json() for job in ended.values()])


def tune_on_gpus(
    gpus: str, request: "JobSpec", job: str | None, progress: "Callable[[Progress], None]"
) -> list["Result"]:
    """`tune --gpus`: runs a request with an executor for each device."""
    from veritune.tuner.jobs.options import Options
    from veritune.tuner.service.worker.executor import ExecutorSetup, TuneOrder
    from veritune.tuner.service.worker.multi_gpu import MultiGpuJob
    from veritune.tuner.service.worker.slots import slots_for

    load = functools.partial(addressed_kernels, [part.address for part in request.parts], job)
    setup = ExecutorSetup(load, request.db, rides_out_outages=False)
    with contextlib.closing(MultiGpuJob(slots_for(gpus, request.device), setup, request.seconds)) as spread:
        orders, refusals = [], []
        for task in planned(request, job):
            for order, refusal, _ in orders_of(task, Options(**task.options)):
                orders.append((TuneOrder(task.address, order), len(task.workloads)))
                refusals.append(refusal)
        if all(refusals):
            raise InputError(str(refusals[0]))
        return spread.tune(orders, progress)


def allowed_kernels(allow: Sequence[str]) -> dict[str, "Kernel"]:
    """The built-in kernels and those of each module, file or `module:name`, by name. An executor calls it."""
    built_in = built_in_kernels()
    found: dict[str, tuple[Kernel, str]] = {}
    for where in allow:
        if where in built_in or (":" in where and not where.endswith(".py")):
            kernels = [load_kernel(where)]
        elif not (kernels := list(kernels_in(import_module(where)).values())):
            raise InputError(f"--allow {where} has no kernel. Declare one with @vt.tunable.")
        for kernel in (kernel for kernel in kernels if built_in.get(kernel.name) is not kernel):
            other, there = found.setdefault(kernel.name, (kernel, where))
            if other is not kernel:
                raise InputError(
                    f'Two allowed kernels are named "{kernel.name}", in {there} and in {where}. A job could '
                    "mean either: allow one, or give one another name=."
                )
    for name in sorted(found.keys() & built_in.keys()):
        log.warning("%s of %s takes the place of the built-in kernel.", name, found[name][1])
    return built_in | {name: kernel for name, (kernel, _) in found.items()}
