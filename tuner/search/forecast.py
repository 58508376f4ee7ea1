"""What each untried config is expected to gain and to cost, given the trials so far."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from veritune.tuner.search.evaluator import Trial
from veritune.tuner.search.geometry import Array, Indices
from veritune.tuner.search.model import Covariance, Posterior, log_improvement, speeds_of, spread_of, telling
from veritune.tuner.search.pool import Pool
from veritune.tuner.search.transfer import Transfer, time_of

_LEARN_FROM = 256  # Trials. This bounds the cost of a long search.
_STEPS = 4  # Of the fit, which goes on from where the last forecast left it.
# The priors' total weight is expected to be this share of the best score, give or take so many units.
_TRUST, _DOUBT = 0.5, 1.5
# A config in flight is assumed to disappoint by this many deviations, which spreads a batch out.
_PESSIMISM = 0.7


def _log_costs(known: Array, seconds: Array, points: Array) -> Array:
    """Log compile times, as a trend along each axis, relative to the typical config's."""
    timed = seconds > 0.05  # Anything quicker came from a cache, or was never compiled.
    if timed.sum() < 8:
        return np.zeros(len(points))
    known, logs = np.minimum(known[timed], 1), np.log(seconds[timed])
    centre = known.mean(axis=0)
    centred = known - centre
    slopes = np.linalg.solve(centred.T @ centred + np.eye(len(centre)), centred.T @ (logs - logs.mean()))
    return np.asarray((np.minimum(points, 1) - centre) @ slopes)


def _scale(speeds: Array, is_guided: bool) -> tuple[float, float]:
    """The speed that scores zero, and the speed in one unit of score.

    The model expects zero where it knows nothing. That is the slowest speed, as most of any space is slow.
    """
    if not is_guided:
        return float(speeds.min()), spread_of(speeds)
    # A guided search may have seen only fast configs, whose spread says nothing of the space's.
    floor = min(float(speeds.min()), 0.5)
    return floor, (1 - floor) / 3


class Forecast:
    """Arrays over `indices`: the pool's configs that were open or pending when it was made."""

    def __init__(
        self,
        pool: Pool,
        transfer: Transfer,
        ended: Mapping[int, Trial],
        pending: Collection[int],
        covariance: Covariance,
    ) -> None:
        """At least one of `ended` must have run."""
        self.indices: Indices = np.concatenate([pool.open(), np.array(list(pending), np.intp)])
        speeds = speeds_of(np.array([time_of(trial) for trial in ended.values()]))
        floor, unit = _scale(speeds, len(transfer) > 0)
        scores = (speeds - floor) / unit
        self._log_unit, self._best = math.log(unit), float(scores.max())

        # A score is a weighted sum of the priors' predictions, plus a smooth function of the config.
        predicted, guides = transfer.predicted(), max(len(transfer), 1)
        expected = predicted.sum(axis=1) * (_TRUST * self._best / guides)
        extra = predicted * (_DOUBT / math.sqrt(guides))
        chosen = telling(scores, _LEARN_FROM)
        known = np.array(list(ended))[chosen]
        residuals = scores[chosen] - expected[known]
        points = pool.points[self.indices]
        self.covariance = covariance.fitted(pool.points[known], residuals, _STEPS, extra[known])
        self._posterior = Posterior(
            self.covariance, pool.points[known], residuals, extra[known], points, extra[self.indices]
        )
        self._expected = expected[self.indices]
        self._alone = self._expected + self._posterior.mean, self._posterior.deviation

        seconds = np.array([trial.compile_s or 0 for trial in ended.values()])
        self.log_cost = _log_costs(pool.points[list(ended)], seconds, points)
        self._hoped = self._best
        for place in range(len(self.indices) - len(pending), len(self.indices)):
            self.expect(place)

    def expect(self, place: int) -> None:
        """Accounts for a config that has been submitted."""
        self._posterior.expect(place, -_PESSIMISM)
        self._hoped = max(self._hoped, float(self._expected[place] + self._posterior.mean[place]))

    def log_gain(self, margin: float = 0.0) -> Array:
        """The expected gain in speed, as a share of the best's. A margin favours long shots."""
        mean = self._expected + self._posterior.mean
        return log_improvement(mean, self._posterior.deviation, self._hoped + margin) + self._log_unit

    def log_gain_alone(self, doubt: float = 1.0) -> Array:
        """The same with nothing in flight, and with the model's deviations multiplied by `doubt`."""
        mean, deviation = self._alone
        return log_improvement(mean, deviation * doubt, self._best) + self._log_unit
