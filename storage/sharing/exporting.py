"""Writes a database out, as a file or into another database, without overwriting what should be kept."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from veritune.storage import resolve
from veritune.storage.errors import DatabaseError, InputError, NewerFormat
from veritune.storage.formats import (
    database_file,
    files,
    python_module,
    spreadsheet,
    table_rows,
    tables,
    traits,
)
from veritune.storage.queries import Queries
from veritune.storage.records import Entry
from veritune.storage.selection import Selection, other_devices
from veritune.storage.sharing.merging import Counts, Merge
from veritune.storage.stores import sqlite
from veritune.storage.stores.base import Store
from veritune.storage.stores.json_file import JsonStore
from veritune.storage.stores.memory import MemoryStore
from veritune.storage.stores.urls import JSON_SUFFIXES, missing_file_hint, open_store
from veritune.storage.wording import counted

log = logging.getLogger("veritune")

FORMATS = ("json", "csv", "python", *tables.ENGINES)
_BY_SUFFIX = {".csv": "csv", ".py": "python"}
# What a file of each format is called in an error, and a test of whether a text starts like one.
_KINDS: dict[str, tuple[str, Callable[[str], bool]]] = {
    "json": ("an exported database", lambda text: database_file.starts_one(text.encode())),
    "csv": ("a CSV file of winners", spreadsheet.starts_one),
    "python": ("a module of winners", python_module.starts_one),
    **dict.fromkeys(tables.ENGINES, ("a table", tables.starts_one)),
}


@dataclass(frozen=True)
class Export:
    """What to export, and how. `Database.export` describes the fields."""

    selections: Sequence[Selection]
    format: str | None = None
    only: Mapping[str, object] = field(default_factory=dict)
    force: bool = False
    check: bool = False


@files.reported("write")
def export(database: Queries, file: str | os.PathLike[str] | Queries, wanted: Export) -> Counts:
    """Adds the selected records to `file` if that is a database, and otherwise replaces the file."""
    format = files.format_named(wanted.format, FORMATS, "export")
    target = file.store if isinstance(file, Queries) else open_store(file)
    path, is_added_to = Path(target.name), _is_added_to(file, target)
    if is_added_to and format is not None:
        raise InputError(f"{target.name} is a database, so it cannot be written as {format}. Name a file.")
    if not is_added_to:
        refuse_own_file(path, database.store.name)
        if (format := format or _BY_SUFFIX.get(path.suffix.lower(), "json")) != "json":
            return _write_winners(database, path, wanted, format)
    if wanted.only:
        raise InputError("--only does not work for a JSON file or a database. Use --kernel or --device.")
    if wanted.check:
        raise InputError("--check is for a module, tables or CSV. To compare databases, use `veritune diff`.")
    if not is_added_to:
        return _write_json(database, JsonStore(path), wanted)
    merge = Merge(target).take(database.store, *wanted.selections)
    counts = merge.counts()
    _expect_some(counts != Counts(), database, wanted.selections, None)
    merge.write()
    return counts


@files.reported("write")
def refuse_to_overwrite(
    path: Path, in_use: str, kind: str, starts_one: Callable[[str], bool], *, force: bool
) -> None:
    """Raises if writing a report or a recording to `path` would destroy a file of another `kind`.

    `in_use` is the name of the command's own database, which not even `force` replaces.
    """
    refuse_own_file(path, in_use)
    if force:
        return
    if _is_a_database(path.resolve()):
        raise InputError(
            f"{path} is a database, or is named like one, and not {kind}. Give the database with --db, "
            "and name another file or give --force."
        )
    files.refuse_other_kind(path, kind, starts_one)


def refuse_own_file(path: Path, in_use: str) -> None:
    """The database may not exist yet. SQLite keeps its latest records in a second file beside it."""
    own = Path(in_use).resolve()
    is_own = str(path.resolve()) in (f"{own}{end}" for end in ("", "-wal", "-shm", "-journal"))
    if is_own or (path.exists() and own.exists() and path.samefile(own)):
        raise InputError(f"{path} is a database: it is the database itself. Name another file.")


def _is_added_to(file: object, target: Store) -> bool:
    """Whether the target is a database. A path that merely has no known suffix names a file to write."""
    is_file = isinstance(target, JsonStore | sqlite.SqliteStore) and not sqlite.is_named(Path(target.name))
    is_opened = isinstance(file, Queries) and not isinstance(target, JsonStore)
    return not is_file or is_opened or str(file).lower().startswith("sqlite:")


def _write_winners(database: Queries, target: Path, wanted: Export, format: str) -> Counts:
    """Writes a format that has winners and no history. Every file is checked before any is written."""
    read = database.winning_entries if format == "csv" else database.live
    entries = [entry for each in wanted.selections for entry in read(each.kernel) if each.admits(entry.scope)]
    entries = traits.chosen(entries, wanted.only)
    if not wanted.force and database_file.starts_one(files.start_of(target)):
        raise InputError(f"{target} is an exported database, and would be lost. Name another file.")
    texts = _texts(database, entries, target, wanted, format)
    if wanted.check:
        current = {path: count for path, (text, count) in texts.items() if _has_text(path, text)}
        for path in sorted(texts.keys() - current):
            log.warning("%s is out of date. Export it again without --check.", path)
        stale = sum(max(count, 1) for path, (_, count) in texts.items() if path not in current)
        return Counts(added=stale, already_had=sum(current.values()))
    for path in texts:
        files.expect_replaceable(path)
        if not wanted.force:
            files.refuse_other_kind(path, *_KINDS[format])
    for path, (text, _) in texts.items():
        if format in tables.ENGINES:
            path.parent.mkdir(parents=True, exist_ok=True)
            table_rows.warn_of_lost_rows(path, text)
        with files.replacing(path) as file:
            file.write(text.encode())
    return Counts(added=sum(count for _, count in texts.values()))


def _texts(
    database: Queries, entries: Sequence[Entry], target: Path, wanted: Export, format: str
) -> dict[Path, tuple[str, int]]:
    """The text of each file, with the number of its entries."""
    if format in tables.ENGINES:
        if not entries:
            raise InputError(_nothing_to_export(database, wanted.selections))
        found = table_rows.tables_of(entries, format, target)
        return {path: (table.text, len(table.rows)) for path, table in found.items()}
    if format == "csv":
        _expect_some(len(entries), database, wanted.selections, target)
        return {target: (spreadsheet.text_of(entries), len(entries))}
    # A module whose last winner was revoked must become empty, so only a database with no scope is a mistake.
    scopes = [
        i.scope for each in wanted.selections for i in database.indexes(each.kernel) if each.admits(i.scope)
    ]
    _expect_some(sum(not scope.is_imported for scope in scopes), database, wanted.selections, target)
    served = list(filter(resolve.served, entries))
    return {target: (python_module.text_of(served), len(served))}


def _has_text(path: Path, text: str) -> bool:
    """Whether a file has this text, with any line ends: git may have changed those."""
    return path.is_file() and path.read_bytes().splitlines() == text.encode().splitlines()


def _write_json(database: Queries, file: JsonStore, wanted: Export) -> Counts:
    selections = wanted.selections
    merge = Merge(MemoryStore(file.name)).take(database.store, *selections)
    counts, rows = merge.counts(), merge.rows
    with file.locked():
        dropped = Counts()
        if (old := _old_contents(file)) is not None:
            left_behind = Merge(MemoryStore(file.name, rows)).take(old, Selection(trials=False))
            _refuse_to_revive(left_behind, old, database)
            dropped = left_behind.counts()
        elif not wanted.force:
            files.refuse_other_kind(file.path, *_KINDS["json"])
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
        return None  # It may be damaged, as by a conflict in git. Exporting again is how to repair it.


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
    hint = missing_file_hint(database.store) or other_devices(scopes, selections[0].device)
    return f"There is nothing{' or'.join(map(str, selections))} in {database.store.name}{outcome}.{hint}"


def _is_a_database(path: Path) -> bool:
    """Whether a file is SQLite's, an export or a Redis server's own, by its name or by its contents."""
    if sqlite.is_named(path) or path.name.lower().endswith((*JSON_SUFFIXES, ".rdb", ".aof")):
        return True
    start = files.start_of(path, 1024)
    return start.startswith((files.GZIP, b"REDIS")) or database_file.starts_one(start)
