"""Writing a database out: as a file of ours, into another database, or for another tool."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from veritune.storage.errors import DatabaseError, InputError, NewerFormat
from veritune.storage.formats import database_file, files, moe_tables, spreadsheet
from veritune.storage.queries import Queries
from veritune.storage.selection import Selection, other_devices
from veritune.storage.sharing.merging import Counts, Merge
from veritune.storage.stores import sqlite
from veritune.storage.stores.base import Store
from veritune.storage.stores.json_file import JsonStore
from veritune.storage.stores.memory import MemoryStore
from veritune.storage.stores.urls import JSON_SUFFIXES, open_store
from veritune.storage.wording import counted

log = logging.getLogger("veritune")

FORMATS = ("json", "csv", "vllm", "sglang")


@files.reported("write")
def export(
    database: Queries,
    file: str | os.PathLike[str] | Queries,
    selections: Sequence[Selection],
    format: str | None,
) -> Counts:
    format = files.format_named(format, FORMATS, "export")
    target = file.store if isinstance(file, Queries) else open_store(file, timeout=60)
    path = Path(target.name)
    is_file = isinstance(target, JsonStore | sqlite.SqliteStore) and not sqlite.is_named(path)
    is_opened = isinstance(file, Queries) and not isinstance(target, JsonStore)
    if not is_file or is_opened or str(file).lower().startswith("sqlite:"):
        if format is not None:
            raise InputError(
                f"{target.name} is a database, so it cannot be written as {format}. Name a file."
            )
        delivery = _delivery(database, target, selections)
        counts = delivery.counts()
        _expect_some(counts != Counts(), database, selections, None)
        delivery.write()
        return counts
    format = format or ("csv" if path.suffix.lower() == ".csv" else "json")
    if path.resolve() == Path(database.store.name).resolve():
        raise InputError(f"{path} is the database itself. Name another file.")
    if format == "json":
        return _write_json(database, JsonStore(path), selections)
    if _is_an_export(path):
        raise InputError(f"{path} is an exported database, and would be lost. Name another file.")
    if format == "csv":
        winners = [
            e for each in selections for e in database.winning_entries(each.kernel) if each.admits(e.scope)
        ]
        _expect_some(len(winners), database, selections, path)
        spreadsheet.write(path, winners)
        return Counts(added=len(winners))
    live = [e for each in selections for e in database.live(each.kernel) if each.admits(e.scope)]
    if not live:
        raise InputError(_nothing(database, selections))
    return Counts(added=moe_tables.write(path, live, format))


def _delivery(database: Queries, target: Store, selections: Sequence[Selection]) -> Merge:
    delivery = Merge(target)
    for selection in selections:
        delivery.take(database.store, selection)
    return delivery


def _is_an_export(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return database_file.starts_one(file.read(4096))


def _write_json(database: Queries, file: JsonStore, selections: Sequence[Selection]) -> Counts:
    delivery = _delivery(database, MemoryStore(file.name), selections)
    counts, rows = delivery.counts(), delivery.rows
    with file.locked():
        dropped = Counts()
        if (old := _earlier(file)) is not None:
            left_behind = Merge(MemoryStore(file.name, rows)).take(old, Selection(trials=False))
            _refuse_to_revive(left_behind, old, database)
            dropped = left_behind.counts()
        _expect_some(len(rows), database, selections, file.path if old and any(old.scan()) else None)
        file.write(rows)
    if dropped.added or dropped.revocations:
        log.warning(
            "%s was replaced, and has lost %s and %s. To add to a file, use `veritune sync`.",
            *(file.name, counted(dropped.added, "entry"), counted(dropped.revocations, "revocation")),
        )
    if not file.name.lower().endswith(JSON_SUFFIXES):
        log.warning("%s can be imported. To serve as a database, its name must end in .json.", file.name)
    return counts


def _earlier(file: JsonStore) -> Store | None:
    try:
        return file.load() if file.path.is_file() else None
    except NewerFormat:
        raise
    except DatabaseError:
        return None  # Damaged, as by a merge conflict: exporting again is the cure.


def _refuse_to_revive(left_behind: Merge, old: Store, database: Queries) -> None:
    for before, after in left_behind.changes():
        if ended := {entry.id for entry in before.live} - {entry.id for entry in after.live}:
            raise InputError(
                f"{old.name} has revoked or replaced {len(ended)} of {before.live[0].kernel}'s entries in "
                f"{database.store.name}, and this export would bring them back. Import the file first."
            )


def _expect_some(
    count: int, database: Queries, selections: Sequence[Selection], overwritten: Path | None
) -> None:
    """A misspelt kernel or database must not empty a good file."""
    if count:
        return
    if overwritten is not None and overwritten.is_file() and overwritten.stat().st_size:
        raise InputError(_nothing(database, selections, f", so {overwritten} was left as it is"))
    log.warning("%s", _nothing(database, selections))


def _nothing(database: Queries, selections: Sequence[Selection], outcome: str = "") -> str:
    scopes = (index.scope for each in selections for index in database.indexes(each.kernel))
    hint = other_devices(scopes, selections[0].device)
    return f"There is nothing{' or'.join(map(str, selections))} in {database.store.name}{outcome}.{hint}"


# MERGED Keeping a report or a recording from being written over a database.


@files.reported("write")
def refuse_to_overwrite(path: Path, in_use: str, example: str) -> None:
    """`in_use` is the name of the command's own database, which may not have been made yet."""
    if _is_a_database(path.resolve()) or path.resolve() == Path(in_use).resolve():
        raise InputError(
            f"{path} is a database, or is named like one. Name a file to write, such as {example}, "
            "and give the database with --db."
        )


def _is_a_database(path: Path) -> bool:
    """SQLite's, an export, packed or not, or a Redis server's own file, whatever it is called."""
    if sqlite.is_named(path) or path.name.lower().endswith((*JSON_SUFFIXES, ".rdb", ".aof")):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1024)
    return start.startswith((files.GZIP, b"REDIS")) or files.is_json(files.decode(start))
