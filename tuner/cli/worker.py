"""`worker`: serving the queue with this machine's devices."""

import functools
import math
from typing import TYPE_CHECKING, Annotated

import typer

from veritune.storage.errors import InputError
from veritune.tuner.cli.arguments import Db, Device, Json, refuse_url
from veritune.tuner.cli.job_options import Gpus
from veritune.tuner.cli.output import print_json, say

if TYPE_CHECKING:
    from veritune.tuner.service.queue.models import Job, Worker


def worker(
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODULE_OR_FILE",
            help="Also run the kernels of this module or file, or just module:name. May be repeated.",
        ),
    ] = None,
    device: Device = None,
    gpus: Gpus = None,
    burst: Annotated[bool, typer.Option("--burst", help="Exit when there is nothing left to do.")] = False,
    misses: Annotated[
        bool, typer.Option("--misses", help="When idle, tune the most frequent misses.")
    ] = False,
    trials: Annotated[int | None, typer.Option(help="With --misses: configs for each.")] = None,
    seconds: Annotated[float | None, typer.Option(help="With --misses: a limit for each.")] = None,
    lease: Annotated[
        float, typer.Option(help="Seconds of silence after which its job is taken over.")
    ] = 15.0,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Tune the queue's jobs on a device of this machine."""
    from veritune.storage import settings
    from veritune.storage.database import Database
    from veritune.storage.wording import listing
    from veritune.tuner.cli.allowing import allowed_kernels
    from veritune.tuner.cli.queue_printing import detail
    from veritune.tuner.jobs.options import Options
    from veritune.tuner.service.queue.client import required_queue
    from veritune.tuner.service.queue.redis_queue import RedisQueue
    from veritune.tuner.service.worker.crew import run_workers
    from veritune.tuner.service.worker.messages import Setup
    from veritune.tuner.service.worker.slots import slots_for
    from veritune.tuner.service.worker.terms import Terms

    Options(trials=trials, seconds=seconds)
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
    database.add([])
    queue.workers()
    ended: dict[str, Job] = {}

    def tell(me: "Worker", job: "Job | None") -> None:
        lead = f"{me.slot}: " if len(slots) > 1 else ""
        if job is None:
            say(f"{lead}{me.name} serves {me.device} with {listing(me.kernels)}, for {database.store.name}.")
            return
        news = job.note or ": ".join(filter(None, [job.status, detail(job, whole=True)]))
        say(f"{lead}{job.id} {job.title}: {news}")
        if as_json and job.is_over:
            ended[job.id] = job

    budget = {"trials": trials, "seconds": seconds, "buckets": settings.buckets()} if misses else None
    setup = Setup(functools.partial(allowed_kernels, allow or []), db)
    run_workers(queue, slots, Terms(setup, burst, budget, lease, tell))
    if as_json:
        print_json([job.to_json() for job in ended.values()])
