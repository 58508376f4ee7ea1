"""What trials on other shapes, devices or compilers suggest about this workload."""

import math
from collections.abc import Sequence

import numpy as np

from veritune.storage.values import Config
from veritune.tuner.search.evaluator import Prior, Trial
from veritune.tuner.search.geometry import Array
from veritune.tuner.search.model import Covariance, speeds_of, spread_of, telling
from veritune.tuner.search.pool import Pool

_PRIORS = 10
_TRIALS = 96  # Of each prior.


def time_of(trial: Trial) -> float:
    """Infinite for every kind of failure."""
    time = trial.time_us
    return max(time, 1e-9) if trial.status == "ok" and time is not None and time >= 0 else math.inf


class _Guide:
    """A model of one prior's scores. Scores are relative, so the prior's scale of time does not matter."""

    def __init__(self, trials: Sequence[Trial], pool: Pool) -> None:
        speeds = speeds_of(np.array([time_of(trial) for trial in trials]))
        values = (speeds - speeds.min()) / spread_of(speeds)
        chosen = telling(values, _TRIALS)
        self.leaders = [trials[i].config for i in chosen[:8] if math.isfinite(time_of(trials[i]))]
        values = values[chosen]
        self._points = pool.geometry.points([trials[i].config for i in chosen])
        self._covariance = Covariance.initial(self._points.shape[1]).fitted(self._points, values, 12)
        inner = self._covariance.between(self._points, self._points)
        self._weights = np.linalg.solve(inner + self._covariance.noise * np.eye(len(values)), values)
        self._weights /= max(values.max(), 1e-9)

    def predict(self, points: Array) -> Array:
        """About 1 at the prior's best, and 0 at its worst and wherever it did not look."""
        return self._weights.astype(np.float32) @ self._covariance.between(self._points, points)


class Transfer:
    """The priors' predictions for a pool's configs. How far to trust each is learnt from this workload."""

    def __init__(self, priors: Sequence[Prior], pool: Pool) -> None:
        self._pool = pool
        self._guides: list[_Guide] = []
        self.strength = 0.0  # The number of priors, where one with few trials counts in part.
        grids = {frozenset(grid) for grid in pool.space.grids}
        for prior in priors:
            # A space may have gained or lost a parameter. With both, this is some other kernel's config.
            trials = [
                trial
                for trial in prior.trials
                if any(trial.config.keys() <= names or trial.config.keys() >= names for names in grids)
            ]
            if any(math.isfinite(time_of(trial)) for trial in trials):
                self._guides.append(_Guide(trials, pool))
                self.strength += min(len(trials) / _TRIALS, 1)
            if len(self._guides) == _PRIORS:
                break
        self._predicted: Array = np.zeros((0, len(self._guides)), np.float32)

    def __len__(self) -> int:
        return len(self._guides)

    def winners(self) -> list[Config]:
        """Each prior's best config that is legal here, the nearest prior's first."""
        legal = ([c for c in guide.leaders if c in self._pool.space] for guide in self._guides)
        return [leaders[0] for leaders in legal if leaders]

    def predicted(self) -> Array:
        """A row for each config of the pool, and a column for each prior."""
        if len(new := self._pool.points[len(self._predicted) :]):
            columns = np.zeros((len(new), len(self._guides)), np.float32)
            for column, guide in enumerate(self._guides):
                columns[:, column] = guide.predict(new)
            self._predicted = np.concatenate([self._predicted, columns])
        return self._predicted
