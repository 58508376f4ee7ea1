"""The configs among which the search chooses, and their coordinates for the model.

Only the values of parameters matter here. Their names mean nothing to the search.
"""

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

_MAX_LISTED = 60_000  # This many grid points can be listed in a fraction of a second.
_MAX_WHOLE = 5_000  # The model can score this many configs at every step.
_SAMPLE, _SAMPLE_ATTEMPTS = 2_000, 20_000  # Of a larger space, a sample is kept.
_MAX_WALKED = 5_000_000  # This many grid points are worth walking when random draws find nothing new.
_MUTANTS = 64

_ABSENT = object()
# A number's coordinate is from 0 to 1. Any other value, or a parameter's absence, gets a label from here up.
_FIRST_LABEL = 2
# Kernels have performance cliffs, so adjacent values differ by more than a smooth curve would predict.
_ROUGHNESS = 0.5
# Larger tiles and deeper pipelines pay until a resource runs out, so the best values tend to lie above the
# legal configs' mean, by about this share of each range.
_CENTRE_SHIFT = 0.12


class CandidatePool:
    """All configs of a modest space, or a changing sample of a vast one, each known by its index.

    A config is open, and so can be chosen, once it has been offered and until it is taken. `configs`,
    `points`, `non_pow2` and `off_centre` have a row for each index.
    """

    def __init__(self, space: Space, seed: int) -> None:
        self.space = space
        self.encoder = ConfigEncoder(space)
        self.configs: list[Config] = []
        self.points = self.encoder.points([])
        self.non_pow2: Array = np.zeros(0)
        self.off_centre: Array = np.zeros(0)  # The squared distance from where the best config is expected.
        self._centre: Array | None = None
        self._open = np.zeros(0, bool)
        self._index: dict[str, int] = {}
        self._taken: set[int] = set()
        self._rng = random.Random(seed)
        self._grids = [_with_sorted_numbers(grid) for grid in space.grids]
        listed = list(itertools.islice(space, _MAX_WHOLE + 1)) if space.bound <= _MAX_LISTED else None
        # Whether the pool holds every legal config that can be found.
        self.is_whole = listed is not None and len(listed) <= _MAX_WHOLE
        self.offer((listed or []) if self.is_whole else space.sample(_SAMPLE, self._rng, _SAMPLE_ATTEMPTS))
        # The number of configs in the space, or an upper bound if it is sampled.
        self.size = len(self.configs) if self.is_whole else space.bound

    def index(self, configs: Iterable[Config]) -> list[int]:
        """The indices of any configs, even from outside the space. New ones are added, but not opened."""
        known = len(self.configs)
        indices = []
        for config in configs:
            indices.append(self._index.setdefault(key_of(config), len(self.configs)))
            if indices[-1] == len(self.configs):
                self.configs.append(config)
        if new := self.configs[known:]:
            points = self.encoder.points(new)
            places = self.encoder.ordered_places(points)
            if self._centre is None:  # The first configs are the whole space, or a random sample of it.
                self._centre = places.mean(axis=0) + _CENTRE_SHIFT
            self.points = np.concatenate([self.points, points])
            self.off_centre = np.concatenate([self.off_centre, ((places - self._centre) ** 2).sum(axis=1)])
            self.non_pow2 = np.concatenate([self.non_pow2, self.encoder.count_non_pow2(new)])
            self._open = np.concatenate([self._open, np.zeros(len(new), bool)])
        return indices

    def offer(self, configs: Iterable[Config]) -> list[int]:
        """Opens those of `configs` that are not taken, and returns their indices. All must be legal."""
        indices = [index for index in self.index(configs) if index not in self._taken]
        self._open[indices] = True
        return indices

    def take(self, indices: Sequence[int]) -> None:
        """Closes configs for good, because they have been tried or are about to be."""
        self._taken.update(indices)
        self._open[indices] = False

    def is_open(self, indices: Indices) -> NDArray[np.bool_]:
        return self._open[indices]

    def open(self) -> Indices:
        """The open configs. There are none only if no untried legal config can be found."""
        if not self.is_whole and not self._open.any():
            self._refill()
        return np.flatnonzero(self._open)

    def rest(self) -> Iterator[int]:
        """Every config of the space that has not been taken, in the order declared."""
        walk = iter(self.space)
        while configs := list(itertools.islice(walk, _SAMPLE)):
            yield from self.offer(configs)
        self.is_whole = True

    def keep_best(self, ranked: Indices) -> None:
        """Closes the worst configs of a sample, so that it stays small. They can be offered again."""
        if not self.is_whole:
            self._open[ranked[_SAMPLE:]] = False

    def explore(self, around: Iterable[int]) -> None:
        """Adds to a sample the neighbours of some configs, and a few random ones."""
        if self.is_whole:
            return
        legal = self.space.legal or (lambda config: True)
        near = [config for index in around for config in self._neighbours(self.configs[index])]
        self.offer([*filter(legal, near), *self.space.sample(_MUTANTS, self._rng, 4 * _MUTANTS)])

    def _neighbours(self, config: Config) -> Iterator[Config]:
        """Configs that differ in one parameter, or in two, since constraints often tie a pair together."""
        rng = self._rng
        for grid in self._grids if len(self._grids) <= 4 else rng.sample(self._grids, 4):
            # The config may be from another grid, so keep only the values that this one has. Take them from
            # the grid, since 1 == True.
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
        """Finds untried configs for a sample that has run out, by ever more costly means."""
        if self.offer(self.space.sample(_SAMPLE, self._rng, _SAMPLE_ATTEMPTS)):
            return
        if self.space.bound <= _MAX_WALKED:
            untaken = (config for config in self.space if self._index.get(key_of(config)) not in self._taken)
            self.is_whole = len(self.offer(itertools.islice(untaken, _SAMPLE))) < _SAMPLE
            return
        self.explore(self._rng.sample(sorted(self._taken), min(len(self._taken), 64)))
        if not self._open.any():
            self.is_whole = not self.offer(self.space.sample(_SAMPLE, self._rng, 10 * _SAMPLE_ATTEMPTS))


