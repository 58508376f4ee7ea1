"""`vt.tuning()`: decides which launches of a program are tuned, and reports how each tune ended.

`veritune run --tune` is one such block, which lasts for the whole of each process.
"""

import atexit
import contextlib
import fcntl
import functools
import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from veritune.storage import settings
from veritune.storage.records import now
from veritune.storage.values import words
from veritune.storage.wording import listing
from veritune.tuner import compilers
from veritune.tuner.autotune import block, event_log
from veritune.tuner.autotune.block import Block, Directions, Globs, KernelFilter
from veritune.tuner.autotune.liveness import InputWatch, Verdicts
from veritune.tuner.budget import Cancelled
from veritune.tuner.lookup import serving

if TYPE_CHECKING:
    from veritune.storage.database import Database
    from veritune.storage.records import Entry
    from veritune.storage.stores.urls import Location
    from veritune.tuner.autotune.job import TuneOutcome
    from veritune.tuner.autotune.kernel import AutotunedCall
    from veritune.tuner.jobs.results import Result

log = logging.getLogger("veritune")

_BY_TRITON = "Triton tunes it, unchecked"
_BY_DEFAULT = "An unchecked config runs, which may be slower than Triton's choice"


@contextlib.contextmanager
def tuning(
    *,
    db: "Database | Location | None" = None,
    trials: int | None = None,
    seconds: float | None = None,
    timeout: float | None = None,
    seed: int = 0,
    cache: str = "cold",
    retune: bool = False,
    exhaustive: bool = False,
    budget: float | None = None,
    only: Globs = None,
    skip: Globs = None,
) -> Iterator[list["Result"]]:
    """While active, a launch of a `vt.autotune` kernel with no entry, in any thread, first tunes it.

    A winner that is stale, after an upgrade or an edit, is checked and adopted in place of a search.
    It gives a list that gains a `Result` for each tune. The arguments are those of `tune`, for each key.
    Within the block, `db` is also where calls look.

    Args:
        budget: The seconds for all of the block's tunes. They go to the keys with the most GPU time.
        only: A glob, or several. Only the kernels whose names match are tuned.
        skip: A glob, or several. The kernels whose names match are not tuned.
    """
    options = dict(locals())
    del options["db"]
    _blocks.append(active := TuningBlock(**options))
    from veritune.tuner.jobs.options import Options

    try:
        Options(**active.options)  # Report a bad option here, and not at some later launch.
        serving.refresh()  # Launches that have cached a miss must look again.
        with contextlib.nullcontext() if db is None else serving.using(db):
            yield active.results
        for sentence in active.remarks():
            log.warning("%s", sentence)
    finally:
        _blocks.remove(active)
        active.close()


