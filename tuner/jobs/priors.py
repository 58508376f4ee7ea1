"""What a search starts from: the kernel's trials elsewhere, and configs from other tools or older code."""

import functools
import heapq
import math
from typing import Any

from veritune.storage.database import Database
from veritune.storage.formats.imported import size_names
from veritune.storage.records import Entry, Scope, TrialIndex
from veritune.storage.selection import model_name
from veritune.storage.values import Config, Shape, Value, is_number, key_of
from veritune.tuner.declare.space import Grid
from veritune.tuner.jobs.trials import as_trial
from veritune.tuner.jobs.workload import Workload
from veritune.tuner.search.evaluator import Prior

_NEAREST = 10  # So many other workloads serve as priors.
_SEEDS, _LOOKED_AT = 3, 50  # So many imported configs are tried first, out of the nearest so many.


class PriorFinder:
    """Knows a kernel's workloads that have trials. It reads them once for a job, however long that is."""

    def __init__(self, database: Database, kernel: str) -> None:
        self._database, self._kernel = database, kernel

    @functools.cached_property
    def _indexes(self) -> dict[str, TrialIndex]:
        return {index.id: index for index in self._database.workloads(self._kernel)}

    def add(self, workload: Workload) -> None:
        """Notes that the job has stored trials on a workload."""
        index = TrialIndex(scope=workload.scope, shape=workload.shape)
        self._indexes[index.id] = index

    def nearest(self, workload: Workload) -> list[Prior]:
        """The trials on the nearest other shapes, devices, compilers and versions of the code."""
        own, distance = TrialIndex(scope=workload.scope, shape=workload.shape).id, _Distance(workload)
        others = ((distance(each.scope, each.shape), id) for id, each in self._indexes.items() if id != own)
        priors = []
        for index in (self._indexes[id] for _, id in heapq.nsmallest(_NEAREST, others)):
            newest = {key_of(each.config): each for each in self._database.trials(index.scope, index.shape)}
            priors.append(Prior(index.shape, [as_trial(stored) for stored in newest.values()]))
        return priors


def _size_names(workload: Workload, shape: Shape) -> dict[str, str]:
    """What the kernel calls the sizes of a stored shape, which another tool may have left unnamed."""
    taken = [parameter.name for parameter in workload.declaration.size_parameters() or ()]
    return size_names(shape, taken if len(taken) == len(shape) else list(workload.shape))


class _Distance:
    """From a workload to stored shapes, in doublings of a size. What they share is worked out once."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._shared: dict[tuple[str, ...], tuple[float, list[tuple[str, Any]]]] = {}

    def __call__(self, scope: Scope, shape: Shape) -> float:
        if (shared := self._shared.get(key := (scope.id, *shape))) is None:
            ours, names = self._workload.shape, _size_names(self._workload, shape)
            lacking = sum(size is not None for name, size in ours.items() if name not in names.values())
            sizes = [(old, ours.get(new)) for old, new in names.items()]
            shared = self._shared[key] = self._to_scope(scope) + 2 * lacking, sizes
        total, sizes = shared
        for name, size in sizes:
            if type(other := shape[name]) is type(size) is int and size > 0 < other:
                total += abs(math.log2(other) - math.log2(size))
            elif other != size:
                total += 2
        return total

    def _to_scope(self, there: Scope) -> float:
        """Another device counts as several doublings, and a CPU for a GPU as very many."""
        here = self._workload.scope
        total = 100.0 * (not there.is_imported and (there.sm_count == 0) != (here.sm_count == 0))
        total += model_name(there.device) != model_name(here.device)
        for field, weight in (("arch", 3), ("dtype", 2), ("arguments", 1), ("code", 1), ("compiler", 0.5)):
            total += weight * (getattr(there, field) != getattr(here, field))
        return total


def imported_configs(workload: Workload, database: Database) -> list[dict[str, Any]]:
    """What a search tries first: the nearest imported configs, each moved to the nearest in the space."""

    def nearest_first(entry: Entry) -> tuple[bool, float, str]:
        names = _size_names(workload, entry.shape)
        shared = {old: workload.shape[new] for old, new in names.items() if new in workload.shape}
        holds = entry.bucket.admits(shared)
        return not holds, distance(entry.scope, entry.shape), key_of(entry.config)

    distance = _Distance(workload)
    scopes = {i.scope.id: i.scope for i in database.indexes(workload.kernel.name) if i.scope.is_imported}
    entries = sorted(
        (entry for scope in scopes.values() for entry in database.in_scope(scope)), key=nearest_first
    )
    configs = (fitted(entry.config, workload, snap=True) for entry in entries[:_LOOKED_AT])
    return list({key_of(c): c for c in configs if c is not None and c in workload.chosen}.values())[:_SEEDS]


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
