"""`vt.submit`, and following the jobs that it queued. Following them imports no torch."""

import contextlib
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from veritune.storage import settings
from veritune.storage.errors import InputError, Outage
from veritune.storage.retry import UNTIL_BACK, log_outage
from veritune.storage.wording import counted
from veritune.tuner.declare.buckets import DeclaredRules, override_text
from veritune.tuner.service.queue.client import required_queue
from veritune.tuner.service.queue.models import ACTIVE, SET_ASIDE, Job, Queue

if TYPE_CHECKING:
    from veritune.storage.database import Database
    from veritune.tuner.lookup.kernel import Kernel

log = logging.getLogger("veritune")

_POLL_S = 0.25
_ASKED_ONE_BY_ONE = 8  # For more jobs than this, one listing is quicker.


class Submission(list[Job]):
    """The list of jobs that `submit` queued, one for each workload, as they were when last fetched.

    A job has `id`, `shape`, `progress`, `error`, a `note` that says why it is waiting, and a `status`:
    "queued", "running", "done", "failed" or "cancelled". Once it is done, its `result` has `winner`,
    `time_us` and `default_us`. The methods update the list, and return it.
    """

    def __init__(self, queue: Queue | None, jobs: Sequence[Job]) -> None:
        super().__init__(jobs)
        self._queue_or_none = queue

    @property
    def _queue(self) -> Queue:
        if self._queue_or_none is None:
            raise InputError(
                "A worker is loading a module that waits for its own jobs, and would wait for itself. "
                'Put vt.submit under `if __name__ == "__main__":`.'
            )
        return self._queue_or_none

    def refresh(self) -> "Submission":
        """Fetches the current state of the jobs. A job that the server has lost is submitted again."""
        waiting = {job.id: job for job in self if not job.is_over}
        seen = {job.id: job for job in self._queue.jobs(ACTIVE)} if len(waiting) > _ASKED_ONE_BY_ONE else {}
        for id, last in waiting.items():
            job = seen.get(id) or self._queue.job(id)
            if job is None and last.origin == "miss":  # Its worker finds it again by itself.
                job = last.model_copy(update={"status": "cancelled", "note": SET_ASIDE})
            # A job that ended, and is older than the last one seen, means that Redis lost the newer one.
            elif job is None or (job.is_over and (job.created or "~") < (last.created or "")):
                [job] = self._queue.submit([last.order])
            seen[id] = job
        self[:] = [seen[job.id] if job.id in waiting else job for job in self]
        return self

    def wait(
        self, timeout: float | None = None, progress: "Callable[[Submission], None] | None" = None
    ) -> "Submission":
        """Waits until every job is done, failed or cancelled. The next calls then see the winners.

        It keeps waiting while the server restarts, but raises an error that would persist, such as a wrong
        password.

        Args:
            timeout: The seconds after which to raise TimeoutError. The jobs keep running.
            progress: A function that is called with this submission after each refresh.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)

        def refresh() -> float:
            began = time.monotonic()
            self.refresh()
            return time.monotonic() - began

        while True:
            try:
                took_s = replace(UNTIL_BACK, total_s=deadline - time.monotonic()).call(refresh, log_outage)
            except Outage:
                took_s = math.inf  # There is no time for more than one last try.
            if progress:
                progress(self)
            if not (left := [job for job in self if not job.is_over]):
                break
            if time.monotonic() >= deadline:
                why = next((f" {job.note}" for job in left if job.note), "")
                raise TimeoutError(f"{counted(len(left), 'job')} had not ended after {timeout:g} s.{why}")
            # Asking takes at most a fifth of the time, however many jobs there are.
            time.sleep(max(0.0, min(max(_POLL_S, 4 * took_s), deadline - time.monotonic())))
        if serving := sys.modules.get("veritune.tuner.lookup.serving"):  # Importing it would load torch.
            serving.refresh()  # As after `tune`, the next calls see the winners.
        return self

    def cancel(self) -> "Submission":
        """Cancels the jobs that have not ended, also for anyone else who submitted the same work."""
        for index, job in enumerate(self):
            with contextlib.suppress(InputError):  # It has expired.
                self[index] = job if job.is_over else self._queue.cancel(job.id)
        return self


def submit(
    kernel: "Kernel",
    workloads: Iterable[Any],
    *,
    dtype: object = None,
    device: object = None,
    db: "Database | str | os.PathLike[str] | None" = None,
    trials: int | None = None,
    seconds: float | None = None,
    timeout: float | None = None,
    seed: int = 0,
    cache: str = "cold",
    retune: bool = False,
    exhaustive: bool = False,
    space: Mapping[str, Any] | None = None,
    buckets: DeclaredRules | None = None,
) -> Submission:
    """Queues a tuning job for each workload, for workers to run, and returns at once. It needs no GPU.

    Work that is already queued, running or done is not queued again. `submit(...).wait()` waits for the jobs.

    Args:
        kernel: The kernel. A worker must have the same code, and name it with `--allow`.
        workloads: The calls to tune, as for `tune`. Of real arguments, only the sizes, the layouts and plain
            values are sent.
        dtype: The dtype of workloads that are given by sizes. The default is float32.
        device: Which workers may take the jobs: a GPU's model such as "H200", "cuda" for any GPU, "cpu", or
            "any". The default is "cuda" for a Triton kernel, or else the device of the real arguments, or
            else "any".
        db: A Redis database, or the URL of `veritune serve`. The default is the database that calls read.
        trials: How many configs to try for each workload, as for `tune`.
        seconds: A time limit for each job, counted from when a worker starts it.
        timeout: The seconds that one compile or one run of a config may take.
        seed: The random seed of the search and of the inputs.
        cache: "cold" flushes the GPU's L2 cache before each timed run, and "warm" does not.
        retune: Ignore the stored trials, and measure again.
        exhaustive: Try every config, and time each in full.
        space: Try only these values of some parameters, as in `{"num_warps": [4, 8]}`.
        buckets: A bucket rule, or a dict of rules by size, to use instead of the kernel's own.

    Returns:
        A `Submission` with a job for each workload.
    """
    from veritune.tuner.jobs.given import swept
    from veritune.tuner.jobs.options import Options
    from veritune.tuner.jobs.own_jobs import as_kernel
    from veritune.tuner.jobs.rehearsal import check_narrowing
    from veritune.tuner.lookup.kernel import expect_kernel
    from veritune.tuner.lookup.serving import job_database, refresh
    from veritune.tuner.service.orders import declined, make_order, without_declined

    kernel = expect_kernel(as_kernel(kernel))
    # A script with no main guard runs again wherever a worker loads its kernel, and must queue nothing there.
    queue = None if settings.is_child() else required_queue(job_database(db))
    refresh()  # The jobs are for the code as it is now.
    options = Options(
        dtype=dtype, device=device, trials=trials, seconds=seconds, timeout=timeout, seed=seed, cache=cache,
        retune=retune, exhaustive=exhaustive, space=space, buckets=override_text(buckets),
    )  # fmt: skip
    check_narrowing(kernel.declaration, options.space)
    orders = [make_order(kernel, workload, options) for workload in swept(workloads)]
    orders = without_declined([(order, declined(kernel, order)) for order in orders])
    if queue is None:
        return Submission(None, [Job(**dict(order), id=order.work_id, status="queued") for order in orders])
    submission = Submission(queue, queue.submit(orders))
    for note in dict.fromkeys(job.note for job in submission if job.note):
        log.warning("%s", note)
    return submission
