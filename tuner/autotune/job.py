"""Tunes one real launch of an autotuned function.

A child first runs a panel of configs to find out which arguments the launch writes, and the checks are
declared from that. Then a stale winner is renewed if there is one. Otherwise an ordinary job searches.

If only some configs overwrite an input, that is right or wrong by what the program does after the launch. So
the launch is tuned for both cases, and `TuningBlock` keeps the outcome that turns out to hold.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from veritune.storage import resolve
from veritune.storage.bucket import Bucket
from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, VerituneError
from veritune.storage.records import Entry, Revocation, now
from veritune.storage.stores.memory import DryRunStore
from veritune.storage.values import Config, key_of, words
from veritune.tuner.autotune.added_configs import added_configs
from veritune.tuner.autotune.checks import WITH_HOOKS, CheckedLaunch, LaunchChecks, portable_call
from veritune.tuner.autotune.dead_inputs import DeadInputs
from veritune.tuner.autotune.kernel import AutotunedCall, kernel_parameter
from veritune.tuner.budget import Budget, Cancelled
from veritune.tuner.checking.roles import Role, Roles
from veritune.tuner.declare.buckets import override_rule
from veritune.tuner.declare.call import Call
from veritune.tuner.declare.errors import DeclarationError
from veritune.tuner.failures import NO_ROOM, Cause, Failure
from veritune.tuner.jobs.building import build_workload, make_specs
from veritune.tuner.jobs.expected import panel_of
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.qualify import WITHOUT_INPUTS, covers_alone, origin_of
from veritune.tuner.jobs.results import Result
from veritune.tuner.jobs.tune import run_tuning
from veritune.tuner.jobs.verify import verify_entries
from veritune.tuner.jobs.workload import Workload
from veritune.tuner.lookup import serving
from veritune.tuner.lookup.bundles import LayeredDatabase
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.processes.child import Request
from veritune.tuner.processes.device import processes_for
from veritune.tuner.processes.harness import Harness
from veritune.tuner.scope.conditions import dead_inputs_in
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
        if_dead: The inputs that only some configs overwrite, and the outcome if those are never read again.
        store: Stores the records that hold only if this is the outcome.
    """

    result: Result | None = None
    problem: str = ""
    failed_configs: frozenset[str] = frozenset()
    is_blank: bool = False
    is_renewed: bool = False
    if_dead: "tuple[DeadInputs, TuneOutcome] | None" = None
    store: Callable[[], None] | None = None

    @classmethod
    def of_error(cls, error: Exception) -> "TuneOutcome":
        return cls(problem=NO_ROOM if isinstance(error, torch.OutOfMemoryError) else str(error).rstrip("."))

    @property
    def rejected(self) -> list[Trial]:
        """With no winner, it leaves out the configs against which nothing was shown."""
        if self.result is None:
            return []
        return [trial for trial in self.result.rejected if self.result.winner or _is_at_fault(trial)]

    @property
    def is_safe_with_triton(self) -> bool:
        """Whether there is no winner, and nothing is known against any config that Triton might run."""
        has_a_winner = self.result is not None and self.result.winner is not None
        return not has_a_winner and all(trial.cause is Cause.DOES_NOT_FIT for trial in self.rejected)


@dataclass(frozen=True)
class Dispute:
    """Arguments that some configs only read, and others overwrite.

    Attributes:
        rejected: The configs that are wrong if the program reads one of them again.
        strict: The checks for that case, of the other configs.
        lenient: The checks of all configs, for a program that never reads them again.
    """

    inputs: DeadInputs
    rejected: list[Trial]
    strict: CheckedLaunch
    lenient: CheckedLaunch


@dataclass(frozen=True)
class RoleSurvey:
    """What the panel showed: how to check a launch."""

    launch: CheckedLaunch
    dtype: torch.dtype
    dispute: Dispute | None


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
    kernel = call.kernel_with(precision=checks.precision)
    roles, ran = _find_roles(kernel, portable, updated, options, call.failures)
    if isinstance(roles, Failure):
        if roles.cause is Cause.OUT_OF_MEMORY:
            return TuneOutcome(problem=NO_ROOM)
        return TuneOutcome(problem=f"no config runs in a child process ({roles.clause})")
    if not roles.written:
        problem = "it writes to none of its arguments, so nothing can be checked"
        return TuneOutcome(problem=problem, is_blank=True)
    dispute = _dispute(call, checks, roles, ran, updated)
    return RoleSurvey(checks.declare(roles.written, call), checks.dtype, dispute)


