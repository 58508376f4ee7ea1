"""Keeping a report or a recording from being written over a database."""

from pathlib import Path

from veritune.storage.errors import InputError
from veritune.storage.formats import files
from veritune.storage.stores import sqlite
from veritune.storage.stores.urls import JSON_SUFFIXES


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
