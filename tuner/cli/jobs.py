"""The commands that run kernels."""

from pathlib import Path
from typing import Annotated

import typer

from veritune.storage.dtypes import dtype_name
from veritune.storage.errors import InputError
from veritune.tuner.cli.arguments import Db, Json, Sizes, parse_config, parse_sizes
from veritune.tuner.cli.output import print_json, stdout_to_stderr

Address = Annotated[
    str, typer.Argument(metavar="KERNEL", help="A built-in name, package.module:name or file.py:name.")
]
Dtype = Annotated[str | None, typer.Option(help="Such as bfloat16 or bf16. [default: float32]")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. [default: a GPU if there is one]")]
Timeout = Annotated[float | None, typer.Option(help="Seconds for one compile or one run. [default: 60]")]
Seed = Annotated[int, typer.Option(help="For the search and the inputs.")]


def tune(
    address: Address,
    sizes: Sizes = None,
    dtype: Dtype = None,
    device: Device = None,
    trials: Annotated[
        int | None,
        typer.Option(help="Configs per shape. [default: while more pay]"),
    ] = None,
    seconds: Annotated[float | None, typer.Option(help="A limit for the whole job.")] = None,
    timeout: Timeout = None,
    seed: Seed = 0,
    cache: Annotated[str, typer.Option(help="Time with the GPU's L2 cache cold, or warm.")] = "cold",
    retune: Annotated[
        bool, typer.Option("--retune", help="Measure afresh, in place of going on from stored trials.")
    ] = False,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Try every config.")] = False,
    record: Annotated[
        Path | None, typer.Option(help="Write the trials to a CSV file for replay; one for each shape.")
    ] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Find the fastest right config for each shape, and store it."""
    from veritune.tuner.workers.spawner import prestart

    prestart()
    from veritune.storage.database import Database
    from veritune.tuner.cli import summary
    from veritune.tuner.cli.progress import progress_line
    from veritune.tuner.jobs import api
    from veritune.tuner.jobs.results import Interrupted

    workloads, dtype, database = parse_sizes(sizes), dtype and dtype_name(dtype), Database(db)
    if record is not None and (record.is_dir() or not record.parent.is_dir()):
        raise InputError(f"--record cannot write {record}: name a file in a folder that exists.")
    database.store.read([])  # Before the seconds that importing torch takes.
    status = 0
    with stdout_to_stderr(), progress_line() as progress:
        from veritune.tuner.cli.loading import load_kernel

        try:
            results = api.tune(
                load_kernel(address), workloads, dtype=dtype, device=device, db=database, trials=trials,
                seconds=seconds, timeout=timeout, seed=seed, cache=cache, retune=retune,
                exhaustive=exhaustive, progress=progress,
            )  # fmt: skip
        except Interrupted as interrupted:
            results, status = interrupted.results, 130
    if as_json:
        print_json([result.to_json() for result in results])
    else:
        summary.print_results(results, database.store.name)
    summary.print_first_error(results)
    if record is not None:
        summary.record(results, record)
    raise typer.Exit(status or int(any(result.winner is None for result in results)))


def check(
    address: Address,
    sizes: Sizes = None,
    config: Annotated[
        str | None, typer.Option(help="One config, as JSON or name=value words. [default: the whole space]")
    ] = None,
    dtype: Dtype = None,
    device: Device = None,
    trials: Annotated[int | None, typer.Option(help="Check a sample of this many configs.")] = None,
    timeout: Timeout = None,
    seed: Seed = 0,
    quick: Annotated[
        bool, typer.Option("--quick", help="Two runs on the shape itself, not the whole bucket.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check configs against the reference. Times nothing, and stores nothing."""
    from veritune.tuner.workers.spawner import prestart

    prestart()
    from veritune.tuner.cli import summary
    from veritune.tuner.cli.progress import progress_line
    from veritune.tuner.jobs import api
    from veritune.tuner.jobs.results import CheckFailed

    workloads, dtype, chosen = (
        parse_sizes(sizes),
        dtype and dtype_name(dtype),
        None if config is None else parse_config(config),
    )
    with stdout_to_stderr(), progress_line() as progress:
        from veritune.tuner.cli.loading import load_kernel

        try:
            reports = api.check(
                load_kernel(address), workloads, chosen, dtype=dtype, device=device, trials=trials,
                timeout=timeout, seed=seed, quick=quick, progress=progress,
            )  # fmt: skip
        except CheckFailed as failure:
            reports = failure.reports
    if as_json:
        print_json([report.to_json() for report in reports])
    else:
        summary.print_reports(reports)
    summary.print_first_error([report for report in reports if not report.passed])
    raise typer.Exit(int(not all(report.passed for report in reports)))
