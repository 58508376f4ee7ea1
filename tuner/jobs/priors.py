"""What is known of a kernel elsewhere, for a search to start from."""

import math

from veritune.storage.bucket import is_size
from veritune.storage.database import Database
from veritune.storage.formats.imported import size_names
from veritune.storage.records import Scope
from veritune.storage.selection import model_name
from veritune.storage.values import Config, Shape, key_of
from veritune.tuner.jobs.ledger import as_trial
from veritune.tuner.jobs.workloads import Workload
from veritune.tuner.search.evaluator import Prior

_NEAREST = 10


def find_priors(workload: Workload, database: Database) -> list[Prior]:
    """The trials on the nearest other shapes, devices, compilers and versions of the code."""
    own = workload.scope.id, key_of(workload.shape)
    others = [i for i in database.workloads(workload.kernel.name) if (i.scope.id, key_of(i.shape)) != own]
    priors = []
    for index in sorted(others, key=lambda index: (distance(index.scope, index.shape, workload), index.id))[
        :_NEAREST
    ]:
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


def as_sizes_of(workload: Workload, shape: Shape) -> dict[str, str]:
    """What the kernel calls the sizes of a stored shape, which another tool may have left unnamed."""
    taken = [parameter.name for parameter in workload.declaration.size_parameters() or ()]
    return size_names(shape, taken if len(taken) == len(shape) else list(workload.shape))


def distance(there: Scope, shape: Shape, workload: Workload) -> float:
    """In doublings of a size. Another device counts as several, and a GPU and a CPU as very many."""
    here, shape = workload.scope, {new: shape[old] for old, new in as_sizes_of(workload, shape).items()}
    total = 100.0 * (not there.is_imported and (there.sm_count == 0) != (here.sm_count == 0))
    total += model_name(there.device) != model_name(here.device)
    for field, weight in (("arch", 3), ("dtype", 2), ("arguments", 1), ("code", 1), ("compiler", 0.5)):
        total += weight * (getattr(there, field) != getattr(here, field))
    for name in {*shape, *workload.shape}:
        one, other = shape.get(name), workload.shape.get(name)
        if isinstance(one, int) and isinstance(other, int) and is_size(one) and min(one, other) > 0:
            total += abs(math.log2(one) - math.log2(other))
        else:
            total += 2 * (one != other)
    return total
