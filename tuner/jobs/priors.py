"""What is known of a kernel elsewhere, for a search to start from."""

import math

from veritune.storage.database import Database
from veritune.storage.ranges import is_size
from veritune.storage.records import TrialIndex
from veritune.storage.values import Config, key_of
from veritune.tuner.jobs.ledger import as_trial
from veritune.tuner.jobs.workloads import Workload
from veritune.tuner.search.evaluator import Prior

_NEAREST = 10


def find_priors(workload: Workload, database: Database) -> list[Prior]:
    """The trials on the nearest other shapes, devices, compilers and versions of the code."""
    own = workload.scope.id, key_of(workload.shape)
    others = [i for i in database.workloads(workload.kernel.name) if (i.scope.id, key_of(i.shape)) != own]
    priors = []
    for index in sorted(others, key=lambda index: (_distance(index, workload), index.id))[:_NEAREST]:
        newest = {key_of(stored.config): stored for stored in database.trials(index.scope, index.shape)}
        priors.append(Prior(index.shape, [as_trial(stored) for stored in newest.values()]))
    return priors


def once_compiled(priors: list[Prior], workload: Workload) -> list[Config]:
    """The configs whose binaries may serve this shape too."""
    ran = {
        key_of(trial.config): trial.config
        for prior in priors
        for trial in prior.trials
        if trial.status == "ok"
    }
    return [config for config in ran.values() if config in workload.space]


def _distance(index: TrialIndex, workload: Workload) -> float:
    """In doublings of a size. Another device counts as several, and a GPU and a CPU as very many."""
    there, here = index.scope, workload.scope
    distance = 100.0 * ((there.sm_count == 0) != (here.sm_count == 0))
    for field, weight in (
        ("arch", 3),
        ("device", 1),
        ("dtype", 2),
        ("arguments", 1),
        ("code", 1),
        ("compiler", 0.5),
    ):
        distance += weight * (getattr(there, field) != getattr(here, field))
    for name in {*index.shape, *workload.shape}:
        one, other = index.shape.get(name), workload.shape.get(name)
        if isinstance(one, int) and isinstance(other, int) and is_size(one) and min(one, other) > 0:
            distance += abs(math.log2(one / other))
        else:
            distance += 2 * (one != other)
    return distance
