"""The finalists: timed again side by side, then checked, fastest first, until one holds across the bucket."""

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from veritune.storage import ranges, resolve
from veritune.storage.records import Revocation
from veritune.storage.values import Config, Shape, key_of, words
from veritune.storage.wording import counted
from veritune.tuner.checking.samples import narrowed
from veritune.tuner.jobs.ledger import Ledger
from veritune.tuner.jobs.workloads import Workload
from veritune.tuner.timing.noise import beats
from veritune.tuner.workers.messages import Verdict
from veritune.tuner.workers.process import Cancelled, Stop
from veritune.tuner.workers.station import RUNS, Coverage

# How long finalists may go on failing on other shapes before only the default is still tried there.
_PATIENCE_S = 90.0
_DUELS = 4
_REVOKED = "it is revoked until the kernel's code or version changes: "


@dataclass(frozen=True)
class _Rules:
    finalists: int
    margin: float  # how far behind the best a finalist may have been in the search
    race_s: float
    floor: float  # the least gain over the default that counts


_GPU, _CPU = _Rules(8, 1.06, 0.3, 0.01), _Rules(6, 1.6, 1.5, 0.03)


@dataclass
class Winner:
    config: Config
    time_us: float
    default_us: float | None
    bucket: dict[str, Any]
    coverage: Coverage
    notes: list[str] = field(default_factory=list)
    was_hurried: bool = False


def bucket_shapes(workload: Workload, stop: Stop) -> list[Shape]:
    """Where a winner is checked besides the tuned shape."""
    if workload.declaration.inputs is None or workload.bucket == ranges.exact_bucket(workload.shape):
        return []
    verdict = workload.station.ask("samples", workload.bucket, stop=stop)
    return list(verdict.value) if verdict.ok else []


def applicable(workload: Workload, config: Config, shapes: Sequence[Shape]) -> list[Shape]:
    """Lookup asks `where` again for each shape, so a config is never run on the others."""
    return [shape for shape in shapes if workload.declaration.applies(config, shape)]


