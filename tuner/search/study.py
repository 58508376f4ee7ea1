"""The search: keeps an evaluator busy with the configs most worth trying."""

import contextlib
import ctypes
import functools
import importlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from veritune.storage.errors import InputError
from veritune.storage.values import Config, Shape
from veritune.tuner.declare.space import Space
from veritune.tuner.search.candidates import CandidatePool
from veritune.tuner.search.evaluator import Evaluator, Prior, Trial
from veritune.tuner.search.samplers import ConfigSampler, ConstrainedSampler, ModelSampler, Params, quiet
from veritune.tuner.search.stopping import StoppingRule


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

    `first` are tried before any other, and need not be in the space. `history` holds earlier trials on
    this workload, and `priors` those on others, nearest first. `cheap` configs are already compiled.
    It ends after all configs if `exhaustive`; else after `trials`, those of `history` included; else when
    more are unlikely to pay, perhaps with some still in flight, which the caller cancels.
    """
    if not isinstance(sampler, optuna.samplers.BaseSampler | None):
        raise InputError(
            f"sampler must be an instance of an Optuna sampler, such as TPESampler(), not {sampler!r}."
        )
    pool = CandidatePool(space, seed)
    params = Params(space.axes, [*first, *(trial.config for trial in history)])
    firsts = dict.fromkeys(pool.index(first))
    earlier = dict(zip(pool.index(trial.config for trial in history), history, strict=True))
    stops_itself = trials is None and not exhaustive
    free = pool.offer(config for config in cheap if config in space) if stops_itself else []
    pool.take([*firsts, *earlier])
    left = math.inf
    if trials is not None and not exhaustive:
        left = trials - sum(index in firsts or trial.config in space for index, trial in earlier.items())

    chooser: ConfigSampler
    if sampler is None:
        guides = priors if left > 0 and not exhaustive else ()
        with one_thread():
            chooser = ModelSampler(pool, params, seed, guides, free, trials)
    else:
        chooser = ConstrainedSampler(pool, params, seed, sampler)
    study = new_study(chooser, shape)
    for index, trial in earlier.items():
        restore(study, params, trial)
        chooser.end(index, trial)

    queue = itertools.chain((i for i in firsts if i not in earlier), pool.rest() if exhaustive else ())
    stopping = StoppingRule(chooser, free) if stops_itself else None
    asker = _Asker(study, chooser, queue, stopping)
    _drive(evaluator, asker, left)
    for asked in asker.flying.values():
        abandon(study, asked)
    # Ours holds the space and the user's `where`, with which the study could be neither pickled nor copied.
    study.sampler = sampler or optuna.samplers.RandomSampler(seed % 2**32)
    return study


class _Asker:
    """Ask and tell, in configs: those of `queue` first, then the sampler's until it is time to stop."""

    def __init__(
        self, study: optuna.Study, sampler: ConfigSampler, queue: Iterator[int], stopping: StoppingRule | None
    ) -> None:
        self._study, self._sampler, self._queue, self._stopping = study, sampler, queue, stopping
        self._owed: set[int] = set()
        self.flying: dict[int, optuna.Trial] = {}

    def ask(self) -> Config | None:
        sampler = self._sampler
        index = next(self._queue, None)
        if index is not None:
            self._owed.add(index)
        elif not len(sampler.pool.open()):
            return None
        elif self._stopping and self._stopping.is_settled():
            index = self._stopping.leftover()
            if index is None:
                return None
        asked = self._study.ask()
        if index is None:
            index = sampler.choose(self._study)
        sampler.start(index)
        suggest(asked, sampler.params, sampler.pool.configs[index])
        self.flying[index] = asked
        return sampler.pool.configs[index]

    def tell(self, trial: Trial) -> None:
        [index] = self._sampler.pool.index([trial.config])
        tell(self._study, self.flying.pop(index), trial)
        self._sampler.end(index, trial)
        self._owed.discard(index)

    def is_done(self) -> bool:
        """Whether the configs still in flight can be left."""
        # The default and earlier winners are always waited for: the new winner is measured against them.
        return self._stopping is not None and not self._owed and self._stopping.can_leave()


def _drive(evaluator: Evaluator, asker: _Asker, left: float) -> None:
    while True:
        while left > 0 and len(asker.flying) < max(evaluator.width, 1):
            with one_thread():
                config = asker.ask()
                if config is None and asker.is_done():
                    return
            if config is None:
                break
            evaluator.submit(config)
            left -= 1
        if not asker.flying or not (ended := evaluator.collect()):
            return
        for trial in ended:
            asker.tell(trial)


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


# OpenBLAS as NumPy 2's wheels, NumPy 1's wheels and distributions name it.
_NAMES = (
    "scipy_openblas_{}_num_threads64_",
    "openblas_{}_num_threads64_",
    "openblas_{}_num_threads",
)


@functools.cache
def _controls() -> tuple[Callable[[], int], Callable[[int], object]] | None:
    with contextlib.suppress(ImportError, OSError):
        # Looking a symbol up in NumPy's extension searches the libraries that it is linked to.
        library = ctypes.CDLL(importlib.import_module("numpy.linalg._umath_linalg").__file__)
        for name in _NAMES:
            with contextlib.suppress(AttributeError):
                return getattr(library, name.format("get")), getattr(library, name.format("set"))
    return None


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Does nothing where the BLAS is not OpenBLAS."""
    controls = _controls()
    if controls is None or (before := controls[0]()) == 1:
        yield
        return
    controls[1](1)
    try:
        yield
    finally:
        controls[1](before)
