"""Checks tables that exist: those that an engine ships, or those in a folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import veritune as vt
from veritune.storage import compilers
from veritune.storage.errors import InputError
from veritune.storage.formats.tables import Table, TableName
from veritune.storage.values import Config
from veritune.storage.wording import shown
from veritune.tuner.engines.engine import Engine
from veritune.tuner.engines.layers import FP8, INT4_WEIGHTS, QUANTS, Layer, split
from veritune.tuner.engines.models import ModelOptions
from veritune.tuner.engines.plan import TablePlan
from veritune.tuner.engines.results import EngineTable, RowStatus, TableRow

# What a mixture-of-experts table is checked with if there is no model, since its name says neither.
_HIDDEN_SIZE, _TOP_K, _GROUP = 4096, 8, 128


def check_tables(
    plan: TablePlan, folder: Path | None, batch_sizes: list[int] | None, options: dict[str, Any]
) -> list[EngineTable]:
    """With `batch_sizes`, only the rows that the engine picks for those. `options` are for `vt.check`."""
    engine, model, tables = plan.engine, plan.model_of_gpu(), []
    version = str(compilers.installed("triton")).removeprefix("triton ")
    for layer in plan.layers:
        names, place = plan.names(layer, model), folder or engine.own_folder(layer.kind)
        paths = [engine.find(name, place, version) for name in names]
        if paths[0] is None:
            tables.append(plan.table(layer, names[0], [], notes=[f"There is no such table in {place}."]))
            continue
        found = {path: name for path, name in zip(paths, names, strict=True) if path}
        outcomes = _check(plan, layer, [_load(path) for path in found], batch_sizes, options)
        for (path, name), rows in zip(found.items(), zip(*outcomes, strict=True), strict=True):
            keys = dict.fromkeys(row.tokens for row in rows)
            tables.append(plan.table(layer, name, keys, rows=list(rows), path=path))
    if folder and not any(table.path for table in tables):
        example = f", such as {tables[0].file}" if tables else f" on {model}"
        raise InputError(f"{folder} has no table that {engine.title} would read{example}.")
    return tables


def layers_in(folder: Path, engine: Engine, model: str, options: ModelOptions) -> list[Layer]:
    """The layers that a folder has tables for on a model of GPU. The options say what the names do not."""
    layers = {}
    for path in sorted(folder.rglob("*.json")):
        if (name := TableName.parse(path)) and name.kind in ("moe", "gemm"):
            layer = _layer_of(name, engine, options)
            if layer and engine.table_name(layer, model).file(engine.name) == path.name:
                layers[path.name] = layer
    return list(layers.values())


def _layer_of(name: TableName, engine: Engine, options: ModelOptions) -> Layer | None:
    sizes: dict[str, Any] = {
        size: value for size, value in name.sizes.items() if size not in ("down", "backend")
    }
    if (quant := sizes.get("quant")) not in (None, *QUANTS):
        return None
    if name.kind == "gemm":
        return Layer(**sizes) if quant == FP8 and sizes.get("block_n") else None
    layer = Layer(
        K=options.hidden_size or _HIDDEN_SIZE, topk=min(options.top_k or _TOP_K, sizes["E"]), **sizes
    )
    if quant == INT4_WEIGHTS:
        n = layer.N * engine.int4_packing
        return replace(layer, N=n, block_k=min(_GROUP, n & -n))
    return replace(layer, per_channel_quant=True) if quant and quant != FP8 and not layer.block_k else layer


def _load(path: Path) -> Table:
    table = Table.load(path)
    # A row's values become options of Triton, some of which name code to load.
    for key, row in table.rows.items():
        for name, value in row.items():
            if isinstance(value, str):
                raise InputError(f"{path}, key {key}: {shown(name)} is {shown(value)}. It must be a number.")
        if split(row)[0] != row:  # Here such a name would be taken for the second product's.
            raise InputError(f"{path}, key {key}: the engines have no parameter that starts with down_.")
    return table


def _check(
    plan: TablePlan, layer: Layer, tables: list[Table], batch_sizes: list[int] | None, options: dict[str, Any]
) -> list[list[TableRow]]:
    """For each range of batch sizes, how the row of each table fared. Both products are checked at once."""
    ranges = plan.ranges(*(table.rows for table in tables))
    chosen = [
        (low, top) for low, top in ranges if not batch_sizes or any(low <= m <= top for m in batch_sizes)
    ]
    chosen = chosen or ranges[-1:]
    keys = [[min(table.rows, key=lambda key: abs(key - low)) for table in tables] for low, _ in chosen]
    workloads = []
    for (low, top), own in zip(chosen, keys, strict=True):
        up, *down = (table.rows[key] for table, key in zip(tables, own, strict=True))
        row: Config = plan.engine.row(up, down[0] if down else None) if layer.E else up
        workloads.append(plan.workload(layer, min(max(own[0], low), top), row))
    options = options | {
        "dtype": plan.dtype,
        "device": plan.device,
        "buckets": {"M": [top for _, top in ranges]},
    }
    try:
        # A workload's row is its default, which is the first config to be checked.
        reports = vt.check(plan.engine.kernel(layer.kind), workloads, trials=1, **options)
    except AssertionError as failure:
        reports = failure.reports  # type: ignore[attr-defined]
    outcomes = []
    for covers, own, report in zip(chosen, keys, reports, strict=True):
        status: RowStatus = "ok" if report.passed else "unchecked"
        reasons = [*report.notes, *(trial.reason for trial in report.trials if trial.reason)]
        if report.rejected:
            status = "wrong" if report.rejected[0].status == "wrong" else "failed"
        reason = None if report.passed else " ".join(reasons)
        pairs = zip(tables, own, strict=True)
        outcomes.append(
            [TableRow(key, covers, status, table.rows[key], reason=reason) for table, key in pairs]
        )
    return outcomes
