"""The page as one file."""

import os
from pathlib import Path

from veritune.storage import settings
from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.formats import files
from veritune.storage.selection import Selection
from veritune.storage.stores import sqlite
from veritune.storage.stores.urls import JSON_SUFFIXES, redact
from veritune.tuner.service.page.rendering import render
from veritune.tuner.service.queue.opening import queue_of


def write_report(database: Database, file: str, selection: Selection) -> Path:
    """Writes the file whole, or leaves what was there."""
    if "://" in file:
        raise InputError(f'"{redact(file)}" is a URL. Name a file to write, and give the database with --db.')
    path = Path(os.path.expanduser(file))
    with files.reported("read"):
        # An absent file reads as empty, and a misspelt name would go unseen. The default one is made later.
        if is_absent(database) and (database.location or settings.database()):
            raise InputError(f"There is no file {database.store.name}.")
    with files.reported("write"):
        if _is_a_database(path.resolve()) or path.resolve() == Path(database.store.name).resolve():
            raise InputError(
                f"{path} is a database, or is named like one. Name a file to write, such as report.html, "
                "and give the database with --db."
            )
    with files.replacing(path) as written:
        written.write(render(database, queue_of(database), live=False, selection=selection).encode())
    return path


def is_absent(database: Database) -> bool:
    return isinstance(database.store, sqlite.SqliteStore) and not Path(database.store.name).exists()


def _is_a_database(path: Path) -> bool:
    """SQLite's, an export, packed or not, or a Redis server's own file, whatever it is called."""
    if sqlite.is_named(path) or path.name.lower().endswith((*JSON_SUFFIXES, ".rdb", ".aof")):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1024)
    return start.startswith((files.GZIP, b"REDIS")) or files.is_json(files.decode(start))
