"""The search on one workload, joined to real hardware and to the stored trials."""

import math
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import optuna

from veritune.storage.values import Config, key_of
from veritune.tuner.budget import Budget, Cancelled
from veritune.tuner.failures import Failure
from veritune.tuner.jobs.expected import NothingToCheckAgainst, compute_expected
from veritune.tuner.jobs.report import ProgressReporter
from veritune.tuner.jobs.trials import TrialLog
from veritune.tuner.jobs.workload import RUNS, Workload
from veritune.tuner.processes.harness import Timing
from veritune.tuner.search.evaluator import Prior, Trial
from veritune.tuner.search.study import search

# Configs in flight beyond one for each core, so that no compiler is idle while configs wait to be timed.
_WAITING_FOR_THE_GPU = 4
_SAMPLE = 8  # So many of a prior's configs are traced to see whether its binaries serve another shape.


class HardwareSearch:
    """Runs the search, as its `Evaluator`. Each config has a thread, so a slow compile holds up no other.

    `budget` is the search's own. `share` is the time for the whole workload, of which the search leaves the
    finalists what they will need. It ends with a `study` or a `failure`, and its trials are in `trials`.
    """

    def __init__(
        self, workload: Workload, trials: TrialLog, reporter: ProgressReporter, budget: Budget, share: Budget
    ) -> None:
        self._workload, self._trials, self._reporter = workload, trials, reporter
        self._options, self._budget, self._share = workload.options, budget, share
        self._share_s, processes = share.seconds_left, workload.processes
        self.width = processes.pool.size + _WAITING_FOR_THE_GPU if processes.compiles else 1
        self._threads = ThreadPoolExecutor(self.width, "veritune-trial")
        self._ended: queue.SimpleQueue[tuple[Config, Future[Timing | Failure]]] = queue.SimpleQueue()
        self._first_batch: list[Config] | None = []  # It waits until the expected outputs are there.
        self.study: optuna.Study | None = None
        self.failure: NothingToCheckAgainst | None = None
        self.was_cut_short = False

    def run(self, first: Sequence[Config], priors: list[Prior]) -> None:
        """Searches until the search stops by itself, or its budget is spent. `first` are tried first."""
        workload, options = self._workload, self._options
        # The first trial may overrun by one timeout, because with no trial at all the job would have nothing.
        self._budget.end_in(self._share.seconds_left + options.timeout_s)
        self._report("search")
        try:
            self.study = search(
                workload.chosen,
                self,
                shape=workload.shape,
                first=[workload.default, *first],
                history=self._trials.history,
                priors=priors,
                cheap=self._already_compiled(priors),
                trials=self._trials_allowed(),
                exhaustive=options.exhaustive,
                seed=int(options.seed),
                sampler=options.sampler,
            )
            self._start()  # The finalists need the expected outputs, even if every trial was stored already.
        except NothingToCheckAgainst as error:
            error.__traceback__ = error.__context__ = None  # Their frames would keep the caller's tensors.
            self.failure = error
        except Cancelled:
            self.was_cut_short = True
        finally:
            self._budget.cancel()  # This drops the trials in flight. Those that ended meanwhile are kept.
            self._threads.shutdown(cancel_futures=True)
            self._record_ended(0.0)
        self._report("finalists")

    def recall(self) -> None:
        """Restores the study of a search that ended in an earlier run."""
        workload, history = self._workload, self._trials.history
        self.study = search(workload.chosen, self, shape=workload.shape, history=history, trials=0)

    def submit(self, config: Config) -> None:
        if self._first_batch is not None:
            self._first_batch.append(config)
            return
        trial = self._threads.submit(self._workload.trial, config, self._budget, self._time_to_beat)
        trial.add_done_callback(lambda _: self._ended.put((config, trial)))

    def collect(self) -> list[Trial]:
        self._start()
        while not self._budget.is_spent:
            if trials := self._record_ended(0.02):
                return trials
        self.was_cut_short = True
        return []

    def _start(self) -> None:
        if (batch := self._first_batch) is not None:
            self._first_batch = None
            self._workload.start_compiles(batch, self._budget)  # These compile while the reference runs.
            compute_expected(self._workload, self._budget)
            self._leave_time_for_finals()
            for config in batch:
                self.submit(config)

    def _trials_allowed(self) -> int | None:
        """If earlier runs used up `trials` without the default, it gets one more: a winner must beat it."""
        if self._options.trials is None or self._workload.default in self._trials:
            return self._options.trials
        return max(self._options.trials, len(self._trials.eligible) + 1)

    def _already_compiled(self, priors: list[Prior]) -> list[Config]:
        """Binaries for the priors' shapes may serve this one. That matters if the search stops by itself."""
        workload = self._workload
        if not workload.processes.compiles or self._options.trials or self._options.exhaustive:
            return []

        def is_compiled(config: Config) -> bool:
            return not workload.missing_binaries(config, self._budget)

        found: dict[str, Config] = {}
        for prior in priors:
            ran = (trial.config for trial in prior.trials if trial.status == "ok")
            new = [config for config in ran if key_of(config) not in found and config in workload.chosen]
            found |= {key_of(config): config for config in filter_by_sample(is_compiled, new)}
        return list(found.values())

    def _time_to_beat(self) -> float | None:
        best = self._trials.best
        return best.time_us if best and not self._options.exhaustive else None

    def _record_ended(self, wait_s: float) -> list[Trial]:
        outcomes: list[tuple[Config, Timing | Failure]] = []
        while True:
            try:
                config, trial = self._ended.get(timeout=0.0 if outcomes else wait_s)
            except queue.Empty:
                break
            if not (trial.cancelled() or isinstance(trial.exception(), Cancelled)):
                outcomes.append((config, trial.result()))
        if not outcomes:
            return []
        recorded = self._trials.record(outcomes)
        self._leave_time_for_finals()
        self._report("search")
        return recorded

    def _leave_time_for_finals(self) -> None:
        """Brings the search's deadline forward by what checking the best config so far would take."""
        best, needed_s = self._trials.best, 0.0
        if best is not None:
            run_s = self._trials.check_s.get(key_of(best.config), 0.0) / 2 or (best.time_us or 0.0) / 1e6
            compiles_s = 1.5 + 3 * (best.compile_s or 0.0) if self._workload.processes.compiles else 0.0
            needed_s = 1.0 + 2 * RUNS * run_s + compiles_s
        if self._share_s < math.inf and self._trials.eligible:
            self._budget.end_in(self._share.seconds_left - min(needed_s, self._share_s / 2))

    def _report(self, stage: str) -> None:
        if self._options.progress:
            self._reporter.tell(stage, self._trials.trials, self._trials.best)


def filter_by_sample(is_compiled: Callable[[Config], bool], configs: Sequence[Config]) -> Sequence[Config]:
    """The configs that are likely to be compiled. If a sample of them agree, it speaks for the rest.

    Most kernels have binaries for all of a shape's configs or for none. A wrong guess costs only a compile.
    """
    answers = {is_compiled(config) for config in configs[:: max(len(configs) // _SAMPLE, 1)]}
    if len(answers) > 1:
        return list(filter(is_compiled, configs))
    return configs if any(answers) else []
