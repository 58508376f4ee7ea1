"""Which parameters mattered: the share of the spread of a search's times that each explains.

A stepwise regression on the logarithm of the time. Optuna's fANOVA needs scikit-learn; its PED-ANOVA looks
at the best tenth alone, which is three trials of a short search, and names a leader even in pure noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veritune.storage.values import Config

FEWEST_TRIALS = 8
_MOST_TRIALS, _MOST_PARAMETERS, _MOST_LEVELS = 2000, 40, 12
_Array = NDArray[np.float64]


@dataclass(frozen=True)
class Effect:
    """`best` is the parameter's value in the fastest trial that has it."""

    name: str
    share: float
    best: Any


def effects(timed: Sequence[tuple[Config, float]]) -> list[Effect]:
    """Of each parameter that varied, the largest first. One that explains no more than chance has 0."""
    ranked = sorted((trial for trial in timed if trial[1] > 0), key=lambda trial: trial[1])
    if len(ranked) < FEWEST_TRIALS:
        return []
    best = {name: value for config, _ in reversed(ranked) for name, value in config.items()}
    configs, times = zip(*ranked[:: math.ceil(len(ranked) / _MOST_TRIALS)], strict=True)
    varied = [(name, found) for name in sorted(best) if (found := _columns(name, configs)).any()]
    shares = _shares(np.log(times), dict(varied[:_MOST_PARAMETERS]))
    return [Effect(name, shares[name], best[name]) for name in sorted(shares, key=lambda name: -shares[name])]


def _columns(name: str, configs: Sequence[Config]) -> _Array:
    """A column for each value, or for each run of neighbouring numbers where trials are few.

    Centred on the configs that have the parameter, so that it gets no credit for the algorithm it belongs to.
    """
    rows = [row for row, config in enumerate(configs) if name in config]
    values = [configs[row][name] for row in rows]
    is_number = all(isinstance(value, int | float) for value in values)
    keys = values if is_number else list(map(repr, values))
    rank = {key: index for index, key in enumerate(sorted(set(keys)))}
    levels = min(len(rank), max(2, min(_MOST_LEVELS, len(rows) // 3)) if is_number else 4 * _MOST_LEVELS)
    columns = np.zeros((len(configs), levels))
    if rows:
        columns[rows, [rank[key] * levels // len(rank) for key in keys]] = 1
        columns[rows] -= columns[rows].mean(axis=0)
    return columns


def _shares(times: _Array, columns: dict[str, _Array]) -> dict[str, float]:
    """Takes the most telling parameter in turn, and credits it with the variance that goes with it."""
    shares, left, freedom = dict.fromkeys(columns, 0.0), times - times.mean(), len(times) - 1
    total = float(left @ left) / freedom
    while columns and (squares := float(left @ left)) > 1e-12:
        bases = {name: _basis(each) for name, each in columns.items()}
        scores = {name: _surprise(left, basis, freedom) for name, basis in bases.items()}
        name = max(scores, key=scores.__getitem__)
        if scores[name] < 2.5:  # Noise gets this far about once in 160 tries.
            break
        basis, before = bases[name], squares / freedom
        left, freedom = left - basis @ (basis.T @ left), freedom - basis.shape[1]
        shares[name] = (before - float(left @ left) / freedom) / total
        columns = {other: each - basis @ (basis.T @ each) for other, each in columns.items() if other != name}
    return shares


def _basis(columns: _Array) -> _Array:
    vectors, lengths, _ = np.linalg.svd(columns, full_matrices=False)
    return np.asarray(vectors[:, lengths > 1e-6])


def _surprise(left: _Array, basis: _Array, freedom: int) -> float:
    """The fit's F statistic as a normal deviate, by Paulson's approximation."""
    used = int(basis.shape[1])
    if not used or freedom - used < 3:
        return 0.0
    explained = float(np.square(basis.T @ left).sum())
    rest = max(float(left @ left) - explained, 1e-15)
    root = math.cbrt(explained / used / (rest / (freedom - used)))
    a, b = 2 / (9 * used), 2 / (9 * (freedom - used))
    return ((1 - b) * root - (1 - a)) / math.sqrt(a + b * root**2)
