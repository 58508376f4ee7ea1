"""What a search starts from: the kernel's trials elsewhere, and configs from other tools or older code."""

import math
from typing import Any

from veritune.storage.bucket import is_size
from veritune.storage.database import Database
from veritune.storage.formats.imported import size_names
from veritune.storage.records import Entry, Scope
from veritune.storage.selection import model_name
from veritune.storage.values import Config, Shape, Value, is_number, key_of
from veritune.tuner.declare.space import Grid
from veritune.tuner.jobs.trials import as_trial
from veritune.tuner.jobs.workload import Workload
from veritune.tuner.search.evaluator import Prior

_NEAREST = 10  # So many other workloads serve as priors.
_SEEDS, _LOOKED_AT = 3, 50  # So many imported configs are tried first, out of the nearest so many.


def find_priors(workload: Workload, database: Database) -> list[Prior]:
    """The trials on the nearest other shapes, devices, compilers and versions of the code."""
    own = workload.scope.id, key_of(workload.shape)
    others = [i for i in database.workloads(workload.kernel.name) if (i.scope.id, key_of(i.shape)) != own]
    others.sort(key=lambda index: (_distance(index.scope, index.shape, workload), index.id))
    priors = []
    for index in others[:_NEAREST]:
        newest = {key_of(stored.config): stored for stored in database.trials(index.scope, index.shape)}
        priors.append(Prior(index.shape, [as_trial(stored) for stored in newest.values()]))
    return priors


def _size_names(workload: Workload, shape: Shape) -> dict[str, str]:
    """What the kernel calls the sizes of a stored shape, which another tool may have left unnamed."""
    taken = [parameter.name for parameter in workload.declaration.size_parameters() or ()]
    return size_names(shape, taken if len(taken) == len(shape) else list(workload.shape))


def _distance(there: Scope, shape: Shape, workload: Workload) -> float:
    """Measured in doublings of a size. Another device counts as several, and a CPU for a GPU as very many."""
    here, shape = workload.scope, {new: shape[old] for old, new in _size_names(workload, shape).items()}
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


def imported_configs(workload: Workload, database: Database) -> list[dict[str, Any]]:
    """What a search tries first: the nearest imported configs, each moved to the nearest in the space."""

    def nearest_first(entry: Entry) -> tuple[bool, float, str]:
        names = _size_names(workload, entry.shape)
        shared = {old: workload.shape[new] for old, new in names.items() if new in workload.shape}
        holds = entry.bucket.admits(shared)
        return not holds, _distance(entry.scope, entry.shape, workload), key_of(entry.config)

    scopes = {i.scope.id: i.scope for i in database.indexes(workload.kernel.name) if i.scope.is_imported}
    entries = sorted(
        (entry for scope in scopes.values() for entry in database.in_scope(scope)), key=nearest_first
    )
    configs = (fitted(entry.config, workload, snap=True) for entry in entries[:_LOOKED_AT])
    return list({key_of(c): c for c in configs if c is not None and c in workload.space}.values())[:_SEEDS]


def fitted(config: Config, workload: Workload, *, snap: bool = False) -> dict[str, Any] | None:
    """Fits a config to today's space. It loses unknown parameters, and takes new ones from the default.

    A number may lie outside the space, unless `snap` moves it to the nearest inside. Any other value may
    name code to run, so it must be one that the author listed.
    """
    if config in workload.space or key_of(config) == key_of(workload.default):
        return dict(config)
    best, best_score = None, (False, 0, 0)
    for grid in workload.space.grids:
        shared = grid.keys() & config.keys()
        if shared and (made := _on_grid(config, grid, workload.default, snap)) is not None:
            score = made in workload.space, sum(config[name] in grid[name] for name in shared), len(shared)
            if score > best_score:
                best, best_score = made, score
    return best


def _on_grid(config: Config, grid: Grid, default: Config, snap: bool) -> dict[str, Value] | None:
    made = {}
    for name, values in grid.items():
        wanted: Any = config.get(name, default.get(name))
        numbers: list[Any] = [value for value in values if is_number(value)]
        if wanted in values:
            made[name] = values[values.index(wanted)]  # Other tools write 1 for True.
        elif name not in config:
            made[name] = values[0]
        elif numbers and is_number(wanted):
            made[name] = min(numbers, key=lambda number: abs(number - wanted)) if snap else wanted
        else:
            return None
    return made
