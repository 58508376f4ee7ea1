"""Optuna samplers for a finite, constrained space. They choose whole configs, and never the same one twice.

`ModelSampler` is veritune's own. `ConstrainedSampler` adapts any other Optuna sampler.
"""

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
from veritune.tuner.search.candidates import Array, CandidatePool, axis_distances, is_numeric
from veritune.tuner.search.evaluator import Prior, Trial
from veritune.tuner.search.model import Forecast, PriorModels, time_of

_STARTUP_TRIALS = 4  # The model is not used until this many trials have ended.
_STARTUP_CHOICES = 256  # Until then, each config is the best of this many.
_STARTUP_OFF_CENTRE_PENALTY = 4.5  # How much those first choices prefer central values to untried ones.
_CONTROL_EVERY = 4  # One in this many of those first choices ignores what the priors predict.
# To explore, the first trials look for a gain of this many units of score. It falls to 0 at the horizon.
_MARGIN, _HORIZON = 1.2, 28
_NON_POW2_PENALTY = 4.0  # What each size that is not a power of two takes off a config's log gain.
# What a config's distance from the centre takes off. The model is least sure of the corners of a space, and
# would otherwise spend its trials there.
_OFF_CENTRE_PENALTY = 1.2
_PENALTY_TRIALS = 96  # Both fade out by this many trials, when the likelier configs have had their turn.
_COMPILED_BONUS = 4.0  # What a config adds to its log gain by being compiled already.


class ConfigSampler(optuna.samplers.BaseSampler):
    """Chooses a trial's whole config from the pool at once, then hands Optuna its parameters one by one."""

    # How many priors guide the choices. One with few trials counts as a fraction.
    prior_strength = 0.0

    def __init__(self, pool: CandidatePool, params: "OptunaParams", seed: int) -> None:
        self.pool, self.params = pool, params
        self.ended: dict[int, Trial] = {}
        self.pending: dict[int, None] = {}  # The configs in flight, as an ordered set.
        self._rng = np.random.default_rng(seed % 2**64)
        self._chosen: dict[str, Any] = {}

    @abc.abstractmethod
    def choose(self, study: optuna.Study) -> int:
        """The pool's index of the config for the study's newest trial. The pool must have an open config."""

    def start(self, index: int) -> None:
        """Marks a config as in flight. Optuna's next suggestions are answered with its values."""
        self.pool.take([index])
        self.pending[index] = None
        self._chosen = self.params.encode(self.pool.configs[index])

    def end(self, index: int, trial: Trial) -> None:
        """Records a config's trial."""
        self.pool.take([index])
        self.pending.pop(index, None)
        self.ended[index] = trial

    def forecast(self) -> Forecast | None:
        """What the sampler's model expects of the untried configs. None if it has no model yet."""
        return None

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, Any]:
        return {}

    def sample_relative(self, study: optuna.Study, trial: FrozenTrial, search_space: Any) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._chosen[param_name]