class Finals:
    """`stop` cuts the checks across the bucket short. Only `abort` ends those on the tuned shape."""

    def __init__(
        self, workload: Workload, ledger: Ledger, rivals: Sequence[Config], stop: Stop, abort: Stop
    ) -> None:
        self._workload, self._station, self._ledger = workload, workload.station, ledger
        self._stop, self._abort = stop, abort
        self._rules = _GPU if workload.station.rig.device.is_gpu else _CPU
        self._default = key_of(workload.default)
        self._rivals = {self._default, *map(key_of, rivals)}
        timed = sorted((t for t in ledger.stored if t.time_us is not None), key=lambda t: t.time_us or 0.0)
        self._searched = {key_of(t.config): (t.config, t.time_us or 0.0) for t in timed}
        self._failed_elsewhere = {key_of(t.config): str(t.reason) for t in timed if t.status != "ok"}
        self._out: set[str] = set()
        self._raced: dict[str, list[float]] = {}
        self._repeated: dict[str, int] = {}
        self._shapes: list[Shape] = []
        self._hard_shapes: list[Shape] = []
        self.seconds = {"race": 0.0, "verify": 0.0}

    def decide(self, revocations: Sequence[Revocation]) -> Winner | None:
        began = time.monotonic()
        try:
            self._apply(revocations)
            return self._decide()
        finally:
            self.seconds["verify"] = time.monotonic() - began - self.seconds["race"]

    def _decide(self) -> Winner | None:
        why = "no config holds across the bucket"
        try:
            self._shapes = bucket_shapes(self._workload, self._stop) if self._searched else []
            if self._shapes and (winner := self._across_the_bucket()):
                return winner
        except Cancelled:
            why = "time ran out before the bucket was checked"
        winner = self._first_that_passes(lambda: self._left(), self._on_the_tuned_shape)
        if winner is None:
            return None
        self._ledger.reinstate(winner.config)
        if self._workload.declaration.inputs is None:
            why = "without `inputs` nothing can make the bucket's other shapes"
        elif why.startswith("time"):
            winner.was_hurried = True
        elif not self._shapes:
            why = "`inputs` makes no other shape of the bucket"
        elif evidence := self._failed_elsewhere.get(key_of(winner.config)):
            why = f"{why} ({words(winner.config)}: {evidence.rstrip('.')})"
        if winner.bucket != self._workload.bucket:
            winner.notes.append(f"The entry covers {words(self._workload.shape)} alone: {why}.")
        return winner

    def _across_the_bucket(self) -> Winner | None:
        began = time.monotonic()

        def left() -> list[str]:
            is_patient = not self._hard_shapes or time.monotonic() - began < _PATIENCE_S
            return [
                k
                for k in self._left()
                if k not in self._failed_elsewhere and (is_patient or k in self._rivals)
            ]

        return self._first_that_passes(left, self._in_the_bucket)

    def _first_that_passes(
        self, left: Callable[[], list[str]], passes: Callable[[str], Winner | None]
    ) -> Winner | None:
        while keys := left():
            if keys[0] not in self._raced:
                self._race(keys)
                continue
            fastest = min((key for key in keys if key in self._raced), key=self._time)
            if self._default in keys and not self._beats_the_default(fastest):
                fastest = self._default
            if winner := passes(fastest):
                return winner
        return None

    def _beats_the_default(self, key: str) -> bool:
        """A gain that looks real but drowns in noise gets more rounds, before it gives way."""
        rules, began = self._rules, time.monotonic()
        times, defaults = list(self._raced[key]), list(self._raced[self._default])
        for _ in range(_DUELS):
            looks_real = statistics.median(defaults) > (1 + 3 * rules.floor) * statistics.median(times)
            if (
                beats(times, defaults, rules.floor)
                or not looks_real
                or self._stop.seconds_left < 3 * rules.race_s
            ):
                break
            pair = [self._searched[each][0] for each in (key, self._default)]
            if not (duel := self._station.race(pair, rules.race_s, rules.race_s, self._abort)).ok:
                break
            times, defaults = times + duel.value[0], defaults + duel.value[1]
        self.seconds["race"] += time.monotonic() - began
        return beats(times, defaults, rules.floor)

    def _race(self, keys: list[str]) -> None:
        rules, began = self._rules, time.monotonic()
        near = [key for key in keys if self._searched[key][1] <= rules.margin * self._searched[keys[0]][1]]
        field = list(
            dict.fromkeys([*near[: rules.finalists], *(key for key in self._left() if key in self._rivals)])
        )
        for key in field:
            self._order(key, self._hard_shapes)
        limit = max(self._stop.seconds_left, 0.0) / 3
        configs = [self._searched[key][0] for key in field]
        verdict = self._station.race(configs, min(rules.race_s, limit), limit, self._abort)
        if verdict.ok:
            self._raced = dict(zip(field, verdict.value, strict=True))
        else:  # One of them broke the race. Alone, each shows whether it was the one.
            alone = {
                k: self._station.race_alone(c, min(rules.race_s, limit) / len(field), self._abort)
                for k, c in zip(field, configs, strict=True)
            }
            self._raced = {
                key: verdict.value[0] for key, verdict in alone.items() if self._passed(key, verdict)
            }
        self.seconds["race"] += time.monotonic() - began

    def _on_the_tuned_shape(self, key: str) -> Winner | None:
        config, coverage = self._searched[key][0], Coverage(self._repeated.get(key, 0))
        if not coverage.runs:
            if not self._passed(
                key, self._station.repeat(config, coverage, self._stop.seconds_left / 2, self._abort)
            ):
                return None
            self._repeated[key] = coverage.runs
        default_us = (
            self._time(self._default)
            if self._default in self._raced and self._default not in self._out
            else None
        )
        winner = Winner(
            config, self._time(key), default_us, ranges.exact_bucket(self._workload.shape), coverage
        )
        if coverage.runs < RUNS:
            winner.notes.append(
                f"There was time for {counted(coverage.runs, 'checked run')} of the winner, not {RUNS}."
            )
        return winner

    def _in_the_bucket(self, key: str) -> Winner | None:
        def holds(shapes: Sequence[Shape], coverage: Coverage) -> bool:
            shapes = applicable(workload, config, shapes)
            return self._passed(key, self._station.sweep(config, shapes, coverage, self._stop))

        workload, config = self._workload, self._searched[key][0]
        self._order(key, self._hard_shapes or self._shapes)
        # Where the last ones failed, this one is likely to: that is the cheapest place to look first.
        if not holds(self._hard_shapes, Coverage()) or (winner := self._on_the_tuned_shape(key)) is None:
            return None
        if not holds(self._shapes, winner.coverage):
            return None
        unchecked = winner.coverage.unchecked
        winner.bucket = narrowed(
            workload.bucket, workload.shape, [verdict.shape or {} for verdict in unchecked]
        )
        if unchecked:
            winner.notes.append(
                f"The entry covers {ranges.describe(winner.bucket)}, not its whole bucket: "
                f"{words(unchecked[0].shape or {})} could not be checked, "
                f"as {str(unchecked[0].reason).rstrip('.')}."
            )
        return winner

    def _passed(self, key: str, verdict: Verdict) -> bool:
        if not verdict.ok:
            [trial] = self._ledger.record([(self._searched[key][0], verdict)])
            if verdict.shape is None or verdict.shape == self._workload.shape:
                self._out.add(key)
            else:
                self._failed_elsewhere[key] = str(trial.reason)
                if verdict.shape not in self._hard_shapes:
                    self._hard_shapes.append(verdict.shape)
        return verdict.ok

    def _apply(self, revocations: Sequence[Revocation]) -> None:
        """No entry for a revoked config would ever be served, whatever it does today."""
        workload = self._workload
        for revocation in sorted(revocations, key=lambda each: each.shape == workload.shape):
            key = key_of(revocation.config)
            is_news = key not in self._out and (
                key not in self._failed_elsewhere or revocation.shape == workload.shape
            )
            if (
                is_news
                and resolve.binding(revocation, workload.kernel.judge.digest)
                and ranges.holds(workload.bucket, revocation.shape)
            ):
                reason = revocation.reason.removeprefix(_REVOKED)
                self._passed(key, Verdict("wrong", _REVOKED + reason, shape=dict(revocation.shape)))

    def _left(self) -> list[str]:
        return [key for key in self._searched if key not in self._out]

    def _time(self, key: str) -> float:
        return statistics.median(self._raced[key])

    def _order(self, key: str, shapes: Sequence[Shape]) -> None:
        config = self._searched[key][0]
        with contextlib.suppress(Cancelled):
            self._station.order([config], applicable(self._workload, config, shapes), self._stop)
