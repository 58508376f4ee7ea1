"""Configs from other tools and from older code, put in the terms of a kernel's space."""

from typing import Any

from veritune.storage.database import Database
from veritune.storage.records import Entry
from veritune.storage.values import Config, Value, is_number, key_of
from veritune.tuner.declare.space import Grid
from veritune.tuner.jobs.priors import as_sizes_of, distance
from veritune.tuner.jobs.workloads import Workload

_SEEDS, _LOOKED_AT = 3, 50


def imported_configs(workload: Workload, database: Database) -> list[dict[str, Any]]:
    """What a search tries first: the nearest imported configs, each moved to the nearest in the space."""

    def remoteness(entry: Entry) -> tuple[bool, float, str]:
        names = as_sizes_of(workload, entry.shape)
        shared = {old: workload.shape[new] for old, new in names.items() if new in workload.shape}
        holds = entry.bucket.admits(shared)
        return not holds, distance(entry.scope, entry.shape, workload), key_of(entry.config)

    scopes = {i.scope.id: i.scope for i in database.indexes(workload.kernel.name) if i.scope.is_imported}
    entries = sorted(
        (entry for scope in scopes.values() for entry in database.in_scope(scope)), key=remoteness
    )
    configs = (fitted(entry.config, workload, snap=True) for entry in entries[:_LOOKED_AT])
    return list({key_of(c): c for c in configs if c is not None and c in workload.space}.values())[:_SEEDS]


def fitted(config: Config, workload: Workload, *, snap: bool = False) -> dict[str, Any] | None:
    """`config` less the parameters that the kernel lacks, and with the default's values for those it adds.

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
