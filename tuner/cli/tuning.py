"""The commands that run kernels."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from veritune.storage.errors import InputError
from veritune.storage.values import dtype_name, words
from veritune.storage.wording import counted
from veritune.tuner.cli.arguments import Db, Json, Sizes, parse_config, parse_sizes
from veritune.tuner.cli.entries import print_misses
from veritune.tuner.cli.job_options import (
    Address,
    Cache,
    Device,
    DryRun,
    Dtype,
    Exhaustive,
    Gpus,
    Job,
    Retune,
    Seed,
    Shapes,
    Timeout,
    Trials,
    planned,
    read_request,
)
from veritune.tuner.cli.output import (
    gain,
    microseconds,
    plain,
    print_json,
    print_table,
    say,
    stdout_to_stderr,
)
from veritune.tuner.lookup import cures

if TYPE_CHECKING:
    from veritune.storage.database import Database
    from veritune.tuner.jobs.request import Request
    from veritune.tuner.jobs.results import Result
    from veritune.tuner.jobs.running import Tell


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
    from veritune.storage.sharing.exporting import refuse_to_overwrite
    from veritune.tuner.cli import summary
    from veritune.tuner.cli.output import progress_line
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
    from veritune.tuner.cli.output import progress_line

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


if TYPE_CHECKING:
    from veritune.storage.misses import Missed
    from veritune.tuner.jobs.missed import MissTuner
    from veritune.tuner.lookup.kernel import Kernel


def tune_misses(address: str | None, db: str | None, dry_run: bool, as_json: bool, **flags: Any) -> int:
    """Gives the exit status."""
    from veritune.storage.database import Database
    from veritune.tuner.jobs.options import Options
    from veritune.tuner.workers.spawner import prestart

    flags = {name: value for name, value in flags.items() if value is not None}
    if "," in flags.get("dtype", ""):
        raise InputError("With --misses, --dtype chooses one dtype's. Leave it out for all.")
    Options(**flags)
    database = Database(db)
    database.store.read([])
    if not dry_run:
        prestart()
    from veritune.tuner.cli import summary
    from veritune.tuner.cli.output import progress_line
    from veritune.tuner.jobs.results import Interrupted

    with stdout_to_stderr(), progress_line() as progress:
        from veritune.tuner.jobs.missed import MissTuner

        tuner, status = MissTuner(database, Options(**flags, progress=progress)), 0
        chosen, notes = _choose(address, tuner)
        try:
            for kernel, missed in () if dry_run else chosen:
                tuner.tune(kernel, missed)
        except KeyboardInterrupt as interrupt:
            status, tuner.results = (
                130,
                interrupt.results if isinstance(interrupt, Interrupted) else tuner.results,
            )
    listed = [each for _, missed in chosen for each in missed]
    if as_json:
        print_json([each.to_json() for each in (listed if dry_run else tuner.results)])
    elif dry_run and listed:
        print_misses(listed)
    elif tuner.results:
        summary.print_results(tuner.results, database.store.name)
    summary.print_first_error(tuner.results)
    lines = [*tuner.left, *notes]
    if not (lines or tuner.results or status or (dry_run and listed)):
        lines = [f"There are no misses to tune in {database.store.name}."]
    for line in lines:
        say(line)
    return status or int(bool(tuner.left) or any(result.winner is None for result in tuner.results))


def _choose(
    address: str | None, tuner: "MissTuner"
) -> tuple[list[tuple["Kernel", list["Missed"]]], list[str]]:
    """The misses to tune here, by kernel, and what to say of the rest."""
    from veritune.tuner.cli.loading import kernel_of_miss, load_kernel

    named = None if address is None else load_kernel(address)
    chosen, notes = defaultdict(list), Counter[str]()
    for missed in tuner.waiting(named.name if named else None):
        miss = missed.last
        kernel = kernel_of_miss(miss, named)
        if not tuner.is_for_this_device(missed):
            notes[f"{miss.scope.kernel} has {{}} on {miss.scope.device}. Run this there."] += 1
        elif kernel is not None:
            chosen[kernel].append(missed)
        else:
            notes[_advice(missed)] += 1
    return list(chosen.items()), [
        note.replace("{}", counted(n, "missed shape"), 1) for note, n in notes.items()
    ]


def _advice(missed: "Missed") -> str:
    name = missed.last.scope.kernel
    if cures.is_autotuned(missed.last):
        return f"{name} has {{}}. Run its program under `veritune run --tune`, or within vt.tuning()."
    return f"{name} has {{}}, and is not built in. If you trust its code, run: {cures.for_miss(missed.last)}"


if TYPE_CHECKING:
    from veritune.tuner.jobs.results import Verification


def verify(
    address: Annotated[
        str | None,
        typer.Argument(
            metavar="KERNEL", help="A built-in name, package.module:name or file.py:name.", show_default=False
        ),
    ] = None,
    sizes: Annotated[
        list[str] | None,
        typer.Argument(help="name=value words, for sizes that an entry lacks.", show_default=False),
    ] = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Write nothing. Exit status 1 unless every entry is current and right."),
    ] = False,
    bundled: Annotated[
        bool, typer.Option("--bundled", help="Check the entries that ship with the kernel, not your own.")
    ] = False,
    rewrite: Annotated[
        bool, typer.Option("--rewrite", help="Where --db is an exported file, add the outcome to that file.")
    ] = False,
    dtype: Annotated[
        str | None, typer.Option(help="For imported entries that name none. [default: float32]")
    ] = None,
    device: Device = None,
    timeout: Timeout = None,
    seed: Annotated[int, typer.Option(help="For the inputs.")] = 0,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Check a kernel's entries here: adopt the stale and the imported, and revoke the wrong."""
    from veritune.tuner.workers.spawner import prestart

    if address is None:
        raise InputError(f"Name the kernel to verify.{_waiting(db)}")
    prestart()
    from veritune.storage.database import Database
    from veritune.storage.stores.json_file import JsonStore
    from veritune.storage.stores.memory import DryRunStore
    from veritune.tuner.cli.output import progress_line
    from veritune.tuner.jobs import api

    (given, *others), dtype, database = parse_sizes(sizes), dtype and dtype_name(dtype), Database(db)
    if others:
        raise InputError("verify takes one value for each size.")
    database.store.read([])  # Before the seconds that importing torch takes.
    file = database.store if isinstance(database.store, JsonStore) and not check else None
    if file is not None:
        if not rewrite:
            raise InputError(
                f"{file.name} is an exported file, which is read-only. Add --rewrite, or --check."
            )
        file.prove_writable()
        database = Database(DryRunStore(file))
    with stdout_to_stderr(), progress_line() as progress:
        from veritune.tuner.cli.loading import load_kernel

        found = api.verify(
            load_kernel(address), check=check, sizes=given, dtype=dtype, device=device, db=database,
            bundled=bundled, timeout=timeout, seed=seed, progress=progress,
        )  # fmt: skip
    if file is not None:
        Database(file).import_(database)
    if as_json:
        print_json([verification.to_json() for verification in found])
    elif found:
        _print(found)
    raise typer.Exit(int(not found or not all(verification.passed for verification in found)))


