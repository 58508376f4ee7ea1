"""A tuning job, from its workloads to their stored entries."""

import logging
import os
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

from veritune.storage.database import Database
from veritune.tuner.jobs.attempt import Attempt
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.pace import Pace
from veritune.tuner.jobs.progress import Reporter
from veritune.tuner.jobs.results import Interrupted, Result
from veritune.tuner.jobs.workloads import Declined, Workload, describe, make_problems
from veritune.tuner.lookup import edits, serving
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.workers.process import Cancelled
from veritune.tuner.workers.rig import Rig, rig_for

log = logging.getLogger("veritune")

# Workloads whose finalists may still be compiling while the next is searched, if their tensors are small.
_OVERLAPPING, _SMALL_BYTES = 3, 1 << 29


def run_tuning(
    kernel: Kernel, given: Iterable[Any], options: Options, db: Database | str | os.PathLike[str] | None
) -> list[Result]:
    pace = Pace(options.seconds)
    problems, device = make_problems(kernel, given, options)
    database = serving.job_database(db)
    database.add([])
    results: list[Result] = []
    try:
        with pace.catching_ctrl_c(), rig_for(kernel, device, pace.searching) as rig:
            pace.postpone(rig.waited_s)
            workloads = describe(kernel, problems, rig, options, pace.searching)
            pace.workers_are_ready()
            edits.note(kernel.name, kernel.code.digest, kernel.code.functions, kernel.snapshot)
            results = _tune_all(kernel, workloads, rig, database, options, pace)
    except Cancelled:
        if not pace.is_interrupted:
            raise
    finally:
        serving.refresh()
    if pace.is_interrupted:
        raise Interrupted(results)
    return results


def _tune_all(
    kernel: Kernel,
    workloads: list[Workload | Declined],
    rig: Rig,
    database: Database,
    options: Options,
    pace: Pace,
) -> list[Result]:
    start_s, reporter = time.monotonic() - pace.began, Reporter(options, len(workloads))
    results: list[Future[Result]] = []
    concluding: dict[Future[Result], Workload] = {}
    with ThreadPoolExecutor(_OVERLAPPING, "veritune-finals") as threads:
        try:
            for number, workload in enumerate(workloads):
                if pace.is_interrupted:
                    break
                if isinstance(workload, Declined):
                    results.append(threads.submit(_declined, kernel, workload, rig))
                    continue
                may_overlap = rig.compiles and options.seconds is None
                _wait(
                    [
                        done
                        for done, other in concluding.items()
                        if not (may_overlap and _independent(workload, other))
                    ]
                )
                _wait(list(concluding)[:-_OVERLAPPING])
                attempt = Attempt(workload, database, options, pace, pace.share(len(workloads) - number))
                attempt.search(reporter, number + 1)
                results.append(threads.submit(attempt.conclude))
                concluding[results[-1]] = workload
            _wait(results)
        finally:
            pace.abort.request()
    ended = [future.result() for future in results]
    return [replace(first, seconds={"start": start_s, **first.seconds}) for first in ended[:1]] + ended[1:]


def _independent(one: Workload, other: Workload) -> bool:
    """In one bucket, the later workload must meet the earlier one's winner."""
    return max(one.size, other.size) < _SMALL_BYTES and (one.scope.id, one.bucket) != (
        other.scope.id,
        other.bucket,
    )


def _wait(futures: list[Future[Result]]) -> None:
    while wait(futures, timeout=0.1).not_done:
        pass  # In short waits, so that Ctrl-C is heard.
    for future in futures:
        future.result()


def _declined(kernel: Kernel, workload: Declined, rig: Rig) -> Result:
    return Result(
        kernel=kernel.name,
        shape=workload.sizes,
        dtype=None,
        device=rig.device.name,
        trials=[],
        notes=[workload.reason],
    )
