"""When a search with no budget has done enough."""

import math
from collections.abc import Sequence

import numpy as np

from veritune.tuner.search.model import Forecast, time_of
from veritune.tuner.search.samplers import ConfigSampler, ModelSampler

_SMALL = 32  # Configs. A space no larger is tried whole.
# With no priors it tries at least this many times the root of the space's size, up to a limit.
_PER_ROOT, _MOST_NEEDED = 3.2, 192
_PER_PRIOR, _MOST_SAVED = 1.5, 8  # Priors divide that by one more than this much each, up to a limit.
_QUIET = 0.3  # The share of the least number of trials for which the best must have stood.
# Expected gains, as shares of the best's speed: what is worth a trial, and what is worth a wait.
_WORTH_TRYING, _WORTH_WAITING = math.log(1e-4), math.log(1e-3)
_CHEAP_DOUBT = 2.0  # A compiled config is hopeless if it is so even to a model this much less sure.


class StoppingRule:
    """Stops when enough was tried, the best has stood a while, and the model expects no more."""

    def __init__(self, sampler: ConfigSampler, cheap: Sequence[int]) -> None:
        self._sampler = sampler
        self._cheap = np.array(cheap, np.intp)
        self._free = set(cheap)
        # A model is surest when it has seen least, so its word alone is not enough.
        self._cold = min(max(_PER_ROOT * math.sqrt(sampler.pool.size), _SMALL), _MOST_NEEDED)
        guiding = sampler.transfer.strength if isinstance(sampler, ModelSampler) else 0
        self._needed = self._cold / (1 + min(_PER_PRIOR * guiding, _MOST_SAVED))

    def _forecast(self) -> Forecast | None:
        return self._sampler.forecast() if isinstance(self._sampler, ModelSampler) else None

    def is_settled(self) -> bool:
        """Whether no config is worth a compile."""
        pool = self._sampler.pool
        if pool.size <= _SMALL:
            return False
        best, paid, since_best = math.inf, 0, 0
        for index, trial in self._sampler.ended.items():
            paid += index not in self._free
            since_best += index not in self._free
            if time_of(trial) < 0.99 * best:
                best, since_best = time_of(trial), 0
        if best == math.inf:
            return paid >= 4 * _MOST_NEEDED
        if since_best >= self._cold:  # Noisy times can keep a model hoping for ever.
            return True
        if paid < self._needed or since_best < _QUIET * self._needed or not (forecast := self._forecast()):
            return False
        costly = pool.is_open(forecast.indices) & ~np.isin(forecast.indices, self._cheap)
        return not (forecast.log_gain()[costly] > _WORTH_TRYING).any()

    def leftover(self) -> int | None:
        """A compiled config that is untried and not hopeless."""
        if not len(cheap := self._cheap[self._sampler.pool.is_open(self._cheap)]):
            return None
        if not (forecast := self._forecast()):
            return int(cheap[0])
        gains = np.where(np.isin(forecast.indices, cheap), forecast.log_gain_alone(_CHEAP_DOUBT), -np.inf)
        return int(forecast.indices[gains.argmax()]) if gains.max() > _WORTH_TRYING else None

    def can_leave(self) -> bool:
        """Whether nothing in flight is worth waiting for."""
        pending = self._sampler.pending
        if self._free & pending.keys() or not self.is_settled():
            return False
        if not (forecast := self._forecast()):
            return True
        gains = forecast.log_gain_alone()[np.isin(forecast.indices, list(pending))]
        return not (gains > _WORTH_WAITING).any()
