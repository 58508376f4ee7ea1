"""`veritune run --check`: checks every config of a program's autotuned launches, and stores nothing.

An entry holds for all the launches with its key, but a fault may show at only one of their sizes. So a key
is checked again whenever its tensors have other shapes.
"""

import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from veritune.storage import settings
from veritune.storage.errors import VerituneError
from veritune.storage.values import key_of, words
from veritune.storage.wording import counted
from veritune.tuner.autotune import block
from veritune.tuner.autotune.block import Block, Directions, Globs, KernelFilter
from veritune.tuner.autotune.checks import CheckedLaunch, portable_call
from veritune.tuner.autotune.job import TuneOutcome, survey
from veritune.tuner.autotune.kernel import AutotunedCall
from veritune.tuner.autotune.liveness import InputWatch, Verdicts
from veritune.tuner.declare.call import Call, leaves, tensors_in
from veritune.tuner.declare.errors import DeclarationError
from veritune.tuner.failures import Cause
from veritune.tuner.jobs.check import run_checks
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.results import Report
from veritune.tuner.search.evaluator import Trial

# An int may be a seed or a step, which is new in every launch. So only this many sets of them are checked
# for each set of shapes.
_SETS_OF_INTS = 4
_FAULTS = (Cause.WRONG, Cause.OUTVOTED, Cause.CRASHED, Cause.TIMEOUT)


class CheckBlock(Block):
    """Checks each launch that is unlike those before it, and keeps the program to configs that passed."""

    def __init__(self, *, only: Globs = None, skip: Globs = None, timeout: float | None = None) -> None:
        self._filter, self._timeout, self._lock = KernelFilter(only, skip), timeout, threading.RLock()
        # By a key and its tensors' shapes: the ints that were checked, and the configs that did not pass.
        self._checked = defaultdict[Hashable, set[Hashable]](set)
        self._avoid = defaultdict[Hashable, frozenset[str]](frozenset)
        self._blank_launches = Counter[Hashable]()
        self._verdicts = Verdicts()

    def close(self) -> None:
        self._verdicts.close(is_exit=True)

    def next_look(self, call: AutotunedCall) -> float:
        return 0

    def prepare(self, call: AutotunedCall, grid: Any, *, can_fall_back: bool) -> Directions:
        call.include_untimed()
        if not self._filter.admits(call.name):
            block.record(call, "skipped", "it is not checked")
            return Directions()
        shapes = call.identity, *(tensor.shape for tensor in tensors_in(call.arguments))
        ints = tuple(value for _, value in leaves(call.arguments) if isinstance(value, int))
        with self._lock:
            self._verdicts.collect(shapes)
            checked, watch = self._checked[shapes], None
            if ints in checked:
                return Directions(self._avoid[shapes])
            if len(checked) >= _SETS_OF_INTS:
                note = f"Of launches that differ only in their ints, the first {_SETS_OF_INTS} were checked."
                block.record(call, "note", note)
            elif torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                block.record(call, "unchecked", f"{call.shape_in_words}: a CUDA graph was being captured")
            elif (portable := portable_call(call, grid)) is not None:
                is_done, watch = self._check(call, portable, shapes)
                checked.update([ints] if is_done else [])
        return Directions(self._avoid[shapes], watch=watch)

    def _check(self, call: AutotunedCall, portable: Call, shapes: Hashable) -> tuple[bool, InputWatch | None]:
        """Checks a launch, and reports on it, at once or when the watch that it returns is decided.

        It also returns False if a like launch should be checked again.
        """
        with block.working_on(call):
            found = _check_launch(call, portable, Options(timeout=self._timeout, buckets=call.bucket_rule))
        if isinstance(found, TuneOutcome):
            block.record(call, "unchecked", f"{call.shape_in_words}: {found.problem}")
            self._blank_launches[shapes] += 1
            return not found.is_blank or self._blank_launches[shapes] >= block.BLANK_LAUNCHES, None
        report, if_dead, watch = found
        sizes = ", ".join(f"{n} {list(v.shape)}" for n, v in call.arguments.items() if torch.is_tensor(v))
        test = f", in {name}" if (name := settings.current_test()) else ""
        tell = functools.partial(_report, call.for_report(), f"on {sizes or 'its arguments'}{test}")
        if watch is None:
            tell(report)
        else:
            if _wrong(if_dead.trials):  # These are wrong either way, and the process may end with no atexit.
                tell(if_dead)
            self._verdicts.expect(shapes, watch, lambda is_dead: tell(if_dead if is_dead else report))
        # With no majority, a config that is right by itself is the best that there is to go on with.
        has_passed = any(trial.status == "ok" for trial in report.trials)
        failed = (t for t in report.rejected if has_passed or t.cause is not Cause.NO_MAJORITY)
        self._avoid[shapes] |= {key_of(trial.config) for trial in failed}
        return True, watch


def _check_launch(
    call: AutotunedCall, portable: Call, options: Options
) -> tuple[Report, Report, InputWatch | None] | TuneOutcome:
    """Gives each config the checks that a winner gets. A `TuneOutcome` says why none could be checked.

    The second report holds if the watch finds that the inputs which only some configs overwrite are dead.
    """

    def check(launch: CheckedLaunch) -> Report:
        [report] = run_checks(launch.kernel, [launch.call], options, None, quick=False)
        for note in launch.notes if report.trials else ():
            block.record(call, "note", note)
        return report

    try:
        if isinstance(found := survey(call, portable, options), TuneOutcome):
            return found
        options, dispute = replace(options, dtype=found.dtype), found.dispute
        report = check(dispute.strict if dispute else found.launch)
        if report.failure and not report.trials:  # The arguments would have let a wrong config pass.
            return TuneOutcome(problem=report.failure.clause, is_blank=True)
        if dispute:
            report = replace(report, trials=[*report.trials, *dispute.rejected])
        if dispute and dispute.inputs.watch_after_job(call):
            return report, check(dispute.lenient), dispute.inputs.watch_after_job(call)
    except DeclarationError:
        raise
    except (VerituneError, torch.OutOfMemoryError) as error:
        return TuneOutcome.of_error(error)
    return report, report, None


def _wrong(trials: list[Trial]) -> list[Trial]:
    """A config that does not compile or fit is not wrong. Of two or more that disagree, some are."""
    disputed = [trial for trial in trials if trial.cause is Cause.NO_MAJORITY]
    return [trial for trial in trials if trial.cause in _FAULTS] + (disputed if len(disputed) > 1 else [])


def _report(call: AutotunedCall, launch: str, report: Report) -> None:
    where, wrong = call.shape_in_words, _wrong(report.trials)
    passed = sum(trial.status == "ok" for trial in report.trials)
    block.record_rejections(call, wrong)
    if wrong:
        count = f"{len(wrong)} of {len(report.trials)} configs"
        block.record(call, "wrong", f"{where}: {count}, {launch}")
        block.warn_of_wrong(call, wrong)
    elif passed:
        block.record(call, "passed", where)
    for note in [report.failure.clause, *report.notes[1:]] if report.failure else report.notes:
        block.record(call, "note" if report.is_complete else "unchecked", f"{where}: {note}")
    if too_large := sum(trial.cause is Cause.DOES_NOT_FIT for trial in report.rejected):
        block.record(call, "unchecked", f"{where}: {counted(too_large, 'config')} too large for this GPU")
    for trial in report.rejected:
        if trial not in wrong and trial.cause not in (Cause.NO_MAJORITY, Cause.DOES_NOT_FIT):
            block.record(call, "unchecked", f"{where}: {words(trial.config)}: {trial.reason}")
