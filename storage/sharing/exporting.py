"""Writing a database out: as a file of ours, into another database, or for another tool."""

import logging
import os
from pathlib import Path

from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, InputError, NewerFormat
from veritune.storage.formats import moe_writing, spreadsheet
from veritune.storage.selection import Selection
from veritune.storage.sharing.delivery import Counts, Delivery
from veritune.storage.stores import sqlite
from veritune.storage.stores.base import Store
from veritune.storage.stores.json_file import JsonStore
from veritune.storage.stores.memory import MemoryStore
from veritune.storage.stores.urls import open_store
from veritune.storage.wording import listing

log = logging.getLogger("veritune")

FORMATS = ("json", "csv", "vllm", "sglang")


def export(
    database: Database, file: str | os.PathLike[str], selection: Selection, format: str | None
) -> Counts:
    if format not in (None, *FORMATS):
        raise InputError(f'There is no format "{format}" to export. There are {listing(FORMATS)}.')
    target = open_store(file, timeout=60)
    path = Path(target.name)
    is_file = isinstance(target, JsonStore | sqlite.SqliteStore) and not sqlite.is_named(path)
    if not is_file or str(file).lower().startswith("sqlite:"):
        if format is not None:
            raise InputError(
                f"{target.name} is a database, so it cannot be written as {format}. Name a file."
            )
        delivery = Delivery(target).take(database.store, selection)
        counts = delivery.counts()
        _expect_some(counts != Counts(), database, selection, None)
        delivery.write()
        return counts
    format = format or ("csv" if path.suffix.lower() == ".csv" else "json")
    if path.resolve() == Path(database.store.name).resolve():
        raise InputError(f"{path} is the database itself. Name another file.")
    if format == "json":
        return _write_json(database, JsonStore(path), selection)
    winners = [entry for entry in database.entries(selection.kernel) if selection.admits(entry.scope)]
    if format == "csv":
        _expect_some(len(winners), database, selection, path)
        spreadsheet.write(path, winners)
        return Counts(added=len(winners))
    return Counts(added=moe_writing.write(path, winners, format))


def _write_json(database: Database, file: JsonStore, selection: Selection) -> Counts:
    delivery = Delivery(MemoryStore(file.name)).take(database.store, selection)
    counts, rows = delivery.counts(), delivery.rows
    with file.locked():
        if (old := _earlier(file)) is not None:
            _refuse_to_revive(old, MemoryStore(file.name, rows), database)
        _expect_some(len(rows), database, selection, file.path if old and any(old.scan()) else None)
        file.write(rows)
    return counts


def _earlier(file: JsonStore) -> Store | None:
    try:
        return file.load() if file.path.is_file() else None
    except NewerFormat:
        raise
    except DatabaseError:
        return None  # Damaged, as by a merge conflict: exporting again is the cure.


def _refuse_to_revive(old: Store, new: Store, database: Database) -> None:
    for before, after in Delivery(new).take(old, Selection(trials=False)).changes():
        if ended := {entry.id for entry in before.live} - {entry.id for entry in after.live}:
            raise InputError(
                f"{old.name} has revoked or replaced {len(ended)} of {before.live[0].kernel}'s entries in "
                f"{database.store.name}, and this export would bring them back. Import the file first."
            )


def _expect_some(count: int, database: Database, selection: Selection, overwritten: Path | None) -> None:
    """A misspelt kernel or database must not empty a good file."""
    if not count:
        nothing = f"There is nothing{selection} in {database.store.name}"
        if overwritten is not None and overwritten.is_file() and overwritten.stat().st_size:
            raise InputError(f"{nothing}, so {overwritten} was left as it is.")
        log.warning("%s.", nothing)
