"""A tuning job, from its workloads to their stored entries."""

import contextlib
import functools
import logging
import os
import signal
import statistics
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

from veritune.storage import resolve
from veritune.storage.database import Database
from veritune.storage.records import Entry
from veritune.storage.values import canonical, digest, key_of, words
from veritune.tuner.budget import Budget, Cancelled
from veritune.tuner.failures import Failure
from veritune.tuner.jobs import narrowing, report
from veritune.tuner.jobs.building import build_workloads, make_specs
from veritune.tuner.jobs.expected import NothingCouldFail, NothingToCheckAgainst, compute_expected, randomness
from veritune.tuner.jobs.finals import Finals
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.own_jobs import KernelWithOwnJobs
from veritune.tuner.jobs.priors import PriorFinder, imported_configs
from veritune.tuner.jobs.qualify import make_entry
from veritune.tuner.jobs.results import Interrupted, Result
from veritune.tuner.jobs.search import HardwareSearch
from veritune.tuner.jobs.trials import TrialLog, rejection
from veritune.tuner.jobs.workload import Workload
from veritune.tuner.lookup import serving, staleness
from veritune.tuner.lookup.bundles import LayeredDatabase
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.processes.device import processes_for
from veritune.tuner.scope.fingerprint import Fingerprint

log = logging.getLogger("veritune")

# After Ctrl-C, the best config so far has this long to be checked across its bucket.
_WIND_DOWN_S = 15.0
# Up to three workloads may be in their finals while the next is searched, if each has at most this share of
# the GPU's memory. With its copies and its reference, a workload takes about ten times as much.
_FINALS_AT_ONCE, _SMALL_SHARE = 3, 1 / 48


def run_tuning(
    kernel: Kernel, given: Iterable[Any], options: Options, db: Database | str | os.PathLike[str] | None
) -> list[Result]:
    """The body of `vt.tune`."""
    if isinstance(kernel, KernelWithOwnJobs):
        return kernel.tune(given, options, serving.job_database(db))
    job = _Job(options)
    specs, device = make_specs(kernel, given, options)
    database = serving.job_database(db)
    database.add([])  # A database that cannot be written fails now, and not after the first trial.
    results: list[Result] = []
    try:
        with job.catching_ctrl_c(), processes_for(kernel, device, job.searches) as processes:
            job.time_limit.extend(processes.waited_s)  # Waiting for the GPU is not charged to the job.
            workloads = build_workloads(kernel, specs, processes, options, job.searches)
            job.time_limit.allow_for_startup()
            report.warn_of_misspelt_keys(kernel, [w.space for w in workloads if isinstance(w, Workload)])
            staleness.save_sources(kernel)
            results = job.tune_each(workloads, database, PriorFinder(database, kernel.name))
            kernel.note_tuned([each.entry for each in results if each.entry], database.store.name)
    except Cancelled:
        if not job.is_interrupted:
            raise
    finally:
        serving.refresh()
    if job.is_interrupted:
        raise Interrupted(results)
    return results