class TuningBlock(Block):
    """One `with vt.tuning():`, and what it has tuned so far. A key is known by its calls' `identity`.

    `options` are those of each key's job. With `is_whole_run`, the run's processes share the budget.
    """

    def __init__(
        self,
        *,
        budget: float | None = None,
        only: Globs = None,
        skip: Globs = None,
        is_whole_run: bool = False,
        **options: Any,
    ) -> None:
        self.options, self._filter = options, KernelFilter(only, skip)
        # `retune` spares what was tuned since, so all the processes of a run must have the same beginning.
        self._began = (is_whole_run and event_log.began()) or now()
        self.results: list[Result] = []
        self._kernels: set[str] = set()
        self._settled: dict[str, Directions] = {}
        self._left_over: dict[str, str] = {}
        self._meanwhile: dict[str, Directions] = {}  # For keys whose tunes ran out of time.
        self._blank_launches = Counter[str]()
        self._verdicts, self._is_whole_run = Verdicts(), is_whole_run
        self._to_start: dict[str, InputWatch] = {}
        block.check_budget(budget)
        self._budget, self.counts_launches = None, budget is not None
        if budget is not None:
            from veritune.tuner.autotune.program_budget import ProgramBudget  # It imports Triton.

            self._budget = ProgramBudget(budget, is_shared=is_whole_run)

    def prepare(self, call: "AutotunedCall", grid: Any, *, can_fall_back: bool) -> Directions:
        """Tunes a call's key if it needs that, and its turn has come."""
        self._kernels.add(call.name)
        self._verdicts.collect(call.identity if call.has_a_choice else None)
        if not call.has_a_choice:
            return Directions()
        watch = None
        if self._needs_tuning(call):
            if not self._filter.admits(call.name):
                self._skip(call, can_fall_back)
            elif torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                log.warning("%s is not tuned while a CUDA graph is captured. Call it once before.", call.name)
            elif self._is_its_turn(call, grid):
                with _tuning_lock(call.identity):
                    if self._needs_tuning(call):  # The last holder of the lock may have tuned it.
                        self._tune(call, grid, can_fall_back)
                        watch = self._to_start.pop(call.identity, None)
        if self._budget is not None and not self._needs_tuning(call):
            self._budget.finish(call)
            self._left_over.pop(call.identity, None)
        directions = self._settled.get(call.identity) or self._meanwhile.get(call.identity, Directions())
        return replace(directions, watch=watch)

    def next_look(self, call: "AutotunedCall") -> float:
        """A tune that a graph capture or a blank launch has put off is tried again at the next launch."""
        if call.has_a_choice and call.identity in self._verdicts:
            return 0
        if not (call.has_a_choice and self._needs_tuning(call)):
            return math.inf
        return 0 if self._budget is None else self._budget.next_look(call)

    def remarks(self) -> Iterator[str]:
        """What the user must know when the block ends."""
        yield from self._filter.misspelt(self._kernels)
        if self._left_over:
            keys = listing(self._left_over.values())
            yield f"The budget left these untuned: {keys}. Run the program again to go on with them."

    def close(self) -> None:
        self._verdicts.close(is_exit=self._is_whole_run)
        if self._budget is not None:
            self._budget.save()

    def _needs_tuning(self, call: "AutotunedCall") -> bool:
        if call.identity in self._settled:
            return False
        if (entry := call.entry()) is None:
            return True
        is_retuned = bool(self.options.get("retune")) and entry.origin.created < self._began
        if is_retuned or _has_a_new_reference(call, entry):
            return True
        from veritune.tuner.autotune.added_configs import added_configs  # It imports Triton.

        return bool(serving.database().evaluate(lambda db: added_configs(call, entry, db, self.options)))

    def _skip(self, call: "AutotunedCall", can_fall_back: bool) -> None:
        """An entry is still served. With none, Triton tunes the key, unless it might pick a wrong config."""
        self._settled[call.identity] = Directions()
        if call.entry() is None:
            is_revoked = bool(call.revocations())
            why = ". Triton might pick a config that is known to be wrong" if is_revoked else ""
            if can_fall_back and _triton_can_time(call) and not is_revoked:
                self._settled[call.identity] = Directions(left_to_triton=_BY_TRITON)
            block.record(call, "skipped", self._settled[call.identity].left_to_triton or _BY_DEFAULT + why)

    def _is_its_turn(self, call: "AutotunedCall", grid: Any) -> bool:
        """Decides without the lock, because taking that makes every key of the process look again."""
        if self._budget is None:
            return True
        if not self._budget.is_due(call):
            return False
        if self._budget.allowance(call, grid) or self._budget.is_begun(call):
            return True
        self._put_off(call)
        return False

    def _put_off(self, call: "AutotunedCall", try_s: float = 0.0) -> None:
        assert self._budget is not None
        self._budget.put_off(call, try_s)
        self._left_over[call.identity] = f"{call.name} at {call.shape_in_words}"

    def _avoid_meanwhile(self, call: "AutotunedCall", outcome: "TuneOutcome | None") -> None:
        """A config that has crashed a child must not run in the program because its tune was cut short."""
        from veritune.tuner.autotune.kernel import stored_config
        from veritune.tuner.jobs.trials import rejection

        faults, earlier = call.faults(), self._meanwhile.get(call.identity, Directions())
        avoid = earlier.avoid.union(faults, outcome.failed_configs if outcome else ())
        self._meanwhile[call.identity] = Directions(avoid)
        configs = (stored_config(call.timed[key]) for key in faults)
        trials = (rejection(*pair, call.shape) for pair in zip(configs, faults.values(), strict=True))
        block.record_rejections(call, trials)

    def _tune(self, call: "AutotunedCall", grid: Any, can_fall_back: bool) -> None:
        if self._budget is None:
            self._settle(call, self._run_job(call, grid, None), can_fall_back)
            return
        outcome, took_s = None, 0.0
        if allowance := self._budget.allowance(call, grid):  # Others may have spent it during the wait.
            began = time.monotonic()
            with contextlib.suppress(Cancelled):
                outcome = self._run_job(call, grid, began + allowance)
            took_s = self._budget.charge(began)
        entry = outcome and outcome.result and outcome.result.entry
        if not entry and took_s >= allowance:
            self._put_off(call, took_s)
            self._avoid_meanwhile(call, outcome)
        elif self._settle(call, outcome, can_fall_back):
            self._budget.finish(call, took_s)
            if outcome and entry and entry.search is None and not outcome.is_renewed:
                block.record(
                    call,
                    "note",
                    "Time ran out during its search. Pass --retune (retune=True) for a whole one.",
                )

    def _run_job(self, call: "AutotunedCall", grid: Any, deadline: float | None) -> "TuneOutcome | None":
        from veritune.tuner.processes.forkserver import prestart

        with block.working_on(call):
            prestart()  # The fork server's slow imports then overlap those of the job.
            from veritune.tuner.autotune.job import tune_launch
            from veritune.tuner.jobs.options import Options

            options = Options(**self.options, buckets=call.bucket_rule, deadline=deadline)
            return tune_launch(call, grid, options, serving.job_database(None))

    def _settle(self, call: "AutotunedCall", outcome: "TuneOutcome | None", can_fall_back: bool) -> bool:
        """Reports how a tune ended. Returns False if the next launch with its key is to try again."""
        if outcome is None:
            return False
        if outcome.is_blank:
            self._blank_launches[call.identity] += 1
            if self._blank_launches[call.identity] < block.BLANK_LAUNCHES:
                block.record(call, "note", f"A launch was not tuned: {outcome.problem}.")
                return False
        is_served = call.entry() is not None  # An earlier winner is still served.
        can_fall_back = can_fall_back and not is_served
        is_left = can_fall_back and _triton_can_time(call) and outcome.is_safe_with_triton
        self._settled[call.identity] = Directions(
            outcome.failed_configs, outcome.problem if is_left else None
        )
        instead = _BY_TRITON if is_left else "Its earlier winner runs" if is_served else _BY_DEFAULT
        conclude = functools.partial(self._conclude, call.for_report(), outcome, instead)
        if outcome.if_dead and (watch := outcome.if_dead[0].watch_after_job(call)):
            self._verdicts.expect(call.identity, watch, conclude)
            self._to_start[call.identity] = watch
        else:
            conclude(False)
        return True

    def _conclude(self, call: "AutotunedCall", outcome: "TuneOutcome", instead: str, is_dead: bool) -> None:
        """Stores and reports the outcome that holds. `is_dead` says that disputed inputs were never read."""
        outcome = outcome.if_dead[1] if outcome.if_dead and is_dead else outcome
        if outcome.store is not None:
            outcome.store()
            serving.refresh()
        _report(call, outcome, instead)
        if outcome.result is not None:
            self.results.append(outcome.result)


