"""The page as one file."""

import os
from pathlib import Path

from veritune.storage import settings
from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.formats import files
from veritune.storage.selection import Selection
from veritune.storage.stores import sqlite
from veritune.storage.stores.overwriting import refuse_to_overwrite
from veritune.storage.stores.urls import redact
from veritune.tuner.service.page.rendering import render
from veritune.tuner.service.queue.client import queue_of


def write_report(database: Database, file: str, selection: Selection) -> Path:
    """Writes the file whole, or leaves what was there."""
    if "://" in file:
        raise InputError(f'"{redact(file)}" is a URL. Name a file to write, and give the database with --db.')
    path = Path(os.path.expanduser(file))
    with files.reported("read"):
        # An absent file reads as empty, and a misspelt name would go unseen. The default one is made later.
        if is_absent(database) and (database.location or settings.database()):
            raise InputError(f"There is no file {database.store.name}.")
    refuse_to_overwrite(path, database.store.name, "report.html")
    with files.replacing(path) as written:
        written.write(render(database, queue_of(database), live=False, selection=selection).encode())
    return path


def is_absent(database: Database) -> bool:
    return isinstance(database.store, sqlite.SqliteStore) and not Path(database.store.name).exists()
