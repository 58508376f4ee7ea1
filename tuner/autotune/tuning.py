"""`vt.tuning()`: decides which launches of a program are tuned, and reports how each tune ended.

`veritune run --tune` is one such block, which lasts for the whole of each process.
"""

import contextlib
import fcntl
import logging
import os
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from veritune.storage import settings
from veritune.storage.records import now
from veritune.storage.values import words
from veritune.tuner.autotune import event_log
from veritune.tuner.lookup import serving

if TYPE_CHECKING:
    from veritune.storage.database import Database
    from veritune.storage.stores.urls import Location
    from veritune.tuner.autotune.job import TuneOutcome
    from veritune.tuner.autotune.kernel import AutotunedCall
    from veritune.tuner.jobs.results import Result

log = logging.getLogger("veritune")

_IDLE_LAUNCHES = 4  # After this many launches that could show no fault, a key is given up.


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
) -> Iterator[list["Result"]]:
    """While active, a launch of a `vt.autotune` kernel with no entry, in any thread, first tunes it.

    A winner that is stale, after an upgrade or an edit, is checked and adopted in place of a search.
    It gives a list that gains a `Result` for each tune. The arguments are those of `tune`, for each key.
    Within the block, `db` is also where calls look.
    """
    options = dict(locals())
    del options["db"]
    from veritune.tuner.jobs.options import Options

    Options(**options)  # Report a bad option here, and not at some later launch.
    _blocks.append(block := TuningBlock(options))
    serving.refresh()  # Launches that have cached a miss must look again.
    try:
        with contextlib.nullcontext() if db is None else serving.using(db):
            yield block.results
    finally:
        _blocks.remove(block)


@dataclass(eq=False)
class TuningBlock:
    """One `with vt.tuning():`, and what it has tuned so far. A key is known by its calls' `identity`."""

    options: dict[str, Any]
    results: list["Result"] = field(default_factory=list)
    _outcomes: dict[str, "TuneOutcome"] = field(default_factory=dict)
    _idle_launches: Counter[str] = field(default_factory=Counter)
    _began: str = field(default_factory=now)

    def needs_tuning(self, call: "AutotunedCall") -> bool:
        """Whether this call's key has yet to be tuned in this block."""
        if not call.has_a_choice or call.identity in self._outcomes:
            return False
        if (entry := call.entry()) is None:
            return True
        is_retuned = bool(self.options.get("retune")) and entry.origin.created < self._began
        return is_retuned or (call.options.reference is not None and entry.evidence != "reference")

    def tune(self, call: "AutotunedCall", grid: Any, *, can_fall_back: bool) -> "TuneOutcome | None":
        """Tunes a call's key if it needs that, and returns how its tune ended, now or earlier in the block.

        `can_fall_back` says that Triton's own tuner will take a key for which no job can be run.
        """
        if self.needs_tuning(call):
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                log.warning("%s is not tuned while a CUDA graph is captured. Call it once before.", call.name)
                return None
            with _tuning_lock(call.identity):
                if self.needs_tuning(call):  # The last holder of the lock may have tuned it.
                    self._run_job(call, grid, can_fall_back)
        return self._outcomes.get(call.identity) if call.has_a_choice else None

    def _run_job(self, call: "AutotunedCall", grid: Any, can_fall_back: bool) -> None:
        """A launch that does no work gets no outcome, so the next launch with its key tries again."""
        from veritune.tuner.processes.forkserver import prestart

        prestart()  # The fork server's slow imports then overlap those of the job.
        from veritune.tuner.autotune.job import tune_launch
        from veritune.tuner.jobs.options import Options

        options = Options(**self.options, buckets=call.bucket_rule)
        outcome = tune_launch(call, grid, options, serving.job_database(None))
        if outcome is None:
            return
        if outcome.is_blank:
            self._idle_launches[call.identity] += 1
            if self._idle_launches[call.identity] < _IDLE_LAUNCHES:
                note = f"A launch was not tuned: {outcome.problem}."
                event_log.record(call.name, "note", note)
                return
        _report(call, outcome, is_left_to_triton=can_fall_back and outcome.result is None)
        self._outcomes[call.identity] = outcome
        if outcome.result is not None:
            self.results.append(outcome.result)


# A block holds for the whole process, because backward passes run on threads of autograd's own.
_blocks = [TuningBlock(options) for options in [event_log.tuning_options()] if options is not None]
_process_lock = threading.RLock()


def current_block() -> TuningBlock | None:
    """The innermost active block. A job's child has none, though it inherits the variable of the run."""
    return None if settings.is_child() else next(reversed(_blocks), None)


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


def _report(call: "AutotunedCall", outcome: "TuneOutcome", *, is_left_to_triton: bool) -> None:
    """Logs what the user must know of a tune, and records the rest for the summary of `veritune run`."""
    name, shape, identity, result = call.name, call.shape_in_words, call.identity, outcome.result
    if result is None or result.winner is None:
        instead = "Triton tunes it" if is_left_to_triton else "An unchecked config runs"
        log.warning("No config of %s could be verified at %s: %s. %s.", name, shape, outcome.problem, instead)
        if not is_left_to_triton:
            event_log.record(name, "unverified", f"{shape}: {outcome.problem}", identity)
        return
    kind: event_log.Kind = "renewed" if outcome.is_renewed else "tuned"
    event_log.record(name, kind, f"{shape}: {words(result.winner)}", identity)
    for trial in result.rejected:
        rejection = f"{words(trial.config)} ({trial.status}): {trial.reason}"
        event_log.record(name, "rejected", rejection, identity)
    for note in result.notes:
        event_log.record(name, "note", note)
    if wrong := [trial for trial in result.rejected if trial.status != "failed"]:
        first = f"{words(wrong[0].config)}: {wrong[0].reason}"
        log.warning("%d of %s's configs failed the check. %s", len(wrong), name, first)
