"""The search: keeps an evaluator busy with the configs most worth trying."""

import random
from collections.abc import Sequence

import optuna

from veritune.storage.values import Config, Shape, key_of
from veritune.tuner.declare.space import Space
from veritune.tuner.search.evaluator import Evaluator, Prior, Trial
from veritune.tuner.search.study import Params, new_study, restore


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
    """Tries configs of `space` on `evaluator`, and returns the study of their trials."""
    params = Params(space.axes, [*first, *(trial.config for trial in history)])
    study = new_study(sampler or optuna.samplers.RandomSampler(seed))
    for trial in history:
        restore(study, params, trial)
    rng = random.Random(seed)
    pool = list(space) if exhaustive or space.bound <= 4096 else space.sample(4096, rng, 40_000)
    rng.shuffle(pool)
    configs = {key_of(config): config for config in [*first, *pool]}
    known = {key_of(trial.config) for trial in history}
    queue = [config for key, config in configs.items() if key not in known]
    if not exhaustive:
        queue = queue[: max((64 if trials is None else trials) - len(known & configs.keys()), 0)]
    queue.reverse()
    flying = 0
    while queue or flying:
        while queue and flying < evaluator.width:
            evaluator.submit(queue.pop())
            flying += 1
        if not (ended := evaluator.collect()):
            break
        flying -= len(ended)
        for trial in ended:
            restore(study, params, trial)
    return study