def _has_a_new_reference(call: "AutotunedCall", entry: "Entry") -> bool:
    """Whether the reference was added or edited since. The old one may have rejected the right winner."""
    if call.options.reference is None:
        return False
    return entry.evidence != "reference" or getattr(entry.origin, "checks", None) not in (
        None,
        call.options.checks,
    )


def _triton_can_time(call: "AutotunedCall") -> bool:
    """Triton's own timer needs a GPU."""
    return not settings.interpreting() or call.tuner._do_bench is not None


# A block holds for the whole process, because backward passes run on threads of autograd's own.
_blocks: list[TuningBlock] = []
_process_lock = threading.RLock()


def current_block() -> Block | None:
    """The innermost active block. A job's child has none, and a check or a profile tunes nothing."""
    if settings.is_child() or (mode := event_log.mode()) == "profile":
        return None
    if _blocks and mode != "check":
        return _blocks[-1]
    return _block_of_the_run(mode, os.getpid()) if mode in ("tune", "check") else None


@functools.cache
def _block_of_the_run(mode: event_log.Mode, _process: int) -> Block:
    """The block that lasts until this process ends. A forked child has its own."""
    from multiprocessing.util import Finalize

    # Before its first launch, Triton hashes its installation. Let threads do that while the first job runs.
    compilers.KNOWN["triton"].preload(lambda work: threading.Thread(target=work).start())
    whole: Block
    if mode == "check":
        from veritune.tuner.processes.forkserver import prestart

        prestart()
        from veritune.tuner.autotune.check_block import CheckBlock

        whole = CheckBlock(**event_log.options())
    else:
        whole = TuningBlock(**event_log.options(), is_whole_run=True)
    # A forked child of multiprocessing runs its finalizers, but not atexit's functions. This one runs once.
    atexit.register(Finalize(None, whole.close, exitpriority=0))
    return whole


@contextlib.contextmanager
def _tuning_lock(identity: str) -> Iterator[None]:
    """Allows one tune at a time in a process, and one of each key on a machine, so ranks share a winner."""
    if torch.cuda.is_initialized():
        # Do this before locking: a pending collective may be waiting for a rank that waits for the lock.
        torch.cuda.synchronize()
    with _process_lock, contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Without a lock file, each process tunes for itself.
            settings.log_folder().mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((settings.log_folder() / "tuning.lock").open("a"))
            fcntl.lockf(file, fcntl.LOCK_EX, 1, int(identity[:7], 16))  # Each key locks one byte of it.
        serving.refresh()  # The last holder of the lock may have stored this very entry.
        yield


def _reset_lock() -> None:
    """A forked child lacks the thread that may have held the lock."""
    global _process_lock
    _process_lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)


def _report(call: "AutotunedCall", outcome: "TuneOutcome", instead: str) -> None:
    """Logs what the user must know of a tune, and records the rest for the summary of `veritune run`.

    `instead` says what runs if there is no winner.
    """
    name, shape, result, rejected = call.name, call.shape_in_words, outcome.result, outcome.rejected
    block.record_rejections(call, rejected)
    if result is None or result.winner is None:
        log.warning("No config of %s could be verified at %s: %s. %s.", name, shape, outcome.problem, instead)
        if result is not None or instead != _BY_TRITON:
            block.record(call, "unverified", f"{shape}: {outcome.problem}. {instead}.")
        return
    kind: event_log.Kind = "renewed" if outcome.is_renewed else "tuned"
    block.record(call, kind, f"{shape}: {words(result.winner)}", winner=dict(result.winner))
    for note in result.notes:
        block.record(call, "note", note)
    if wrong := [trial for trial in rejected if trial.status != "failed"]:
        block.warn_of_wrong(call, wrong)
