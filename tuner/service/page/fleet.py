"""The part of the page that shows a queue's workers and jobs."""

from collections import Counter

from markupsafe import Markup

from veritune.tuner.service.page import bounds
from veritune.tuner.service.page.bounds import Some
from veritune.tuner.service.page.templating import fill
from veritune.tuner.service.queue.models import ACTIVE, STATUSES, Queue

_LISTS = (
    ("active", "Running and queued", ACTIVE),
    ("ended", "Ended", tuple(status for status in STATUSES if status not in ACTIVE)),
)


def fleet(queue: Queue | None, kernel: str | None = None, *, live: bool) -> Markup:
    """One element, whose id is "fleet". It is hidden with no queue, and in a file if the queue is empty."""
    if queue is None:
        return fill("fleet.html", has_queue=False)
    workers, lists = queue.workers(), []
    for id, title, statuses in _LISTS:
        read = bounds.JOBS if kernel is None else bounds.JOBS_SEARCHED
        jobs = queue.jobs(statuses, read + 1)
        chosen = [job for job in jobs if kernel in (None, job.kernel)]
        lists.append((id, title, chosen[: bounds.JOBS], len(chosen) > bounds.JOBS or len(jobs) > read))
    return fill(
        "fleet.html",
        has_queue=live or any([workers, *(jobs for _, _, jobs, _ in lists)]),
        trouble=None,
        live=live,
        workers=Some.first(workers, bounds.WORKERS),
        states=Counter(worker.state for worker in workers),
        lists=lists,
    )


def unreadable_fleet(error: Exception) -> Markup:
    """Credentials may open a database's records and not its queue."""
    return fill("fleet.html", has_queue=True, trouble=str(error))