def _waiting(db: str | None) -> str:
    from veritune.storage.database import Database
    from veritune.tuner.lookup.staleness import Staleness

    staleness = Staleness(entries := Database(db).entries())
    commands = cures.cures([(entry, staleness.reason(entry)) for entry in entries], db)
    return f" For the stale and imported entries here, run: {'; '.join(commands)}" if commands else ""


def _print(found: Sequence["Verification"]) -> None:
    from veritune.tuner.jobs.results import REPRODUCE

    rows = [
        [
            *(words(each.shape), (each.stored or each.entry).dtype or "-", words(each.config), each.status),
            *(microseconds(each.time_us), gain(each.default_us, each.time_us)),
        ]
        for each in found
    ]
    print_table(["shape", "dtype", "config", "status", "time", "vs default"], rows)
    for reason in dict.fromkeys(each.reason for each in found if each.reason):
        concerned = [words(each.shape) or "no sizes" for each in found if each.reason == reason]
        lead = "" if len(concerned) == len(found) > 1 else f"{'; '.join(concerned)}: "
        print(plain(lead + reason.replace(REPRODUCE, "\n    ")))
    counts = Counter(each.status for each in found)
    advice = " Run verify without --check to mend that." if counts["stale"] or counts["wrong"] else ""
    advice += " Tune the shapes that were rejected." if counts["revoked"] or counts["failed"] else ""
    print(", ".join(f"{count} {status}" for status, count in counts.items()) + f".{advice}")


def replay(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help="Recordings: CSV from `tune --record`, Kernel Tuner caches or T4 files, gzipped or not.",
        ),
    ],
    trials: Annotated[
        int | None, typer.Option(min=1, help="Configs to try in each file. Left out: the search decides.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Searches of each file, with the seeds 0, 1, ...")] = 1,
    batch: Annotated[int, typer.Option(min=1, help="Configs to pick before any of their times is seen.")] = 4,
    transfer: Annotated[
        bool, typer.Option("--transfer", help="Start each file from the trials on the files before it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run the search on recorded timings, with no GPU, and show how near it came to the best config."""
    # Optuna takes a while to import, and other commands should not wait for it.
    from veritune.tuner.search import replay as replaying

    recordings = [replaying.Recording(file) for file in files]
    by_seed = [
        replaying.replay(recordings, trials=trials, seed=seed, batch=batch, transfer=transfer)
        for seed in range(seeds)
    ]
    by_file = list(zip(*by_seed, strict=True))
    if as_json:
        records = [
            {
                "file": run.file,
                "seed": run.seed,
                "tried": [dict(trial.config) for trial in run.tried],
                "fraction": run.fraction,
            }
            for runs in by_file
            for run in runs
        ]
        typer.echo(json.dumps(records))
        return

    typer.echo("Share of the best config's speed that the search found:")
    typer.echo(f"{'mean':>6} {'worst':>6} {'trials':>7} {'configs':>8}  file")
    for recording, runs in zip(recordings, by_file, strict=True):
        fractions = [run.fraction for run in runs]
        tried = statistics.fmean(len(run.tried) for run in runs)
        typer.echo(
            f"{statistics.fmean(fractions):6.3f} {min(fractions):6.3f} {tried:7.0f} "
            f"{len(recording.trials):8}  {recording.file}"
        )
    if len(recordings) > 1:
        fractions = [run.fraction for runs in by_file for run in runs]
        typer.echo(f"{statistics.fmean(fractions):6.3f} {min(fractions):6.3f} {'':7} {'':8}  all")
