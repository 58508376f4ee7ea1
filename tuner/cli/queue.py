"""The commands `submit`, `jobs` and `workers`. Only `submit` imports torch, to load the kernel."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from veritune.storage.database import Database
from veritune.storage.errors import InputError, located
from veritune.storage.misses import summed
from veritune.storage.selection import Selection
from veritune.storage.values import dtype_name, words
from veritune.storage.wording import counted, listing
from veritune.tuner.cli import arguments
from veritune.tuner.cli.arguments import (
    Address,
    Cache,
    DryRun,
    Dtype,
    Exhaustive,
    Json,
    QueueDb,
    Retune,
    Seed,
    Shapes,
    Sizes,
    Timeout,
    Trials,
    read_request,
    refuse_url,
)
from veritune.tuner.cli.loading import kernel_of_miss, load_kernel, planned
from veritune.tuner.cli.output import (
    INTERRUPTED,
    gain,
    microseconds,
    plain,
    print_json,
    print_table,
    say,
    status_line,
    stdout_to_stderr,
)
from veritune.tuner.jobs.narrowing import describe

if TYPE_CHECKING:
    from veritune.tuner.jobs.job_file import JobSpec
    from veritune.tuner.jobs.options import Options
    from veritune.tuner.jobs.plan import Task
    from veritune.tuner.service.queue.models import Job, Order, Queue, Status

_MOST_LISTED = 100
_MOST_IN_A_CELL = 200
_LINE_EVERY_S = 5.0  # How often `--wait` prints its progress where there is no terminal.


def submit(
    address: Address = None,
    sizes: Sizes = None,
    shapes: Shapes = None,
    job: arguments.Job = None,
    misses: arguments.Misses = False,
    dtype: Dtype = None,
    device: Annotated[
        str | None,
        typer.Option(
            help="Which workers may take the jobs: a model such as H200, cuda for any GPU, cpu, or any. "
            "[default: cuda for a Triton kernel, or else any]"
        ),
    ] = None,
    trials: Trials = None,
    seconds: Annotated[
        float | None, typer.Option(help="A time limit for each job, in seconds from when a worker starts it.")
    ] = None,
    timeout: Timeout = None,
    seed: Seed = None,
    cache: Cache = None,
    retune: Retune = None,
    exhaustive: Exhaustive = None,
    space: arguments.Space = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the jobs, and show their progress.")] = False,
    db: QueueDb = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Queue a tuning job for each shape, for workers to run.

    It needs no GPU. The database must be Redis, or a `veritune serve` in front of Redis.

    Example: `veritune submit matmul M=1024 N=4096 K=4096 --device H200 --wait`
    """
    from veritune.tuner.cli import summary
    from veritune.tuner.service.queue.client import required_queue

    flags = {
        "dtype": dtype, "device": device, "trials": trials, "seconds": seconds, "timeout": timeout,
        "seed": seed, "cache": cache, "retune": retune, "exhaustive": exhaustive, "space": space,
    }  # fmt: skip
    if misses and (sizes or shapes or job or "=" in (address or "")):
        raise InputError("--misses has its own shapes, so it takes no SIZES, --shapes or --job.")
    request = None if misses else read_request(address, sizes, shapes, job, db=db, **flags)
    database = Database(request.db if request else db)
    queue = None if dry_run else required_queue(database)
    if queue:
        queue.workers()  # A bad database fails here, before the seconds that importing torch takes.
    with stdout_to_stderr():
        if request:
            placed = _planned_orders(request, job)
        else:
            placed = [(order, None) for order in _missed_orders(address, database, flags)]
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
        raise typer.Exit(_follow(queue, jobs, as_json))
    if as_json:
        print_json([each.to_json() for each in jobs])
        for note in dict.fromkeys(each.note for each in jobs if each.note):
            say(str(note))
    elif jobs:
        _print_jobs(jobs)
        say(_tally(jobs))
    return None


