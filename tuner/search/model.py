"""The surrogate model: predicts what each untried config would gain, and what it would cost to compile.

A config's score is a power of its speed, shifted and scaled. The model takes it to be a weighted sum of the
priors' predictions, plus a Gaussian process with a length scale for each parameter.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from veritune.storage.values import Config
from veritune.tuner.search.candidates import Array, CandidatePool, Indices, axis_distances
from veritune.tuner.search.evaluator import Prior, Trial

_MAX_TRIALS = 256  # A forecast learns from at most this many trials, which bounds the cost of a long search.
_FIT_STEPS = 4  # Each forecast takes this many gradient steps from the last one's covariance.
# A config in flight is assumed to score this many deviations below its prediction. This spreads a batch out.
_PESSIMISM = 0.25
_SHARPNESS = 1.6  # Scores are speeds to this power, so that the differences among slow configs count less.

_MAX_PRIORS, _MAX_PRIOR_TRIALS = 10, 96
# Before any trial, the priors' total weight has this mean, as a share of the best score, and this deviation.
_PRIOR_WEIGHT, _PRIOR_DEVIATION = 0.5, 1.5
# From this many trials on, some prior's predictions must have this correlation with the measured speeds.
_TRIALS_TO_JUDGE, _MIN_CORRELATION = 24, 0.5

_INITIAL_WEIGHT, _INITIAL_NOISE = 0.9, 0.002  # A fit starts from these, and from a variance of 1.
# How far the logarithms of the weights, the variance and the noise are expected to move from their start.
_LOG_DEVIATIONS = (1.2, 0.7, 0.7)
_ADDITIVE_VARIANCE = 1.5  # The variance of the part of a score that parameters add one by one.
_ADDITIVE_WEIGHT = 0.4  # Each axis's weight in that part. It is small, so a trend carries to untried values.
_MIN_NOISE = 1e-3  # Less noise would be unstable in float32.
_LEARNING_RATE = 0.4
_MAX_FIT_POINTS = 96  # A fit's cost is cubic in its points, and length scales converge with fewer than this.


def time_of(trial: Trial) -> float:
    """A trial's time in microseconds, which is infinite for every kind of failure."""
    time = trial.time_us
    return max(time, 1e-9) if trial.status == "ok" and time is not None and time >= 0 else math.inf


class Forecast:
    """The model's predictions, given the trials so far, of which at least one must have run.

    Its arrays follow `indices`: the pool's configs that were open or in flight when it was made.
    """

    def __init__(
        self,
        pool: CandidatePool,
        priors: "PriorModels",
        ended: Mapping[int, Trial],
        pending: Collection[int],
        covariance: "Covariance",
    ) -> None:
        self.indices: Indices = np.concatenate([pool.open(), np.array(list(pending), np.intp)])
        speeds = _speeds(list(ended.values()))
        floor, unit = _score_scale(speeds, has_priors=len(priors) > 0)
        scores = (speeds - floor) / unit
        self._log_unit = math.log(unit / _SHARPNESS)  # Near the best, a unit of score is this much speed.
        self._best = float(scores.max())

        # The priors give a mean, and features whose weights the posterior learns from this workload.
        predicted, count = priors.predicted(), max(len(priors), 1)
        prior_mean = predicted.sum(axis=1) * (_PRIOR_WEIGHT * self._best / count)
        features = predicted * (_PRIOR_DEVIATION / math.sqrt(count))
        chosen = _training_subset(scores, _MAX_TRIALS)
        known = np.array(list(ended))[chosen]
        residuals = scores[chosen] - prior_mean[known]
        points = pool.points[self.indices]
        self.covariance = covariance.fitted(pool.points[known], residuals, _FIT_STEPS, features[known])
        self._posterior = _Posterior(
            self.covariance, pool.points[known], residuals, features[known], points, features[self.indices]
        )
        self._prior_mean = prior_mean[self.indices]
        self._without_pending = self._prior_mean + self._posterior.mean, self._posterior.deviation

        seconds = np.array([trial.compile_s or 0 for trial in ended.values()])
        self.log_cost = _log_compile_times(pool.points[list(ended)], seconds, points)
        self._best_with_pending = self._best
        self.add_pending(np.arange(len(self.indices) - len(pending), len(self.indices)))

    def add_pending(self, places: Indices) -> None:
        """Accounts for the configs at these places in `indices` being in flight."""
        if len(places):
            assumed = self._prior_mean[places] + self._posterior.assume(places, -_PESSIMISM)
            self._best_with_pending = max(self._best_with_pending, float(assumed.max()))

    def log_gain(self, margin: float = 0.0) -> Array:
        """The log of the expected gain, as a share of the best speed. A `margin` favours long shots."""
        mean, deviation = self._prior_mean + self._posterior.mean, self._posterior.deviation
        return _log_expected_improvement(mean, deviation, self._best_with_pending + margin) + self._log_unit

    def log_gain_alone(self, deviation_factor: float = 1.0) -> Array:
        """Like `log_gain`, as if nothing were in flight, and with the model's deviations scaled."""
        mean, deviation = self._without_pending
        return _log_expected_improvement(mean, deviation * deviation_factor, self._best) + self._log_unit


