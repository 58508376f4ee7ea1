"""A tuning job, from its workloads to their stored entries."""

import os
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from veritune.storage.database import Database
from veritune.tuner.jobs.attempt import Attempt
from veritune.tuner.jobs.misspelt import warn_of_misspelt_keys
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.overlap import MOST_AT_ONCE, Overlap
from veritune.tuner.jobs.pace import Pace
from veritune.tuner.jobs.problems import make_problems
from veritune.tuner.jobs.progress import Reporter
from veritune.tuner.jobs.results import Interrupted, Result
from veritune.tuner.jobs.workloads import Declined, Workload, describe
from veritune.tuner.lookup import serving, staleness
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.workers.process import Cancelled
from veritune.tuner.workers.rig import Rig, rig_for


def run_tuning(
    kernel: Kernel, given: Iterable[Any], options: Options, db: Database | str | os.PathLike[str] | None
) -> list[Result]:
    pace = Pace(options.seconds)
    problems, device = make_problems(kernel, given, options)
    database = serving.job_database(db)
    database.add([])  # A database that cannot be written fails now, not after the first trial.
    results: list[Result] = []
    try:
        with pace.catching_ctrl_c(), rig_for(kernel, device, pace.searching) as rig:
            pace.postpone(rig.waited_s)
            workloads = describe(kernel, problems, rig, options, pace.searching)
            pace.children_are_ready()
            warn_of_misspelt_keys(kernel, workloads)
            staleness.save_sources(kernel)
            results = _tune_all(kernel, workloads, rig, database, options, pace)
            kernel.note_tuned([each.entry for each in results if each.entry], database.store.name)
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
    """Each workload is searched, and then concluded: its finalists are checked, and its entry is stored."""
    start_s, reporter = time.monotonic() - pace.began, Reporter(options, len(workloads))
    results: list[Result | Future[Result]] = []
    with ThreadPoolExecutor(MOST_AT_ONCE, "veritune-finals") as threads:
        overlap = Overlap(threads, is_allowed=rig.compiles and options.seconds is None)
        try:
            for number, workload in enumerate(workloads):
                if pace.is_interrupted:
                    break
                if isinstance(workload, Declined):
                    results.append(_declined(kernel, workload, rig))
                    continue
                overlap.make_room_for(workload)
                left = len(workloads) - number
                attempt = Attempt(workload, database, options, pace, workloads_left=left)
                attempt.search(reporter, number + 1)
                results.append(overlap.start(workload, attempt.conclude))
            overlap.finish()
        finally:
            pace.abort.request()
    ended = [each if isinstance(each, Result) else each.result() for each in results]
    return [replace(first, seconds={"start": start_s, **first.seconds}) for first in ended[:1]] + ended[1:]


def _declined(kernel: Kernel, workload: Declined, rig: Rig) -> Result:
    return Result(
        kernel=kernel.name,
        shape=workload.sizes,
        dtype=None,
        device=rig.device.name,
        trials=[],
        notes=[workload.reason],
    )