def jobs(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="IDS",
            help="The jobs' ids, or the first characters of each. Put `cancel` before them to cancel them.",
            show_default=False,
        ),
    ] = None,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Cancel these jobs, whether they are queued or running.")
    ] = False,
    every: Annotated[
        bool,
        typer.Option(
            "--all", help="List every job, and not only the first 100. With cancel, cancel them all."
        ),
    ] = False,
    status: Annotated[
        str | None,
        typer.Option(
            help="Only jobs that are queued, running, done, failed or cancelled. Commas give several."
        ),
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the jobs, and show their progress.")] = False,
    db: QueueDb = None,
    as_json: Json = False,
) -> None:
    """List, show or cancel the jobs in the queue.

    Example: `veritune jobs cancel 3f2a`
    """
    from veritune.tuner.service.queue.models import ACTIVE

    ids = list(arguments or ())
    if ids and ids[0] in ("cancel", "show", "list"):
        cancel = ids.pop(0) == "cancel" or cancel
    statuses, queue = _parse_statuses(status), _open_queue(db)
    if cancel and not (ids or every):
        raise InputError("Name the jobs to cancel, as in `veritune jobs cancel ID`, or give --all.")
    if ids:
        found = [_find_job(queue, id) for id in ids]
    else:
        found = queue.jobs(statuses or (ACTIVE if cancel or wait else None))
    if cancel:
        found = [queue.cancel(job.id) for job in found]
    elif wait and found:
        raise typer.Exit(_follow(queue, found, as_json))
    if as_json:
        print_json([job.to_json() for job in found])
    elif not found:
        say(f"There are no {status + ' ' if status else 'queued or running ' * (cancel or wait)}jobs.")
    elif cancel:
        for job in found:
            print(job.id, "is cancelled." if job.status == "cancelled" else f"had ended: {job.status}.")
    elif ids:
        _print_details(found)
    else:
        shown = found if every else found[:_MOST_LISTED]
        _print_jobs(shown)
        say(_tally(found) + (f" --all lists more than {_MOST_LISTED}." if len(shown) < len(found) else ""))


def workers(db: QueueDb = None, as_json: Json = False) -> None:
    """List the workers that are running."""
    found = _open_queue(db).workers()
    if as_json:
        print_json([worker.to_json() for worker in found])
    elif found:
        rows = []
        for worker in found:
            facts = [fact or "-" for fact in (worker.device, worker.compiler, worker.state, worker.job)]
            rows.append([worker.name, *facts, _age(worker.started), " ".join(worker.kernels)])
        print_table(["name", "device", "compiler", "state", "job", "age", "kernels"], rows)
    else:
        say("No worker is running. Start one with `veritune worker`.")


def _open_queue(db: str | None) -> "Queue":
    from veritune.tuner.service.queue.client import required_queue

    return required_queue(Database(db))


def _find_job(queue: "Queue", id: str) -> "Job":
    refuse_url(id, "a job's id")
    if (job := queue.job(id)) is None:
        raise InputError(
            f'There is no job "{id}". `veritune jobs` lists them; one that ended is kept for a week.'
        )
    return job


def _parse_statuses(text: str | None) -> "list[Status] | None":
    from veritune.tuner.service.queue.models import STATUSES

    if text is None:
        return None
    names = [name.strip().lower().replace("canceled", "cancelled") for name in text.split(",")]
    if unknown := [name for name in names if name not in STATUSES]:
        raise InputError(f'There is no status "{unknown[0]}". They are {listing(STATUSES)}.')
    return [status for status in STATUSES if status in names]


# From the command line's workloads to orders.


def orders_of(task: "Task", options: "Options") -> list[tuple["Order", str | None, str | None]]:
    """For each workload: its order, why the kernel declines it if it does, and its place in a file."""
    from veritune.tuner.service.orders import declined, make_order

    found = []
    for workload in task.workloads:
        with located(workload.place):
            order = make_order(task.kernel, {**workload.sizes, "dtype": workload.dtype}, options)
            found.append((order, declined(task.kernel, order), workload.place))
    return found


def _planned_orders(request: "JobSpec", job: str | None) -> list[tuple["Order", str | None]]:
    """The orders to queue, each with where in a file it was given."""
    from veritune.tuner.jobs.options import Options
    from veritune.tuner.service.orders import without_declined

    found = []
    for task in planned(request, job):
        limits = [limit for limit in (request.seconds, task.options.get("seconds")) if limit]
        options = replace(Options(**task.options), device=request.device, seconds=min(limits, default=None))
        found += orders_of(task, options)
    places = {order.work_id: place for order, _, place in found}
    return [(order, places[order.work_id]) for order in without_declined([each[:2] for each in found])]


def _missed_orders(address: str | None, database: Database, flags: Mapping[str, Any]) -> list["Order"]:
    """The most frequent miss of each bucket, for its device. Nothing that a miss names is imported."""
    from veritune.tuner.jobs.misses import bucket_key
    from veritune.tuner.jobs.options import Options
    from veritune.tuner.service.orders import order_of_miss

    given = arguments.given_flags(flags)
    rule = Options(**given).buckets
    device, dtypes = given.pop("device", None), given.pop("dtype", "")
    wanted = [dtype_name(dtype) for dtype in dtypes.split(",") if dtypes]
    named = None if address is None else load_kernel(address)
    orders: dict[object, Order] = {}
    left = Counter[str]()  # The number of shapes that each note is about.
    selection = Selection(named.name if named else None, None if device == "any" else device)
    for missed in summed(database, selection):
        miss, scope = missed.last, missed.last.scope
        if missed.is_tuned or (wanted and scope.dtype not in wanted):
            continue
        if (kernel := kernel_of_miss(miss, named)) is None:
            note = f"{scope.kernel} is not built in. To queue its {{}}, name it: submit FILE.py:NAME --misses"
            left[note] += 1
        elif miss.call is None:
            left[f"{scope.kernel} has {{}} whose arguments were too many to record."] += 1
        else:
            order = order_of_miss(kernel, miss, given | {"buckets": rule})
            orders.setdefault(bucket_key(kernel, miss, rule), order)
    for note, count in left.items():
        say(note.replace("{}", counted(count, "missed shape"), 1))
    if not (orders or left):
        say(f"There are no misses to tune in {database.store.name}.")
    return list(orders.values())


