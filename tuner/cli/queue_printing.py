"""Jobs and workers as people read them."""

import time
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime

from veritune.storage.values import words
from veritune.tuner.cli.output import gain, microseconds, plain, print_json, print_table, say, status_line
from veritune.tuner.service.queue.models import STATUSES, Job, Queue, Worker
from veritune.tuner.service.submission import Submission

_CELL, _PLAIN_EVERY_S = 200, 5.0


def detail(job: Job, *, whole: bool = False) -> str:
    """Its winner, its error, or how far it has come."""
    if job.result:
        faster = gain(job.result.default_us, job.result.time_us)
        speed = microseconds(job.result.time_us) + (f", {faster} vs default" if faster != "-" else "")
        return f"{words(job.result.winner)}: {speed}"
    if job.error:
        text = " ".join(job.error.split())
        return text if whole or len(text) <= _CELL else f"{text[:_CELL]}..."
    if not (step := job.progress) or job.status != "running":
        return ""
    parts = (
        f"{step.done}/{step.expected} trials",
        step.rejected and f"{step.rejected} rejected",
        step.best_us and f"best {microseconds(step.best_us)}",
        step.stage == "finalists" and "checking the finalists",
    )
    return ", ".join(str(part) for part in parts if part)


def tally(jobs: Sequence[Job]) -> str:
    counts = Counter(job.status for job in jobs)
    return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status]) + "."


def print_jobs(jobs: Sequence[Job], *, with_results_notes: bool = False) -> None:
    rows = [
        [
            job.id,
            job.status,
            job.kernel,
            words(job.shape),
            job.dtype,
            job.device,
            _age(job.created),
            detail(job),
        ]
        for job in jobs
    ]
    print_table(["id", "status", "kernel", "shape", "dtype", "device", "age", "outcome"], rows)
    noted: dict[str, list[str]] = {}
    for job in jobs:
        for note in filter(None, job.result.notes if job.result and with_results_notes else [job.note]):
            noted.setdefault(note, []).append(job.id)
    for note, (first, *others) in noted.items():
        print(plain(f"{first}{f' and {len(others)} more' * bool(others)}: {note}"))


def print_details(jobs: Sequence[Job]) -> None:
    for number, job in enumerate(jobs):
        options = ("trials", "seconds", "timeout", "seed", "retune", "exhaustive", "buckets")
        lines = {
            "id": job.id,
            "status": job.status,
            "work": f"{job.title}, {job.dtype}" + ", from a miss" * (job.origin == "miss"),
            "device": job.result.device if job.result else job.device,
            "fingerprint": job.code,
            "options": words({name: value for name in options if (value := getattr(job, name))}),
            "worker": job.worker,
            "attempts": job.attempts,
            **{name: (getattr(job, name) or "")[:19] for name in ("created", "started", "ended")},
            "winner" if job.result else "error" if job.error else "progress": detail(job, whole=True),
            "note": " ".join(job.result.notes) if job.result else job.note,
        }
        print("\n" * bool(number), end="")
        print(plain("\n".join(f"{name:<12} {value}" for name, value in lines.items() if value)))


def print_workers(workers: Sequence[Worker]) -> None:
    rows = [
        [
            *(worker.name, worker.device or "-", worker.compiler or "-", worker.state, worker.job or "-"),
            *(_age(worker.started), " ".join(worker.kernels)),
        ]
        for worker in workers
    ]
    print_table(["name", "device", "compiler", "state", "job", "age", "kernels"], rows)


def follow(queue: Queue, jobs: Sequence[Job], as_json: bool) -> int:
    """Waits for jobs, prints them, and gives the exit status."""
    submission, told, status = Submission(queue, jobs), set[str](), 0
    with status_line("waiting") as (show, is_live):
        shown, shown_at = "", 0.0

        def tell(now: Sequence[Job]) -> None:
            nonlocal shown, shown_at
            for note in dict.fromkeys(job.note for job in now if job.note and job.note not in told):
                told.add(str(note))
                say(str(note))
            running = next((job for job in now if job.status == "running" and job.progress), None)
            line = tally(now) + (f" {running.title}: {detail(running)}" if running else "")
            is_due = not shown.startswith(tally(now)) or time.monotonic() - shown_at > _PLAIN_EVERY_S
            if line != shown and (is_live or is_due):
                shown, shown_at = line, time.monotonic()
                show(line)

        try:
            submission.wait(progress=tell)
        except KeyboardInterrupt:
            status = 130
    if as_json:
        print_json([job.to_json() for job in submission])
    else:
        print_jobs(submission, with_results_notes=True)
    if status:
        say("The jobs go on. `veritune jobs cancel ID` ends one.")
    return status or int(any(job.status != "done" for job in submission))


def _age(moment: str | None) -> str:
    try:
        seconds = max((datetime.now(UTC) - datetime.fromisoformat(moment or "")).total_seconds(), 0)
    except (ValueError, TypeError):
        return "-"
    unit, length = next(
        (each for each in (("d", 86_400), ("h", 3600), ("m", 60)) if seconds >= each[1]), ("s", 1)
    )
    return f"{seconds // length:.0f}{unit}"
