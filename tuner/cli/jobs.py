"""The commands that run kernels."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from veritune.storage.errors import InputError
from veritune.tuner.cli.arguments import Db, Json, Sizes, parse_config
from veritune.tuner.cli.output import print_json, stdout_to_stderr
from veritune.tuner.cli.requests import Address, DryRun, Job, Shapes, planned, read_request

if TYPE_CHECKING:
    from veritune.storage.database import Database
    from veritune.tuner.jobs.request import Request
    from veritune.tuner.jobs.results import Result
    from veritune.tuner.jobs.running import Tell

Dtype = Annotated[str | None, typer.Option(help="Such as bfloat16 or bf16; commas sweep. [default: float32]")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. [default: a GPU if there is one]")]
Timeout = Annotated[float | None, typer.Option(help="Seconds for one compile or one run. [default: 60]")]
Seed = Annotated[int | None, typer.Option(help="For the search and the inputs. [default: 0]")]
Trials = Annotated[int | None, typer.Option(help="Configs per shape. [default: while more pay]")]
Cache = Annotated[
    str | None, typer.Option(help="Time with the GPU's L2 cache cold, or warm. [default: cold]")
]
Retune = Annotated[bool | None, typer.Option(help="Measure afresh, in place of going on from stored trials.")]
Exhaustive = Annotated[bool | None, typer.Option(help="Try every config.")]
Gpus = Annotated[str | None, typer.Option(help="Use several GPUs at once: all, or their numbers, as in 0,2.")]


def tune(
    address: Address = None,
    sizes: Sizes = None,
    shapes: Shapes = None,
    job: Job = None,
    misses: Annotated[
        bool, typer.Option("--misses", help="Tune the calls that missed: KERNEL's, or the built-in kernels'.")
    ] = False,
    dtype: Dtype = None,
    device: Device = None,
    gpus: Gpus = None,
    trials: Trials = None,
    seconds: Annotated[float | None, typer.Option(help="A limit for the whole job.")] = None,
    timeout: Timeout = None,
    seed: Seed = None,
    cache: Cache = None,
    retune: Retune = None,
    exhaustive: Exhaustive = None,
    record: Annotated[
        Path | None, typer.Option(help="Write the trials to a CSV file for replay; one for each shape.")
    ] = None,
    db: Db = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Find the fastest right config for each shape, and store it."""
    if misses:
        if sizes or shapes or job or record or "=" in (address or ""):
            raise InputError(
                "--misses has its own shapes, so it takes no SIZES, --shapes, --job or --record."
            )
        if gpus is not None:
            raise InputError("tune --misses uses one GPU. For several: worker --misses --burst --gpus all.")
        from veritune.tuner.cli.tuning_misses import tune_misses

        raise typer.Exit(tune_misses(
            address, db, dry_run, as_json, dtype=dtype, device=device, trials=trials, seconds=seconds,
            timeout=timeout, seed=seed, cache=cache, retune=retune, exhaustive=exhaustive,
        ))  # fmt: skip
    request = read_request(
        address, sizes, shapes, job, dtype=dtype, device=device, db=db, trials=trials, seconds=seconds,
        timeout=timeout, seed=seed, cache=cache, retune=retune, exhaustive=exhaustive,
    )  # fmt: skip
    if record is not None and (record.is_dir() or not record.parent.is_dir()):
        raise InputError(f"--record cannot write {record}: name a file in a folder that exists.")
    if dry_run:
        _list_workloads(request, job, as_json)
    from veritune.tuner.workers.spawner import prestart

    if gpus is None:
        prestart()
    from veritune.storage.database import Database
    from veritune.storage.stores.overwriting import refuse_to_overwrite
    from veritune.tuner.cli import summary
    from veritune.tuner.cli.progress import progress_line
    from veritune.tuner.jobs.results import Interrupted

    database = Database(request.db)
    database.store.read([])  # Before the seconds that importing torch takes.
    if record is not None:
        refuse_to_overwrite(record, database.store.name, "trials.csv")
    status = 0
    with stdout_to_stderr(), progress_line() as progress:
        try:
            results = _tuned(request, job, gpus, database, progress)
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


def _tuned(
    request: "Request", job: str | None, gpus: str | None, database: "Database", progress: "Tell"
) -> list["Result"]:
    if gpus is not None:
        from veritune.tuner.cli.ordering import pieces, spread_over

        with spread_over(gpus, request, job) as spread:
            return spread.tune(pieces(planned(request, job)), progress)
    tasks = planned(request, job)
    from veritune.tuner.jobs.running import tune_job

    return tune_job(request, tasks, database, progress)


def check(
    address: Address = None,
    sizes: Sizes = None,
    shapes: Shapes = None,
    job: Job = None,
    config: Annotated[
        str | None, typer.Option(help="One config, as JSON or name=value words. [default: the whole space]")
    ] = None,
    dtype: Dtype = None,
    device: Device = None,
    trials: Annotated[int | None, typer.Option(help="Check a sample of this many configs.")] = None,
    timeout: Timeout = None,
    seed: Seed = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Two runs on the shape itself, not the whole bucket.")
    ] = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Check configs against the reference. Times nothing, and stores nothing."""
    request = read_request(
        address, sizes, shapes, job, dtype=dtype, device=device, trials=trials, timeout=timeout, seed=seed
    )
    chosen = None if config is None else parse_config(config)
    if chosen is not None and len({part.address for part in request.parts}) > 1:
        raise InputError(f"--config is for one kernel, and {job} has several. Name one before --job.")
    if dry_run:
        _list_workloads(request, job, as_json)
    from veritune.tuner.workers.spawner import prestart

    prestart()
    from veritune.tuner.cli import summary
    from veritune.tuner.cli.progress import progress_line

    with stdout_to_stderr(), progress_line() as progress:
        tasks = planned(request, job)
        from veritune.tuner.jobs.running import check_job

        reports = check_job(request, tasks, chosen, progress, quick=quick)
    if as_json:
        print_json([report.to_json() for report in reports])
    else:
        summary.print_reports(reports)
    summary.print_first_error([report for report in reports if not report.passed])
    raise typer.Exit(int(not all(report.passed for report in reports)))


def _list_workloads(request: "Request", job: str | None, as_json: bool) -> NoReturn:
    from veritune.tuner.cli import summary
    from veritune.tuner.jobs.running import check_device

    with stdout_to_stderr():
        tasks = planned(request, job)
    check_device(request)
    workloads = [
        {
            "kernel": task.kernel.name,
            "shape": each.sizes,
            "dtype": each.dtype or "float32",
            "from": each.place,
        }
        for task in tasks
        for each in task.workloads
    ]
    if as_json:
        print_json(workloads)
    else:
        summary.print_workloads(workloads)
    raise typer.Exit
