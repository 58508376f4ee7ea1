"""Timing the finalists again, side by side: the luckiest of many noisy readings must not win."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from veritune.storage.values import Config
from veritune.tuner.timing import beats
from veritune.tuner.workers.messages import Verdict
from veritune.tuner.workers.process import Stop
from veritune.tuner.workers.station import Station

_DUELS = 4


@dataclass(frozen=True)
class _Rules:
    finalists: int
    margin: float  # how far behind the best a finalist may have been in the search
    seconds: float
    floor: float  # the least gain over the default that counts


_GPU, _CPU = _Rules(8, 1.06, 0.3, 0.01), _Rules(6, 1.6, 1.5, 0.03)


class Race:
    """The latest rounds, by the configs' keys. `stop` shortens a race, and only `abort` ends one."""

    def __init__(self, station: Station, configs: Mapping[str, Config], stop: Stop, abort: Stop) -> None:
        self._station, self._configs, self._stop, self._abort = station, configs, stop, abort
        self._rules = _GPU if station.rig.device.is_gpu else _CPU
        self._rounds: dict[str, list[float]] = {}
        self.seconds = 0.0

    def __contains__(self, key: str) -> bool:
        return key in self._rounds

    def time_us(self, key: str) -> float:
        return statistics.median(self._rounds[key])

    def finalists(self, searched_us: Mapping[str, float]) -> list[str]:
        """The configs whose times in the search, fastest first, leave them a chance."""
        limit = self._rules.margin * min(searched_us.values())
        return [key for key, time_us in searched_us.items() if time_us <= limit][: self._rules.finalists]

    def run(self, keys: Sequence[str]) -> dict[str, Verdict]:
        """Times these in place of the last field, and gives the verdicts on those that failed."""
        began, limit = time.monotonic(), max(self._stop.seconds_left, 0.0) / 3
        seconds = min(self._rules.seconds, limit)
        together = self._station.race([self._configs[key] for key in keys], seconds, limit, self._abort)
        alone: dict[str, Verdict] = {}
        if together.ok:
            self._rounds = dict(zip(keys, together.value, strict=True))
        else:  # One of them broke the race. Alone, each shows whether it was the one.
            for key in keys:
                alone[key] = self._station.race_alone(self._configs[key], seconds / len(keys), self._abort)
            self._rounds = {key: verdict.value[0] for key, verdict in alone.items() if verdict.ok}
        self.seconds += time.monotonic() - began
        return {key: verdict for key, verdict in alone.items() if not verdict.ok}

    def beats(self, key: str, other: str) -> bool:
        """By more than the noise. A gain that looks real but drowns in noise first gets more rounds."""
        rules, began = self._rules, time.monotonic()
        times, others = self._rounds[key], self._rounds[other]
        for _ in range(_DUELS):
            looks_real = statistics.median(others) > (1 + 3 * rules.floor) * statistics.median(times)
            has_time = self._stop.seconds_left > 3 * rules.seconds
            if beats(times, others, rules.floor) or not (looks_real and has_time):
                break
            pair = [self._configs[key], self._configs[other]]
            if not (duel := self._station.race(pair, rules.seconds, rules.seconds, self._abort)).ok:
                break
            times, others = times + duel.value[0], others + duel.value[1]
        self.seconds += time.monotonic() - began
        return beats(times, others, rules.floor)
