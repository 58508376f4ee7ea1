"""The configs that the search chooses among: all of a modest space, or a changing sample of a vast one."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from veritune.storage.values import Config, Value, key_of
from veritune.tuner.declare.space import Grid, Space
from veritune.tuner.search.geometry import Array, Geometry, Indices, is_numeric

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


class Pool:
    """Configs by index. One is open if it is legal, in the space, and not yet taken."""

    def __init__(self, space: Space, seed: int) -> None:
        self.space = space
        self.geometry = Geometry(space)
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
