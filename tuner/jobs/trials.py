"""The trials of one workload: those that earlier runs stored, and each new one, stored as it ends."""

from collections.abc import Iterable, Sequence
from types import MappingProxyType

from veritune.storage.database import Database
from veritune.storage.records import Lift, Revocation, StoredTrial, now
from veritune.storage.values import Config, Shape, key_of, words
from veritune.tuner.failures import Cause, Failure
from veritune.tuner.jobs.revocations import bars, is_echo
from veritune.tuner.jobs.workload import Workload
from veritune.tuner.processes.harness import Timing
from veritune.tuner.search.evaluator import Trial

_REVOKING = ("wrong", "crashed")


def as_trial(stored: StoredTrial, cause: Cause | None = None) -> Trial:
    config, time_us = MappingProxyType(stored.config), stored.time_us if stored.status == "ok" else None
    return Trial(config, stored.status, time_us, stored.reason, stored.compile_s, cause)


def rejection(config: Config, failure: Failure, shape: Shape) -> Trial:
    """The trial of a config that did not pass on a workload of this shape."""
    reason = failure.reason
    if failure.status != "wrong" and failure.shape not in (None, shape):  # A wrong result names its shape.
        reason = f"{failure.clause} (at {words(failure.shape or {})})"
    return Trial(config, failure.status, reason=reason, cause=failure.cause)


