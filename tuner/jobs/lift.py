"""`verify --revoked`: checks revoked configs again, and lifts the revocations of those that pass."""

import functools
import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from veritune.storage.bucket import Bucket
from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.records import Entry, Revocation, Scope
from veritune.storage.resolve import holds_under, reading_order
from veritune.storage.values import Shape, key_of, words
from veritune.tuner.declare.call import Call
from veritune.tuner.failures import Cause, Failure
from veritune.tuner.jobs.expected import NothingToCheckAgainst, compute_expected
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.own_jobs import KernelWithOwnJobs
from veritune.tuner.jobs.qualify import Qualified, origin_of, qualify
from veritune.tuner.jobs.report import ProgressReporter, with_command
from veritune.tuner.jobs.results import Verification, VerificationStatus
from veritune.tuner.jobs.revocations import can_lift, check_again
from veritune.tuner.jobs.stored_workloads import GIVE_CALLS, Rebuilder, rebuilding
from veritune.tuner.jobs.trials import TrialLog
from veritune.tuner.jobs.workload import Workload
from veritune.tuner.lookup.kernel import Kernel

log = logging.getLogger("veritune")


def run_lifts(
    kernel: Kernel, options: Options, database: Database, sizes: Shape, calls: Sequence[Any]
) -> list[Verification]:
    """Has an outcome for each config and shape that is revoked for this code, compiler and device."""
    stored = sorted(database.all_revocations(kernel.name), key=reading_order)
    found = _check_all(kernel, stored, options, database, sizes, calls) if stored else []
    if not found:
        log.warning("No config of %s is revoked for this code, compiler and device.", kernel.name)
    return found


def _check_all(
    kernel: Kernel,
    stored: list[Revocation],
    options: Options,
    database: Database,
    sizes: Shape,
    calls: Sequence[Any],
) -> list[Verification]:
    database.add([])  # A database that cannot be written fails now.
    if isinstance(kernel, KernelWithOwnJobs):

        def check_one(one: Kernel, revocations: list[Revocation], call: Call) -> list[Verification]:
            return _check_all(one, revocations, options, database, {}, [call])

        return kernel.verify(stored, options, sizes, calls, check_one)
    with rebuilding(kernel, options, sizes, calls) as rebuilder:
        device, groups = rebuilder.processes.device, defaultdict(list)
        here = kernel.code.digest, kernel.code.compiler_version(device), device.hardware
        for each in stored:
            if (each.scope.code, each.scope.compiler, each.scope.hardware) == here:
                groups[each.scope.id, key_of(each.config), key_of(each.shape)].append(each)
        imported = [each for each in stored if each.scope.is_imported]
        lifter = _Lifter(kernel, database, rebuilder, imported, ProgressReporter(options, len(groups)))
        return [lifter.check(group, number) for number, group in enumerate(groups.values(), 1)]


class _Lifter:
    """Checks a revoked config as a finalist, and then where it failed.

    `imported` are the revocations that `verify` has copied into the scopes of other tools' files.
    """

    def __init__(
        self,
        kernel: Kernel,
        database: Database,
        rebuilder: Rebuilder,
        imported: Sequence[Revocation],
        reporter: ProgressReporter,
    ) -> None:
        self._kernel, self._database, self._rebuilder = kernel, database, rebuilder
        self._imported, self._reporter = imported, reporter
        self._tuned_shapes: dict[str, dict[tuple[str, str], Shape]] = {}

    def check(self, revocations: Sequence[Revocation], number: int) -> Verification:
        """The revocations are all of one config on one shape."""
        first = revocations[0]
        ended = functools.partial(Verification, entry=first, shape=first.shape, config=first.config)
        try:
            workload = self._rebuilder.workload(self._as_entry(first))
        except InputError as error:
            return ended(status="unchecked", reason=str(error))
        self._reporter.begin(workload, number, 0, 1)
        self._reporter.tell("check", [], None)
        status, reason = self._check(revocations, workload)
        workload.release()
        return ended(status=status, reason=reason, config=workload.in_order(first.config))

    def _check(
        self, revocations: Sequence[Revocation], workload: Workload
    ) -> tuple[VerificationStatus, str | None]:
        first, budget = revocations[0], self._rebuilder.budget
        revocations = [each for each in revocations if holds_under(each, workload.value_of)]
        if workload.scope.id != first.scope.id or not revocations:
            return "unchecked", "It was revoked for other arguments or settings than could be made here."
        if not all(can_lift(each, workload) for each in revocations):
            return "unchecked", "A reference found it wrong, and only a reference can overrule that."
        try:
            compute_expected(workload, budget)
        except NothingToCheckAgainst as error:
            return "unchecked", str(error)
        passed: Qualified | Failure | bool = qualify(first.config, workload, budget)
        if not isinstance(passed, Failure):
            passed = check_again(first.config, first.shape, workload, budget)
        trials = TrialLog(workload, self._database)
        if isinstance(passed, Failure):
            [trial] = trials.record([(first.config, passed)])
            status: VerificationStatus = "unchecked" if passed.cause is Cause.UNCHECKED else "failed"
            return "revoked" if passed.revokes else status, with_command(trial, workload).reason
        if not passed:
            return "unchecked", f"No arguments could be made for {words(first.shape)}. {GIVE_CALLS}"
        reasons = {each.reason for each in revocations}
        copies = [each for each in self._imported if each.config == first.config and each.reason in reasons]
        trials.lift([*revocations, *copies])
        return "lifted", None

    def _as_entry(self, revocation: Revocation) -> Entry:
        """Describes the job that found the fault, which may show only after a call on its tuned shape."""
        declaration, shape = self._kernel.declaration, revocation.shape
        tuned = self._tuned_shapes_in(revocation.scope).get((key_of(revocation.config), key_of(shape)), shape)
        if declaration.inputs is None:
            tuned, bucket = shape, Bucket.exact(shape)
        elif not (bucket := declaration.buckets.of(tuned)).holds(shape):
            tuned, bucket = shape, declaration.buckets.of(shape)
        fields = revocation.model_dump(include={"scope", "config", "backward"})
        unused = {"time_us": None, "evidence": "reference", "origin": origin_of(declaration)}
        return Entry.model_validate(fields | unused | {"bucket": bucket, "shape": tuned})

    def _tuned_shapes_in(self, scope: Scope) -> dict[tuple[str, str], Shape]:
        """By each config and the other shape on which it failed, as far as the trials are still there."""
        if scope.id not in self._tuned_shapes:
            indexes = (
                index for index in self._database.workloads(scope.kernel) if index.scope.id == scope.id
            )
            trials = (trial for index in indexes for trial in self._database.trials(scope, index.shape))
            self._tuned_shapes[scope.id] = {
                (key_of(trial.config), key_of(trial.failed_at)): trial.shape
                for trial in trials
                if trial.failed_at
            }
        return self._tuned_shapes[scope.id]
