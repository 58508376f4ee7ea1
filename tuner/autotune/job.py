"""Tuning one real launch: find out what it writes, declare that, and hand it to `tune`."""

import logging
from dataclasses import replace
from typing import Any

import torch

from veritune.storage.bucket import Bucket
from veritune.storage.errors import DatabaseError, VerituneError
from veritune.storage.records import Entry
from veritune.storage.values import key_of, words
from veritune.tuner.autotune import journal, triton_autotuner
from veritune.tuner.autotune.checks import Checks
from veritune.tuner.autotune.declaring import Launch, call_of, kernel_for, kernel_name
from veritune.tuner.autotune.in_worker import ConfigLauncher
from veritune.tuner.autotune.requests import Request
from veritune.tuner.autotune.session import Outcome, Session
from veritune.tuner.compilers import one_line
from veritune.tuner.declare.buckets import rule_from_environment
from veritune.tuner.declare.call import Call
from veritune.tuner.declare.errors import DeclarationError
from veritune.tuner.jobs.api import tune
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.results import REPRODUCE, Result
from veritune.tuner.lookup import serving
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.workers.spawner import prestart

log = logging.getLogger("veritune")

# The vote compiles a space of this size whole, so timing it all costs little more.
_SMALL_SPACE = 32
_IDLE_LAUNCHES = 4  # After this many that write nothing, a key is taken never to.


def tune_launch(request: Request, grid: Any, session: Session, may_leave: bool) -> Outcome | None:
    """None if it waits for a launch that does something. The caller's tensors are only read."""
    tuner, table = request.tuner, request.candidates.allowed
    named = dict(zip(tuner.arg_names, request.args, strict=False)) | request.kwargs
    grids = {key: _grid(tuner.fn, config, grid, named) for key, config in table.items()}
    if all(isinstance(each, tuple) and 0 in each for each in grids.values()):
        return None
    launch = Launch(ConfigLauncher(table, grids, triton_autotuner.own_hooks(tuner)))
    try:
        outcome = _tune(request, call_of(launch, request.args, request.kwargs), session.options)
    except (DeclarationError, DatabaseError):
        raise
    except (VerituneError, torch.OutOfMemoryError) as error:
        outcome = Outcome(obstacle=str(error).partition(". ")[0].rstrip("."))
    session.idle[request.identity] += outcome.is_idle
    if outcome.is_idle and session.idle[request.identity] < _IDLE_LAUNCHES:
        journal.note(request.name, "note", "A launch wrote to none of its arguments, so it was not tuned.")
        return None
    _report(request, outcome, is_left=may_leave and outcome.obstacle is not None)
    return outcome


def _grid(fn: Any, config: Any, grid: Any, named: dict[str, Any]) -> tuple[int, ...] | str:
    try:
        return triton_autotuner.grid_of(fn, config, grid, named)
    except Exception as error:
        return one_line(error)


def _tune(request: Request, call: Call, options: dict[str, Any]) -> Outcome:
    prestart()
    # Their imports overlap those of the children.
    from veritune.tuner.autotune.renewing import renewed
    from veritune.tuner.autotune.survey import survey

    tuner, extras, candidates = request.tuner, request.extras, request.candidates
    checks = Checks(candidates, extras, call)
    updated = [kernel_name(name) for name in (*tuner.reset_to_zero, *tuner.restore_value)]
    undeclared = kernel_for(tuner, extras, candidates.allowed, candidates.timed, precision=checks.precision)
    found = survey(undeclared, call, updated, Options(**options))
    if found.roles is None:
        return Outcome(
            obstacle=f"no config runs in a child process ({str(found.failures[0][1].reason).rstrip('.')})"
        )
    shunned = {key_of(config) for config, _ in found.failures}
    if not found.roles:
        return Outcome(obstacle="it writes to none of its arguments, so nothing can be checked", is_idle=True)

    declared, call, notes = checks.declared(found.roles)
    kernel = kernel_for(tuner, extras, candidates.allowed, candidates.timed, **declared)
    if request.entry() is None and (result := renewed(kernel, call, Options(**options))):
        return Outcome(_finished(result, kernel, notes, is_wide=extras.inputs is None), is_renewed=True)
    is_small = len(candidates.timed) <= _SMALL_SPACE and options.get("trials") is None
    options = options | {"exhaustive": bool(options.get("exhaustive")) or is_small}
    [result] = tune(kernel, [call], dtype=checks.dtype, **options)
    # The line to reproduce a rejection with names a kernel that exists only here.
    trials = [replace(t, reason=t.reason and t.reason.partition(REPRODUCE)[0]) for t in result.trials]
    result = _finished(replace(result, trials=trials), kernel, notes, is_wide=extras.inputs is None)
    if result.entry is not None:
        return Outcome(result)
    shunned |= {key_of(t.config) for t in result.rejected if "cannot be trusted" not in str(t.reason)}
    return Outcome(result, shunned=frozenset(shunned if candidates.timed.keys() - shunned else ()))


def _finished(result: Result, kernel: Kernel, notes: list[str], *, is_wide: bool) -> Result:
    result = replace(result, notes=[*result.notes, *notes])
    return _widened(result, result.entry, kernel) if result.entry and is_wide else result


def _widened(result: Result, entry: Entry, kernel: Kernel) -> Result:
    """Without `inputs`, a bucket is a coarser key: like a key without sizes, it is the author's word."""
    bucket = kernel.declaration.buckets.of(entry.shape, rule_from_environment())
    if bucket == Bucket.exact(entry.shape):
        return result
    note = f"The entry covers {bucket}, but was checked at {words(entry.shape)} alone."

    def renoted(notes: list[str]) -> list[str]:
        return [note, *(each for each in notes if not each.startswith("The entry covers"))]

    database = serving.job_database(None)
    inside = [e.id for e in database.holding(entry.scope, entry.shape) if bucket.encloses(e.bucket)]
    changes = {
        "bucket": bucket,
        "notes": renoted(entry.notes),
        "replaces": sorted({*entry.replaces, *inside}),
    }
    database.add([wide := Entry.model_validate(entry.model_dump() | changes)])
    serving.refresh()
    return replace(result, entry=wide, notes=renoted(result.notes))


def _report(request: Request, outcome: Outcome, *, is_left: bool) -> None:
    name, shape, identity, result = request.name, request.words, request.identity, outcome.result
    if result is None or result.winner is None:
        why = outcome.obstacle or (result.notes[0] if result else "")
        why = why.removeprefix("Nothing could be checked: ").rstrip(".")
        instead = "Triton tunes it" if is_left else "An unchecked config runs"
        log.warning("No config of %s could be verified at %s: %s. %s.", name, shape, why, instead)
        if not is_left:
            journal.note(name, "unverified", f"{shape}: {why}", identity)
        return
    kind: journal.Kind = "renewed" if outcome.is_renewed else "tuned"
    journal.note(name, kind, f"{shape}: {words(result.winner)}", identity)
    for trial in result.rejected:
        journal.note(name, "rejected", f"{words(trial.config)} ({trial.status}): {trial.reason}", identity)
    for note in result.notes:
        journal.note(name, "note", note)
    if wrong := [trial for trial in result.rejected if trial.status != "failed"]:
        first = f"{words(wrong[0].config)}: {wrong[0].reason}"
        log.warning("%d of %s's configs failed the check. %s", len(wrong), name, first)
