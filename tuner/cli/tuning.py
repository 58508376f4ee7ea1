"""The commands that run kernels or their search: `tune`, `check`, `verify` and `replay`.

Each checks its arguments first, then starts the fork server, and only then imports torch. So a mistake is
reported at once, and this process and the fork server import torch at the same time.
"""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

from typer import Argument, Exit, Option, echo

from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.misses import MissedShape
from veritune.storage.values import dtype_name
from veritune.storage.wording import counted
from veritune.tuner.cli import arguments
from veritune.tuner.cli.entries import print_misses
from veritune.tuner.cli.loading import kernel_of_miss, load_kernel, planned
from veritune.tuner.cli.output import INTERRUPTED, print_json, progress_line, say, stdout_to_stderr
from veritune.tuner.cli.recordings import Recordings
from veritune.tuner.cli.worker import tune_on_gpus
from veritune.tuner.lookup import hints
from veritune.tuner.lookup.staleness import Staleness

if TYPE_CHECKING:
    from veritune.tuner.jobs.job_file import JobSpec
    from veritune.tuner.jobs.misses import MissTuner
    from veritune.tuner.lookup.kernel import Kernel


def tune(
    address: arguments.Address = None,
    sizes: arguments.Sizes = None,
    shapes: arguments.Shapes = None,
    job: arguments.Job = None,
    misses: arguments.Misses = False,
    dtype: arguments.Dtype = None,
    device: arguments.Device = None,
    gpus: arguments.Gpus = None,
    trials: arguments.Trials = None,
    seconds: arguments.Seconds = None,
    timeout: arguments.Timeout = None,
    seed: arguments.Seed = None,
    cache: arguments.Cache = None,
    retune: arguments.Retune = None,
    exhaustive: arguments.Exhaustive = None,
    space: arguments.Space = None,
    record: Annotated[
        Path | None,
        Option(help="Also write the trials to a CSV file for `veritune replay`, one file for each shape."),
    ] = None,
    force: arguments.Force = False,
    db: arguments.Db = None,
    dry_run: arguments.DryRun = False,
    as_json: arguments.Json = False,
) -> None:
    """Find and store the fastest correct config for each shape.

    Running the same command again resumes an interrupted job. The exit status is 1 if a shape has no winner.

    Example: `veritune tune matmul M=1024,4096 N=4096 K=4096 --dtype bf16`
    """
    flags: dict[str, Any] = {
        "dtype": dtype, "device": device, "trials": trials, "seconds": seconds, "timeout": timeout,
        "seed": seed, "cache": cache, "retune": retune, "exhaustive": exhaustive, "space": space,
    }  # fmt: skip
    if misses:
        if sizes or shapes or job or record or "=" in (address or ""):
            raise InputError(
                "--misses has its own shapes, so it takes no SIZES, --shapes, --job or --record."
            )
        if gpus is not None:
            raise InputError("tune --misses uses one GPU. For several: worker --misses --burst --gpus all.")
        _tune_misses(address, flags, db, dry_run, as_json)
    request = arguments.read_request(address, sizes, shapes, job, db=db, **flags)
    if record is not None:
        recordings = Recordings(record, Database(request.db).store.name, force)
        with stdout_to_stderr():
            recordings.refuse_to_overwrite(lambda: planned(request, job))
    if dry_run:
        _list_workloads(request, job, as_json)
    if gpus is None:
        _start_fork_server()
    from veritune.tuner.cli import summary
    from veritune.tuner.jobs.results import Interrupted

    database, status = arguments.readable_database(request.db), 0
    with stdout_to_stderr(), progress_line() as progress:
        try:
            if gpus is not None:
                results = tune_on_gpus(gpus, request, job, progress)
            else:
                tasks = planned(request, job)
                from veritune.tuner.jobs.plan import tune_job

                results = tune_job(request, tasks, database, progress)
        except Interrupted as interrupted:
            results, status = interrupted.results, INTERRUPTED
    try:
        summary.print_results(results, database.store.name, as_json=as_json)
    finally:  # Also if standard output is lost.
        if record is not None:
            recordings.write(results)
    raise Exit(status or int(any(result.winner is None for result in results)))


