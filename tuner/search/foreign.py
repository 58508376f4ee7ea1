"""Lets any Optuna sampler search a constrained space, where on its own it would repeat itself and stray."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from veritune.storage.values import Config, Value
from veritune.tuner.search.geometry import gaps, is_numeric
from veritune.tuner.search.pool import Pool
from veritune.tuner.search.sampler import ConfigSampler
from veritune.tuner.search.study import Params, quiet


def _closest(values: Sequence[Value], wish: Any) -> Value:
    if is_numeric(wish) and all(map(is_numeric, values)):
        return min(values, key=lambda value: abs(value - wish))
    return next((value for value in values if (type(value), value) == (type(wish), wish)), values[0])


class Constrained(ConfigSampler):
    """Asks another sampler for a config, and takes the nearest one that is legal and untried."""

    def __init__(self, pool: Pool, params: Params, seed: int, inner: optuna.samplers.BaseSampler) -> None:
        super().__init__(pool, params, seed)
        # Brute force is random order with no repeats, and it raises when a trial is not the one it asked for.
        is_brute = isinstance(inner, optuna.samplers.BruteForceSampler)
        self._inner = optuna.samplers.RandomSampler(seed % 2**32) if is_brute else inner

    def choose(self, study: optuna.Study) -> int:
        pool = self.pool
        wish = self._wish(study, study.get_trials(deepcopy=False)[-1])
        if not pool.is_whole:
            snapped = (
                MappingProxyType({name: _closest(values, wish[name]) for name, values in grid.items()})
                for grid in pool.space.grids
            )
            if not pool.offer(config for config in snapped if config in pool.space):
                pool.explore(pool.index([wish]))
        choices = self._rng.permutation(pool.open())  # Shuffled, so that ties fall at random.
        points = pool.points[choices]
        # A grid is not held to the parameters that it lacks.
        has = points != pool.geometry.points([{}])
        ranked = choices[np.argsort((gaps(points, pool.geometry.points([wish])) * has).sum(1), kind="stable")]
        pool.thin(ranked)
        return int(ranked[0])

    def _wish(self, study: optuna.Study, trial: FrozenTrial) -> Config:
        with quiet():
            space = self._inner.infer_relative_search_space(study, trial)
            wish = dict(self._inner.sample_relative(study, trial, space))
            for name in self.pool.geometry.names:
                distribution = self.params.distributions[name]
                if distribution.single():
                    wish[name] = self.params.only(name)
                elif name not in wish:
                    wish[name] = self._inner.sample_independent(study, trial, name, distribution)
        return {name: self.params.value(name, wish[name]) for name in self.pool.geometry.names}

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        with quiet():
            self._inner.before_trial(study, trial)

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        with quiet():
            try:
                self._inner.after_trial(study, trial, state, values)
            except RuntimeError as error:
                # Grid samplers end a study this way when they run out, which ask and tell does not allow.
                if "Study.stop" not in str(error):
                    raise
