"""Our Optuna sampler for a finite, constrained space: a model picks whole configs, never one twice."""

import abc
import contextlib
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from veritune.storage.values import Config, Value, canonical
from veritune.tuner.search.candidates import Array, CandidatePool, gaps, is_numeric
from veritune.tuner.search.evaluator import Prior, Trial
from veritune.tuner.search.model import Covariance, Forecast, Transfer, time_of


def _distribution(values: Sequence[Any]) -> BaseDistribution:
    """Ints keep their order and their scale, which plots and other samplers make use of."""
    if set(map(type, values)) == {int} and max(map(abs, values)) < 2**53:  # Optuna holds ints as floats.
        ordered = sorted(values)
        steps = {high - low for low, high in itertools.pairwise(ordered)}
        if len(steps) == 1:
            return IntDistribution(ordered[0], ordered[-1], step=steps.pop())
        return IntDistribution(ordered[0], ordered[-1], log=ordered[0] > 0)
    return CategoricalDistribution(values)


class Params:
    """Spells configs as a study's params, with one distribution for each parameter."""

    def __init__(self, axes: dict[str, tuple[Value, ...]], others: Sequence[Config]) -> None:
        """`others` are configs that may lie outside `axes`."""
        typed = {name: dict.fromkeys((type(v), v) for v in values) for name, values in axes.items()}
        for config in others:
            for name, value in config.items():
                typed.setdefault(name, {})[type(value), value] = None
        self._choices = choices = {name: [value for _, value in pairs] for name, pairs in typed.items()}
        # Optuna takes 1, 1.0 and True for one choice, so a parameter that has two of them is held as JSON.
        self._as_json = {name for name, values in choices.items() if len(set(values)) < len(values)}
        self._values = {name: {self._spell(name, v): v for v in choices[name]} for name in self._as_json}
        self.distributions = {
            name: _distribution([self._spell(name, value) for value in values])
            for name, values in choices.items()
        }

    def of(self, config: Config) -> dict[str, Any]:
        return {name: self._spell(name, value) for name, value in config.items()}

    def only(self, name: str) -> Value:
        """The param of a parameter that has one value."""
        return self._spell(name, self._choices[name][0])

    def value(self, name: str, param: Any) -> Any:
        return self._values[name][param] if name in self._as_json else param

    def _spell(self, name: str, value: Value) -> Value:
        return canonical(value).decode() if name in self._as_json else value


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences Optuna's log for a moment, and puts the user's level back."""
    logger = logging.getLogger(optuna.__name__)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


_BLIND = 4  # Trials before the model is asked.
_AUDITION = 64  # Configs that a blind pick is the best of.
_CENTRE = 3.0  # How much a blind pick prefers middling values to values not yet tried.
# The first trials look for a gain of this many units of score, and those from the horizon on for any gain.
_MARGIN, _HORIZON = 0.8, 28
# These are logarithms of expected gain: what a size loses by not being a power of two, until the search
# has had time to place the optimum among those that are; and what a config gains by needing no compile.
_ODD, _ODD_FADES_BY = 4.0, 96
_CHEAP = 4.0


class ConfigSampler(optuna.samplers.BaseSampler):
    """Chooses a trial's whole config at once, then hands Optuna its parameters one by one."""

    def __init__(self, pool: CandidatePool, params: Params, seed: int) -> None:
        self.pool = pool
        self.ended: dict[int, Trial] = {}
        self.pending: dict[int, None] = {}
        self.params = params
        self._rng = np.random.default_rng(seed % 2**64)
        self._chosen: dict[str, Any] = {}

    @abc.abstractmethod
    def choose(self, study: optuna.Study) -> int:
        """The index of an open config of the pool, for the study's newest trial. There must be one."""

    def start(self, index: int) -> None:
        """Makes this config the one that the next suggestions spell."""
        self.pool.take([index])
        self.pending[index] = None
        self._chosen = self.params.of(self.pool.configs[index])

    def end(self, index: int, trial: Trial) -> None:
        self.pool.take([index])
        self.pending.pop(index, None)
        self.ended[index] = trial

    def leaders(self, count: int) -> list[int]:
        return sorted(self.ended, key=lambda index: time_of(self.ended[index]))[:count]

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._chosen[param_name]


