"""Tunes one real launch of an autotuned function.

A child first runs a panel of configs to find out which arguments the launch writes, and the checks are
declared from that. Then a stale winner is renewed if there is one. Otherwise an ordinary job searches.
"""

from collections.abc import Set
from dataclasses import dataclass, replace
from typing import Any

import torch

from veritune.storage import resolve
from veritune.storage.bucket import Bucket
from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, VerituneError
from veritune.storage.records import Entry
from veritune.storage.values import Config, key_of, words
from veritune.tuner.autotune.added_configs import added_configs
from veritune.tuner.autotune.checks import WITH_HOOKS, CheckedLaunch, LaunchChecks, portable_call
from veritune.tuner.autotune.kernel import AutotunedCall, kernel_parameter
from veritune.tuner.budget import Budget
from veritune.tuner.checking.roles import Role
from veritune.tuner.declare.buckets import override_rule
from veritune.tuner.declare.call import Call
from veritune.tuner.declare.errors import DeclarationError
from veritune.tuner.failures import Cause, Failure
from veritune.tuner.jobs.expected import panel_of
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.qualify import WITHOUT_INPUTS, covers_alone, origin_of
from veritune.tuner.jobs.results import Result
from veritune.tuner.jobs.tune import run_tuning
from veritune.tuner.jobs.verify import verify_entries
from veritune.tuner.jobs.workload import Workload, build_workload, make_specs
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
_VOTERS = 8  # The earlier configs that run beside those added to a long list.


@dataclass(frozen=True)
class TuneOutcome:
    """How the tuning of one key ended.

    Attributes:
        result: None if no job could be run on the launch at all.
        problem: Why there is no winner, as a clause.
        failed_configs: If there is no winner, the keys of the configs that crashed, hung or were wrong.
        is_blank: The launch could show no fault, as when it writes nothing. Another with its key still may.
        is_renewed: A stale winner was checked again, and there was no search.
    """

    result: Result | None = None
    problem: str = ""
    failed_configs: frozenset[str] = frozenset()
    is_blank: bool = False
    is_renewed: bool = False

    @classmethod
    def of_error(cls, error: Exception) -> "TuneOutcome":
        return cls(problem=str(error).partition(". ")[0].rstrip("."))


@dataclass(frozen=True)
class RoleSurvey:
    """What the panel showed: how to check a launch, and the configs that failed, by their keys."""

    launch: CheckedLaunch
    dtype: torch.dtype
    failures: dict[str, Failure]


def tune_launch(call: AutotunedCall, grid: Any, options: Options, database: Database) -> TuneOutcome | None:
    """Returns None if the grid is empty, so there is nothing to tune. The call's tensors are only read."""
    if (portable := portable_call(call, grid)) is None:
        return None
    try:
        return _tune(call, portable, options, database)
    except (DeclarationError, DatabaseError):
        raise
    except (VerituneError, torch.OutOfMemoryError) as error:
        return TuneOutcome.of_error(error)


def survey(call: AutotunedCall, portable: Call, options: Options) -> RoleSurvey | TuneOutcome:
    """Finds out what a launch writes, and declares its checks. An outcome says why it can have none."""
    checks = LaunchChecks(call, portable)
    updated = [kernel_parameter(name) for name in (*call.tuner.reset_to_zero, *call.tuner.restore_value)]
    roles, failures = _find_roles(call.kernel_with(precision=checks.precision), portable, updated, options)
    if isinstance(roles, Failure):
        return TuneOutcome(problem=f"no config runs in a child process ({roles.clause})")
    if not roles:
        problem = "it writes to none of its arguments, so nothing can be checked"
        return TuneOutcome(problem=problem, is_blank=True)
    return RoleSurvey(checks.declare(roles), checks.dtype, failures)


def search_options(call: AutotunedCall, options: Options) -> Options:
    """A small list is tried whole, unless `trials` says otherwise."""
    is_small = len(call.timed) <= _SMALL_SPACE and options.trials is None
    return replace(options, exhaustive=bool(options.exhaustive) or is_small)


def _tune(call: AutotunedCall, portable: Call, options: Options, database: Database) -> TuneOutcome:
    served = call.entry()
    last = None if options.retune else served or _stale_winner(call.kernel, portable, database)
    added = added_configs(call, last, database, vars(options)) if last else []
    keys = None
    if last and added and not search_options(call, options).exhaustive:
        # A search of the whole list might pass the new configs over, or have no trials left for them.
        keys, is_few = {*added, *_beside_added(call, last, database)}, len(added) <= _SMALL_SPACE
        trials = None if is_few or not options.trials else options.trials + len(keys) - len(added)
        options = replace(options, trials=trials, exhaustive=is_few)
    if isinstance(found := survey(call := call.for_search(keys), portable, options), TuneOutcome):
        return found
    launch = found.launch
    renewed = None if served or added else _renew(launch, options, database)
    search = replace(search_options(call, options), dtype=found.dtype)
    result = renewed or run_tuning(launch.kernel, [launch.call], search, database)[0]
    result = replace(result, notes=[*result.notes, *launch.notes])
    if result.entry is None:
        return _without_a_winner(result, call.timed.keys(), found.failures)
    if call.options.inputs is None:
        bucket = launch.kernel.declaration.buckets.of(result.entry.shape, override_rule(options.buckets))
        result = _widen(result, result.entry, bucket, database)
    return TuneOutcome(result, is_renewed=renewed is not None)


