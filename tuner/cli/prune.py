"""The command that drops old records."""

from typing import Annotated

import typer

from veritune.storage.wording import counted
from veritune.tuner.cli.arguments import Db, DryRun, Json
from veritune.tuner.cli.output import plain, print_json, remind_of_dry_run
from veritune.tuner.cli.selecting import Device, Kernel, chosen


def prune(
    days: Annotated[float, typer.Option(help="How old a trial, a miss or a scope's successor must be.")] = 30,
    kernel: Kernel = None,
    device: Device = None,
    stale: Annotated[
        bool, typer.Option("--stale", help="Also stale entries that have no successor.")
    ] = False,
    imported: Annotated[bool, typer.Option("--imported", help="Also what came from other tools.")] = False,
    dry_run: DryRun = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Drop old trials, and scopes that later code or a later compiler has taken over. Revocations stay."""
    from veritune.storage.database import Database

    database = Database(db)
    pruned = database.prune(
        days=days, **chosen(kernel, device), stale=stale, imported=imported, dry_run=dry_run
    )
    if as_json:
        print_json(pruned.to_json() | {"dry_run": dry_run})
    else:
        scopes = f"{counted(pruned.scopes, 'dead scope')} with {counted(pruned.entries, 'entry')}"
        verb = "would drop" if dry_run else "dropped"
        misses = f", {counted(pruned.misses, 'missed shape')}" if pruned.misses else ""
        print(
            plain(f"{database.store.name}: {verb} {counted(pruned.trials, 'trial')}{misses}, and {scopes}.")
        )
        remind_of_dry_run(dry_run)
