"""Reading files and other databases into a database, all or nothing."""

import io
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.formats import database_file, files, foreign
from veritune.storage.formats.imported import Imported, Labels
from veritune.storage.formats.recording_json import load_document
from veritune.storage.selection import Selection
from veritune.storage.sharing.delivery import Counts, Delivery, contents
from veritune.storage.sharing.superseding import imported_records
from veritune.storage.stores import sqlite
from veritune.storage.stores.base import Store
from veritune.storage.stores.json_file import JsonStore
from veritune.storage.stores.memory import MemoryStore
from veritune.storage.stores.urls import Location, existing_store

log = logging.getLogger("veritune")

FORMATS = ("json", *foreign.FORMATS)
_ESCAPED_SURROGATE, _SURROGATE = re.compile(r"(?i)\\ud[89a-f]"), re.compile("[\ud800-\udfff]")


@files.reported("read")
def import_all(
    database: Database,
    sources: Sequence["Location | Database"],
    selection: Selection,
    labels: Labels,
    format: str | None,
    dry_run: bool,
) -> Counts:
    format = files.format_named(format, FORMATS, "import")
    sources = [each for given in sources for each in (given if isinstance(given, list | tuple) else [given])]
    if not sources or "" in sources:  # An unset shell variable must not stand for this whole folder.
        raise InputError("There is nothing to import. Name a file, a folder or a database.")
    delivery, imported = Delivery(database.store), list[Imported]()
    trials = not isinstance(database.store, JsonStore)
    for source in sources:
        for found in _read(source, labels, format):
            if not isinstance(found, Imported):
                delivery.take(found, replace(selection, trials=trials))
            elif not found.scope.device or replace(selection, kernel=None).admits(found.scope):
                imported.append(found)
    if imported:
        delivery.take(
            imported_records(imported, Database(contents(database.store))), Selection(trials=trials)
        )
    counts = delivery.counts()
    if counts == Counts():
        log.warning("There are no entries%s to import.", selection)
    if not dry_run:
        delivery.write()
    return counts


def _read(source: "Location | Database", labels: Labels, format: str | None) -> Iterator[Store | Imported]:
    if isinstance(source, Database):
        yield source.store
    elif not isinstance(source, str | os.PathLike) or "://" in os.fspath(source):
        yield existing_store(source)
    elif (path := Path(os.path.expanduser(source))).is_dir():
        if not (inside := foreign.files_in(path)):
            raise InputError(f"The folder {path} has no mixture-of-experts table and no *.autotune.json.")
        yield from (_read_file(file, labels, format) for file in inside)
    else:
        yield _read_file(path, labels, format)


def _read_file(path: Path, labels: Labels, format: str | None) -> Store | Imported:
    if not path.exists():
        return existing_store(path)  # It may be in a zip file.
    with path.open("rb") as file:
        start = file.read(4096) if path.is_file() else b""
    if format is None and start.startswith(sqlite.MAGIC):
        return sqlite.SqliteStore(path, timeout=60)
    if format == "json" or (format is None and database_file.starts_one(start)):
        return JsonStore(path.absolute()).load()
    text = files.decode(files.read_bytes(path))
    if not text.strip():
        raise InputError(f"{path} is empty.")
    if not files.is_json(text):
        raise InputError(f"{path} is neither JSON nor a SQLite database. A CSV file cannot be imported.")
    document = load_document(text, str(path))
    if format is None and database_file.is_one(document):
        return MemoryStore(str(path), database_file.read(io.BytesIO(text.encode()), str(path)))
    if _ESCAPED_SURROGATE.search(text) and _SURROGATE.search(json.dumps(document, ensure_ascii=False)):
        raise InputError(f"{path} holds half of a surrogate pair, which is not text.")
    return foreign.read(document, path, labels, format)
