"""`submit`: queueing what `tune` would run, for other machines' devices."""

from typing import Annotated

import typer

from veritune.storage.errors import InputError
from veritune.storage.wording import counted
from veritune.tuner.cli.arguments import Db, Json, Sizes
from veritune.tuner.cli.job_options import (
    Address,
    Cache,
    DryRun,
    Dtype,
    Exhaustive,
    Job,
    Retune,
    Seed,
    Shapes,
    Timeout,
    Trials,
    planned,
    read_request,
)
from veritune.tuner.cli.output import print_json, say, stdout_to_stderr


def submit(
    address: Address = None,
    sizes: Sizes = None,
    shapes: Shapes = None,
    job: Job = None,
    misses: Annotated[
        bool,
        typer.Option("--misses", help="Queue the calls that missed: KERNEL's, or the built-in kernels'."),
    ] = False,
    dtype: Dtype = None,
    device: Annotated[
        str | None,
        typer.Option(
            help="A model such as H200, cuda for any GPU, cpu or any. [default: cuda for Triton, else any]"
        ),
    ] = None,
    trials: Trials = None,
    seconds: Annotated[float | None, typer.Option(help="A limit for each job, from when it starts.")] = None,
    timeout: Timeout = None,
    seed: Seed = None,
    cache: Cache = None,
    retune: Retune = None,
    exhaustive: Exhaustive = None,
    wait: Annotated[bool, typer.Option("--wait", help="Follow the jobs to their end.")] = False,
    db: Db = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Queue a job for each shape, for workers to tune. Needs no GPU."""
    from veritune.storage.database import Database
    from veritune.tuner.cli import ordering, queue_printing, summary
    from veritune.tuner.service.queue.client import required_queue

    flags = {
        "dtype": dtype, "device": device, "trials": trials, "seconds": seconds, "timeout": timeout,
        "seed": seed, "cache": cache, "retune": retune, "exhaustive": exhaustive,
    }  # fmt: skip
    if misses and (sizes or shapes or job or "=" in (address or "")):
        raise InputError("--misses has its own shapes, so it takes no SIZES, --shapes or --job.")
    request = None if misses else read_request(address, sizes, shapes, job, db=db, **flags)
    database = Database(request.db if request else db)
    queue = None if dry_run else required_queue(database)
    if queue:
        queue.workers()  # Before the seconds that importing torch takes.
    with stdout_to_stderr():
        if request is None:
            placed = ordering.missed_orders(address, database, flags)
        else:
            placed = ordering.planned_orders(request, planned(request, job))
    orders = [order for order, _ in placed]
    if queue is None:
        listed = [order.to_json() | {"from": place} for order, place in placed]
        return print_json(listed) if as_json else summary.print_workloads(listed)
    jobs = queue.submit(orders)
    if len(jobs) > 1 and (limit := seconds or (request and request.seconds)):
        say(f"Each of the {len(jobs)} jobs has up to {limit:g} s.")
    if done := sum(each.status == "done" for each in jobs):
        say(f"{counted(done, 'job')} had been done before. Pass --retune to measure afresh.")
    if wait and jobs:
        raise typer.Exit(queue_printing.follow(queue, jobs, as_json))
    if as_json:
        print_json([each.to_json() for each in jobs])
        for note in dict.fromkeys(each.note for each in jobs if each.note):
            say(str(note))
    elif jobs:
        queue_printing.print_jobs(jobs)
        say(queue_printing.tally(jobs))
    return None
