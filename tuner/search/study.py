"""The search loop: keeps an evaluator busy with the most promising configs, until more would not pay."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution, IntDistribution
from optuna.trial import TrialState
from threadpoolctl import ThreadpoolController

from veritune.storage.errors import InputError
from veritune.storage.values import Config, Shape
from veritune.tuner.declare.space import Space
from veritune.tuner.search.candidates import CandidatePool
from veritune.tuner.search.evaluator import Evaluator, Prior, Trial
from veritune.tuner.search.model import time_of
from veritune.tuner.search.samplers import (
    ConfigSampler,
    ConstrainedSampler,
    ModelSampler,
    OptunaParams,
    silence_optuna,
)

_SMALL_SPACE = 32  # A space of up to this many configs is tried whole.
# With no priors, the search tries at least this many times the square root of the space's size, up to a cap.
_TRIALS_PER_ROOT, _MAX_NEEDED = 3.2, 192
# Priors divide that number by 1 + 1.5 for each prior, or by 1 + 8 at most.
_SAVING_PER_PRIOR, _MAX_SAVING = 1.5, 8
_PATIENCE = 0.3  # The best time must not have improved for this share of the needed trials.
# The expected gain, as a share of the best speed, that is worth a trial, and that is worth waiting for.
_WORTH_TRYING, _WORTH_WAITING = math.log(1e-4), math.log(1e-3)
# A compiled config costs little to try, so it is judged with the model's deviations multiplied by this.
_COMPILED_DEVIATION = 2.0
# Its trial counts as this share of a needed one: it teaches the model, but only where others have looked.
_COMPILED_WORTH = 0.25


def search(
    space: Space,
    evaluator: Evaluator,
    *,
    shape: Shape,
    first: Sequence[Config] = (),
    history: Sequence[Trial] = (),
    priors: Sequence[Prior] = (),
    cheap: Sequence[Config] = (),
    trials: int | None = None,
    exhaustive: bool = False,
    seed: int = 0,
    sampler: optuna.samplers.BaseSampler | None = None,
) -> optuna.Study:
    """Tries configs of `space` on `evaluator`, none twice, and returns the study of their trials.

    With neither `trials` nor `exhaustive`, it stops when more trials are unlikely to pay. Some configs may
    then still be in flight, and the caller cancels them.

    Args:
        first: Configs to try before any other. They need not be in the space.
        history: Earlier trials on this workload.
        priors: Trials on other workloads, the nearest first.
        cheap: Configs that are already compiled.
        trials: How many configs to try, counting those in `history`.
        exhaustive: Whether to try every config.
        sampler: An Optuna sampler to use in place of `ModelSampler`.
    """
    if not isinstance(sampler, optuna.samplers.BaseSampler | None):
        raise InputError(
            f"sampler must be an instance of an Optuna sampler, such as TPESampler(), not {sampler!r}."
        )
    pool = CandidatePool(space, seed)
    params = OptunaParams(space.axes, [*first, *(trial.config for trial in history)])
    firsts = dict.fromkeys(pool.index(first))
    earlier = dict(zip(pool.index(trial.config for trial in history), history, strict=True))
    stops_itself = trials is None and not exhaustive
    compiled = pool.offer(config for config in cheap if config in space) if stops_itself else []
    pool.take([*firsts, *earlier])
    left = math.inf
    if trials is not None and not exhaustive:
        left = trials - sum(index in firsts or trial.config in space for index, trial in earlier.items())

    chooser: ConfigSampler
    if sampler is None:
        useful_priors = priors if left > 0 and not exhaustive else ()
        with _blas_libraries().limit(limits=1):
            chooser = ModelSampler(pool, params, seed, useful_priors, compiled, trials)
    else:
        chooser = ConstrainedSampler(pool, params, seed, sampler)
    with silence_optuna():
        study = optuna.create_study(direction="minimize", sampler=chooser)
    study.set_user_attr("shape", dict(shape))
    for index, trial in earlier.items():
        study.add_trial(_finished_trial(trial, params))
        chooser.end(index, trial)

    required = itertools.chain((i for i in firsts if i not in earlier), pool.rest() if exhaustive else ())
    stopping = _StoppingRule(chooser, compiled) if stops_itself else None
    _AskTellLoop(study, chooser, required, stopping).run(evaluator, left)
    # Our sampler holds the space and the user's `where`, with which the study could not be pickled or copied.
    study.sampler = sampler or optuna.samplers.RandomSampler(seed % 2**32)
    return study


class _AskTellLoop:
    """Drives Optuna's ask and tell. It tries the `required` configs first, then the sampler's choices."""

    def __init__(
        self,
        study: optuna.Study,
        sampler: ConfigSampler,
        required: Iterator[int],
        stopping: "_StoppingRule | None",
    ) -> None:
        self._study, self._sampler, self._required, self._stopping = study, sampler, required, stopping
        self._in_flight: dict[int, optuna.Trial] = {}
        self._required_in_flight: set[int] = set()

    def run(self, evaluator: Evaluator, left: float) -> None:
        """Tries up to `left` configs. Trials that it does not wait for end as pruned."""
        while True:
            is_done = False
            while left > 0 and len(self._in_flight) < max(evaluator.width, 1):
                with _blas_libraries().limit(limits=1):
                    if (config := self._ask()) is None:
                        is_done = self._can_abandon_the_rest()
                        break
                evaluator.submit(config)
                left -= 1
            if is_done or not self._in_flight or not (ended := evaluator.collect()):
                break
            for trial in ended:
                self._tell(trial)
        for asked in self._in_flight.values():
            self._study.tell(asked, state=TrialState.PRUNED)

    def _ask(self) -> Config | None:
        """Starts a trial and returns its config, or returns None if no config is worth starting now."""
        sampler = self._sampler
        index = next(self._required, None)
        if index is not None:
            self._required_in_flight.add(index)
        elif not len(sampler.pool.open()):
            return None
        elif self._stopping and self._stopping.has_converged():
            index = self._stopping.next_compiled()
            if index is None:
                return None
        asked = self._study.ask()
        if index is None:
            index = sampler.choose(self._study)
        sampler.start(index)
        config = sampler.pool.configs[index]
        # The sampler answers each suggestion with this config's value, and Optuna records it as a param.
        for name in config:
            match sampler.params.distributions[name]:
                case IntDistribution(low=low, high=high, step=step, log=log):
                    asked.suggest_int(name, low, high, step=step, log=log)
                case CategoricalDistribution(choices=choices):
                    asked.suggest_categorical(name, choices)
        self._in_flight[index] = asked
        return config

    def _tell(self, trial: Trial) -> None:
        [index] = self._sampler.pool.index([trial.config])
        asked = self._in_flight.pop(index)
        for name, value in _user_attrs(trial).items():
            asked.set_user_attr(name, value)
        if trial.status == "ok":
            self._study.tell(asked, trial.time_us)
        else:
            self._study.tell(asked, state=TrialState.FAIL)
        self._sampler.end(index, trial)
        self._required_in_flight.discard(index)

    def _can_abandon_the_rest(self) -> bool:
        # Always wait for the default and earlier winners, since the new winner is measured against them.
        if self._stopping is None or self._required_in_flight:
            return False
        return self._stopping.can_abandon_pending()


class _StoppingRule:
    """Stops when enough configs were tried, the best has not improved lately, and the model expects no gain.

    The `compiled` configs cost almost nothing to try, so their trials count for little in this.
    docs/search.md gives the rule.
    """

    def __init__(self, sampler: ConfigSampler, compiled: Sequence[int]) -> None:
        self._sampler = sampler
        self._compiled, self._compiled_set = np.array(compiled, np.intp), set(compiled)
        # A model is overconfident when it has seen few trials, so some are needed whatever it expects.
        by_size = _TRIALS_PER_ROOT * math.sqrt(sampler.pool.size)
        self._needed_without_priors = min(max(by_size, _SMALL_SPACE), _MAX_NEEDED)

    def has_converged(self) -> bool:
        """Whether no untried config is worth a compile."""
        pool = self._sampler.pool
        if pool.size <= _SMALL_SPACE:
            return False
        best, tried, since_best = math.inf, 0.0, 0
        for index, trial in self._sampler.ended.items():
            tried += _COMPILED_WORTH if index in self._compiled_set else 1
            since_best += index not in self._compiled_set
            if time_of(trial) < 0.99 * best:
                best, since_best = time_of(trial), 0
        if best == math.inf:
            return tried >= 4 * _MAX_NEEDED
        if since_best >= self._needed_without_priors:  # With noisy times, a model may always expect a gain.
            return True
        saving = min(_SAVING_PER_PRIOR * self._sampler.prior_strength, _MAX_SAVING)
        needed = self._needed_without_priors / (1 + saving)
        if tried < needed or since_best < _PATIENCE * needed:
            return False
        if not (forecast := self._sampler.forecast()):
            return False
        costly = pool.is_open(forecast.indices) & ~np.isin(forecast.indices, self._compiled)
        return not (forecast.log_gain()[costly] > _WORTH_TRYING).any()

    def next_compiled(self) -> int | None:
        """The most promising untried config that is already compiled, unless all of those are hopeless."""
        if not len(untried := self._compiled[self._sampler.pool.is_open(self._compiled)]):
            return None
        if not (forecast := self._sampler.forecast()):
            return int(untried[0])
        gains = forecast.log_gain_alone(_COMPILED_DEVIATION)
        gains = np.where(np.isin(forecast.indices, untried), gains, -np.inf)
        return int(forecast.indices[gains.argmax()]) if gains.max() > _WORTH_TRYING else None

    def can_abandon_pending(self) -> bool:
        """Whether none of the configs in flight is worth waiting for."""
        pending = self._sampler.pending
        if self._compiled_set & pending.keys() or not self.has_converged():
            return False
        if not (forecast := self._sampler.forecast()):
            return True
        gains = forecast.log_gain_alone()[np.isin(forecast.indices, list(pending))]
        return not (gains > _WORTH_WAITING).any()


def _finished_trial(trial: Trial, params: OptunaParams) -> optuna.trial.FrozenTrial:
    """A trial of an earlier run, in the form that a study takes."""
    return optuna.trial.create_trial(
        state=TrialState.COMPLETE if trial.status == "ok" else TrialState.FAIL,
        value=trial.time_us if trial.status == "ok" else None,
        params=params.encode(trial.config),
        distributions={name: params.distributions[name] for name in trial.config},
        user_attrs=_user_attrs(trial),
    )


def _user_attrs(trial: Trial) -> dict[str, Any]:
    return {"status": trial.status} | ({"reason": trial.reason} if trial.reason else {})


@functools.cache
def _blas_libraries() -> Any:
    """NumPy's BLAS, which the model runs on one thread: idle threads spin, and every core is compiling.

    It is cached because finding it scans all loaded libraries, which takes longer than choosing a config.
    """
    return ThreadpoolController().select(user_api="blas")
