"""Tunes one real launch of an autotuned function.

A child first runs a panel of configs to find out which arguments the launch writes, and the checks are
declared from that. Then a stale winner is renewed if there is one. Otherwise an ordinary job searches.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from veritune.storage.bucket import Bucket
from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, VerituneError
from veritune.storage.records import Entry
from veritune.storage.values import Config, key_of, words
from veritune.tuner.autotune.checks import WITH_HOOKS, LaunchChecks, portable_call
from veritune.tuner.autotune.kernel import AutotunedCall, kernel_parameter
from veritune.tuner.budget import Budget
from veritune.tuner.checking.roles import Role
from veritune.tuner.declare.call import Call
from veritune.tuner.declare.errors import DeclarationError
from veritune.tuner.failures import Cause, Failure
from veritune.tuner.jobs.api import tune
from veritune.tuner.jobs.expected import panel_of
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.qualify import origin_of
from veritune.tuner.jobs.results import Result
from veritune.tuner.jobs.verify import verify_entries
from veritune.tuner.jobs.workload import build_workload, make_specs
from veritune.tuner.lookup import serving
from veritune.tuner.lookup.bundles import LayeredDatabase
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.processes.child import Request
from veritune.tuner.processes.device import processes_for
from veritune.tuner.processes.harness import Harness
from veritune.tuner.search.evaluator import Trial

# The vote compiles every config of a space this small, so timing them all costs little more.
_SMALL_SPACE = 32
# If this many configs crash a child before any has run, the launch itself cannot be moved to a child.
_MOST_CRASHES = 3


@dataclass(frozen=True)
class TuneOutcome:
    """How the tuning of one key ended.

    Attributes:
        result: None if no job could be run on the launch at all.
        problem: Why there is no winner, as a clause.
        failed_configs: If there is no winner, the keys of the configs that crashed, hung or were wrong.
        wrote_nothing: The launch wrote to no argument. Another launch with its key still may.
        is_renewed: A stale winner was checked again, and there was no search.
    """

    result: Result | None = None
    problem: str = ""
    failed_configs: frozenset[str] = frozenset()
    wrote_nothing: bool = False
    is_renewed: bool = False


def tune_launch(
    call: AutotunedCall, grid: Any, options: dict[str, Any], database: Database
) -> TuneOutcome | None:
    """Returns None if the grid is empty, so there is nothing to tune. The call's tensors are only read."""
    if (portable := portable_call(call, grid)) is None:
        return None
    try:
        return _tune(call, portable, options, database)
    except (DeclarationError, DatabaseError):
        raise
    except (VerituneError, torch.OutOfMemoryError) as error:
        return TuneOutcome(problem=str(error).partition(". ")[0].rstrip("."))


def _tune(call: AutotunedCall, portable: Call, options: dict[str, Any], database: Database) -> TuneOutcome:
    checks = LaunchChecks(call, portable)
    updated = [kernel_parameter(name) for name in (*call.tuner.reset_to_zero, *call.tuner.restore_value)]
    found = _find_roles(call.kernel_with(precision=checks.precision), portable, updated, Options(**options))
    if found.roles is None:
        return TuneOutcome(
            problem=f"no config runs in a child process ({str(found.failures[0][1].reason).rstrip('.')})"
        )
    if not found.roles:
        problem = "it writes to none of its arguments, so nothing can be checked"
        return TuneOutcome(problem=problem, wrote_nothing=True)

    launch = checks.declare(found.roles)
    if call.entry() is None and (result := _renew(launch.kernel, launch.call, Options(**options), database)):
        return TuneOutcome(_finish(result, call, launch.notes, database), is_renewed=True)
    is_small = len(call.timed) <= _SMALL_SPACE and options.get("trials") is None
    options = options | {"exhaustive": bool(options.get("exhaustive")) or is_small}
    [result] = tune(launch.kernel, [launch.call], dtype=checks.dtype, db=database, **options)
    result = _finish(result, call, launch.notes, database)
    if result.entry is not None:
        return TuneOutcome(result)
    failed = {key_of(config) for config, _ in found.failures}
    failed |= {key_of(t.config) for t in result.rejected if t.cause is not Cause.NO_MAJORITY}
    problem = result.notes[0].removeprefix("Nothing could be checked: ").rstrip(".") if result.notes else ""
    # If every config has failed, there is no better one to prefer.
    return TuneOutcome(result, problem, frozenset(failed if call.timed.keys() - failed else ()))


@dataclass(frozen=True)
class _FoundRoles:
    """The role of each written argument, or None if no config ran, and the configs that failed."""

    roles: dict[str, Role] | None
    failures: list[tuple[Config, Failure]]


