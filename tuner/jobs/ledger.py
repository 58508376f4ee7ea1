"""The trials of one workload: those that earlier runs stored, and each new one, stored as it ends."""

from collections.abc import Iterable, Sequence
from types import MappingProxyType

from veritune.storage.database import Database
from veritune.storage.records import Revocation, StoredTrial
from veritune.storage.values import Config, Shape, key_of, words
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.workloads import Workload
from veritune.tuner.search.evaluator import Trial
from veritune.tuner.workers.evaluator import Outcome
from veritune.tuner.workers.messages import Verdict


def as_trial(stored: StoredTrial) -> Trial:
    time_us = stored.time_us if stored.status == "ok" else None
    return Trial(MappingProxyType(stored.config), stored.status, time_us, stored.reason, stored.compile_s)


def rejection(config: Config, verdict: Verdict, shape: Shape) -> Trial:
    """The trial of a config that did not pass, on a workload whose inputs and reference are known to work."""
    status = verdict.status
    if status == "unchecked":
        status = "crashed" if verdict.ends_child else "failed"
    reason = str(verdict.reason)
    if status != "wrong" and verdict.shape not in (None, shape):
        reason = f"{reason.rstrip('.')} (at {words(verdict.shape or {})})"
    return Trial(config, status, reason=reason)


class Ledger:
    def __init__(self, workload: Workload, database: Database, options: Options) -> None:
        self._workload, self._database, self._options = workload, database, options
        self._judge = workload.kernel.judge.digest
        self._stored: dict[str, StoredTrial] = {}
        self._is_eligible: dict[str, bool] = {key_of(workload.default): True}
        self.best: Trial | None = None
        self.check_s: dict[str, float] = {}
        for stored in [] if options.retune else database.trials(workload.scope, workload.shape):
            if self._still_holds(stored):
                self._stored[key_of(stored.config)] = self._in_this_bucket(stored)
        if all(stored.time_us is None for stored in self._stored.values()):
            # Where nothing ran, the cause may have been outside the code, such as a file that was missing.
            self._stored = {key: stored for key, stored in self._stored.items() if stored.status != "failed"}
        self._find_best()

    @property
    def history(self) -> list[Trial]:
        """Every trial, also of configs that the space has lost."""
        return [as_trial(stored) for stored in self._stored.values()]

    @property
    def stored(self) -> list[StoredTrial]:
        """The trials of the default, and of the configs that are in the space today."""
        return [stored for key, stored in self._stored.items() if self._eligible(key, stored.config)]

    @property
    def first_trace(self) -> str | None:
        return next((stored.traceback for stored in self._stored.values() if stored.traceback), None)

    def is_eligible(self, config: Config) -> bool:
        return self._eligible(key_of(config), config)

    def __contains__(self, config: Config) -> bool:
        return key_of(config) in self._stored

    def record(self, outcomes: Sequence[Outcome]) -> list[Trial]:
        """Stores outcomes, in one write. A later outcome of a config takes the place of an earlier one."""
        stored = [self._to_store(config, verdict) for config, verdict in outcomes]
        self._save(stored)
        return [as_trial(each) for each in stored]

    def reinstate(self, config: Config) -> None:
        """For a config that failed only on other shapes, and wins the tuned shape alone."""
        if (stored := self._stored[key_of(config)]).status != "ok":
            self._save([_as_passed(stored)])

    def confirm_revocations(self, passed: Iterable[Shape]) -> None:
        """A check that some config passed on a shape is sound there, so its rejections hold for good."""
        if self._workload.declaration.reference is not None:
            sound = {key_of(shape) for shape in passed}
            found = (self._revocation(stored, None) for stored in self._stored.values())
            if confirmed := [each for each in found if each and key_of(each.shape) in sound]:
                self._database.add(confirmed)

    def _save(self, trials: Sequence[StoredTrial]) -> None:
        revocations = [each for stored in trials if (each := self._revocation(stored, self._judge))]
        self._database.add([*trials, *revocations])
        self._stored.update((key_of(stored.config), stored) for stored in trials)
        self._find_best()

    def _find_best(self) -> None:
        passed = [stored for stored in self.stored if stored.status == "ok"]
        self.best = as_trial(min(passed, key=lambda stored: stored.time_us or 0.0)) if passed else None

    def _eligible(self, key: str, config: Config) -> bool:
        if key not in self._is_eligible:
            self._is_eligible[key] = config in self._workload.space
        return self._is_eligible[key]

    def _to_store(self, config: Config, verdict: Verdict) -> StoredTrial:
        workload, key = self._workload, key_of(config)
        failed_at = None
        if verdict.ok:
            self.check_s[key] = verdict.value.check_s
            trial = Trial(config, "ok", verdict.value.time_us, verdict.reason, verdict.value.compile_s)
            time_us = trial.time_us
        else:
            trial = rejection(config, verdict, workload.shape)
            failed_at = verdict.shape if verdict.shape != workload.shape else None
            time_us = self._stored[key].time_us if failed_at and key in self._stored else None
        return StoredTrial(
            scope=workload.scope,
            shape=workload.shape,
            config=dict(config),
            status=trial.status,
            time_us=time_us,
            reason=trial.reason,
            traceback=None if self.first_trace else verdict.trace,  # One is enough to debug by.
            failed_at=failed_at,
            compile_s=trial.compile_s,
            judge=self._judge,
            cache=self._options.cache,
            timeout_s=self._options.timeout_s if trial.status == "timeout" else None,
        )

    def _revocation(self, stored: StoredTrial, judge: str | None) -> Revocation | None:
        # SIGKILL comes from outside, as when memory runs out, and says nothing lasting of a config.
        if stored.status not in ("wrong", "crashed") or "SIGKILL" in str(stored.reason):
            return None
        shape, reason = stored.failed_at or stored.shape, str(stored.reason)
        return Revocation(scope=stored.scope, config=stored.config, shape=shape, reason=reason, judge=judge)

    def _still_holds(self, stored: StoredTrial) -> bool:
        return (
            stored.judge == self._judge
            and (stored.time_us is None or stored.cache == self._options.cache)
            and (stored.timeout_s is None or stored.timeout_s >= (self._options.timeout or 0))
        )

    def _in_this_bucket(self, stored: StoredTrial) -> StoredTrial:
        """A failure on a shape that today's bucket does not hold no longer counts."""
        is_elsewhere = stored.failed_at and not self._workload.bucket.holds(stored.failed_at)
        return _as_passed(stored) if is_elsewhere and stored.time_us is not None else stored


def _as_passed(stored: StoredTrial) -> StoredTrial:
    fields = stored.model_dump(exclude={"status", "reason", "traceback", "failed_at", "timeout_s", "created"})
    return StoredTrial(status="ok", **fields)
