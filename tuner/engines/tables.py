"""`vt.tables`: from a model's config to checked tables for an engine."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import veritune as vt
from veritune.storage.errors import InputError
from veritune.storage.formats import files
from veritune.storage.wording import shown
from veritune.tuner.engines.checking import check_tables, layers_in
from veritune.tuner.engines.engine import Engine, engine_named
from veritune.tuner.engines.layers import Layer
from veritune.tuner.engines.models import ModelConfig, ModelOptions
from veritune.tuner.engines.plan import TablePlan, checked_batch_sizes, is_local
from veritune.tuner.engines.results import EngineTable
from veritune.tuner.engines.tuning import TableTuning, tune_in_queue, tuning_with

_TIMEOUT_S = 60.0  # `vt.tune` would shorten it to fit a round's share of `seconds`, which no compile does.


def tables(
    model: str | os.PathLike[str] | None = None,
    *,
    engine: str | None = None,
    out: str | os.PathLike[str] | None = None,
    batch_sizes: Iterable[int] | None = None,
    max_batch_size: int | None = None,
    only: str | None = None,
    check: bool = False,
    dry_run: bool = False,
    install: bool = False,
    queue: bool = False,
    device: object = None,
    db: "vt.Database | str | os.PathLike[str] | None" = None,
    trials: int | None = None,
    seconds: float | None = None,
    timeout: float | None = None,
    seed: int = 0,
    retune: bool = False,
    progress: "Callable[[vt.Progress], None] | None" = None,
    tune: "Callable[..., list[vt.Result]] | None" = None,
    **sizes: Any,
) -> list[EngineTable]:
    """Tunes an engine's own Triton kernels for a model, and writes the tables that the engine reads.

    A table is written only if every row passed on all the batch sizes for which the engine will pick it.

    Args:
        model: A config.json, a folder that has one, or the model's id on the Hugging Face Hub.
        engine: "vllm" or "sglang". Left out: the one that is installed.
        out: The folder to write to; "tables" unless told. With `check`, the folder to check.
        batch_sizes: The tables' rows. Left out: the 18 of the engines' own scripts.
        max_batch_size: The last row is checked up to this; 16,384 unless told.
        only: "moe" for the experts' tables alone, or "gemm" for the dense ones.
        check: Tune nothing, and check the tables in `out`, or else those that the engine ships.
        dry_run: Only list the tables. With a GPU's name as `device`, this needs no GPU and no engine.
        install: Copy the dense tables into the engine's package, the only place where it looks for them.
        queue: Have the workers of `db` tune, and wait for them.
        device: "cuda:N". With `dry_run` or `queue`, a model such as "NVIDIA H200".
        seconds: A limit for the search. Every row is checked in full, even if that takes longer.
        tune: A function like `vt.tune` to run in its place, such as one that uses several GPUs.
        sizes: `tp` and `ep`, the GPUs that share each layer and its experts. Others replace the model's own
            values, or stand in for a model: `experts`, `top_k`, `hidden_size`, `intermediate_size`, `gated`,
            `fuse_shared_expert`, `dtype`, `quant`, `block_shape`, `per_channel`, `zero_points` and `gemms`.

    The other arguments are those of `tune`.
    """
    options, chosen = ModelOptions(**sizes), engine_named(engine)
    device = None if device is None else str(device)
    rows, folder = checked_batch_sizes(batch_sizes), None if out is None else Path(out).expanduser()
    checked_batch_sizes(None if max_batch_size is None else [max_batch_size], "--max-batch-size")
    if only not in (None, "moe", "gemm"):
        raise InputError(f"--only is moe or gemm, not {shown(only)}.")
    if check and (queue or install or tune):
        raise InputError(
            "--check runs here on one GPU and writes nothing, so it takes no --queue, --gpus or --install."
        )
    if queue and tune:
        raise InputError("With --queue the workers choose the GPUs, so it takes no --gpus.")
    if check and folder and not folder.is_dir():
        raise InputError(f"There is no folder {folder} to check.")
    if device is not None and not device.strip():
        raise InputError('--device is empty. Give cuda:N, or a name such as "NVIDIA H200".')

    config = ModelConfig(model, options)
    plan = TablePlan(chosen, [], config.dtype, device, max_batch_size)
    if check and folder and model is None and not (options.experts or options.gemms):
        layers = layers_in(folder, chosen, plan.model_of_gpu(), options)
    else:
        layers = _layers_of(config, chosen, options)
    plan = replace(plan, layers=[layer for layer in layers if only in (None, layer.kind)])
    if layers and not plan.layers:
        raise InputError(f"This model has no {only} tables. Dense ones are only for block fp8.")
    if dry_run:
        gpu = plan.model_of_gpu()
        return [plan.table(layer, name, rows) for layer in plan.layers for name in plan.names(layer, gpu)]

    chosen.own_folder("moe")  # An engine that is missing is named before anything slow begins.
    if device and not (queue or is_local(device)):
        raise InputError(
            f"--device is cuda or cuda:N here. A name such as {device} is for --dry-run and --queue."
        )
    if not (queue or tune):
        vt.prestart()
    shared: dict[str, Any] = {
        "timeout": timeout or _TIMEOUT_S,
        "seed": seed,
        "progress": progress and _without_rows(progress),
    }
    if check:
        return check_tables(plan, folder, None if batch_sizes is None else rows, shared)
    folder = folder or Path("tables")
    with files.reported("write"):
        folder.mkdir(parents=True, exist_ok=True)
    tuner = tune_in_queue if queue else tuning_with(tune or vt.tune)
    shared |= {"db": db, "trials": trials, "retune": retune}
    return TableTuning(plan, rows, folder, tuner, install=install, seconds=seconds, **shared).run()


def _layers_of(model: ModelConfig, engine: Engine, options: ModelOptions) -> list[Layer]:
    fuses = options.fuse_shared_expert
    return model.layers(options.ep == 1 and engine.fuses_shared_expert(model) if fuses is None else fuses)


def _without_rows(progress: "Callable[[vt.Progress], None]") -> "Callable[[vt.Progress], None]":
    """Shortens the shapes that a job reports to the sizes that tell its workloads apart."""

    def tell(step: "vt.Progress") -> None:
        shape = {name: step.shape[name] for name in ("M", "E", "N", "K") if name in step.shape}
        progress(replace(step, shape=shape))

    return tell