def _speeds(trials: Sequence[Trial]) -> Array:
    """Each trial's speed as a share of the best one's, sharpened. A failure is a little slower than any."""
    times = np.array([time_of(trial) for trial in trials])
    ran = times[np.isfinite(times)]
    return np.asarray((ran.min() / np.minimum(times, 1.25 * ran.max())) ** _SHARPNESS)


def _score_scale(speeds: Array, *, has_priors: bool) -> tuple[float, float]:
    """The speed that scores zero, and the speed in one unit of score.

    The model predicts zero where it knows nothing. Most of any space is slow, so zero is the slowest speed.
    """
    if not has_priors:
        return float(speeds.min()), max(float(speeds.std()), 1e-3)
    # Led by priors, a search may have seen only fast configs, whose spread says nothing about the space's.
    floor = min(float(speeds.min()), 0.5**_SHARPNESS)
    return floor, (1 - floor) / 3


def _training_subset(scores: Array, count: int) -> Indices:
    """Which `count` scores to learn from, best first: half are the best, half spread evenly over the rest."""
    order = np.argsort(-scores, kind="stable")
    if len(order) <= count:
        return order
    rest = np.linspace(count // 2, len(order) - 1, count - count // 2).astype(int)
    return np.concatenate([order[: count // 2], order[rest]])


def _log_expected_improvement(mean: Array, deviation: Array, best: float) -> Array:
    """The log of the expected gain over `best`. Unlike the gain itself, it does not underflow to ties."""
    z = ((mean - best) / deviation).astype(float)
    u = np.abs(z)
    # NumPy has no erf. This fit is within 2% of the gain at -|z|, and the gain at |z| is |z| more.
    behind = -(u**2) / 2 - np.log(math.sqrt(2 * math.pi) * (1 + u**2 + 1.2533 * u / (1 + 0.4 * u)))
    ahead = np.log(np.exp(np.maximum(behind, -50)) + u)
    return np.asarray(np.log(deviation) + np.where(z > 0, ahead, behind))


def _log_compile_times(known: Array, seconds: Array, points: Array) -> Array:
    """Predicts log compile times at `points`, relative to a typical config's, by ridge regression."""
    timed = seconds > 0.05  # Anything quicker came from a cache, or was never compiled.
    if timed.sum() < 8:
        return np.zeros(len(points))
    known, logs = np.minimum(known[timed], 1), np.log(seconds[timed])
    centre = known.mean(axis=0)
    centred = known - centre
    slopes = np.linalg.solve(centred.T @ centred + np.eye(len(centre)), centred.T @ (logs - logs.mean()))
    return np.asarray((np.minimum(points, 1) - centre) @ slopes)


class PriorModels:
    """What trials on other shapes, devices or compilers predict for the configs of a pool."""

    def __init__(self, priors: Sequence[Prior], pool: CandidatePool) -> None:
        self._pool = pool
        self._models: list[_PriorModel] = []
        self.strength = 0.0  # The number of priors, where one with few trials counts as a fraction.
        grids = {frozenset(grid) for grid in pool.space.grids}
        for prior in priors:
            # The space may have gained or lost parameters since. A config that implies both is left out, as
            # it is from another kernel or strategy.
            trials = [
                trial
                for trial in prior.trials
                if any(trial.config.keys() <= names or trial.config.keys() >= names for names in grids)
            ]
            if any(math.isfinite(time_of(trial)) for trial in trials):
                self._models.append(_PriorModel(trials, pool))
                self.strength += min(len(trials) / _MAX_PRIOR_TRIALS, 1)
            if len(self._models) == _MAX_PRIORS:
                break
        self._predicted: Array = np.zeros((0, len(self._models)), np.float32)

    def __len__(self) -> int:
        return len(self._models)

    def winners(self) -> list[Config]:
        """Each prior's best config that is legal here, the nearest prior's first."""
        legal = ([c for c in model.fastest if c in self._pool.space] for model in self._models)
        return [configs[0] for configs in legal if configs]

    def mislead(self, ended: Mapping[int, Trial]) -> bool:
        """Whether these trials, of which at least one ran, show that no prior predicts this workload."""
        if not self._models or len(ended) < _TRIALS_TO_JUDGE:
            return False
        speeds, predicted = _speeds(list(ended.values())), self.predicted()[list(ended)]
        covariances = (speeds - speeds.mean()) @ (predicted - predicted.mean(axis=0)) / len(ended)
        return bool((covariances <= _MIN_CORRELATION * speeds.std() * predicted.std(axis=0)).all())

    def covariance(self) -> "Covariance":
        """The covariance to start from. A parameter that mattered in the priors is likely to matter here."""
        covariance = Covariance.initial(len(self._pool.encoder.names), is_additive=True)
        if not self._models:
            return covariance
        logs = covariance.logs.copy()
        logs[:-2] = np.mean([model.covariance.logs[:-2] for model in self._models], axis=0)
        return replace(covariance, logs=logs, expected_logs=logs)

    def predicted(self) -> Array:
        """Predicted scores, with a row for each config of the pool and a column for each prior."""
        if len(new := self._pool.points[len(self._predicted) :]):
            columns = np.zeros((len(new), len(self._models)), np.float32)
            for column, model in enumerate(self._models):
                columns[:, column] = model.predict(new)
            self._predicted = np.concatenate([self._predicted, columns])
        return self._predicted


class _PriorModel:
    """A Gaussian process fitted to one prior. Scores are relative, so its scale of time does not matter."""

    def __init__(self, trials: Sequence[Trial], pool: CandidatePool) -> None:
        speeds = _speeds(trials)
        scores = (speeds - speeds.min()) / _score_scale(speeds, has_priors=False)[1]
        chosen = _training_subset(scores, _MAX_PRIOR_TRIALS)
        self.fastest = [trials[i].config for i in chosen[:8] if math.isfinite(time_of(trials[i]))]
        scores = scores[chosen]
        self._points = pool.encoder.points([trials[i].config for i in chosen])
        self.covariance = Covariance.initial(self._points.shape[1]).fitted(self._points, scores, 12)
        inner = self.covariance.between(self._points, self._points)
        self._weights = np.linalg.solve(inner + self.covariance.noise * np.eye(len(scores)), scores)
        self._weights /= max(scores.max(), 1e-9)

    def predict(self, points: Array) -> Array:
        """About 1 at the prior's best config, and 0 at its worst and wherever it has no trials."""
        return self._weights.astype(np.float32) @ self.covariance.between(self._points, points)


@dataclass(frozen=True)
class Covariance:
    """The covariance function of a Gaussian process, which says how alike two configs' scores are.

    It is the sum of two parts. In the joint part, configs are alike only if all their values are, which fits
    parameters that interact. It is rational quadratic, which allows for both cliffs and long slopes. In the
    additive part each value counts alone, so what a trial shows about a value carries over to configs that
    have nothing else in common with it.
    """

    logs: Array  # the logarithms of each axis's weight, then of the variance and of the noise
    expected_logs: Array  # what those are expected to be before any trial
    additive_variance: float = 0.0

    @classmethod
    def initial(cls, axes: int, *, is_additive: bool = False) -> "Covariance":
        # With many parameters each must matter less, or no two configs would seem alike.
        weight = _INITIAL_WEIGHT * min(1.0, 8 / max(axes, 1))
        logs = np.log([*[weight] * axes, 1.0, _INITIAL_NOISE])
        return cls(logs, logs, _ADDITIVE_VARIANCE * is_additive)

    @property
    def variance(self) -> float:
        return math.exp(self.logs[-2])

    @property
    def noise(self) -> float:
        return max(math.exp(self.logs[-1]), _MIN_NOISE)

    def between(self, a: Array, b: Array) -> Array:
        """The covariance of each point of `a` with each point of `b`."""
        # An axis has few distinct values, so compute a row of distances for each, and sum those of a point.
        distinct = [(axis, value) for axis, column in enumerate(a.T.tolist()) for value in set(column)]
        axes = np.array([axis for axis, _ in distinct], np.intp)
        values = np.array([value for _, value in distinct], np.float32)
        apart = axis_distances(values[:, None], b.T[axes])
        has_value = (a[:, axes] == values).astype(np.float32)
        weights = np.exp(self.logs[axes]).astype(np.float32)
        joint = self.variance / (1 + (has_value * weights / 2) @ apart)
        additive = has_value @ np.exp(-_ADDITIVE_WEIGHT * apart)
        return np.asarray(joint + additive * (self.additive_variance / a.shape[1]))

    def fitted(self, points: Array, scores: Array, steps: int, features: Array | None = None) -> "Covariance":
        """Takes gradient steps towards the covariance that is most probable, given the scores at `points`.

        `features` add a linear term to the scores, with weights of unit variance.
        """
        chosen = _training_subset(scores, _MAX_FIT_POINTS)
        points, scores = points[chosen], scores[chosen]
        count, axes = points.shape
        apart = axis_distances(points.T[:, :, None], points.T[:, None, :]).reshape(axes, -1).astype(float)
        fixed = self.additive_variance * np.exp(-_ADDITIVE_WEIGHT * apart).mean(axis=0).reshape(count, count)
        if features is not None:
            fixed += features[chosen] @ features[chosen].T
        deviations = np.repeat(_LOG_DEVIATIONS, (axes, 1, 1))
        logs = self.logs.copy()
        for step in range(steps):
            weights, noise = np.exp(logs[:-2]), replace(self, logs=logs).noise
            alike = 1 / (1 + weights @ apart / 2)
            smooth = math.exp(logs[-2]) * alike.reshape(count, count)
            inverse = np.linalg.inv(smooth + fixed + noise * np.eye(count))
            solved = inverse @ scores
            slope = (np.outer(solved, solved) - inverse) / 2
            scaled = (slope * smooth).ravel()
            by_weight = weights * (apart @ (scaled * alike)) / -2
            gradient = np.append(by_weight, [scaled.sum(), noise * np.trace(slope)])
            gradient -= (logs - self.expected_logs) / deviations**2
            logs += _LEARNING_RATE * (1 - step / (steps + 2)) * np.clip(gradient, -2, 2)
        return replace(self, logs=logs)


class _Posterior:
    """The mean and deviation of the scores at `points`, given the `scores` at the `known` points."""

    def __init__(
        self,
        covariance: Covariance,
        known: Array,
        scores: Array,
        known_features: Array,
        points: Array,
        features: Array,
    ) -> None:
        self._covariance, self._points, self._features = covariance, points, features.astype(np.float32)
        inner = covariance.between(known, known) + known_features @ known_features.T
        whiten = np.linalg.inv(np.linalg.cholesky(inner + covariance.noise * np.eye(len(known))))
        cross = covariance.between(known, points)
        if features.shape[1]:
            cross += known_features.astype(np.float32) @ self._features.T
        self._factor = whiten.astype(np.float32) @ cross
        self._assumed = np.zeros((0, len(points)), np.float32)  # further rows of the factor, from `assume`
        self.mean: Array = (whiten @ scores).astype(np.float32) @ self._factor
        self._variance = covariance.variance + covariance.additive_variance + (self._features**2).sum(axis=1)
        self._variance -= np.einsum("ij,ij->j", self._factor, self._factor)

    @property
    def deviation(self) -> Array:
        return np.asarray(np.sqrt(np.maximum(self._variance, 1e-6)))

    def assume(self, indices: Indices, deviations: float) -> Array:
        """Updates the posterior as if these points were measured in turn, `deviations` from their means.

        Returns each point's mean just after its turn.
        """
        rows = self._covariance.between(self._points[indices], self._points)
        rows += self._features[indices] @ self._features.T
        rows -= self._factor[:, indices].T @ self._factor + self._assumed[:, indices].T @ self._assumed
        means = np.empty(len(indices), np.float32)
        for turn, (index, row) in enumerate(zip(indices, rows, strict=True)):
            row -= rows[:turn, index] @ rows[:turn]
            row /= math.sqrt(max(self._variance[index], 0) + self._covariance.noise)
            self._variance -= row**2
            self.mean = self.mean + deviations * row
            means[turn] = self.mean[index]
        self._assumed = np.vstack([self._assumed, rows])
        return means
