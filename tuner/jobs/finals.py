"""Checking the finalists, fastest first, until one holds across the bucket."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence

from veritune.storage import resolve
from veritune.storage.records import Revocation
from veritune.storage.values import Config, Shape, key_of, words
from veritune.tuner.jobs.ledger import Ledger
from veritune.tuner.jobs.race import Race
from veritune.tuner.jobs.winner import Winner, bucket_shapes, cover, has_other_shapes, on_the_tuned_shape
from veritune.tuner.jobs.workloads import Workload
from veritune.tuner.workers.messages import Verdict
from veritune.tuner.workers.process import Cancelled, Stop

# How long finalists may go on failing on other shapes before only the default is still tried there.
_PATIENCE_S = 90.0
_RERUNS, _CLEARLY = 2, 1.25
_BUCKET_BINARIES = 8  # Triton builds one for each of three sizes being a multiple of 16 or not.
_REVOKED = "it is revoked until the kernel's code or version changes: "


class Finals:
    """`stop` cuts the checks across the bucket short. Only `abort` ends those on the tuned shape.

    With `is_last`, no other workload's search needs the compilers.
    """

    def __init__(
        self,
        workload: Workload,
        ledger: Ledger,
        rivals: Sequence[Config],
        stop: Stop,
        abort: Stop,
        *,
        is_last: bool,
    ) -> None:
        self._workload, self._station, self._ledger = workload, workload.station, ledger
        self._stop, self._abort = stop, abort
        self._default = key_of(workload.default)
        self._rivals = {self._default, *map(key_of, rivals)}
        timed = {key_of(trial.config): trial for trial in ledger.stored if trial.time_us is not None}
        self.configs: dict[str, Config] = {key: trial.config for key, trial in timed.items()}
        # The configs that are right on the tuned shape so far, fastest first.
        self._left = _fastest_first({key: trial.time_us or 0.0 for key, trial in timed.items()})
        self._failed_elsewhere = {key: str(t.reason) for key, t in timed.items() if t.status != "ok"}
        self._race = Race(self._station, self.configs, stop, abort)
        self._reruns = _RERUNS
        self._runs: dict[str, int] = {}
        self._hard_shapes: list[Shape] = []  # Other shapes of the bucket on which some finalist failed.
        rig = self._station.rig
        self._favourites = min(rig.compilers.size // _BUCKET_BINARIES, 2) if is_last and rig.compiles else 0
        self._head_start = Stop(stop)
        self.seconds: dict[str, float] = {}

    def decide(self, revocations: Sequence[Revocation]) -> Winner | None:
        began = time.monotonic()
        self._apply(revocations)
        try:
            winner = self._across_the_bucket() or self._for_the_tuned_shape(is_hurried=False)
        except Cancelled:
            winner = self._for_the_tuned_shape(is_hurried=True)
        race_s = self._race.seconds
        self.seconds = {"race": race_s, "final_checks": time.monotonic() - began - race_s}
        return winner

    def _across_the_bucket(self) -> Winner | None:
        def may_hold(key: str) -> bool:
            is_patient = not self._hard_shapes or time.monotonic() - began < _PATIENCE_S
            return key not in self._failed_elsewhere and (is_patient or key in self._rivals)

        if not has_other_shapes(self._workload):
            return None
        began = time.monotonic()
        # The compilers would be idle during the race, and one of the search's fastest mostly wins it.
        for key in list(filter(may_hold, self._left))[: self._favourites]:
            bucket_shapes(self._workload, self.configs[key], self._head_start)
        return self._fastest_that_passes(may_hold, self._check_bucket)

    def _for_the_tuned_shape(self, *, is_hurried: bool) -> Winner | None:
        workload = self._workload
        if (winner := self._fastest_that_passes(lambda key: True, self._check_tuned_shape)) is None:
            return None
        self._ledger.reinstate(winner.config)
        winner.was_hurried = is_hurried
        if workload.declaration.inputs is None:
            why = "without `inputs` nothing can make the bucket's other shapes"
        elif is_hurried:
            why = "time ran out before the bucket was checked"
        else:
            evidence = self._failed_elsewhere.get(key_of(winner.config), "not tried").rstrip(".")
            why = f"no config holds across the bucket ({words(winner.config)}: {evidence})"
        if winner.bucket != workload.bucket:
            winner.notes.append(f"The entry covers {words(workload.shape)} alone: {why}.")
        return winner

    def _fastest_that_passes(
        self, admits: Callable[[str], bool], check: Callable[[str], Winner | None]
    ) -> Winner | None:
        race = self._race
        while admitted := {key: time_us for key, time_us in self._left.items() if admits(key)}:
            if next(iter(admitted)) not in race:  # At first, and when the last race's leaders are out.
                rivals = (key for key in self._left if key in self._rivals)
                keys = list(dict.fromkeys([*race.finalists(admitted), *rivals]))
                for key in keys:
                    self._compile_for_hard_shapes(key)
                for key, verdict in race.run(keys).items():
                    self._passed(key, verdict)
                continue
            fastest = min((key for key in admitted if key in race), key=race.time_us)
            if self._race_disappointed(admitted, fastest):
                continue
            if self._default in admitted and not race.beats(fastest, self._default):
                fastest = self._default
            if winner := check(fastest):
                return winner
        return None

    def _race_disappointed(self, admitted: dict[str, float], fastest: str) -> bool:
        """If a config that the race left out was clearly faster in the search, it is put first for another.

        That happens when the finalists share a weakness, such as threads that stall on a busy CPU.
        """
        race = self._race
        left_out = (time_us for key, time_us in admitted.items() if key not in race)
        if not self._reruns or _CLEARLY * min(left_out, default=math.inf) >= race.time_us(fastest):
            return False
        self._reruns -= 1
        self._rivals.add(fastest)
        self._left = _fastest_first({k: race.time_us(k) if k in race else t for k, t in self._left.items()})
        return True

    def _check_tuned_shape(self, key: str) -> Winner | None:
        config, race = self.configs[key], self._race
        if key not in self._runs:
            verdict = self._station.repeat(config, self._stop.seconds_left / 2, self._abort)
            if not self._passed(key, verdict):
                return None
            self._runs[key] = verdict.value
        default_us = race.time_us(self._default) if self._default in self._left else None
        return on_the_tuned_shape(self._workload, config, race.time_us(key), default_us, self._runs[key])

    def _check_bucket(self, key: str) -> Winner | None:
        def sweep(shapes: Sequence[Shape]) -> Verdict:
            return self._station.sweep(config, shapes, workload.bucket, self._stop)

        workload, config = self._workload, self.configs[key]
        # Where the last ones failed, this one is likely to: that is the cheapest place to look first.
        if not self._passed(key, sweep(self._hard_shapes)):
            return None
        shapes = bucket_shapes(workload, config, self._stop)
        self._head_start.request()  # Ends the compiles of the favourites that lost.
        if not (winner := self._check_tuned_shape(key)) or not self._passed(key, verdict := sweep(shapes)):
            return None
        cover(winner, verdict.value, workload)
        return winner

    def _passed(self, key: str, verdict: Verdict) -> bool:
        if not verdict.ok:
            [trial] = self._ledger.record([(self.configs[key], verdict)])
            if verdict.shape is None or verdict.shape == self._workload.shape:
                del self._left[key]
            else:
                self._failed_elsewhere[key] = str(trial.reason)
                if verdict.shape not in self._hard_shapes:
                    self._hard_shapes.append(verdict.shape)
        return verdict.ok

    def _apply(self, revocations: Sequence[Revocation]) -> None:
        """No entry for a revoked config would ever be served, whatever it does today."""
        workload = self._workload
        for revocation in revocations:
            key, shape = key_of(revocation.config), revocation.shape
            is_news = key in self._left and (key not in self._failed_elsewhere or shape == workload.shape)
            holds = resolve.binding(revocation, workload.kernel.judge_id) and workload.bucket.holds(shape)
            if is_news and holds:
                reason = _REVOKED + revocation.reason.removeprefix(_REVOKED)
                self._passed(key, Verdict("wrong", reason, shape=dict(shape)))

    def _compile_for_hard_shapes(self, key: str) -> None:
        config = self.configs[key]
        with contextlib.suppress(Cancelled):
            self._station.order(
                [config],
                [s for s in self._hard_shapes if self._workload.declaration.applies(config, s)],
                self._stop,
            )


def _fastest_first(times: dict[str, float]) -> dict[str, float]:
    return {key: times[key] for key in sorted(times, key=times.__getitem__)}
