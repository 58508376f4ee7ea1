"""Writes a database out, as a file or into another database, without overwriting what should be kept."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from veritune.storage.errors import DatabaseError, InputError, NewerFormat
from veritune.storage.formats import database_file, files, spreadsheet, table_rows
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
    """Adds the selected records to `file` if that is a database, and otherwise replaces the file."""
    format = files.format_named(format, FORMATS, "export")
    target = file.store if isinstance(file, Queries) else open_store(file)
    if not _is_added_to(file, target):
        return _write_file(database, Path(target.name), selections, format)
    if format is not None:
        raise InputError(f"{target.name} is a database, so it cannot be written as {format}. Name a file.")
    merge = Merge(target).take(database.store, *selections)
    counts = merge.counts()
    _expect_some(counts != Counts(), database, selections, None)
    merge.write()
    return counts


@files.reported("write")
def refuse_to_overwrite(path: Path, in_use: str, example: str) -> None:
    """Raises if writing a report or a recording to `path` would destroy a database.

    `in_use` is the name of the command's own database, which may not exist yet.
    """
    if _is_a_database(path.resolve()) or path.resolve() == Path(in_use).resolve():
        raise InputError(
            f"{path} is a database, or is named like one. Name a file to write, such as {example}, "
            "and give the database with --db."
        )


def _is_added_to(file: object, target: Store) -> bool:
    """Whether the target is a database. A path that merely has no known suffix names a file to write."""
    is_file = isinstance(target, JsonStore | sqlite.SqliteStore) and not sqlite.is_named(Path(target.name))
    is_opened = isinstance(file, Queries) and not isinstance(target, JsonStore)
    return not is_file or is_opened or str(file).lower().startswith("sqlite:")


def _write_file(database: Queries, path: Path, selections: Sequence[Selection], format: str | None) -> Counts:
    format = format or ("csv" if path.suffix.lower() == ".csv" else "json")
    if path.resolve() == Path(database.store.name).resolve():
        raise InputError(f"{path} is the database itself. Name another file.")
    if format == "json":
        return _write_json(database, JsonStore(path), selections)
    if database_file.starts_one(files.start_of(path)):
        raise InputError(f"{path} is an exported database, and would be lost. Name another file.")
    read = database.winning_entries if format == "csv" else database.live
    entries = [entry for each in selections for entry in read(each.kernel) if each.admits(entry.scope)]
    if format == "csv":
        _expect_some(len(entries), database, selections, path)
        spreadsheet.write(path, entries)
        return Counts(added=len(entries))
    if not entries:
        raise InputError(_nothing_to_export(database, selections))
    tables = table_rows.tables_of(entries, format, path)
    for file, table in tables.items():
        table_rows.warn_of_lost_rows(file, table)
        table.save(file)
    return Counts(added=sum(len(table.rows) for table in tables.values()))


def _write_json(database: Queries, file: JsonStore, selections: Sequence[Selection]) -> Counts:
    merge = Merge(MemoryStore(file.name)).take(database.store, *selections)
    counts, rows = merge.counts(), merge.rows
    with file.locked():
        dropped = Counts()
        if (old := _old_contents(file)) is not None:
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


def _old_contents(file: JsonStore) -> Store | None:
    try:
        return file.load() if file.path.is_file() else None
    except NewerFormat:
        raise
    except DatabaseError:
        return None  # It is damaged, as by a conflict in git. Exporting again is how to repair it.


def _refuse_to_revive(left_behind: Merge, old: Store, database: Queries) -> None:
    """Raises if the old file has ended an entry that the new one would serve."""
    for before, after in left_behind.changes():
        if ended := {entry.id for entry in before.live} - {entry.id for entry in after.live}:
            raise InputError(
                f"{old.name} has revoked or replaced {len(ended)} of {before.live[0].kernel}'s entries in "
                f"{database.store.name}, and this export would bring them back. Import the file first."
            )


def _expect_some(
    count: int, database: Queries, selections: Sequence[Selection], overwritten: Path | None
) -> None:
    """Warns if nothing was selected, or raises if that would empty a good file, as after a misspelling."""
    if count:
        return
    if overwritten is not None and overwritten.is_file() and overwritten.stat().st_size:
        raise InputError(_nothing_to_export(database, selections, f", so {overwritten} was left as it is"))
    log.warning("%s", _nothing_to_export(database, selections))


def _nothing_to_export(database: Queries, selections: Sequence[Selection], outcome: str = "") -> str:
    scopes = (index.scope for each in selections for index in database.indexes(each.kernel))
    hint = other_devices(scopes, selections[0].device)
    return f"There is nothing{' or'.join(map(str, selections))} in {database.store.name}{outcome}.{hint}"


def _is_a_database(path: Path) -> bool:
    """Whether a file is SQLite's, an export or a Redis server's own, by its name or by its contents."""
    if sqlite.is_named(path) or path.name.lower().endswith((*JSON_SUFFIXES, ".rdb", ".aof")):
        return True
    start = files.start_of(path, 1024)
    return start.startswith((files.GZIP, b"REDIS")) or files.is_json(files.decode(start))
