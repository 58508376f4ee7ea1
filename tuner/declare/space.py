"""A space of configs: a union of grids, which is listed only as far as it is iterated."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import torch

from veritune.storage.values import Config, Value, from_numpy, key_of
from veritune.tuner import compilers
from veritune.tuner.declare.errors import DeclarationError

Grid = dict[str, tuple[Value, ...]]  # The values of each parameter. Every combination is a config.
_LOOKED_AT = 200_000


@dataclass(frozen=True)
class Space:
    """The configs in any of `grids` that `legal` admits."""

    grids: tuple[Grid, ...]
    legal: Callable[[Config], bool] | None = None

    @classmethod
    def parse(cls, declared: object, what: str) -> "Space":
        """Checks a dict of value lists, or a list of such dicts. Errors call it `what`."""
        is_union = isinstance(declared, Sequence) and not isinstance(declared, str)
        grids = list(declared) if is_union else [declared]  # type: ignore[call-overload]
        return cls(tuple(_parse_grid(grid, what) for grid in grids or [{}]))  # An empty grid is refused.

    def where(self, legal: Callable[[Config], bool]) -> "Space":
        return replace(self, legal=legal)

    def narrowed(self, keeps: Callable[[Config], bool]) -> "Space":
        """The part whose values `keeps` admits, given one parameter at a time. It may be empty."""
        grids = (
            {n: tuple(v for v in values if keeps({n: v})) for n, values in g.items()} for g in self.grids
        )
        return replace(self, grids=tuple(filter(_size, grids)))

    @property
    def bound(self) -> int:
        """An upper bound on the number of configs: it counts illegal ones, and twice those in two grids."""
        return sum(map(_size, self.grids))

    @property
    def seems_empty(self) -> bool:
        """Whether it has no legal config. Of a vast space only a sample is looked at."""
        some = self if self.bound <= _LOOKED_AT else self.sample(1, random.Random(0), _LOOKED_AT)
        return next(iter(some), None) is None

    @property
    def axes(self) -> dict[str, tuple[Value, ...]]:
        """Every value of every parameter, in the order declared. A config may lack some parameters."""
        names = dict.fromkeys(name for grid in self.grids for name in grid)
        return {name: _distinct(v for grid in self.grids for v in grid.get(name, ())) for name in names}

    @property
    def standalone(self) -> list[Config]:
        """Each legal config that has a grid and a set of parameters to itself, such as a library's call."""
        alike = Counter(map(frozenset, self.grids))
        alone = tuple(grid for grid in self.grids if _size(grid) == 1 and alike[frozenset(grid)] == 1)
        return list(replace(self, grids=alone))

    def __contains__(self, config: Config) -> bool:
        return any(_holds(grid, config) for grid in self.grids) and self._admits(config)

    def __iter__(self) -> Iterator[Config]:
        """Each legal config once, in the order declared."""
        seen: set[str] = set()
        may_overlap = len({frozenset(grid) for grid in self.grids}) < len(self.grids)
        for grid in self.grids:
            for values in itertools.product(*grid.values()):
                config = MappingProxyType(dict(zip(grid, values, strict=True)))
                if not self._admits(config):
                    continue
                if may_overlap:
                    if (key := key_of(config)) in seen:
                        continue
                    seen.add(key)
                yield config

    def sample(self, count: int, rng: random.Random, attempts: int) -> list[Config]:
        """Up to `count` distinct legal configs out of `attempts` draws, without listing the space."""
        # Half the draws weigh grids by size and half do not, so a small grid beside a vast one is sampled.
        bound = self.bound
        weights = list(itertools.accumulate(_size(grid) / bound + 1 / len(self.grids) for grid in self.grids))
        found: dict[str, Config] = {}
        for _ in range(attempts):
            if len(found) >= count:
                break
            grid = rng.choices(self.grids, cum_weights=weights)[0]
            config = MappingProxyType({name: rng.choice(values) for name, values in grid.items()})
            if self._admits(config):
                found.setdefault(key_of(config), config)
        return list(found.values())

    def missing_from(self, config: Config, asked: object) -> list[str]:
        """The parameters that a config lacks, once a kernel has failed to read `asked` from it.

        They are those of the grid that is most like the config. There are none if `asked` is no parameter.
        """

        def likeness(grid: Grid) -> tuple[int, int, int]:
            # A string, such as an algorithm's name, identifies a grid better than a number does.
            strings = sum(isinstance(v, str) and v in grid.get(name, ()) for name, v in config.items())
            return strings, len(grid.keys() & config.keys()), -len(grid)

        grids = [grid for grid in self.grids if asked in grid]
        if asked in config or not grids:
            return []
        return [name for name in max(grids, key=likeness) if name not in config]

    def _admits(self, config: Config) -> bool:
        return self.legal is None or self.legal(config)