def _beside_added(call: AutotunedCall, last: Entry, database: Database) -> list[str]:
    """The first config, the last winner, and enough others that added ones do not decide a vote alone."""
    passed = [key_of(t.config) for t in database.trials(last.scope, last.shape) if t.status == "ok"]
    return [next(iter(call.timed)), key_of(last.config), *(passed or list(call.timed))[:_VOTERS]]


def _find_roles(
    kernel: Kernel, call: Call, updated: list[str], options: Options
) -> tuple[dict[str, Role] | Failure, dict[str, Failure]]:
    """Returns the role of each argument that the launch writes, and the configs that failed, by their keys.

    `updated` are known to be both read and written. The job's vote runs the same panel of configs, so no
    compile is wasted.
    """
    [spec], device = make_specs(kernel, [call], options)
    budget, share = Budget(options.seconds_to_deadline), Budget(options.seconds_to_share / 3)
    with processes_for(kernel, device, budget) as processes:
        workload = build_workload(kernel, spec, processes, options, budget)
        ran, failures = _run_panel(workload, panel_of(workload)[: options.trials], budget, share)
        if not ran:
            return next(iter(failures.values())), failures
        # Poison can crash or hang a kernel that reads indices or locks, so the second try goes without it.
        for poison in (True, False):
            roles = workload.ask(Request(Harness.find_roles, ran, updated, poison), budget, ran)
            if not isinstance(roles, Failure):
                break
        return roles, failures


def _run_panel(
    workload: Workload, panel: list[Config], budget: Budget, share: Budget
) -> tuple[list[Config], dict[str, Failure]]:
    """Runs each config once, unchecked. It stops early when `share` is spent, provided that two have run."""
    workload.start_compiles(panel, budget)
    ran: list[Config] = []
    failures: dict[str, Failure] = {}
    for config in panel:
        request = Request(Harness.run_unchecked, {**config, WITH_HOOKS: True})
        if isinstance(outcome := workload.run(config, request, budget), Failure):
            failures[key_of(config)] = outcome
        else:
            ran.append(config)
        is_hopeless = not ran and sum(failure.ends_child for failure in failures.values()) >= _MOST_CRASHES
        if is_hopeless or (len(ran) > 1 and share.is_spent):
            break
    return ran, failures


def _renew(launch: CheckedLaunch, options: Options, database: Database) -> Result | None:
    """Checks and adopts a stale winner, as `verify` does. Returns None if there is none, or if it fails."""
    kernel, call = launch.kernel, launch.call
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
    alike = (s for s in layers.scopes() if (s.hardware, s.arguments) == (here.hardware, here.arguments))
    winners = (layers.holding(scope, query.shape, query.judge)[:1] for scope in alike if scope.id != here.id)
    return max(
        (entry for first in winners for entry in first if entry.origin.is_same_project(origin)),
        key=lambda entry: (entry.scope.code == here.code, not layers.is_bundled(entry), entry.origin.created),
        default=None,
    )


def _widen(result: Result, entry: Entry, bucket: Bucket, database: Database) -> Result:
    """Stores the entry of a kernel without `inputs` again, for its whole bucket.

    Nothing can make that bucket's other shapes to check them. The author has asked for the bucket all the
    same, so it acts as a coarser key, and a note says what was checked.
    """
    if bucket == Bucket.exact(entry.shape):
        return result
    note = f"The entry covers {bucket.label}, but was checked at {words(entry.shape)} alone."
    # The job's own note no longer holds. If it found its search done before, the entry has `note` already.
    outdated = (covers_alone(result.shape, WITHOUT_INPUTS), note)

    def corrected(notes: list[str]) -> list[str]:
        return [note, *(each for each in notes if each not in outdated)]

    inside = resolve.replaced_by(bucket, entry.evidence, database.holding(entry.scope, entry.shape))
    replaces = sorted({*entry.replaces, *inside})
    changes = {"bucket": bucket, "notes": corrected(entry.notes), "replaces": replaces}
    database.add([widened := Entry.model_validate(entry.model_dump() | changes)])
    serving.refresh()
    return replace(result, entry=widened, notes=corrected(result.notes))


def _without_a_winner(result: Result, configs: Set[str], failed_in_panel: dict[str, Failure]) -> TuneOutcome:
    """Says why none of `configs` won, and which of them the program should avoid."""
    # A vote without a majority shows nothing against any one config.
    rejected = (key_of(trial.config) for trial in result.rejected if trial.cause is not Cause.NO_MAJORITY)
    killed = {key for key, failure in failed_in_panel.items() if failure.was_killed}
    failed = frozenset({*failed_in_panel, *rejected} - killed)
    # The warning that quotes this note has an opening of its own.
    problem = result.notes[0].removeprefix("Nothing could be checked: ").rstrip(".")
    # If every config has failed, there is no better one to prefer.
    return TuneOutcome(
        result, problem, failed if configs - failed else frozenset(), result.needs_other_inputs
    )
