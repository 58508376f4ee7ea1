"""The search on one workload, joined to real hardware and to the ledger."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import optuna

from veritune.storage.values import Config, key_of
from veritune.tuner.jobs.ledger import Ledger, as_trial
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.priors import once_compiled
from veritune.tuner.jobs.progress import Reporter
from veritune.tuner.jobs.standard import NoStandard, settle
from veritune.tuner.jobs.workloads import Workload
from veritune.tuner.search.evaluator import Prior, Trial
from veritune.tuner.search.study import search
from veritune.tuner.workers.evaluator import HardwareEvaluator, Outcome
from veritune.tuner.workers.messages import Verdict
from veritune.tuner.workers.process import Cancelled, Stop
from veritune.tuner.workers.station import RUNS

# Configs in flight beyond one for each core: those being timed must leave no compiler idle.
_AT_THE_GPU = 4


@dataclass
class Searched:
    study: optuna.Study | None = None
    failure: NoStandard | None = None
    was_cut_short: bool = False


class _Idle:
    """The evaluator of a search that only restores its history."""

    width = 1

    def submit(self, config: Config) -> None:
        raise AssertionError("a search of no trials submits nothing")

    def collect(self) -> list[Trial]:
        return []


def recall(workload: Workload, ledger: Ledger) -> optuna.Study:
    """The study of a search that ended in an earlier run."""
    return search(workload.space, _Idle(), shape=workload.shape, history=ledger.history, trials=0)


class Searcher:
    """`deadline` is for the whole workload: the search leaves its finalists the time that they will need."""

    def __init__(
        self,
        workload: Workload,
        ledger: Ledger,
        options: Options,
        reporter: Reporter,
        stop: Stop,
        deadline: float,
    ) -> None:
        self._workload, self._station, self._ledger = workload, workload.station, ledger
        self._options, self._reporter, self._stop, self._deadline = options, reporter, stop, deadline
        self._share_s = deadline - time.monotonic()
        stop.deadline = deadline + options.timeout_s  # Until there is a trial: with none, all would be lost.
        self._known: dict[str, Verdict] = {}

    def run(self, first: Sequence[Config], priors: list[Prior]) -> Searched:
        workload, options, rig = self._workload, self._options, self._station.rig
        width = rig.compilers.size + _AT_THE_GPU if rig.compiles else 1
        evaluator = HardwareEvaluator(self._prepare, self._attempt, self._record, width, self._stop)
        searched = Searched()
        self._tell("search")
        try:
            searched.study = search(
                workload.space,
                evaluator,
                shape=workload.shape,
                first=[workload.default, *first],
                history=self._ledger.history,
                priors=priors,
                cheap=self._cheap(priors),
                trials=options.trials,
                exhaustive=options.exhaustive,
                seed=int(options.seed),
                sampler=options.sampler,
            )
            evaluator.start()  # Also if every trial was stored already: the finalists need the standard.
        except NoStandard as failure:
            searched.failure = failure
        except Cancelled:
            searched.was_cut_short = True
        finally:
            evaluator.close()
        searched.was_cut_short |= evaluator.was_cut_short
        self._tell("finalists")
        return searched

    def _cheap(self, priors: list[Prior]) -> list[Config]:
        """The configs that need no compile here. That counts only where the search sets its own budget."""
        if not self._station.rig.compiles or self._options.trials or self._options.exhaustive:
            return []
        return self._station.compiled(once_compiled(priors, self._workload), self._stop)

    def _prepare(self, first: list[Config]) -> None:
        self._station.order(first, [None], self._stop)  # These compile while the reference runs.
        self._known = settle(self._workload, self._stop)
        self._leave_time_for_finals()

    def _attempt(self, config: Config) -> Verdict:
        return self._known.get(key_of(config)) or self._station.trial(config, self._time_to_beat, self._stop)

    def _time_to_beat(self) -> float | None:
        best = self._ledger.best
        return best.time_us if best and not self._options.exhaustive else None

    def _record(self, outcomes: list[Outcome]) -> list[Trial]:
        trials = self._ledger.record(outcomes)
        self._leave_time_for_finals()
        self._tell("search")
        return trials

    def _leave_time_for_finals(self) -> None:
        """Ends the search early enough for the finalists, but not before its first trial has ended."""
        best, need = self._ledger.best, 0.0
        if best is not None:
            run_s = self._ledger.check_s.get(key_of(best.config), 0.0) / 2 or (best.time_us or 0.0) / 1e6
            compiles_s = 1.5 + 3 * (best.compile_s or 0.0) if self._station.rig.compiles else 0.0
            need = 1.0 + 2 * RUNS * run_s + compiles_s
        if self._deadline < math.inf and self._ledger.stored:
            self._stop.deadline = self._deadline - min(need, self._share_s / 2)

    def _tell(self, stage: str) -> None:
        if self._options.progress:
            self._reporter.tell(
                stage, [as_trial(stored) for stored in self._ledger.stored], self._ledger.best
            )
