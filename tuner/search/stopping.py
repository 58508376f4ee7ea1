"""Decides when a search with no budget of trials has done enough. docs/search.md gives the rule."""

import math
from collections.abc import Sequence

import numpy as np

from veritune.tuner.search.model import time_of
from veritune.tuner.search.samplers import ConfigSampler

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


class StoppingRule:
    """Stops when enough configs were tried, the best has not improved lately, and the model expects no gain.

    The `compiled` configs cost almost nothing to try, so their trials count towards none of this.
    """

    def __init__(self, sampler: ConfigSampler, compiled: Sequence[int]) -> None:
        self._sampler = sampler
        self._compiled, self._compiled_set = np.array(compiled, np.intp), set(compiled)
        # A model is overconfident when it has seen few trials, so some are needed whatever it expects.
        by_size = _TRIALS_PER_ROOT * math.sqrt(sampler.pool.size)
        self._needed_without_priors = min(max(by_size, _SMALL_SPACE), _MAX_NEEDED)
        saving = min(_SAVING_PER_PRIOR * sampler.prior_strength, _MAX_SAVING)
        self._needed = self._needed_without_priors / (1 + saving)

    def has_converged(self) -> bool:
        """Whether no untried config is worth a compile."""
        pool = self._sampler.pool
        if pool.size <= _SMALL_SPACE:
            return False
        best, tried, since_best = math.inf, 0, 0
        for index, trial in self._sampler.ended.items():
            tried += index not in self._compiled_set
            since_best += index not in self._compiled_set
            if time_of(trial) < 0.99 * best:
                best, since_best = time_of(trial), 0
        if best == math.inf:
            return tried >= 4 * _MAX_NEEDED
        if since_best >= self._needed_without_priors:  # With noisy times, a model may always expect a gain.
            return True
        if tried < self._needed or since_best < _PATIENCE * self._needed:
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