def _dispute(
    call: AutotunedCall, checks: LaunchChecks, roles: Roles, ran: list[Config], updated: list[str]
) -> Dispute | None:
    """Decides of each disputed argument whether it is an input, or a result that some configs fail to write.

    The panel has seen what each config does to it, so none has to fail a check, which costs a new runner.
    """
    names = tuple(sorted(set(roles.disputed) - set(map(kernel_parameter, call.options.scratch))))
    has_reference, unchecked = call.options.reference is not None, (*names, *call.options.scratch)
    others = tuple(n for n, role in roles.written.items() if role != "workspace" and n not in unchecked)
    if not (names and others) or (has_reference and not checks.is_input_of_the_reference(names, others)):
        return None
    written: dict[str, Role] = dict(roles.written)
    rejected: dict[str, Trial] = {}
    for name in names:
        writers = roles.disputed[name]
        # Under Triton, a result that is updated in place must be in `restore_value`.
        is_input = has_reference or 2 * sum(writers) <= len(writers) or not (writers[0] or name in updated)
        if is_input:
            del written[name]
            cause = Cause.WRONG
            reason = f'it changes argument "{name}", an input that the program may read again.'
        else:
            cause, reason = Cause.OUTVOTED, f'it does not update argument "{name}", as most configs do.'
        for config, writes in zip(ran, writers, strict=True):
            if writes == is_input:
                rejected[key_of(config)] = Trial(config, "wrong", reason=reason, cause=cause)
    if rejected.keys() >= call.timed.keys():
        return None
    strict = checks.declare(written, call.without(rejected, names))
    lenient = checks.declare(roles.written, call.assuming_dead(names))
    return Dispute(DeadInputs.of(call, names), list(rejected.values()), strict, lenient)


def search_options(call: AutotunedCall, options: Options) -> Options:
    """A small list is tried whole, unless `trials` says otherwise."""
    is_small = len(call.timed) <= _SMALL_SPACE and options.trials is None
    return replace(options, exhaustive=bool(options.exhaustive) or is_small)


def _tune(call: AutotunedCall, portable: Call, options: Options, database: Database) -> TuneOutcome:
    served, limit = call.entry(), Budget(options.seconds)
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

    def tune(launch: CheckedLaunch, database: Database, jobs_left: int = 1) -> TuneOutcome:
        # A key's `seconds` are for its survey and all its jobs. A job has a third at least, to find a winner.
        own = options.with_share(max(limit.seconds_for(1, of=jobs_left), (options.seconds or 0) / 3))
        return _run_job(call, found, own, launch, database, may_renew=not (served or added))

    if (dispute := found.dispute) is None:
        return tune(found.launch, database)
    if len(call.timed) - len(dispute.rejected) > 1 or call.options.reference is not None:
        strict = tune(dispute.strict, database, jobs_left=2)
    else:
        problem = "only one config is left, and there is no reference to check it against"
        alone = Result(
            **call.scope.headline(), shape=call.shape, trials=[], notes=[f"{problem.capitalize()}."]
        )
        strict = TuneOutcome(alone, problem)
    outcome = with_rejections(strict, dispute, database)
    if not strict.is_blank and dispute.inputs.watch_after_job(call):
        with contextlib.suppress(Cancelled):
            lenient = tune(dispute.lenient, Database(held := DryRunStore(database.store)))
            if (if_dead := _better_if_dead(strict, replace(lenient, store=held.commit))) is not None:
                outcome = replace(outcome, if_dead=(dispute.inputs, if_dead))
    return outcome


def with_rejections(strict: TuneOutcome, dispute: Dispute, database: Database) -> TuneOutcome:
    """Adds the configs that the strict job left out."""
    assert strict.result is not None
    kernel, result = dispute.strict.kernel, strict.result
    fields = {"scope": kernel.query(dispute.strict.call).scope, "shape": result.shape, "created": now()}
    revocations = [
        Revocation.model_validate(
            fields
            | {"config": dict(trial.config), "reason": trial.reason, "judge": kernel.judge.digest}
            | ({"voted": True} if trial.cause is Cause.OUTVOTED else {})
        )
        for trial in dispute.rejected
    ]
    return replace(
        strict,
        result=replace(result, trials=[*result.trials, *dispute.rejected]),
        failed_configs=strict.failed_configs | {key_of(trial.config) for trial in dispute.rejected},
        store=lambda: database.add(revocations),
    )


def _better_if_dead(strict: TuneOutcome, lenient: TuneOutcome) -> TuneOutcome | None:
    """The outcome if the disputed inputs are dead. A winner that passed both jobs needs no condition."""
    assert strict.result is not None and lenient.result is not None
    if (winner := lenient.result.winner) is None:
        return None
    if strict.result.winner and any(t.config == winner and t.status == "ok" for t in strict.result.trials):
        return replace(strict, result=replace(strict.result, trials=lenient.result.trials))
    return lenient