def _find_roles(kernel: Kernel, call: Call, updated: Collection[str], options: Options) -> _FoundRoles:
    """Runs a panel of configs in a child. The vote needs the same binaries, so no compile is wasted."""
    [spec], device = make_specs(kernel, [call], options)
    budget, allowed = Budget(), Budget(options.seconds and options.seconds / 3)
    with processes_for(kernel, device, budget) as processes:
        workload = build_workload(kernel, spec, processes, options, budget)
        panel = panel_of(workload)[: options.trials]
        workload.start_compiles(panel, budget)
        ran: list[Config] = []
        failures: list[tuple[Config, Failure]] = []
        for config in panel:
            # A failure is not confirmed here: the job runs every config again, and does that.
            outcome: float | Failure | None = workload.compile(config, budget)
            if not isinstance(outcome, Failure):
                outcome = workload.ask(
                    Request(Harness.run_unchecked, {**config, WITH_HOOKS: True}), budget, [config]
                )
            if isinstance(outcome, Failure):
                failures.append((config, outcome))
            else:
                ran.append(config)
            is_hopeless = not ran and sum(failure.ends_child for _, failure in failures) >= _MOST_CRASHES
            if is_hopeless or (len(ran) > 1 and allowed.is_spent):
                break
        if not ran:
            return _FoundRoles(None, failures)
        # Poison can crash or hang a kernel that reads indices or locks, so the second try goes without it.
        for poison in (True, False):
            roles = workload.ask(Request(Harness.find_roles, ran, list(updated), poison), budget, ran)
            if not isinstance(roles, Failure):
                return _FoundRoles(roles, failures)
            last_failure = roles
        return _FoundRoles(None, [(ran[0], last_failure), *failures])


def _renew(kernel: Kernel, call: Call, options: Options, database: Database) -> Result | None:
    """Checks and adopts a stale winner, as `verify` does. Returns None if there is none, or if it fails."""
    if options.retune or (stale := _stale_winner(kernel, call, database)) is None:
        return None
    for found in verify_entries(kernel, [stale], replace(options, retune=True), database, {}, [call]):
        if (entry := found.stored) is not None:
            made = stale.scope.compiler if stale.scope.code == entry.scope.code else "other code"
            note = f"The winner for {made} was checked here, with no search. Pass retune for a new one."
            return Result(
                kernel=kernel.name,
                shape=entry.shape,
                dtype=entry.dtype,
                device=entry.device,
                winner=found.config if found.status == "adopted" else entry.config,
                time_us=entry.time_us,
                default_us=entry.default_us,
                entry=entry,
                trials=[Trial(entry.config, "ok", entry.time_us)],
                notes=[note, *([found.reason] if found.status == "slower" and found.reason else entry.notes)],
            )
    return None


def _stale_winner(kernel: Kernel, call: Call, database: Database) -> Entry | None:
    """The latest entry that served this call on this device, with other code or another compiler.

    An entry for the same code is preferred, and then one of the user's own to a bundled one.
    """
    query, layers = kernel.query(call), LayeredDatabase(kernel.declaration, database)
    here, origin = query.scope, origin_of(kernel.declaration)
    scopes = {
        scope.id: scope
        for scope in (index.scope for index in layers.indexes())
        if (scope.hardware, scope.arguments) == (here.hardware, here.arguments) and scope.id != here.id
    }
    winners = (layers.holding(scope, query.shape, query.judge)[:1] for scope in scopes.values())
    return max(
        (entry for first in winners for entry in first if entry.origin.is_same_project(origin)),
        key=lambda entry: (entry.scope.code == here.code, not layers.is_bundled(entry), entry.origin.created),
        default=None,
    )


def _finish(result: Result, call: AutotunedCall, notes: list[str], database: Database) -> Result:
    """Adds the checks' notes. For a kernel without `inputs`, it also widens the entry to its whole bucket.

    No other shape of that bucket can be checked, so the bucket is only a coarser key that the author chose.
    """
    result, entry = replace(result, notes=[*result.notes, *notes]), result.entry
    if entry is None or call.options.inputs is not None:
        return result
    bucket = call.kernel.declaration.buckets.of(entry.shape, call.default_rule)
    if bucket == Bucket.exact(entry.shape):
        return result
    note = f"The entry covers {bucket}, but was checked at {words(entry.shape)} alone."

    def corrected(notes: list[str]) -> list[str]:
        return [note, *(each for each in notes if not each.startswith("The entry covers"))]

    inside = [e.id for e in database.holding(entry.scope, entry.shape) if bucket.encloses(e.bucket)]
    changes = {
        "bucket": bucket,
        "notes": corrected(entry.notes),
        "replaces": sorted({*entry.replaces, *inside}),
    }
    database.add([widened := Entry.model_validate(entry.model_dump() | changes)])
    serving.refresh()
    return replace(result, entry=widened, notes=corrected(result.notes))
