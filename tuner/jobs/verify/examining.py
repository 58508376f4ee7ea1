"""One stored config on trial again: checked as a finalist is, and timed beside the default."""

import itertools
from collections.abc import Sequence

from veritune.storage.database import Database
from veritune.storage.values import Config, Shape, key_of
from veritune.tuner.jobs.ledger import Ledger
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.race import Race
from veritune.tuner.jobs.standard import settle
from veritune.tuner.jobs.winner import Winner, bucket_shapes, cover, has_other_shapes, on_the_tuned_shape
from veritune.tuner.jobs.workloads import Workload
from veritune.tuner.search.evaluator import Trial
from veritune.tuner.workers.messages import Verdict
from veritune.tuner.workers.process import Stop
from veritune.tuner.workers.station import REPEAT_S

_WITNESSES = 3


class Examination:
    """Every outcome is stored as a trial, so a wrong config is revoked as it would be in a search."""

    def __init__(self, workload: Workload, database: Database, options: Options, stop: Stop) -> None:
        self._workload, self._station, self._stop = workload, workload.station, stop
        self._ledger = Ledger(workload, database, options)
        self._known = settle(workload, stop)
        self.unchecked: list[tuple[Shape, str]] = []
        self.is_check_sound = False

    def check(self, config: Config) -> Winner | Trial:
        """The winner that the config would be, or the trial that rejects it."""
        station, stop, workload = self._station, self._stop, self._workload
        if not (timed := self._trial(config)).ok:
            return self._rejected(config, timed)
        self._ledger.record([(config, timed)])
        shapes = bucket_shapes(workload, config, stop)
        if not (repeated := station.repeat(config, REPEAT_S, stop)).ok:
            return self._rejected(config, repeated)
        winner = on_the_tuned_shape(workload, config, timed.value.time_us, None, repeated.value)
        if has_other_shapes(workload):
            if not (swept := station.sweep(config, shapes, workload.bucket, stop)).ok:
                return self._rejected(config, swept)
            cover(winner, swept.value, workload)
            self.unchecked = swept.value.unchecked
        return winner

    def race(self, winner: Winner, served: Sequence[Config] = ()) -> list[tuple[Config, float]]:
        """Gives the winner its times. Returns those of the default and `served` that are faster beyond the
        noise, with their times, fastest first."""
        own, default = key_of(winner.config), key_of(self._workload.default)
        configs: dict[str, Config] = {own: winner.config}
        for key, rival in {key_of(each): each for each in (self._workload.default, *served)}.items():
            if key != own:
                self._ledger.record([(rival, verdict := self._trial(rival))])
                configs |= {key: rival} if verdict.ok else {}
        race = Race(self._station, configs, self._stop, self._stop)
        race.run(list(configs))
        winner.time_us = race.time_us(own) if own in race else winner.time_us
        winner.default_us = race.time_us(default) if default in race else None
        faster = [
            key for key in configs if key != own and own in race and key in race and race.beats(key, own)
        ]
        return [(configs[key], race.time_us(key)) for key in sorted(faster, key=race.time_us)]

    def _trial(self, config: Config) -> Verdict:
        return self._known.get(key_of(config)) or self._station.trial(config, lambda: None, self._stop)

    def _rejected(self, config: Config, verdict: Verdict) -> Trial:
        [trial] = self._ledger.record([(config, verdict)])
        shape, declaration = verdict.shape or self._workload.shape, self._workload.declaration
        if trial.status in ("wrong", "crashed") and declaration.reference is not None:
            # If another config passes there, the check is not what is wrong, and the revocation is for good.
            others = (c for c in declaration.untuned(shape, self._station.rig.device) if c != config)
            if any(self._passes(other, shape) for other in itertools.islice(others, _WITNESSES)):
                self._ledger.confirm_revocations([shape])
                self.is_check_sound = True
        return trial

    def _passes(self, config: Config, shape: Shape) -> bool:
        if shape == self._workload.shape:
            return self._station.run(config, "check", dict(config), stop=self._stop).ok
        verdict = self._station.sweep(config, [shape], self._workload.bucket, self._stop)
        return verdict.ok and bool(verdict.value.checked)
