"""A Gaussian process over points, with a length scale for each parameter."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from veritune.storage.values import Config
from veritune.tuner.search.candidates import Array, CandidatePool, Indices, distances, gaps
from veritune.tuner.search.evaluator import Prior, Trial

_WEIGHT, _NOISE = 1.1, 0.003  # Where a fit starts, with a variance of 1.
# How far the logarithms of the weights, the variance and the noise are expected to stray from there.
_SPREADS = (1.2, 0.7, 0.7)
_LEAST_NOISE = 1e-3  # Keeps single precision stable.
_RATE = 0.4
_FIT_ON = 96  # Points. A fit is cubic in them, and length scales settle long before this.


def speeds_of(times: Array) -> Array:
    """Shares of the best's speed. A failure, whose time is infinite, is a little worse than the slowest.

    Speed and not time, so that the model spends itself on the differences between fast configs.
    """
    ran = times[np.isfinite(times)]
    return np.asarray(ran.min() / np.minimum(times, 1.25 * ran.max()))


def spread_of(speeds: Array) -> float:
    return max(float(speeds.std()), 1e-3)


def training_subset(values: Array, count: int) -> Indices:
    """Which `count` of these scores to learn from: the best half, and an even spread of the rest."""
    order = np.argsort(-values, kind="stable")
    if len(order) <= count:
        return order
    rest = np.linspace(count // 2, len(order) - 1, count - count // 2).astype(int)
    return np.concatenate([order[: count // 2], order[rest]])


@dataclass(frozen=True)
class Covariance:
    """How alike two configs' scores are. `logs` are of each axis's weight, the variance and the noise."""

    logs: Array

    @classmethod
    def initial(cls, axes: int) -> "Covariance":
        # With many parameters each must matter less, or no two configs would seem alike.
        weight = _WEIGHT * min(1.0, 8 / max(axes, 1))
        return cls(np.log([*[weight] * axes, 1.0, _NOISE]))

    @property
    def variance(self) -> float:
        return math.exp(self.logs[-2])

    @property
    def noise(self) -> float:
        return max(math.exp(self.logs[-1]), _LEAST_NOISE)

    def between(self, a: Array, b: Array) -> Array:
        return np.asarray(np.exp(distances(a, b, np.exp(self.logs[:-2]) / -2)) * self.variance)

    def fitted(self, points: Array, values: Array, steps: int, extra: Array | None = None) -> "Covariance":
        """Some steps nearer the most probable. `extra` are features with weights of unit variance."""
        chosen = training_subset(values, _FIT_ON)
        points, values = points[chosen], values[chosen]
        count, axes = points.shape
        apart = gaps(points.T[:, :, None], points.T[:, None, :]).reshape(axes, -1).astype(float)
        linear = 0 if extra is None else extra[chosen] @ extra[chosen].T
        centre = self.initial(axes).logs
        spreads = np.repeat(_SPREADS, (axes, 1, 1))
        logs = self.logs.copy()
        for step in range(steps):
            weights, noise = np.exp(logs[:-2]), Covariance(logs).noise
            smooth = np.exp(logs[-2] - weights @ apart / 2).reshape(count, count)
            inverse = np.linalg.inv(smooth + linear + noise * np.eye(count))
            solved = inverse @ values
            slope = (np.outer(solved, solved) - inverse) / 2
            scaled = (slope * smooth).ravel()
            gradient = np.append(weights * (apart @ scaled) / -2, [scaled.sum(), noise * np.trace(slope)])
            gradient -= (logs - centre) / spreads**2
            logs += _RATE * (1 - step / (steps + 2)) * np.clip(gradient, -2, 2)
        return Covariance(logs)


class Posterior:
    """What the scores at some points imply for others, and how much of the doubt pending trials will end."""

    def __init__(
        self, covariance: Covariance, known: Array, values: Array, extra: Array, points: Array, at: Array
    ) -> None:
        """`extra` and `at` are the linear features of `known` and of `points`."""
        self._covariance, self._points, self._at = covariance, points, at.astype(np.float32)
        inner = covariance.between(known, known) + extra @ extra.T + covariance.noise * np.eye(len(known))
        whiten = np.linalg.inv(np.linalg.cholesky(inner))
        cross = covariance.between(known, points)
        if at.shape[1]:
            cross += extra.astype(np.float32) @ self._at.T
        self._factor = whiten.astype(np.float32) @ cross
        self._pending = np.zeros((0, len(points)), np.float32)
        self.mean: Array = (whiten @ values).astype(np.float32) @ self._factor
        self._variance = covariance.variance + (self._at**2).sum(axis=1)
        self._variance -= np.einsum("ij,ij->j", self._factor, self._factor)

    @property
    def deviation(self) -> Array:
        return np.asarray(np.sqrt(np.maximum(self._variance, 1e-6)))

    def expect(self, index: int, surprise: float) -> None:
        """Takes a point as measured, at `surprise` deviations from its predicted score."""
        row = self._covariance.between(self._points[index : index + 1], self._points)[0]
        row += self._at @ self._at[index]
        row -= self._factor[:, index] @ self._factor + self._pending[:, index] @ self._pending
        row /= math.sqrt(max(self._variance[index], 0) + self._covariance.noise)
        self._pending = np.vstack([self._pending, row])
        self._variance -= row**2
        self.mean = self.mean + surprise * row


def log_improvement(mean: Array, deviation: Array, best: float) -> Array:
    """The logarithm of the expected gain over `best`, which stays ordered where the gain underflows."""
    z = ((mean - best) / deviation).astype(float)
    u = np.abs(z)
    # NumPy has no erf. This fit is within 2% of the gain at -|z|, and the gain at |z| is |z| more.
    behind = -(u**2) / 2 - np.log(math.sqrt(2 * math.pi) * (1 + u**2 + 1.2533 * u / (1 + 0.4 * u)))
    ahead = np.log(np.exp(np.maximum(behind, -50)) + u)
    return np.asarray(np.log(deviation) + np.where(z > 0, ahead, behind))


_PRIORS = 10
_TRIALS = 96  # Of each prior.


def time_of(trial: Trial) -> float:
    """Infinite for every kind of failure."""
    time = trial.time_us
    return max(time, 1e-9) if trial.status == "ok" and time is not None and time >= 0 else math.inf


class _Guide:
    """A model of one prior's scores. Scores are relative, so the prior's scale of time does not matter."""

    def __init__(self, trials: Sequence[Trial], pool: CandidatePool) -> None:
        speeds = speeds_of(np.array([time_of(trial) for trial in trials]))
        values = (speeds - speeds.min()) / spread_of(speeds)
        chosen = training_subset(values, _TRIALS)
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

    def __init__(self, priors: Sequence[Prior], pool: CandidatePool) -> None:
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
        pool: CandidatePool,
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
        chosen = training_subset(scores, _LEARN_FROM)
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