def check(
    address: arguments.Address = None,
    sizes: arguments.Sizes = None,
    shapes: arguments.Shapes = None,
    job: arguments.Job = None,
    config: Annotated[
        str | None,
        Option(help="Check only this config, given as JSON or as name=value words. [default: every config]"),
    ] = None,
    space: arguments.Space = None,
    dtype: arguments.Dtype = None,
    device: arguments.Device = None,
    trials: Annotated[int | None, Option(help="Check a sample of this many configs.")] = None,
    timeout: arguments.Timeout = None,
    seed: arguments.Seed = None,
    quick: Annotated[
        bool,
        Option("--quick", help="Run each config only twice, on the given shape and not across its bucket."),
    ] = False,
    dry_run: arguments.DryRun = False,
    as_json: arguments.Json = False,
) -> None:
    """Check that a kernel's configs give correct results.

    It times nothing and stores nothing. The exit status is 1 unless all passed.

    Example: `veritune check my_kernels.py:row_sum rows=64 cols=1000`
    """
    flags: dict[str, Any] = {"dtype": dtype, "device": device, "trials": trials, "timeout": timeout}
    request = arguments.read_request(address, sizes, shapes, job, seed=seed, space=space, **flags)
    if config is not None and space:
        raise InputError("Give --config for one config, or --space for several, and not both.")
    chosen = None if config is None else arguments.parse_config(config)
    if chosen is not None and len({part.address for part in request.parts}) > 1:
        raise InputError(f"--config is for one kernel, and {job} has several. Name one before --job.")
    if dry_run:
        _list_workloads(request, job, as_json)
    _start_fork_server()
    from veritune.tuner.cli import summary

    with stdout_to_stderr(), progress_line() as progress:
        tasks = planned(request, job)
        from veritune.tuner.jobs.plan import check_job

        reports = check_job(request, tasks, chosen, progress, quick=quick)
    summary.print_reports(reports, as_json=as_json)
    raise Exit(int(not all(report.passed for report in reports)))


def verify(
    address: Annotated[str | None, Argument(metavar="KERNEL", help=arguments.ADDRESS_HELP)] = None,
    sizes: Annotated[
        list[str] | None,
        Argument(metavar="SIZES", help="Values for sizes that an entry does not have, as in k=8."),
    ] = None,
    check: Annotated[
        bool,
        Option(
            "--check", help="Write nothing, and exit with 1 unless every entry is up to date and correct."
        ),
    ] = False,
    bundled: Annotated[
        bool, Option("--bundled", help="Check the entries that ship with the kernel instead of your own.")
    ] = False,
    revoked: Annotated[
        bool,
        Option(
            "--revoked", help="Check the revoked configs instead, and allow those that pass to be used again."
        ),
    ] = False,
    rewrite: Annotated[
        bool, Option("--rewrite", help="If --db is an exported file, write the outcome into that file.")
    ] = False,
    dtype: Annotated[
        str | None, Option(help="The dtype of imported entries that name none. [default: float32]")
    ] = None,
    device: arguments.Device = None,
    timeout: arguments.Timeout = None,
    seed: Annotated[int, Option(help="The random seed of the inputs.")] = 0,
    db: arguments.Db = None,
    as_json: arguments.Json = False,
) -> None:
    """Check stored entries again after an edit, upgrade or import.

    It does not search. A stale or imported entry that passes is used from then on, and a wrong one is
    revoked. The exit status is 1 if there are no entries, or if one did not pass.

    Example: `veritune verify my_kernels.py:row_sum`
    """
    if address is None:
        raise InputError(f"Name the kernel to verify.{_what_needs_verifying(db)}")
    _start_fork_server()
    from veritune.storage.stores.json_file import JsonStore
    from veritune.storage.stores.memory import DryRunStore
    from veritune.tuner.cli import summary
    from veritune.tuner.jobs import api

    given, dtype = arguments.parse_shape(sizes, "verify"), dtype and dtype_name(dtype)
    database = arguments.readable_database(db)
    export = database.store if isinstance(database.store, JsonStore) and not check else None
    if export is not None:  # The outcome is collected in memory, and the file is rewritten once.
        if not rewrite:
            raise InputError(
                f"{export.name} is an exported file, which is read-only. Add --rewrite, or --check."
            )
        export.prove_writable()
        database = Database(DryRunStore(export))
    with stdout_to_stderr(), progress_line() as progress:
        found = api.verify(
            load_kernel(address), check=check, sizes=given, dtype=dtype, device=device, db=database,
            bundled=bundled, revoked=revoked, timeout=timeout, seed=seed, progress=progress,
        )  # fmt: skip
    if export is not None:
        Database(export).import_(database)
    summary.print_verifications(found, as_json=as_json)
    passed = [verification.passed for verification in found]
    if revoked:  # Most kernels have configs that are rightly revoked, so one that is lifted is a success.
        raise Exit(int(bool(found) and not any(passed)))
    raise Exit(int(not found or not all(passed)))


