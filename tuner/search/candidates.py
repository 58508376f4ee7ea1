"""Configs as points, so that a model can tell which are alike. Parameter names mean nothing here."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veritune.storage.values import Config, Value, key_of
from veritune.tuner.declare.space import Grid, Space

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


class ConfigEncoder:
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


_LISTED = 60_000  # Grid points that can be walked in a fraction of a second.
_WHOLE = 5_000  # Legal configs that the model can score at every step.
_SAMPLE = 2_000
_ATTEMPTS = 20_000
_WALKABLE = 5_000_000  # Grid points worth walking once random draws find nothing new.
_MUTANTS = 64


def _ordered(grid: Grid) -> Grid:
    return {name: tuple(sorted(v)) if all(map(is_numeric, v)) else v for name, v in grid.items()}  # type: ignore[type-var]


def _moves(values: Sequence[Value], current: Value) -> Sequence[Value]:
    """Where one parameter may go next: anywhere on a short axis, and by doubling steps on a long one."""
    if len(values) <= 16 or current not in values:
        return values[:: max(len(values) // 16, 1)]
    at = values.index(current)
    steps = (sign << n for n in range(len(values).bit_length()) for sign in (1, -1))
    return [values[at + step] for step in steps if 0 <= at + step < len(values)]


class CandidatePool:
    """Configs by index. One is open if it is legal, in the space, and not yet taken."""

    def __init__(self, space: Space, seed: int) -> None:
        self.space = space
        self.geometry = ConfigEncoder(space)
        self.configs: list[Config] = []
        self.points = self.geometry.points([])
        self.oddness: Array = np.zeros(0)
        self._open = np.zeros(0, bool)
        self._index: dict[str, int] = {}
        self._taken: set[int] = set()
        self._rng = random.Random(seed)
        self._grids = [_ordered(grid) for grid in space.grids]
        listed = list(itertools.islice(space, _WHOLE + 1)) if space.bound <= _LISTED else None
        # Whether every config that can be found is here.
        self.is_whole = listed is not None and len(listed) <= _WHOLE
        self.offer((listed or []) if self.is_whole else space.sample(_SAMPLE, self._rng, _ATTEMPTS))
        self.size = len(self.configs) if self.is_whole else space.bound  # At most.

    def index(self, configs: Iterable[Config]) -> list[int]:
        """The indices of any configs. Those that are new here are not opened."""
        known = len(self.configs)
        indices = []
        for config in configs:
            indices.append(self._index.setdefault(key_of(config), len(self.configs)))
            if indices[-1] == len(self.configs):
                self.configs.append(config)
        if new := self.configs[known:]:
            self.points = np.concatenate([self.points, self.geometry.points(new)])
            self.oddness = np.concatenate([self.oddness, self.geometry.oddness(new)])
            self._open = np.concatenate([self._open, np.zeros(len(new), bool)])
        return indices

    def offer(self, configs: Iterable[Config]) -> list[int]:
        """Opens legal configs of the space, and returns the indices of those not yet taken."""
        indices = [index for index in self.index(configs) if index not in self._taken]
        self._open[indices] = True
        return indices

    def take(self, indices: Sequence[int]) -> None:
        self._taken.update(indices)
        self._open[indices] = False

    def is_open(self, indices: Indices) -> NDArray[np.bool_]:
        return self._open[indices]

    def open(self) -> Indices:
        """The open configs. There are none only if no legal config is left to be found."""
        if not self.is_whole and not self._open.any():
            self._refill()
        return np.flatnonzero(self._open)

    def rest(self) -> Iterator[int]:
        """Every config of the space that has not been taken, in the order declared."""
        walk = iter(self.space)
        while configs := list(itertools.islice(walk, _SAMPLE)):
            yield from self.offer(configs)
        self.is_whole = True

    def thin(self, ranked: Indices) -> None:
        """Closes the worst of a sample, which would otherwise grow without end. They can be offered again."""
        if not self.is_whole:
            self._open[ranked[_SAMPLE:]] = False

    def explore(self, around: Iterable[int]) -> None:
        """Opens the neighbours of some configs, and a few more at random."""
        if self.is_whole:
            return
        legal = self.space.legal or (lambda config: True)
        near = [config for index in around for config in self._neighbours(self.configs[index])]
        self.offer([*filter(legal, near), *self.space.sample(_MUTANTS, self._rng, 4 * _MUTANTS)])

    def _neighbours(self, config: Config) -> Iterator[Config]:
        """Changes to one parameter, and to two at once, since constraints often tie them together."""
        rng = self._rng
        for grid in self._grids if len(self._grids) <= 4 else rng.sample(self._grids, 4):
            # The grid's own value, since 1 == True. A config from another grid keeps what fits this one.
            base = {
                name: values[values.index(config[name])]
                if config.get(name, ...) in values
                else rng.choice(values)
                for name, values in grid.items()
            }
            moves = [(name, value) for name in grid for value in _moves(grid[name], base[name])]
            for name, value in moves:
                yield MappingProxyType(base | {name: value})
            for _ in range(_MUTANTS):
                yield MappingProxyType(base | dict(rng.choices(moves, k=2)))

    def _refill(self) -> None:
        if self.offer(self.space.sample(_SAMPLE, self._rng, _ATTEMPTS)):
            return
        if self.space.bound <= _WALKABLE:
            untaken = (config for config in self.space if self._index.get(key_of(config)) not in self._taken)
            self.is_whole = len(self.offer(itertools.islice(untaken, _SAMPLE))) < _SAMPLE
            return
        self.explore(self._rng.sample(sorted(self._taken), min(len(self._taken), 64)))
        if not self._open.any():
            self.is_whole = not self.offer(self.space.sample(_SAMPLE, self._rng, 10 * _ATTEMPTS))
