"""Configs and trials in Optuna's terms."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from veritune.storage.values import Config, Shape, Value, canonical
from veritune.tuner.search.evaluator import Trial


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


def new_study(sampler: optuna.samplers.BaseSampler, shape: Shape) -> optuna.Study:
    with quiet():
        study = optuna.create_study(direction="minimize", sampler=sampler)
    study.set_user_attr("shape", dict(shape))
    return study


def _attributes(trial: Trial) -> dict[str, Any]:
    return {"status": trial.status} | ({"reason": trial.reason} if trial.reason else {})


def restore(study: optuna.Study, params: Params, trial: Trial) -> None:
    """Adds a trial of an earlier run."""
    study.add_trial(
        optuna.trial.create_trial(
            state=TrialState.COMPLETE if trial.status == "ok" else TrialState.FAIL,
            value=trial.time_us if trial.status == "ok" else None,
            params=params.of(trial.config),
            distributions={name: params.distributions[name] for name in trial.config},
            user_attrs=_attributes(trial),
        )
    )


def suggest(asked: optuna.Trial, params: Params, config: Config) -> None:
    """Has the study's sampler fill in the parameters that `config` has, and no others."""
    for name in config:
        match params.distributions[name]:
            case IntDistribution(low=low, high=high, step=step, log=log):
                asked.suggest_int(name, low, high, step=step, log=log)
            case CategoricalDistribution(choices=choices):
                asked.suggest_categorical(name, choices)


def tell(study: optuna.Study, asked: optuna.Trial, trial: Trial) -> None:
    for name, value in _attributes(trial).items():
        asked.set_user_attr(name, value)
    if trial.status == "ok":
        study.tell(asked, trial.time_us)
    else:
        study.tell(asked, state=TrialState.FAIL)


def abandon(study: optuna.Study, asked: optuna.Trial) -> None:
    """Ends a trial that the search did not wait for."""
    study.tell(asked, state=TrialState.PRUNED)
