"""Configs as points, so that a model can tell which are alike. Parameter names mean nothing here."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veritune.storage.values import Config, Value
from veritune.tuner.declare.space import Space

Array = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]

_ABSENT = object()
# A number's coordinate lies near 0 to 1. Any other value, and a parameter's absence, gets a label from here.
_FIRST_LABEL = 2
# Adjacent values differ more than a smooth curve would have it: kernels have cliffs.
_ROUGHNESS = 0.25


def is_numeric(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


class _Axis:
    def __init__(self, values: Sequence[Value]) -> None:
        numbers = np.unique([float(value) for value in values if is_numeric(value)])  # type: ignore[arg-type]
        self._numbers = numbers if len(numbers) > 1 else None
        # Sizes act by their ratios, so they are spaced by their logarithms; other numbers by their order.
        places = np.log(numbers) if (numbers > 0).all() else np.arange(len(numbers), dtype=float)
        self._places = places if self._numbers is None else (places - places[0]) / (np.ptp(places) or 1)
        self._known: dict[tuple[type, object], float] = {}
        self.is_ordered = len(numbers) > 2

    def coordinate(self, value: Any) -> float:
        key = type(value), value
        if key not in self._known:
            if self._numbers is not None and is_numeric(value):
                self._known[key] = float(np.interp(float(value), self._numbers, self._places))
            else:
                self._known[key] = _FIRST_LABEL + len(self._known)
        return self._known[key]


def _split(coordinates: Array) -> tuple[Array, Array]:
    """Places and labels. A labelled value stands beside the middle of the numbers."""
    labelled = coordinates >= _FIRST_LABEL
    return np.where(labelled, 0.5, coordinates), np.where(labelled, coordinates, 0)


def gaps(a: Array, b: Array) -> Array:
    """Squared distances between coordinates, element by element: about 1 across a whole axis."""
    (place_a, label_a), (place_b, label_b) = _split(a), _split(b)
    apart = np.abs(place_a - place_b)
    squared: Array = apart * (apart + _ROUGHNESS) + (label_a != label_b)
    return squared


def distances(a: Array, b: Array, weights: Array) -> Array:
    """Weighted squared distances from each point of `a` to each of `b`."""
    if len(a) == 1:
        return (gaps(a, b) @ weights.astype(np.float32))[None]
    total = np.zeros((len(a), len(b)), np.float32)
    for axis, weight in enumerate(weights):
        # An axis has few values, so it is far cheaper to work out each row once and copy it.
        values, rows = np.unique(a[:, axis], return_inverse=True)
        total += (gaps(values[:, None], np.ascontiguousarray(b[:, axis])) * float(weight))[rows]
    return total


def _is_pow2(value: object) -> bool:
    return isinstance(value, int) and value.bit_count() == 1


def _is_fine_size(values: Sequence[Any]) -> bool:
    """Whether these are sizes in small even steps, such as 16, 32, 48, ... 256."""
    if not all(type(value) is int and value > 0 for value in values):
        return False
    return math.gcd(*values) % 8 == 0 and 2 < sum(map(_is_pow2, values)) < len(values) / 2


class Geometry:
    """Places any config, in the space or not, along the space's parameters."""

    def __init__(self, space: Space) -> None:
        axes = space.axes
        self._axes = {name: _Axis(values) for name, values in axes.items()}
        self._fine = [name for name, values in axes.items() if _is_fine_size(values)]
        self.names = list(axes)

    def points(self, configs: Sequence[Config]) -> Array:
        points = np.empty((len(configs), len(self._axes)), np.float32)
        for column, (name, axis) in enumerate(self._axes.items()):
            points[:, column] = [axis.coordinate(config.get(name, _ABSENT)) for config in configs]
        return points

    def off_centre(self, points: Array) -> Array:
        """How far out in their ranges the values are. Authors put ranges around what they expect to work."""
        ordered = [axis.is_ordered for axis in self._axes.values()]
        spread: Array = ((_split(points[:, ordered])[0] - 0.5) ** 2).sum(axis=1)
        return spread

    def oddness(self, configs: Sequence[Config]) -> Array:
        """How many finely stepped sizes are not powers of two, which hardware and problems both favour."""
        odd = np.zeros(len(configs))
        for name in self._fine:
            odd += [name in config and not _is_pow2(config[name]) for config in configs]
        return odd