# Printing jobs and workers.


def _follow(queue: "Queue", jobs: Sequence["Job"], as_json: bool) -> int:
    """Waits for jobs, prints them, and returns the exit status."""
    from veritune.tuner.service.submission import Submission

    submission, told, status = Submission(queue, jobs), set[str](), 0
    with status_line("waiting") as (show, is_live):
        shown, shown_at = "", 0.0

        def tell(now: Sequence["Job"]) -> None:
            nonlocal shown, shown_at
            for note in dict.fromkeys(job.note for job in now if job.note and job.note not in told):
                told.add(str(note))
                say(str(note))
            running = next((job for job in now if job.status == "running" and job.progress), None)
            line = _tally(now) + (f" {running.title}: {job_detail(running)}" if running else "")
            is_due = not shown.startswith(_tally(now)) or time.monotonic() - shown_at > _LINE_EVERY_S
            if line != shown and (is_live or is_due):
                shown, shown_at = line, time.monotonic()
                show(line)

        try:
            submission.wait(progress=tell)
        except KeyboardInterrupt:
            status = INTERRUPTED
    if as_json:
        print_json([job.to_json() for job in submission])
    else:
        _print_jobs(submission, with_results_notes=True)
    if status:
        say("The jobs keep running. `veritune jobs cancel ID` cancels one.")
    return status or int(any(job.status != "done" for job in submission))


def _print_jobs(jobs: Sequence["Job"], *, with_results_notes: bool = False) -> None:
    rows, noted = [], defaultdict(list)
    for job in jobs:
        work = [job.kernel, words(job.shape), job.dtype, job.device]
        rows.append([job.id, job.status, *work, _age(job.created), job_detail(job)])
        for note in filter(None, job.result.notes if job.result and with_results_notes else [job.note]):
            noted[note].append(job.id)
    print_table(["id", "status", "kernel", "shape", "dtype", "device", "age", "outcome"], rows)
    for note, (first, *others) in noted.items():
        print(plain(f"{first}{f' and {len(others)} more' * bool(others)}: {note}"))


def _print_details(jobs: Sequence["Job"]) -> None:
    for number, job in enumerate(jobs):
        options = ("trials", "seconds", "timeout", "seed", "retune", "exhaustive", "buckets")
        lines = {
            "id": job.id,
            "status": job.status,
            "work": f"{job.title}, {job.dtype}" + ", from a miss" * (job.origin == "miss"),
            "device": job.result.device if job.result else job.device,
            "fingerprint": job.code,
            "options": words({name: value for name in options if (value := getattr(job, name))}),
            "space": job.space and describe(job.space),
            "worker": job.worker,
            "attempts": job.attempts,
            **{name: (getattr(job, name) or "")[:19] for name in ("created", "started", "ended")},
            "winner" if job.result else "error" if job.error else "progress": job_detail(job, whole=True),
            "note": " ".join(job.result.notes) if job.result else job.note,
        }
        print("\n" * bool(number), end="")
        print(plain("\n".join(f"{name:<12} {value}" for name, value in lines.items() if value)))


def job_detail(job: "Job", *, whole: bool = False) -> str:
    """A job's winner, its error, or how far it has come."""
    if job.result:
        faster = gain(job.result.default_us, job.result.time_us)
        speed = microseconds(job.result.time_us) + (f", {faster} vs default" if faster != "-" else "")
        return f"{words(job.result.winner)}: {speed}"
    if job.error:
        text = " ".join(job.error.split())
        return text if whole or len(text) <= _MOST_IN_A_CELL else f"{text[:_MOST_IN_A_CELL]}..."
    if not (step := job.progress) or job.status != "running":
        return ""
    parts = (
        f"{step.done}/{step.expected} trials",
        step.rejected and f"{step.rejected} rejected",
        step.best_us and f"best {microseconds(step.best_us)}",
        step.stage == "finalists" and "checking the finalists",
    )
    return ", ".join(str(part) for part in parts if part)


def _tally(jobs: Sequence["Job"]) -> str:
    from veritune.tuner.service.queue.models import STATUSES

    counts = Counter(job.status for job in jobs)
    return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status]) + "."


def _age(moment: str | None) -> str:
    try:
        seconds = max((datetime.now(UTC) - datetime.fromisoformat(moment or "")).total_seconds(), 0)
    except (ValueError, TypeError):
        return "-"
    for unit, length in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit}"
    return f"{int(seconds)}s"