class TrialLog:
    """Has the latest trial of each config, and revokes the configs that are wrong.

    A revocation first holds against this check alone, because the check itself may be at fault. It is
    confirmed, and then holds for every check, once another config has passed on the same shape.

    `to_repeat` has the configs whose earlier rejections no longer stand: a signal from outside cut the trial
    short, or its revocation has been lifted. `rivals` may win even if the job's `space` leaves them out.
    """

    def __init__(self, workload: Workload, database: Database, rivals: Iterable[Config] = ()) -> None:
        self._workload, self._database, self._options = workload, database, workload.options
        # A revocation leaves out the extra checks: what is wrong under some checks is wrong under more.
        self._judge = workload.kernel.judge.digest
        self._is_eligible = dict.fromkeys(map(key_of, [workload.default, *rivals]), True)
        self._killed: set[str] = set()
        self._causes: dict[str, Cause] = {}  # Of this run's rejections. The database has none.
        self.check_s: dict[str, float] = {}  # What each config's check took in this run.
        earlier = [] if self._options.retune else database.trials(workload.scope, workload.shape)
        self._latest = {key_of(t.config): self._for_this_bucket(t) for t in filter(self._counts, earlier)}
        dropped = [self._latest.pop(key).config for key in self._rejected_without_revocation()]
        self.to_repeat: list[Config] = list(filter(self.is_eligible, dropped))
        if all(stored.time_us is None for stored in self._latest.values()):
            # Where nothing ran, the cause may have been outside the code, such as a file that was missing.
            self._latest = {key: stored for key, stored in self._latest.items() if stored.status != "failed"}
        self.best = self._fastest()

    def __contains__(self, config: Config) -> bool:
        """Whether a config has had a trial that ran its course."""
        return key_of(config) in self._latest and key_of(config) not in self._killed

    @property
    def history(self) -> list[Trial]:
        """Every trial, also of configs that have left the space."""
        return [as_trial(stored) for stored in self._latest.values()]

    @property
    def eligible(self) -> list[StoredTrial]:
        """The trials of the configs that may win."""
        return [stored for key, stored in self._latest.items() if self._may_win(key, stored.config)]

    @property
    def trials(self) -> list[Trial]:
        """The eligible trials, as a user is given them."""
        return [as_trial(stored, self._causes.get(key_of(stored.config))) for stored in self.eligible]

    @property
    def first_trace(self) -> str | None:
        return next((stored.traceback for stored in self._latest.values() if stored.traceback), None)

    def is_eligible(self, config: Config) -> bool:
        """Whether a config may win: it is the default or a rival, or is in the space that the job tries."""
        return self._may_win(key_of(config), config)

    def record(self, outcomes: Sequence[tuple[Config, Timing | Failure]]) -> list[Trial]:
        """Stores outcomes in one write. A config's later outcome takes the place of its earlier one."""
        trials = [self._to_store(config, outcome) for config, outcome in outcomes]
        revocations = [
            self._revocation(stored, outcome)
            for stored, (_, outcome) in zip(trials, outcomes, strict=True)
            if isinstance(outcome, Failure) and outcome.revokes
        ]
        self._save(trials, revocations)
        self._killed.update(
            key_of(c) for c, each in outcomes if isinstance(each, Failure) and each.was_killed
        )
        return [as_trial(stored) for stored in trials]

    def reinstate(self, config: Config) -> None:
        """Marks a config as passed, when it failed only on other shapes and wins the tuned shape alone."""
        if (stored := self._latest[key_of(config)]).status != "ok":
            self._save([_as_passed(stored)], [])

    def confirm_revocations(self, passed: Iterable[Shape]) -> None:
        """`passed` are shapes on which some config passed, which shows that the check is sound there."""
        if self._workload.declaration.reference is None:
            return
        sound = {key_of(shape) for shape in passed}
        found = [each for each in self._revocations_of_rejected() if key_of(each.shape) in sound]
        confirmed = {_subject(each) for each in found if each.judge is None}
        judges = self._judge, self._workload.judge
        own = {_subject(each): each for each in found if each.judge in judges and not is_echo(each)}
        changes = {"judge": None, "created": now()}
        if new := [each.model_dump() | changes for subject, each in own.items() if subject not in confirmed]:
            self._database.add(map(Revocation.model_validate, new))

    def lift(self, revocations: Iterable[Revocation]) -> None:
        self._database.add(map(Lift.of, revocations))

    def _revocations_of_rejected(self) -> list[Revocation]:
        configs = [stored.config for stored in self._latest.values() if stored.status in _REVOKING]
        return self._database.revocations(self._workload.scope, configs)

    def _rejected_without_revocation(self) -> list[str]:
        barred = {_subject(each) for each in self._revocations_of_rejected() if bars(each, self._workload)}
        return [
            key
            for key, stored in self._latest.items()
            if stored.status in _REVOKING and (key, key_of(stored.failed_at or stored.shape)) not in barred
        ]

    def _revocation(self, stored: StoredTrial, failure: Failure) -> Revocation:
        """It is dated, so that it differs from an earlier one for the same reason that has been lifted."""
        fields = stored.model_dump(include={"scope", "config", "reason", "created"})
        # A check of gradients that may itself be at fault must not keep a config from inference.
        judge = self._workload.judge if failure.is_backward else self._judge
        fields |= {"shape": stored.failed_at or stored.shape, "judge": judge}
        if values := self._workload.observed.values:
            fields["assumes"] = {"values": values}
        optional = {"voted": failure.is_by_vote, "backward": self._workload.backward}
        return Revocation.model_validate(fields | {name: value for name, value in optional.items() if value})

    def _save(self, trials: Sequence[StoredTrial], revocations: Sequence[Revocation]) -> None:
        self._database.add([*trials, *revocations])
        self._latest.update((key_of(stored.config), stored) for stored in trials)
        self.best = self._fastest()

    def _fastest(self) -> Trial | None:
        passed = [stored for stored in self.eligible if stored.status == "ok"]
        return as_trial(min(passed, key=lambda stored: stored.time_us or 0.0)) if passed else None

    def _may_win(self, key: str, config: Config) -> bool:
        if key not in self._is_eligible:
            self._is_eligible[key] = config in self._workload.chosen
        return self._is_eligible[key]

    def _to_store(self, config: Config, outcome: Timing | Failure) -> StoredTrial:
        workload, key = self._workload, key_of(config)
        failed_at = trace = None
        if isinstance(outcome, Timing):
            self.check_s[key] = outcome.check_s
            trial = Trial(config, "ok", outcome.time_us, outcome.doubt, outcome.compile_s)
            time_us = trial.time_us
        else:
            trial, self._causes[key] = rejection(config, outcome, workload.shape), outcome.cause
            failed_at = outcome.shape if outcome.shape != workload.shape else None
            trace = None if self.first_trace else outcome.trace  # One is enough to debug by.
            # A config that fails only on another shape keeps its time, as it may still win the tuned one.
            time_us = self._latest[key].time_us if failed_at and key in self._latest else None
        return StoredTrial(
            scope=workload.scope,
            shape=workload.shape,
            config=dict(config),
            status=trial.status,
            time_us=time_us,
            reason=trial.reason,
            traceback=trace,
            failed_at=failed_at,
            compile_s=trial.compile_s,
            judge=workload.judge,
            cache=self._options.cache,
            timeout_s=self._options.timeout_s if trial.status == "timeout" else None,
        )

    def _counts(self, stored: StoredTrial) -> bool:
        """Whether an earlier run's trial was made under today's check, cache and timeout."""
        return (
            stored.judge == self._workload.judge
            and (stored.time_us is None or stored.cache == self._options.cache)
            and (stored.timeout_s is None or stored.timeout_s >= (self._options.timeout or 0))
        )

    def _for_this_bucket(self, stored: StoredTrial) -> StoredTrial:
        """A failure on a shape outside today's bucket no longer counts."""
        is_elsewhere = stored.failed_at and not self._workload.bucket.holds(stored.failed_at)
        return _as_passed(stored) if is_elsewhere and stored.time_us is not None else stored


def _subject(revocation: Revocation) -> tuple[str, str]:
    return key_of(revocation.config), key_of(revocation.shape)


def _as_passed(stored: StoredTrial) -> StoredTrial:
    fields = stored.model_dump(exclude={"status", "reason", "traceback", "failed_at", "timeout_s", "created"})
    return StoredTrial(status="ok", **fields)