def pow2(low: int, high: int) -> list[int]:
    """Lists powers of two for a space: `pow2(64, 256)` is `[64, 128, 256]`.

    Args:
        low: The least value that may be included.
        high: The greatest value that may be included.
    """
    powers = [1 << n for n in range(max(int(high), 0).bit_length()) if 1 << n >= low]
    if not powers:
        raise DeclarationError(f"pow2({low}, {high}) is empty: no power of two lies in that range.")
    return powers


def plain_value(value: object, what: str) -> Value:
    """Checks that a value can be stored as JSON. NumPy's scalars and torch's symbols become Python's."""
    value = from_numpy(value)
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        value = value.node.pytype(value)  # This guards the graph that is being traced.
    if isinstance(value, float) and not math.isfinite(value):
        raise DeclarationError(f"{what} is {value}, which cannot be stored. Use a finite number.")
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise DeclarationError(
        f"{what} is {value!r}, a {type(value).__name__}. Use an int, a float, a bool, a string or None."
    )


def frozen_config(config: object, what: str) -> Config:
    """A read-only copy of a config, with its values checked."""
    if not isinstance(config, Mapping) or not all(isinstance(name, str) for name in config):
        raise DeclarationError(f"{what} must be a dict of names to values, not {config!r}.")
    return MappingProxyType({name: plain_value(v, f'"{name}" in {what}') for name, v in config.items()})


def _parse_grid(grid: object, what: str) -> Grid:
    for kind in type(grid).__mro__:
        if kind.__name__ == "Config" and (compiler := compilers.language_of(kind.__module__)):
            raise DeclarationError(
                f'{what} holds a {compiler.name}.Config. Write value lists, as in {{"BLOCK": [64, 128]}}, '
                "or keep the configs and use vt.autotune."
            )
    if not isinstance(grid, Mapping):
        raise DeclarationError(
            f"{what} must be a dict of value lists, or a list of such dicts: got {grid!r}."
        )
    if not grid:
        raise DeclarationError(f"{what} is empty. Give it at least one parameter with one value.")
    axes = {}
    for name, values in grid.items():
        if not isinstance(name, str):
            raise DeclarationError(f"{what} has the parameter {name!r}. Names must be strings.")
        if isinstance(values, str | bytes | Mapping | set | frozenset) or not hasattr(values, "__iter__"):
            raise DeclarationError(f'"{name}" in {what} must be a list of values, not {values!r}.')
        axes[name] = _distinct(plain_value(value, f'A value of "{name}" in {what}') for value in values)
        if not axes[name]:
            raise DeclarationError(f'"{name}" in {what} has no values, so the space is empty.')
    return axes


def _distinct(values: Iterable[Value]) -> tuple[Value, ...]:
    return tuple(value for _, value in dict.fromkeys(map(_typed, values)))


def _typed(value: Any) -> tuple[type, Any]:
    """Sets 1, 1.0 and True apart, which are equal to Python."""
    return type(value), value


def _size(grid: Grid) -> int:
    return math.prod(map(len, grid.values()))


def _holds(grid: Grid, config: Config) -> bool:
    return grid.keys() == config.keys() and all(
        _typed(config[name]) in map(_typed, values) for name, values in grid.items()
    )
