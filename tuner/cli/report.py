"""The command that writes a database's page as one file."""

import gc
from typing import Annotated

import typer

from veritune.tuner.cli.arguments import Db, stored_name
from veritune.tuner.cli.output import say


def report(
    file: Annotated[str, typer.Argument(metavar="FILE.html", help="The file to write.")],
    kernel: Annotated[str | None, typer.Option(help="Only this kernel.")] = None,
    device: Annotated[str | None, typer.Option(help="Only this device.")] = None,
    db: Db = None,
) -> None:
    """Write a page of what is tuned, stale and missed, and of how each search went."""
    from veritune.storage.database import Database
    from veritune.storage.selection import Selection
    from veritune.tuner.service.page.report import write_report

    gc.disable()  # It would walk all the records, again and again as they are read.
    database = Database(db)
    selection = Selection(stored_name(kernel, database.indexes) if kernel else None, device or None)
    say(f"Wrote {write_report(database, file, selection)}, the page of {database.store.name}{selection}.")
