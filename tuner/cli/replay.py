"""`veritune replay`: the search on recorded timings."""

import json
import statistics
from typing import Annotated

import typer

from veritune.tuner.cli.arguments import Json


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
