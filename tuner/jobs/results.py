"""What a job tells its caller, while it runs and when it ends."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from veritune.storage.values import Config, Shape, words
from veritune.tuner.failures import Failure
from veritune.tuner.search.evaluator import Trial

if TYPE_CHECKING:
    import optuna

    from veritune.storage.records import Entry, Revocation

REPRODUCE = " Reproduce with: "

VerificationStatus = Literal[
    "ok", "adopted", "slower", "stale", "revoked", "lifted", "wrong", "failed", "unchecked"
]


def quoted(trial: Trial) -> str:
    """A rejection as a note gives it: a sentence, without the command that shows it again."""
    return f"{words(trial.config)}: {str(trial.reason).partition(REPRODUCE)[0].rstrip('.')}."


@dataclass(frozen=True)
class Progress:
    """Where a job stands.

    Attributes:
        kernel: The kernel's name.
        shape: The sizes of the current workload.
        number: That workload's place in the job, from 1.
        workloads: The number of workloads in the job.
        stage: "search", "finalists" or "check".
        done: How many of this workload's configs have been tried.
        expected: How many will be. It is an estimate if the search stops by itself.
        rejected: How many were rejected.
        best: The fastest trial so far, or None.
        seconds_left: An estimate, or None.
    """

    kernel: str
    shape: Shape
    number: int
    workloads: int
    stage: str
    done: int
    expected: int
    rejected: int
    best: Trial | None
    seconds_left: float | None


@dataclass(frozen=True, kw_only=True)
class _WorkloadOutcome:
    """What `Result` and `Report` have in common."""

    kernel: str
    shape: Shape
    dtype: str | None
    device: str
    trials: list[Trial] = field(repr=False)
    notes: list[str]
    error: str | None = field(default=None, repr=False)
    log: str | None = field(default=None, repr=False)
    failure: Failure | None = field(default=None, repr=False)  # Why nothing could be checked, if that is so.

    @property
    def rejected(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.is_rejected]

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "failure"}
        return fields | {"shape": dict(self.shape), "trials": [trial.to_json() for trial in self.trials]}


@dataclass(frozen=True, kw_only=True)
class Result(_WorkloadOutcome):
    """How the tuning of one workload ended.

    Attributes:
        kernel: The kernel's name.
        shape: The workload's sizes.
        dtype: Its dtype, or None if it has no floats or was declined.
        device: The device that it ran on.
        winner: The fastest config that passed, which is now served unless `notes` say not; or None.
        time_us: The winner's time in microseconds, or None.
        default_us: The default config's time, or None.
        reference_us: The reference's time, or None.
        trials: A `Trial` for each config that was tried, in this run or an earlier one.
        rejected: Those of the trials that neither passed nor declined.
        notes: Why there is no winner, why the entry covers less than its bucket, or why to doubt a time.
        error: Where there is no winner, the first traceback.
        needs_other_inputs: There is no winner because a wrong config could have passed on these arguments.
        entry: What was stored, or None.
        study: Optuna's study of the trials.
        seconds: The wall time of each stage that ran: "start" (in a job's first result), "search" and its
            part "trial_checks", "race" (timing the finalists) and "final_checks".
        log: The file with what configs and compilers printed.
    """

    winner: Config | None = None
    time_us: float | None = None
    default_us: float | None = None
    reference_us: float | None = None
    needs_other_inputs: bool = field(default=False, repr=False)
    seconds: dict[str, float] = field(default_factory=dict, repr=False)
    entry: "Entry | None" = field(default=None, repr=False)
    study: "optuna.Study | None" = field(default=None, repr=False, compare=False)

    def to_json(self) -> dict[str, Any]:
        """Every field but `study`, as `veritune tune --json` prints them."""
        fields = {name: value for name, value in super().to_json().items() if name != "study"}
        return fields | {"entry": self.entry and self.entry.to_json()}


@dataclass(frozen=True, kw_only=True)
class Report(_WorkloadOutcome):
    """How the configs of one workload fared in `check`. Its trials have no times."""

    is_complete: bool  # False if some shape of the bucket could not be checked; `notes` say which.

    @property
    def passed(self) -> bool:
        return self.is_complete and not self.rejected and any(trial.status == "ok" for trial in self.trials)

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"passed": self.passed}


@dataclass(frozen=True, kw_only=True)
class Verification:
    """How one stored `entry` fared in `verify`. `config` is its config with the kernel's present parameters.

    `status` is "ok" (it is served, and still right), "adopted" (it was stale or imported, and is served
    now), "slower" (the default beat it, and is served), "revoked", "failed" or "unchecked". With `check`,
    which writes nothing, "stale" stands for "adopted" and "slower", and "wrong" for "revoked". `stored` is
    the new entry, if there is one.

    With `revoked`, `entry` is the revocation, and one whose config passed is "lifted", or with `check` "ok".
    """

    entry: "Entry | Revocation" = field(repr=False)
    status: VerificationStatus
    shape: Shape
    config: Config
    reason: str | None = None
    time_us: float | None = None
    default_us: float | None = None
    stored: "Entry | None" = field(default=None, repr=False)

    @property
    def passed(self) -> bool:
        """Whether its shape is served a checked config on this machine, or its revoked config passed."""
        return self.status in ("ok", "adopted", "slower", "lifted")

    def to_json(self) -> dict[str, Any]:
        entry, stored = self.entry.to_json(), self.stored and self.stored.to_json()
        plain = {"shape": dict(self.shape), "config": dict(self.config), "entry": entry, "stored": stored}
        return {"kernel": self.entry.kernel, "passed": self.passed} | vars(self) | plain


class CheckFailed(AssertionError):
    """`vt.check` found a config that is wrong, or could not check one. It has the `reports`."""

    def __init__(self, reports: list[Report]) -> None:
        lines = []
        for report in (report for report in reports if not report.passed):
            count = f"{len(report.rejected)} of {len(report.trials)} configs rejected"
            lines.append(f"{report.kernel} at {words(report.shape)}: {count}.")
            lines += [f"  {words(trial.config)}: {trial.reason}" for trial in report.rejected[:20]]
            lines += [f"  {note}" for note in report.notes]
            lines += [report.error] if report.error else []
        super().__init__("\n".join(lines))
        self.reports = reports


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the results of the workloads that were begun."""

    def __init__(self, results: list[Result]) -> None:
        super().__init__()
        self.results = results


@contextlib.contextmanager
def kept_on_ctrl_c(results: list[Result]) -> Iterator[None]:
    """Goes around a series of jobs, so that Ctrl-C carries the `results` of the earlier ones too."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        raise Interrupted([*results, *getattr(interrupt, "results", ())]) from None