class ModelSampler(ConfigSampler):
    """Chooses the config from which a Gaussian process expects the largest gain in speed."""

    def __init__(
        self,
        pool: CandidatePool,
        params: "OptunaParams",
        seed: int,
        priors: Sequence[Prior],
        compiled: Sequence[int],
        budget: int | None,
    ) -> None:
        super().__init__(pool, params, seed)
        self._priors = PriorModels(priors, pool)
        self.prior_strength = self._priors.strength
        self._prior_winners = np.array(pool.offer(self._priors.winners()), np.intp)
        self._compiled = np.array(compiled, np.intp)
        self._budget = budget
        self._covariance = self._priors.covariance()
        self._forecast: Forecast | None = None
        self._forecast_trials = 0  # How many trials had ended when the forecast was made.
        self._best_us = math.inf

    def choose(self, study: optuna.Study) -> int:
        forecast = self.forecast()
        if forecast is None:
            return self._choose_without_model()
        merits = np.where(self.pool.is_open(forecast.indices), self._acquisition(forecast), -np.inf)
        return int(forecast.indices[np.argmax(merits)])

    def start(self, index: int) -> None:
        super().start(index)
        if self._forecast is not None:
            self._forecast.add_pending(np.flatnonzero(self._forecast.indices == index))

    def end(self, index: int, trial: Trial) -> None:
        super().end(index, trial)
        # One more trial among many changes little, so refit only for a new best, or after 6% more trials.
        if time_of(trial) < self._best_us or len(self.ended) > 1.06 * self._forecast_trials:
            self._forecast = None
        self._best_us = min(self._best_us, time_of(trial))

    def forecast(self) -> Forecast | None:
        if len(self.ended) < _STARTUP_TRIALS or self._best_us == math.inf:
            return None
        if self._forecast is None or not self.pool.is_open(self._forecast.indices).any():
            self._drop_misleading_priors()
            self.pool.explore(sorted(self.ended, key=lambda index: time_of(self.ended[index]))[:2])
            self._forecast = Forecast(self.pool, self._priors, self.ended, self.pending, self._covariance)
            self._forecast_trials = len(self.ended)
            self._covariance = self._forecast.covariance
            if not self.pool.is_whole:
                ranked = self._forecast.indices[np.argsort(-self._acquisition(self._forecast), kind="stable")]
                self.pool.keep_best(ranked[~np.isin(ranked, self._compiled)])
        return self._forecast

    def _drop_misleading_priors(self) -> None:
        """A low weight is not enough: the priors would still say which parameters matter, and when to stop.

        They stay if a budget leaves few trials to start again, or if compiled configs widen the search.
        """
        if self._budget is None and not len(self._compiled) and self._priors.mislead(self.ended):
            self._priors, self.prior_strength = PriorModels((), self.pool), 0.0
            self._covariance = self._priors.covariance()

    def _acquisition(self, forecast: Forecast) -> Array:
        """The merit of trying each of the forecast's configs: its log gain, less its penalties."""
        count = len(self.ended)
        horizon = _HORIZON if self._budget is None else max(min(self._budget - _STARTUP_TRIALS, _HORIZON), 1)
        margin = _MARGIN * max(1 - count / horizon, 0)
        penalties = _NON_POW2_PENALTY * self.pool.non_pow2 + _OFF_CENTRE_PENALTY * self.pool.off_centre
        fade = np.clip(2 - 2 * count / _PENALTY_TRIALS, 0, 1)
        merits: Array = forecast.log_gain(margin) - fade * penalties[forecast.indices]
        if self._budget is None:  # A budget counts trials. Without one, the cost is the time spent compiling.
            merits += np.where(np.isin(forecast.indices, self._compiled), _COMPILED_BONUS, -forecast.log_cost)
        return merits

    def _choose_without_model(self) -> int:
        """The priors' winners first, then configs whose values are untried, central and powers of two."""
        pool = self.pool
        if len(winners := self._prior_winners[pool.is_open(self._prior_winners)]):
            return int(winners[0])
        compiled = self._compiled[pool.is_open(self._compiled)]
        choices = self._rng.permutation(compiled if len(compiled) else pool.open())
        # Priors may all be wrong in one way, which only a config that they did not choose can show.
        is_control = (len(self.ended) + len(self.pending) + 1) % _CONTROL_EVERY == 0
        if len(self._priors) and len(self.ended) < _STARTUP_TRIALS and not is_control:
            choices = choices[np.argsort(-self._priors.predicted()[choices].mean(axis=1), kind="stable")]
        choices = choices[:_STARTUP_CHOICES]
        points = pool.points[choices]
        taken = pool.points[[*self.ended, *self.pending][-_STARTUP_CHOICES:]]
        repeats = (points[:, None] == taken[None]).sum(axis=(1, 2)) / 4
        off_centre = _STARTUP_OFF_CENTRE_PENALTY * pool.off_centre[choices]
        return int(choices[np.argmin(repeats + off_centre + _NON_POW2_PENALTY * pool.non_pow2[choices])])