class ModelSampler(ConfigSampler):
    """Picks the config with the largest expected gain in speed."""

    def __init__(
        self,
        pool: CandidatePool,
        params: Params,
        seed: int,
        priors: Sequence[Prior],
        cheap: Sequence[int],
        budget: int | None,
    ) -> None:
        super().__init__(pool, params, seed)
        self.transfer = Transfer(priors, pool)
        self._winners = np.array(pool.offer(self.transfer.winners()), np.intp)
        self._cheap = np.array(cheap, np.intp)
        self._budget = budget
        self._covariance = Covariance.initial(len(pool.geometry.names))
        self._forecast: Forecast | None = None
        self._forecast_at = 0
        self._best = math.inf

    def start(self, index: int) -> None:
        super().start(index)
        if self._forecast is not None:
            for place in np.flatnonzero(self._forecast.indices == index):
                self._forecast.expect(int(place))

    def end(self, index: int, trial: Trial) -> None:
        super().end(index, trial)
        # Late results change little, so all but a new best wait for company before the model is rebuilt.
        if time_of(trial) < self._best or len(self.ended) > 1.06 * self._forecast_at:
            self._forecast = None
        self._best = min(self._best, time_of(trial))

    def forecast(self) -> Forecast | None:
        """None until there is enough to learn from."""
        if len(self.ended) < _BLIND or self._best == math.inf:
            return None
        if self._forecast is None or not self.pool.is_open(self._forecast.indices).any():
            self.pool.explore(self.leaders(2))
            self._forecast = Forecast(self.pool, self.transfer, self.ended, self.pending, self._covariance)
            self._forecast_at = len(self.ended)
            self._covariance = self._forecast.covariance
            if not self.pool.is_whole:
                ranked = self._forecast.indices[np.argsort(-self._merits(self._forecast), kind="stable")]
                self.pool.thin(ranked[~np.isin(ranked, self._cheap)])
        return self._forecast

    def choose(self, study: optuna.Study) -> int:
        forecast = self.forecast()
        if forecast is None:
            return self._choose_blind()
        merits = np.where(self.pool.is_open(forecast.indices), self._merits(forecast), -np.inf)
        return int(forecast.indices[np.argmax(merits)])

    def _merits(self, forecast: Forecast) -> Array:
        count = len(self.ended)
        horizon = _HORIZON if self._budget is None else max(min(self._budget - _BLIND, _HORIZON), 1)
        margin = _MARGIN * max(1 - count / horizon, 0)
        oddness = self.pool.oddness[forecast.indices] * np.clip(2 - 2 * count / _ODD_FADES_BY, 0, 1)
        merits: Array = forecast.log_gain(margin) - _ODD * oddness
        if self._budget is None:  # A budget counts trials. Without one, the cost is the time spent compiling.
            merits += np.where(np.isin(forecast.indices, self._cheap), _CHEAP, -forecast.log_cost)
        return merits

    def _choose_blind(self) -> int:
        """The priors' winners, then configs whose values are new, middling and round."""
        pool = self.pool
        if len(winners := self._winners[pool.is_open(self._winners)]):
            return int(winners[0])
        cheap = self._cheap[pool.is_open(self._cheap)]
        choices = self._rng.permutation(cheap if len(cheap) else pool.open())
        if len(self.transfer) and len(self.ended) < _BLIND:
            choices = choices[np.argsort(-self.transfer.predicted()[choices].mean(axis=1), kind="stable")]
        choices = choices[:_AUDITION]
        points = pool.points[choices]
        taken = pool.points[[*self.ended, *self.pending][-_AUDITION:]]
        repeats = (points[:, None] == taken[None]).sum(axis=(1, 2)) / 4
        demerits = repeats + _CENTRE * pool.geometry.off_centre(points) + _ODD * pool.oddness[choices]
        return int(choices[np.argmin(demerits)])


def _closest(values: Sequence[Value], wish: Any) -> Value:
    if is_numeric(wish) and all(map(is_numeric, values)):
        return min(values, key=lambda value: abs(value - wish))
    return next((value for value in values if (type(value), value) == (type(wish), wish)), values[0])


class ConstrainedSampler(ConfigSampler):
    """Asks another sampler for a config, and takes the nearest one that is legal and untried."""

    def __init__(
        self, pool: CandidatePool, params: Params, seed: int, inner: optuna.samplers.BaseSampler
    ) -> None:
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
