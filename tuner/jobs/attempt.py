"""The tuning of one workload: go on from what is stored, search, decide among the finalists, store."""

import functools
import logging
import statistics
import time

from veritune.storage.database import Database
from veritune.storage.records import Entry
from veritune.storage.values import canonical, digest, words
from veritune.storage.wording import duration
from veritune.tuner.jobs.failures import advice, none_passed
from veritune.tuner.jobs.finals import Finals
from veritune.tuner.jobs.ledger import Ledger, as_trial, rejection
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.pace import Pace
from veritune.tuner.jobs.priors import find_priors
from veritune.tuner.jobs.progress import Reporter
from veritune.tuner.jobs.reproduce import reported
from veritune.tuner.jobs.results import Result
from veritune.tuner.jobs.searching import Searched, Searcher, recall
from veritune.tuner.jobs.seeds import imported_configs
from veritune.tuner.jobs.winner import Winner, make_entry
from veritune.tuner.jobs.workloads import Workload
from veritune.tuner.lookup.bundles import LayeredDatabase
from veritune.tuner.scope.fingerprint import Fingerprint
from veritune.tuner.search.evaluator import Trial
from veritune.tuner.workers.process import Cancelled, Stop

log = logging.getLogger("veritune")


class Attempt:
    def __init__(
        self, workload: Workload, database: Database, options: Options, pace: Pace, *, workloads_left: int
    ) -> None:
        self._workload, self._database, self._options, self._pace = workload, database, options, pace
        self._station = workload.station
        self._finishing = Stop(pace.finishing, pace.share(workloads_left))
        self._is_last = workloads_left == 1
        self._ledger = Ledger(workload, database, options)
        self._incumbents = database.holding(workload.scope, workload.shape, workload.kernel.judge_id)
        # Stored and bundled winners for this shape run again, so that a new one must beat them to be served.
        layers = LayeredDatabase(workload.declaration, database)
        winners = [
            *self._incumbents,
            *layers.bundled(workload.scope, workload.kernel.judge_id, workload.shape),
        ]
        self._rivals = [entry.config for entry in winners if self._ledger.is_eligible(entry.config)]
        self._seeds = imported_configs(workload, database)
        may_be_settled = not options.retune and options.sampler is None
        # The entry of this very search, if it has ended before.
        self._settled = next(
            (e for e in self._incumbents if may_be_settled and e.search == self._terms), None
        )
        self._earlier = len(self._ledger.stored)
        self._searched = Searched()
        self._seconds: dict[str, float] = {}

    def search(self, reporter: Reporter, number: int) -> None:
        workload, ledger = self._workload, self._ledger
        reporter.begin(workload, number, self._earlier)
        if self._settled and not self._still_passes(self._settled):
            self._settled = None
        if self._settled:
            self._searched = Searched(study=recall(workload, ledger))
            return
        began = time.monotonic()
        priors = find_priors(workload, self._database)
        stop = Stop(self._pace.searching)
        self._searched = Searcher(
            workload, ledger, self._options, reporter, stop, self._finishing.deadline
        ).run([*self._rivals, *self._seeds], priors)
        self._seconds = {"search": time.monotonic() - began, "trial_checks": sum(ledger.check_s.values())}

    def conclude(self) -> Result:
        workload, ledger = self._workload, self._ledger
        entry = self._settled
        try:
            if entry is None and self._searched.failure is None:
                finals = Finals(
                    workload, ledger, self._rivals, self._finishing, self._pace.abort, is_last=self._is_last
                )
                winner = finals.decide(self._database.revocations(workload.scope, finals.configs.values()))
                self._seconds |= finals.seconds
                if winner:
                    ledger.confirm_revocations([workload.shape, *winner.checked])
                    self._database.add([entry := self._entry(winner)])
        finally:
            self._finishing.request()  # Ends the compiles for finalists that were not needed.
        self._station.rig.runner.release(self._station.problem)
        return self._result(entry)

    def _still_passes(self, entry: Entry) -> bool:
        """Real arguments are not those that the entry was tuned on, so its config is run on them."""
        if self._station.problem.sizes is not None:
            return True
        if self._workload.declaration.reference is None:
            return False
        return self._station.run(entry.config, "check", dict(entry.config), stop=self._pace.abort).ok

    @functools.cached_property
    def _terms(self) -> str:
        """What a search depends on. The entry of a finished search on the same terms is its answer."""
        workload, options = self._workload, self._options
        package = getattr(workload.declaration.where, "__module__", None) or ""
        where = Fingerprint(workload.declaration.where, package=package, snapshot=workload.kernel.snapshot)
        budget = [options.trials and int(options.trials), options.exhaustive, options.cache, options.timeout]
        search = [
            workload.space.grids,
            where.digest,
            workload.default,
            budget,
            int(options.seed),
            *self._seeds,
        ]
        return digest(canonical([workload.shape, workload.bucket, workload.kernel.judge.digest, search]))

    def _entry(self, winner: Winner) -> Entry:
        ledger = self._ledger
        outrun = [e for e in self._incumbents if e.config in ledger or not ledger.is_eligible(e.config)]
        is_finished = not (self._searched.was_cut_short or winner.was_hurried or self._finishing.is_due)
        search = self._terms if is_finished else None
        return make_entry(self._workload, winner, outrun, reference_us=self._reference_us(), search=search)

    def _reference_us(self) -> float | None:
        if self._workload.declaration.reference is None:
            return None
        try:
            verdict = self._station.race([None], 0.05, 0.3, self._finishing)
        except Cancelled:
            return None
        return statistics.median(verdict.value[0]) if verdict.ok else None

    def _result(self, entry: Entry | None) -> Result:
        workload, failure = self._workload, self._searched.failure
        trials = [as_trial(stored) for stored in self._ledger.stored]
        if failure:
            trials = [rejection(config, verdict, workload.shape) for config, verdict in failure.outcomes]
        fields = reported(workload, trials)
        fields.update(seconds=self._seconds, study=self._searched.study)
        if entry is None:
            why = self._why_none(trials)
            brief = f"{workload.kernel.name} has no winner at {words(workload.shape)}."
            log.warning("%s %s", brief, why, extra={"brief": brief})
            notes = [why, *advice(workload, trials, 0 if failure else self._earlier)]
            return Result(notes=notes, error=failure.trace if failure else self._ledger.first_trace, **fields)
        return Result(
            winner=workload.in_order(entry.config),
            time_us=entry.time_us,
            default_us=entry.default_us,
            reference_us=entry.reference_us,
            entry=entry,
            notes=[*entry.notes, *_unsteady(trials, entry), *self._outranked(entry), *self._remarks()],
            **fields,
        )

    def _why_none(self, trials: list[Trial]) -> str:
        if self._searched.failure:
            return str(self._searched.failure)
        if self._searched.was_cut_short:
            cause = "It was interrupted" if self._pace.is_interrupted else "Time ran out"
            return f"{cause} before any config had passed."
        return none_passed(self._workload, trials)

    def _outranked(self, entry: Entry) -> list[str]:
        """A stored winner stays in force unless it was timed here, which few `trials` can prevent."""
        workload = self._workload
        served = self._database.holding(workload.scope, workload.shape, workload.kernel.judge_id)[:1]
        return [
            f"Calls still run {words(other.config)}, which won at {words(other.shape)} and ranks higher."
            for other in served
            if other.config != entry.config
        ]

    def _remarks(self) -> list[str]:
        workload, asked = self._workload, self._station.problem.dtype
        if (self._options.dtype or asked != "float32") and not workload.has_dtype(asked):
            return [f"The call has no tensor of {asked}: the entry is for {workload.scope.dtype}."]
        return ["This search had ended before. Pass retune to measure afresh."] if self._settled else []


def _unsteady(trials: list[Trial], entry: Entry) -> list[str]:
    """Says why a config that was far faster in the search has lost."""
    times = {words(trial.config): trial.time_us for trial in trials if trial.status == "ok" and trial.time_us}
    fastest = min(times, key=times.__getitem__, default=None)
    if fastest is None or 3 * times[fastest] > (entry.time_us or 0):
        return []
    return [
        f"{fastest} took {duration(times[fastest])} in the search, and much longer when it was timed again. "
        "If the machine was busy, pass retune when it is quiet."
    ]
