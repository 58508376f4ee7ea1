"""`jobs` and `workers`: looking at the queue. They import no torch."""

from typing import TYPE_CHECKING, Annotated

import typer

from veritune.storage.errors import InputError
from veritune.tuner.cli.arguments import Db, Json, refuse_url
from veritune.tuner.cli.output import print_json, say

if TYPE_CHECKING:
    from veritune.tuner.service.queue.models import Job, Queue, Status

_SHOWN = 100


def jobs(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[cancel] [ID]...", help="Ids, or their first characters.", show_default=False
        ),
    ] = None,
    cancel: Annotated[bool, typer.Option("--cancel", help="Cancel these jobs, queued or running.")] = False,
    every: Annotated[
        bool, typer.Option("--all", help="List every job; with cancel, cancel them all.")
    ] = False,
    status: Annotated[
        str | None, typer.Option(help="Only queued, running, done, failed or cancelled; commas give several.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Follow them to their end, as submit does.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List the queue's jobs, show one, or cancel some."""
    from veritune.tuner.cli import queue_printing as printing
    from veritune.tuner.service.queue.models import ACTIVE

    ids = list(words or ())
    if ids and ids[0] in ("cancel", "show", "list"):
        cancel = ids.pop(0) == "cancel" or cancel
    statuses, queue = _statuses(status), _queue(db)
    if cancel and not (ids or every):
        raise InputError("Name the jobs to cancel, as in `veritune jobs cancel ID`, or give --all.")
    found = (
        [_one(queue, id) for id in ids]
        if ids
        else queue.jobs(statuses or (ACTIVE if cancel or wait else None))
    )
    if cancel:
        found = [queue.cancel(job.id) for job in found]
    elif wait and found:
        raise typer.Exit(printing.follow(queue, found, as_json))
    if as_json:
        print_json([job.to_json() for job in found])
    elif not found:
        say(f"There are no {status + ' ' if status else 'queued or running ' * (cancel or wait)}jobs.")
    elif cancel:
        for job in found:
            print(
                f"{job.id} is cancelled."
                if job.status == "cancelled"
                else f"{job.id} had ended: {job.status}."
            )
    elif ids:
        printing.print_details(found)
    else:
        printing.print_jobs(found if every else found[:_SHOWN])
        say(
            printing.tally(found)
            + (f" --all lists more than {_SHOWN}." if found[_SHOWN:] and not every else "")
        )


def workers(db: Db = None, as_json: Json = False) -> None:
    """List the workers that are alive."""
    from veritune.tuner.cli.queue_printing import print_workers

    found = _queue(db).workers()
    if as_json:
        print_json([worker.to_json() for worker in found])
    elif found:
        print_workers(found)
    else:
        say("No worker is running. Start one with `veritune worker`.")


def _queue(db: str | None) -> "Queue":
    from veritune.storage.database import Database
    from veritune.tuner.service.queue.client import required_queue

    return required_queue(Database(db))


def _one(queue: "Queue", id: str) -> "Job":
    refuse_url(id, "a job's id")
    if (job := queue.job(id)) is None:
        raise InputError(
            f'There is no job "{id}". `veritune jobs` lists them; one that ended is kept for a week.'
        )
    return job


def _statuses(text: str | None) -> "list[Status] | None":
    from veritune.storage.wording import listing
    from veritune.tuner.service.queue.models import STATUSES

    if text is None:
        return None
    words = [word.strip().lower().replace("canceled", "cancelled") for word in text.split(",")]
    if unknown := [word for word in words if word not in STATUSES]:
        raise InputError(f'There is no status "{unknown[0]}". They are {listing(STATUSES)}.')
    return [status for status in STATUSES if status in words]