def _with_sorted_numbers(grid: Grid) -> Grid:
    return {name: tuple(sorted(v)) if all(map(is_numeric, v)) else v for name, v in grid.items()}  # type: ignore[type-var]


def _moves(values: Sequence[Value], current: Value) -> Sequence[Value]:
    """The values to which a parameter may move: any on a short axis, and 1, 2, 4... steps on a long one."""
    if len(values) <= 16 or current not in values:
        return values[:: max(len(values) // 16, 1)]
    at = values.index(current)
    steps = (sign << n for n in range(len(values).bit_length()) for sign in (1, -1))
    return [values[at + step] for step in steps if 0 <= at + step < len(values)]


class ConfigEncoder:
    """Turns configs, even from outside the space, into points with a coordinate for each parameter."""

    def __init__(self, space: Space) -> None:
        axes = space.axes
        self._axes = {name: _AxisEncoder(values) for name, values in axes.items()}
        self._finely_stepped = [name for name, values in axes.items() if _is_finely_stepped(values)]
        self.names = list(axes)

    def points(self, configs: Sequence[Config]) -> Array:
        points = np.empty((len(configs), len(self._axes)), np.float32)
        for column, (name, axis) in enumerate(self._axes.items()):
            points[:, column] = [axis.coordinate(config.get(name, _ABSENT)) for config in configs]
        return points

    def ordered_places(self, points: Array) -> Array:
        """Where each point lies, from 0 to 1, in the range of each parameter with three numbers or more."""
        ordered = [axis.is_ordered for axis in self._axes.values()]
        return _places_and_labels(points[:, ordered])[0]

    def count_non_pow2(self, configs: Sequence[Config]) -> Array:
        """How many of each config's finely stepped sizes are not powers of two, which tend to be faster."""
        counts = np.zeros(len(configs))
        for name in self._finely_stepped:
            counts += [name in config and not _is_pow2(config[name]) for config in configs]
        return counts


class _AxisEncoder:
    """Gives the values of one parameter their coordinates."""

    def __init__(self, values: Sequence[Value]) -> None:
        numbers = np.unique([float(value) for value in values if is_numeric(value)])  # type: ignore[arg-type]
        self._numbers = numbers if len(numbers) > 1 else None
        # What matters between sizes is their ratio, so positive numbers get a log scale. Others go by rank.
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


def axis_distances(a: Array, b: Array) -> Array:
    """Squared distances between coordinates, element by element. An axis's ends are about 1 apart."""
    (place_a, label_a), (place_b, label_b) = _places_and_labels(a), _places_and_labels(b)
    apart = np.abs(place_a - place_b)
    squared: Array = apart * (apart + _ROUGHNESS) + (label_a != label_b)
    return squared


def _places_and_labels(coordinates: Array) -> tuple[Array, Array]:
    """Splits coordinates into numbers and labels. A label is placed at 0.5, and a number gets label 0."""
    labelled = coordinates >= _FIRST_LABEL
    return np.where(labelled, 0.5, coordinates), np.where(labelled, coordinates, 0)


def is_numeric(value: object) -> bool:
    """Whether a value is a number that can be placed on a scale."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def _is_finely_stepped(values: Sequence[Any]) -> bool:
    """Whether these are sizes in small even steps, such as 16, 32, 48, ... 256."""
    if not all(type(value) is int and value > 0 for value in values):
        return False
    return math.gcd(*values) % 8 == 0 and 2 < sum(map(_is_pow2, values)) < len(values) / 2


def _is_pow2(value: object) -> bool:
    return isinstance(value, int) and value.bit_count() == 1