def _run_job(
    call: AutotunedCall,
    found: RoleSurvey,
    options: Options,
    launch: CheckedLaunch,
    database: Database,
    *,
    may_renew: bool,
) -> TuneOutcome:
    renewed = _renew(launch, options, database) if may_renew else None
    search = replace(search_options(call, options), dtype=found.dtype)
    result = renewed or run_tuning(launch.kernel, [launch.call], search, database)[0]
    result = replace(result, notes=[*result.notes, *launch.notes])
    if result.entry is None:
        return _without_a_winner(result, call)
    if call.options.inputs is None:
        bucket = launch.kernel.declaration.buckets.of(result.entry.shape, override_rule(options.buckets))
        result = _widen(result, result.entry, bucket, database)
    return TuneOutcome(result, is_renewed=renewed is not None)


def _beside_added(call: AutotunedCall, last: Entry, database: Database) -> list[str]:
    """The first config, the last winner, and enough others that added ones do not decide a vote alone."""
    passed = [key_of(t.config) for t in database.trials(last.scope, last.shape) if t.status == "ok"]
    return [next(iter(call.timed)), key_of(last.config), *(passed or list(call.timed))[:_VOTERS]]


def _find_roles(
    kernel: Kernel, call: Call, updated: list[str], options: Options, failures: dict[str, Failure]
) -> tuple[Roles | Failure, list[Config]]:
    """Returns the arguments' roles and the configs that showed them. It adds the others to `failures`.

    `updated` are known to be both read and written. The job's vote runs the same panel of configs, so no
    compile is wasted.
    """
    [spec], device = make_specs(kernel, [call], options)
    budget, share = Budget(options.seconds_to_deadline), Budget(options.seconds_to_share / 3)
    with processes_for(kernel, device, budget) as processes:
        workload = build_workload(kernel, spec, processes, options, budget)
        ran = _run_panel(workload, panel_of(workload)[: options.trials], budget, share, failures)
        if not ran:
            return next(iter(failures.values())), ran
        # Poison can crash or hang a kernel that reads indices or locks, so the second try goes without it.
        for poison in (True, False):
            roles = workload.ask(Request(Harness.find_roles, ran, updated, poison), budget, ran)
            if not isinstance(roles, Failure):
                break
        return roles, ran


def _run_panel(
    workload: Workload, panel: list[Config], budget: Budget, share: Budget, failures: dict[str, Failure]
) -> list[Config]:
    """Runs each config once, unchecked. It stops early when `share` is spent, provided that two have run."""
    workload.start_compiles(panel, budget)
    ran: list[Config] = []
    for config in panel:
        request = Request(Harness.run_unchecked, {**config, WITH_HOOKS: True})
        if isinstance(outcome := workload.run(config, request, budget), Failure):
            failures[key_of(config)] = outcome
        else:
            ran.append(config)
        is_hopeless = not ran and sum(failure.ends_child for failure in failures.values()) >= _MOST_CRASHES
        if is_hopeless or (len(ran) > 1 and share.is_spent):
            break
    return ran


def _renew(launch: CheckedLaunch, options: Options, database: Database) -> Result | None:
    """Checks and adopts a stale winner, as `verify` does. Returns None if there is none, or if it fails."""
    kernel, call = launch.kernel, launch.call
    if options.retune or (stale := _stale_winner(kernel, call, database)) is None:
        return None
    for found in verify_entries(kernel, [stale], replace(options, retune=True), database, {}, [call]):
        if (entry := found.stored) is not None:
            made = stale.scope.compiler if stale.scope.code == entry.scope.code else "other code"
            note = (
                f"The winner for {made} was checked here, with no search. "
                "Pass --retune (retune=True) for a new one."
            )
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
    alike = (s for s in alike if dead_inputs_in(s.conditions) == kernel.declaration.dead_inputs)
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


def _without_a_winner(result: Result, call: AutotunedCall) -> TuneOutcome:
    """Says why none of the call's configs won, and which of them the program should avoid."""
    rejected = (key_of(trial.config) for trial in result.rejected if _is_at_fault(trial))
    excused = call.failures.keys() - call.faults().keys()
    failed = frozenset({*call.failures, *rejected} - excused)
    if any(trial.cause is Cause.OUT_OF_MEMORY for trial in result.rejected):
        problem = NO_ROOM
    else:
        problem = result.failure.clause if result.failure else result.notes[0].rstrip(".")
    # If every config has failed, there is no better one to prefer.
    return TuneOutcome(
        result, problem, failed if call.timed.keys() - failed else frozenset(), result.needs_other_inputs
    )


def _is_at_fault(trial: Trial) -> bool:
    """A vote without a majority, or a check that could not be made, shows nothing against a config."""
    is_unchecked = trial.status == "failed" and trial.cause in (Cause.UNCHECKED, Cause.OUT_OF_MEMORY)
    return not is_unchecked and trial.cause is not Cause.NO_MAJORITY
