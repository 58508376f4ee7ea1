"""Tunes a plan's rows, and writes the tables whose every row was checked.

The experts are tuned in two rounds. In the first, one config runs both products, and must beat the engine's
present choice. If the engine reads a `_down` table, the second round looks for a better config for the second
product alone. So no row is slower than what the engine runs today.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import veritune as vt
from veritune.storage.errors import InputError
from veritune.storage.formats.tables import Table, TableName
from veritune.storage.values import Config, words
from veritune.storage.wording import counted, listing
from veritune.tuner.engines.layers import ROUTINGS, Layer, split
from veritune.tuner.engines.plan import TablePlan
from veritune.tuner.engines.results import EngineTable, TableRow

_LEAST_SECONDS = 1.0
_PARAMETERS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")

Workloads = list[dict[str, Any]]


@dataclass(frozen=True)
class Tuned:
    """The entry that a workload got, if any, and what there is to say about it."""

    entry: "vt.Entry | None"
    notes: Sequence[str]


# Takes a kernel, workloads and the keywords of `vt.tune`.
Tuner = Callable[..., list[Tuned]]


def tuning_with(tune: Callable[..., "list[vt.Result]"]) -> Tuner:
    """`tune` is `vt.tune`, or a function like it."""

    def run(kernel: "vt.Kernel", workloads: Workloads, **options: Any) -> list[Tuned]:
        results = tune(kernel, workloads, **options)
        return [Tuned(result.entry, [*result.notes, *_wrong_configs(result)]) for result in results]

    return run


def _wrong_configs(result: "vt.Result") -> list[str]:
    wrong = [trial for trial in result.trials if trial.status == "wrong"]
    count = counted(len(wrong), "config")
    return [f"{count} gave wrong results. With {words(t.config)}, {t.reason}" for t in wrong[:1]]


def tune_in_queue(
    kernel: "vt.Kernel",
    workloads: Workloads,
    *,
    db: Any,
    seconds: float | None,
    progress: Any,
    **options: Any,
) -> list[Tuned]:
    """Has workers tune, and waits for them."""

    def tell(jobs: "vt.Submission") -> None:
        job = next((job for job in jobs if job.status == "running" and job.progress), None)
        if job and (step := job.progress):
            counts = sum(each.is_over for each in jobs) + 1, len(jobs), step.stage, step.done, step.expected
            progress(vt.Progress(kernel.name, job.shape, *counts, step.rejected, None, None))

    database = db if isinstance(db, vt.Database) else vt.Database(db)
    submission = vt.submit(
        kernel, workloads, db=database, seconds=seconds and seconds / len(workloads), **options
    )
    submission.wait(progress=progress and tell)
    entries = {entry.id: entry for entry in database.entries(kernel.name)}
    return [
        Tuned(entries.get(job.result.entry or ""), job.result.notes)
        if job.result
        else Tuned(None, [job.error or f"Its job was {job.status}."])
        for job in submission
    ]


@dataclass(frozen=True)
class _Row:
    """A row on its way through the rounds. It has an `entry` once it was checked on all that it `covers`."""

    layer: Layer
    tokens: int
    covers: tuple[int, int]
    entry: "vt.Entry | None" = None
    config: Config | None = None
    before_us: float | None = None
    notes: Sequence[str] = ()

    def is_covered_by(self, entry: "vt.Entry | None") -> bool:
        corners = [{"M": tokens} for tokens in self.covers] + [{"routing": ROUTINGS[-1]}] * bool(self.layer.E)
        return entry is not None and all(map(entry.bucket.admits, corners))

    def is_finished_by(self, entry: "vt.Entry | None") -> bool:
        """Whether an entry covers the row, and was timed beside the config that it is to replace."""
        return entry is not None and entry.default_us is not None and self.is_covered_by(entry)

    def after(self, tuned: Tuned) -> "_Row":
        if tuned.entry is None or not self.is_covered_by(tuned.entry):
            return replace(self, notes=[*self.notes, *tuned.notes])
        config = Layer(**tuned.entry.shape).row_for(tuned.entry.config)  # type: ignore[arg-type]
        before_us = tuned.entry.default_us if self.entry is None else self.before_us
        notes = [*self.notes, *tuned.notes]
        if self.entry is None and before_us is None:
            notes.append("The engine's present choice is wrong, or does not run.")
        return replace(self, entry=tuned.entry, config=config, before_us=before_us, notes=notes)


class TableTuning:
    """One run over a plan. `options` are keywords of `vt.tune`, and `seconds` is shared among the rounds."""

    def __init__(
        self,
        plan: TablePlan,
        batch_sizes: list[int],
        out: Path,
        tuner: Tuner,
        *,
        install: bool,
        seconds: float | None,
        **options: Any,
    ) -> None:
        self._plan, self._batch_sizes, self._tuner, self._options = plan, batch_sizes, tuner, options
        self._out, self._installs, self._ranges = out, install, plan.ranges(batch_sizes)
        self._deadline = seconds and time.monotonic() + seconds
        # The GPU is not known yet, so time is kept for every `_down` table that there may be.
        rounds = sum(len(plan.names(layer, "H100")) for layer in plan.layers)
        self._rows_left = rounds * len(batch_sizes)

    def run(self) -> list[EngineTable]:
        """The experts' tables are written before the dense ones are begun."""
        tables: list[EngineTable] = []
        for kind in dict.fromkeys(layer.kind for layer in self._plan.layers):
            layers = [layer for layer in self._plan.layers if layer.kind == kind]
            # From the largest down: the smallest batches have binaries that no other size shares.
            sizes = list(zip(self._batch_sizes, self._ranges, strict=True))[::-1]
            rows = self._round([_Row(layer, *size) for layer in layers for size in sizes])
            model = self._model_of_gpu(rows)
            if len(self._plan.names(layers[0], model)) > 1 and all(row.entry for row in rows):
                rows = self._round(rows)
            for layer in layers:
                tables += self._tables(layer, [row for row in rows[::-1] if row.layer == layer], model)
        return tables

    def _round(self, rows: list[_Row]) -> list[_Row]:
        seconds = None
        if self._deadline:
            seconds = max((self._deadline - time.monotonic()) * len(rows) / self._rows_left, _LEAST_SECONDS)
        self._rows_left -= len(rows)
        tuned = self._tune(rows, seconds=seconds)
        # The time limit is for the search. A row that it left unfinished goes straight to its finalists.
        late = [at for at, row in enumerate(rows) if seconds and not row.is_finished_by(tuned[at].entry)]
        finished = self._tune([rows[at] for at in late], seconds=None, trials=1, retune=False) if late else []
        for at, each in zip(late, finished, strict=True):
            tuned[at] = each
        return [row.after(each) for row, each in zip(rows, tuned, strict=True)]

    def _tune(self, rows: list[_Row], **options: Any) -> list[Tuned]:
        plan = self._plan
        workloads = [plan.workload(row.layer, row.tokens, row.config) for row in rows]
        options = {"dtype": plan.dtype, "device": plan.device, **self._options, **options}
        buckets = {"M": [top for _, top in self._ranges]}
        return self._tuner(plan.engine.kernel(rows[0].layer.kind), workloads, buckets=buckets, **options)

    def _model_of_gpu(self, rows: list[_Row]) -> str:
        models = sorted({row.entry.device for row in rows if row.entry})
        if len(models) > 1:
            raise InputError(
                f"A table is for one model of GPU, but its rows were tuned on {listing(models)}."
            )
        if not models:  # No table will be written, but the report should still name it.
            with contextlib.suppress(InputError):  # The workers have the GPUs.
                return self._plan.model_of_gpu()
        return models[0] if models else "unknown"

    def _tables(self, layer: Layer, rows: list[_Row], model: str) -> Iterator[EngineTable]:
        for product, name in enumerate(self._plan.names(layer, model)):
            shown, notes = [_table_row(row, product) for row in rows], [] if product else _notes(rows)
            table = self._plan.table(layer, name, self._batch_sizes, rows=shown, notes=notes)
            entry = rows[0].entry
            yield self._written(table, name, entry.scope.compiler) if table.passed and entry else table

    def _written(self, table: EngineTable, name: TableName, compiler: str) -> EngineTable:
        engine, version = self._plan.engine, compiler.removeprefix("triton ").partition("+")[0]
        path, usage = self._out / name.path(engine.name, version), engine.usage(table.kind, self._out)
        notes = list(table.notes)
        own = None if table.is_down else engine.find(name, engine.own_folder(table.kind), version)
        if own and len(hidden := Table.load(own).rows) > len(table.rows):
            notes.append(
                f"It takes the place of {engine.title}'s own table, which has {len(hidden)} rows. "
                "Batches far from these sizes may be slower than before."
            )
        has_version = table.kind in engine.names_triton_in
        Table({row.tokens: row.config or {} for row in table.rows}, version if has_version else None).save(
            path
        )
        if table.kind == "moe":
            engine.keep_own_tables(self._out)
        elif self._installs:
            usage = f"The dense tables are installed in {engine.install(path).parent}."
        return replace(table, path=path, usage=usage, notes=notes)


def _table_row(row: _Row, product: int) -> TableRow:
    if row.entry is None or row.config is None:
        return TableRow(row.tokens, row.covers, "unchecked", reason=" ".join(row.notes[:2]))
    config = split(row.config)[product]
    in_order = {name: config[name] for name in (*_PARAMETERS, *config) if name in config}
    return TableRow(row.tokens, row.covers, "ok", in_order, row.before_us, row.entry.time_us)


def _notes(rows: list[_Row]) -> list[str]:
    """What was said of the rows that passed, with each thing said once."""
    tokens: dict[str, dict[int, None]] = {}
    for row in rows:
        for note in row.notes if row.entry else ():
            tokens.setdefault(note, {})[row.tokens] = None
    return [note if len(at) == len(rows) else f"At M={listing(at)}: {note}" for note, at in tokens.items()]