def replay(
    files: Annotated[
        list[str],
        Argument(
            metavar="FILES",
            help="CSV files from `veritune tune --record`, Kernel Tuner caches or T4 files. They may be "
            "gzipped.",
        ),
    ],
    trials: Annotated[
        int | None, Option(min=1, help="How many configs to try in each file. By default the search decides.")
    ] = None,
    seeds: Annotated[
        int, Option(min=1, help="How many times to search each file, with the seeds 0, 1 and so on.")
    ] = 1,
    batch: Annotated[
        int, Option(min=1, help="How many configs the search picks before it sees their times.")
    ] = 4,
    transfer: Annotated[
        bool, Option("--transfer", help="Let each search learn from the trials on the earlier files.")
    ] = False,
    as_json: arguments.Json = False,
) -> None:
    """Run the search on recorded timings, with no GPU.

    It shows how close the search came to the best config in each file.
    """
    from statistics import fmean

    from veritune.tuner.search import replay as replaying

    recordings = [replaying.Recording(file) for file in files]
    by_seed = [
        replaying.replay(recordings, trials=trials, seed=seed, batch=batch, transfer=transfer)
        for seed in range(seeds)
    ]
    by_file = list(zip(*by_seed, strict=True))
    every_run = [run for runs in by_file for run in runs]
    if as_json:
        records = [
            {
                "file": run.file,
                "seed": run.seed,
                "tried": [dict(trial.config) for trial in run.tried],
                "fraction": run.fraction,
            }
            for run in every_run
        ]
        echo(json.dumps(records))
        return

    def print_row(fractions: list[float], tried: str, configs: object, name: str) -> None:
        echo(f"{fmean(fractions):6.3f} {min(fractions):6.3f} {tried:>7} {configs:>8}  {name}")

    echo("Share of the best config's speed that the search found:")
    echo(f"{'mean':>6} {'worst':>6} {'trials':>7} {'configs':>8}  file")
    for recording, runs in zip(recordings, by_file, strict=True):
        tried = f"{fmean(len(run.tried) for run in runs):.0f}"
        print_row([run.fraction for run in runs], tried, len(recording.trials), recording.file)
    if len(recordings) > 1:
        print_row([run.fraction for run in every_run], "", "", "all")


def _start_fork_server() -> None:
    from veritune.tuner.processes.forkserver import prestart

    prestart()


def _list_workloads(request: "JobSpec", job: str | None, as_json: bool) -> NoReturn:
    """Does the work of --dry-run."""
    from veritune.tuner.cli import summary
    from veritune.tuner.jobs.plan import rehearse_job

    with stdout_to_stderr():
        tasks = planned(request, job)
        rehearse_job(request, tasks)
    workloads = [
        {"kernel": task.kernel.name, "shape": w.sizes, "dtype": w.dtype or "float32", "from": w.place}
        for task in tasks
        for w in task.workloads
    ]
    if as_json:
        print_json(workloads)
    else:
        summary.print_workloads(workloads)
    raise Exit


def _tune_misses(
    address: str | None, flags: dict[str, Any], db: str | None, dry_run: bool, as_json: bool
) -> NoReturn:
    """Does the work of `tune --misses`."""
    from veritune.tuner.cli import summary
    from veritune.tuner.jobs.options import Options
    from veritune.tuner.jobs.results import Interrupted

    if "," in (flags["dtype"] or ""):
        raise InputError("With --misses, --dtype takes one dtype. Leave it out to tune all of them.")
    flags, database, status = arguments.given_flags(flags), arguments.readable_database(db), 0
    if not dry_run:
        _start_fork_server()
    with stdout_to_stderr(), progress_line() as progress:
        from veritune.tuner.jobs.misses import MissTuner

        tuner = MissTuner(database, Options(**flags, progress=progress))
        chosen, notes = _choose_misses(address, tuner)
        try:
            for kernel, missed in () if dry_run else chosen.items():
                tuner.tune(kernel, missed)
        except Interrupted as interrupted:
            tuner.results, status = interrupted.results, INTERRUPTED
        except KeyboardInterrupt:
            status = INTERRUPTED
    listed = [each for missed in chosen.values() for each in missed if dry_run]
    if not listed:
        summary.print_results(tuner.results, database.store.name, as_json=as_json)
    elif as_json:
        print_json([each.to_json() for each in listed])
    else:
        print_misses(listed)
    for line in (*tuner.left, *notes):
        say(line)
    if not (tuner.left or notes or tuner.results or status or listed):
        say(f"There are no misses to tune in {database.store.name}.")
    raise Exit(status or int(bool(tuner.left) or any(each.winner is None for each in tuner.results)))


def _choose_misses(
    address: str | None, tuner: "MissTuner"
) -> tuple[dict["Kernel", list[MissedShape]], list[str]]:
    """Returns the misses that can be tuned here, by kernel, and advice on the others."""
    named = None if address is None else load_kernel(address)
    chosen, others = defaultdict(list), Counter[tuple[str, str]]()
    for missed in tuner.waiting(named.name if named else None):
        miss, name = missed.last, missed.last.scope.kernel
        if not tuner.is_for_this_device(missed):
            others[name, f" on {miss.scope.device}. Run this there."] += 1
        elif (kernel := kernel_of_miss(miss, named)) is not None:
            chosen[kernel].append(missed)
        elif hints.is_autotuned(miss):
            others[name, ". Run its program under `veritune run --tune`, or within vt.tuning()."] += 1
        else:
            others[name, f", and is not built in. If you trust its code, run: {hints.for_miss(miss)}"] += 1
    notes = [f"{name} has {counted(n, 'missed shape')}{advice}" for (name, advice), n in others.items()]
    return chosen, notes


def _what_needs_verifying(db: str | None) -> str:
    """Returns a sentence with the commands that verify a database's stale and imported entries, if any."""
    staleness = Staleness(entries := Database(db).entries())
    commands = hints.for_entries([(entry, staleness.reason(entry)) for entry in entries], db)
    return f" For the stale and imported entries here, run: {'; '.join(commands)}" if commands else ""