class _Job:
    """Shares a job's time among its workloads, and winds it down on Ctrl-C.

    Attributes:
        time_limit: The user's limit. It sets each workload's share, which may be overrun to get a winner.
        whole: Cancelling it ends all work at once. The next two are parts of it.
        searches: The first Ctrl-C cancels it.
        finals: The first Ctrl-C leaves it a few more seconds. The workloads' shares are parts of it.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self.time_limit, self.whole = Budget(options.seconds_to_share), Budget(options.seconds_to_deadline)
        self.searches, self.finals = self.whole.part(), self.whole.part()
        self.is_interrupted = False

    def tune_each(
        self, workloads: Sequence[Workload | Result], database: Database, priors: PriorFinder
    ) -> list[Result]:
        """Searches one workload after another. Their finals run in threads, to keep the compile pool busy."""
        start_s = time.monotonic() - self.time_limit.began
        reporter = report.ProgressReporter(self._options, len(workloads))
        results: list[Result | Future[Result]] = []
        finishing: dict[Future[Result], Workload] = {}
        with ThreadPoolExecutor(_FINALS_AT_ONCE, "veritune-finals") as threads:
            try:
                for done, workload in enumerate(workloads):
                    if self.is_interrupted:
                        break
                    if isinstance(workload, Result):
                        results.append(workload)
                        continue
                    _wait([each for each, other in finishing.items() if not _can_overlap(workload, other)])
                    for oldest in list(finishing)[:-_FINALS_AT_ONCE]:
                        _wait([oldest])
                        del finishing[oldest]
                    tuning = _WorkloadTuning(workload, database, self, reporter, len(workloads) - done)
                    tuning.search(done + 1, priors)
                    results.append(result := threads.submit(tuning.finish))
                    finishing[result] = workload
                _wait(finishing)
            finally:
                self.whole.cancel()
        ended = [each if isinstance(each, Result) else each.result() for each in results]
        return [replace(r, seconds={"start": start_s, **r.seconds}) for r in ended[:1]] + ended[1:]

    @contextlib.contextmanager
    def catching_ctrl_c(self) -> Iterator[None]:
        """The first Ctrl-C ends the search and lets the finalists be checked. The second ends everything."""

        def wind_down(number: int, frame: object) -> None:
            if self.is_interrupted:
                self.whole.cancel()
                raise KeyboardInterrupt
            self.is_interrupted = True
            self.searches.cancel()
            self.finals.end_in(_WIND_DOWN_S)

        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, wind_down)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)


class _WorkloadTuning:
    """The tuning of one workload, in two steps: `search`, and then `finish`, which stores the entry."""

    def __init__(
        self, workload: Workload, database: Database, job: _Job, reporter: report.ProgressReporter, left: int
    ) -> None:
        self._workload, self._database, self._job, self._reporter = workload, database, job, reporter
        self._options, self._is_last = workload.options, left == 1
        self._share = job.finals.part(job.time_limit.seconds_for(1, of=left))
        scope, shape, judge = workload.scope, workload.shape, workload.kernel.judge_id
        self._incumbents = list(filter(workload.has_values_of, database.holding(scope, shape, judge)))
        # Stored and bundled winners for this shape run again, so that a slower config cannot replace them.
        bundled = LayeredDatabase(workload.declaration, database).bundled(scope, judge, shape)
        stored, default = (entry.config for entry in (*self._incumbents, *bundled)), key_of(workload.default)
        self._rivals = [config for config in stored if config in workload.space or key_of(config) == default]
        self._trials = TrialLog(workload, database, self._rivals)
        self._earlier_trials = len(self._trials.eligible)
        self._seeds = imported_configs(workload, database)
        self._search = HardwareSearch(workload, self._trials, reporter, job.searches.part(), self._share)
        self._seconds: dict[str, float] = {}

    def search(self, number: int, priors: PriorFinder) -> None:
        """Times configs, going on from the stored trials. A search that has ended before is not repeated."""
        self._reporter.begin(self._workload, number, self._earlier_trials)
        self._earlier_entry = self._entry_of_this_search()
        if self._earlier_entry is not None:
            self._search.recall()
            return
        began = time.monotonic()
        # No other config's time says anything about a standalone one's, so it is not left to the model.
        first = [*self._rivals, *self._workload.chosen.standalone, *self._trials.to_repeat, *self._seeds]
        self._search.run(first, priors.nearest(self._workload))
        if self._trials.eligible:
            priors.add(self._workload)
        self._seconds["search"] = time.monotonic() - began
        self._seconds["trial_checks"] = sum(self._trials.check_s.values())

    def finish(self) -> Result:
        entry = self._earlier_entry
        try:
            if entry is None and self._search.failure is None:
                entry = self._store_winner()
        finally:
            self._share.cancel()  # Ends the compiles for finalists that were not needed.
        result = self._result(entry)
        self._workload.release()
        return result

    def _store_winner(self) -> Entry | None:
        workload, trials = self._workload, self._trials
        finals = Finals(workload, trials, self._rivals, self._share, is_last=self._is_last)
        winner = finals.decide(self._database.revocations(workload.scope, finals.configs.values()))
        self._seconds |= finals.seconds
        if winner is None:
            return None
        trials.confirm_revocations([workload.shape, *winner.qualified.checked])
        beaten = [e for e in self._incumbents if e.config in trials or not trials.is_eligible(e.config)]
        is_complete = not (self._search.was_cut_short or finals.was_hurried or self._share.is_spent)
        search_id = self._search_id if is_complete else None
        entry = make_entry(workload, winner, beaten, reference_us=self._time_reference(), search=search_id)
        self._database.add([entry])
        return entry

    def _entry_of_this_search(self) -> Entry | None:
        workload = self._workload
        if self._options.retune or self._options.sampler is not None or self._trials.to_repeat:
            return None
        ended = (each for each in self._incumbents if each.search == self._search_id)
        entry = next(filter(workload.is_served, ended), None)
        if entry is None or workload.spec.sizes is not None:
            return entry
        # Real arguments are not the ones that the entry was tuned on, so its config must pass on them too.
        if workload.declaration.reference is None:
            return None
        try:
            compute_expected(workload, self._job.whole)
        except NothingToCheckAgainst:
            return None
        return None if isinstance(workload.check(entry.config, self._job.whole), Failure) else entry

    @functools.cached_property
    def _search_id(self) -> str:
        """A hash of all that the search depends on. An entry has it if its search ran to the end."""
        workload, options = self._workload, self._options
        package = getattr(workload.declaration.where, "__module__", None) or ""
        where = Fingerprint(workload.declaration.where, package=package, snapshot=workload.kernel.snapshot)
        budget = [options.trials and int(options.trials), options.exhaustive, options.cache, options.timeout]
        search = [workload.chosen.grids, where.digest, workload.default, budget, int(options.seed)]
        search += self._seeds
        return digest(canonical([workload.shape, workload.bucket, workload.judge, search]))

    def _time_reference(self) -> float | None:
        if self._workload.declaration.reference is not None:
            with contextlib.suppress(Cancelled):
                rounds = self._workload.race([None], 0.05, 0.3, self._share)
                return None if isinstance(rounds, Failure) else statistics.median(rounds[0])
        return None

    def _result(self, entry: Entry | None) -> Result:
        workload, failure = self._workload, self._search.failure
        trials = self._trials.trials
        if failure:
            trials = [rejection(config, each, workload.shape) for config, each in failure.failures]
        fields = report.common_fields(workload, trials)
        fields |= {"seconds": self._seconds, "study": self._search.study}
        if entry is not None:
            notes = [*entry.notes, *report.unsteady_times(trials, entry), *self._remarks(entry)]
            return Result(
                winner=workload.in_order(entry.config),
                time_us=entry.time_us,
                default_us=entry.default_us,
                reference_us=entry.reference_us,
                entry=entry,
                notes=notes,
                **fields,
            )
        if failure:
            why = str(failure)
        elif self._search.was_cut_short:
            ending = "It was interrupted" if self._job.is_interrupted else "Time ran out"
            why = f"{ending} before any config had passed."
        else:
            why = report.none_passed(workload, trials)
            with contextlib.suppress(Cancelled):
                why += randomness(workload, self._job.whole) if report.are_all_wrong(trials) else ""
        brief = f"{workload.kernel.name} has no winner at {words(workload.shape) or 'its one shape'}."
        log.warning("%s %s", brief, why, extra={"brief": brief})
        notes = [why, *report.hints(workload, trials, 0 if failure else self._earlier_trials)]
        fields["needs_other_inputs"] = isinstance(failure, NothingCouldFail)
        fields["failure"] = failure and failure.cause
        return Result(notes=notes, error=failure.trace if failure else self._trials.first_trace, **fields)

    def _remarks(self, entry: Entry) -> Iterator[str]:
        workload, dtype = self._workload, self._workload.spec.dtype
        # A stored winner stays in force unless it was timed here, which a small `trials` can prevent.
        holding = self._database.holding(workload.scope, workload.shape, workload.kernel.judge_id)
        for served in resolve.for_gradients(list(filter(workload.is_served, holding)), entry.backward)[:1]:
            if served.config != entry.config:
                config, shape = words(served.config), words(served.shape)
                yield f"Calls still run {config}, which won at {shape} and ranks higher."
        if self._search.was_cut_short and workload.default not in self._trials:
            yield "The search ended before the default config was timed, so that may be faster. Tune again."
        if not narrowing.allows(wanted := self._options.space or {}, entry.config):
            kept = "default" if key_of(entry.config) == key_of(workload.default) else "stored winner"
            yield f"No config with {narrowing.describe(wanted)} beat the {kept}, so that is kept."
        has_dtype = any(dtype in argument.split() for argument in workload.scope.arguments.values())
        if (self._options.dtype or dtype != "float32") and not has_dtype:
            yield f"The call has no tensor of {dtype}: the entry is for {workload.scope.dtype}."
        elif self._earlier_entry is not None:
            yield "This search had ended before. Pass --retune (retune=True) to measure afresh."


def _can_overlap(one: Workload, other: Workload) -> bool:
    """Whether one workload may be searched during another's finals, which pays only if they compile."""
    if not one.processes.compiles or one.options.seconds is not None:
        return False
    # Within one bucket, the later workload must be timed against the earlier one's winner.
    is_one_bucket = (one.scope.id, one.bucket) == (other.scope.id, other.bucket)
    return not is_one_bucket and max(one.nbytes, other.nbytes) < _SMALL_SHARE * one.processes.memory


def _wait(futures: Collection[Future[Result]]) -> None:
    while wait(futures, timeout=0.1).not_done:
        pass  # In short waits, so that Ctrl-C is heard.
    for future in futures:
        future.result()
