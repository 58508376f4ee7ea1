"""A Gaussian process over points, with a length scale for each parameter."""

import math
from dataclasses import dataclass

import numpy as np

from veritune.tuner.search.geometry import Array, Indices, distances, gaps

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


def telling(values: Array, count: int) -> Indices:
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
        chosen = telling(values, _FIT_ON)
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