class ConstrainedSampler(ConfigSampler):
    """Asks another Optuna sampler for a config, and chooses the nearest one that is legal and untried.

    On its own, such a sampler would repeat configs, and propose ones that `where` rules out.
    """

    def __init__(
        self, pool: CandidatePool, params: "OptunaParams", seed: int, inner: optuna.samplers.BaseSampler
    ) -> None:
        super().__init__(pool, params, seed)
        # BruteForceSampler raises if a trial differs from its proposal. It tries configs in a random order
        # with no repeats, which is what a random sampler does here.
        is_brute_force = isinstance(inner, optuna.samplers.BruteForceSampler)
        self._inner = optuna.samplers.RandomSampler(seed % 2**32) if is_brute_force else inner

    def choose(self, study: optuna.Study) -> int:
        pool = self.pool
        proposal = self._propose(study, study.get_trials(deepcopy=False)[-1])
        if not pool.is_whole:
            snapped = (
                MappingProxyType({name: _closest(values, proposal[name]) for name, values in grid.items()})
                for grid in pool.space.grids
            )
            if not pool.offer(config for config in snapped if config in pool.space):
                pool.explore(pool.index([proposal]))
        choices = self._rng.permutation(pool.open())  # Shuffle them, so that ties break at random.
        points = pool.points[choices]
        # The proposal has every parameter. A config is compared only on those that its grid has.
        is_present = points != pool.encoder.points([{}])
        distances = (axis_distances(points, pool.encoder.points([proposal])) * is_present).sum(1)
        ranked = choices[np.argsort(distances, kind="stable")]
        pool.keep_best(ranked)
        return int(ranked[0])

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        with silence_optuna():
            self._inner.before_trial(study, trial)

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        with silence_optuna():
            try:
                self._inner.after_trial(study, trial, state, values)
            except RuntimeError as error:
                # A grid sampler calls Study.stop when it runs out. Under ask and tell that raises, and only
                # the message tells it from other errors.
                if "Study.stop" not in str(error):
                    raise

    def _propose(self, study: optuna.Study, trial: FrozenTrial) -> Config:
        """The inner sampler's value for every parameter of the space."""
        with silence_optuna():
            space = self._inner.infer_relative_search_space(study, trial)
            proposal = dict(self._inner.sample_relative(study, trial, space))
            for name in self.pool.encoder.names:
                distribution = self.params.distributions[name]
                if distribution.single():
                    proposal[name] = self.params.only_value(name)
                elif name not in proposal:
                    proposal[name] = self._inner.sample_independent(study, trial, name, distribution)
        return {name: self.params.decode(name, proposal[name]) for name in self.pool.encoder.names}


def _closest(values: Sequence[Value], wanted: Any) -> Value:
    if is_numeric(wanted) and all(map(is_numeric, values)):
        return min(values, key=lambda value: abs(value - wanted))
    return next((value for value in values if (type(value), value) == (type(wanted), wanted)), values[0])


class OptunaParams:
    """Translates between configs and a study's params, with one distribution for each parameter.

    `others` are configs that the study must hold too, though their values may not be in `axes`.
    """

    def __init__(self, axes: dict[str, tuple[Value, ...]], others: Sequence[Config]) -> None:
        typed = {name: dict.fromkeys((type(v), v) for v in values) for name, values in axes.items()}
        for config in others:
            for name, value in config.items():
                typed.setdefault(name, {})[type(value), value] = None
        self._choices = choices = {name: [value for _, value in pairs] for name, pairs in typed.items()}
        # Optuna takes 1, 1.0 and True for one choice, so a parameter that has two of them is held as JSON.
        self._as_json = {name for name, values in choices.items() if len(set(values)) < len(values)}
        self._decoded = {name: {self._param(name, v): v for v in choices[name]} for name in self._as_json}
        self.distributions = {
            name: _distribution([self._param(name, value) for value in values])
            for name, values in choices.items()
        }

    def encode(self, config: Config) -> dict[str, Any]:
        """A config as a trial's params."""
        return {name: self._param(name, value) for name, value in config.items()}

    def decode(self, name: str, param: Any) -> Any:
        """One of a trial's params as a config's value."""
        return self._decoded[name][param] if name in self._as_json else param

    def only_value(self, name: str) -> Value:
        """The encoded value of a parameter that has just one."""
        return self._param(name, self._choices[name][0])

    def _param(self, name: str, value: Value) -> Value:
        return canonical(value).decode() if name in self._as_json else value


def _distribution(values: Sequence[Any]) -> BaseDistribution:
    """Ints keep their order and scale, which Optuna's plots and samplers use. All else is categorical."""
    if set(map(type, values)) == {int} and max(map(abs, values)) < 2**53:  # Optuna holds ints as floats.
        ordered = sorted(values)
        steps = {high - low for low, high in itertools.pairwise(ordered)}
        if len(steps) == 1:
            return IntDistribution(ordered[0], ordered[-1], step=steps.pop())
        return IntDistribution(ordered[0], ordered[-1], log=ordered[0] > 0)
    return CategoricalDistribution(values)


@contextlib.contextmanager
def silence_optuna() -> Iterator[None]:
    """Silences Optuna's log, and restores the user's level afterwards."""
    logger = logging.getLogger(optuna.__name__)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
