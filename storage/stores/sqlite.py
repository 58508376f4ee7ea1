"""The default store: one SQLite file with one table."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from veritune.storage.errors import DatabaseError
from veritune.storage.records import FORMAT, newer_format
from veritune.storage.stores.base import Key, Row, RowTally, tally
from veritune.storage.values import digest

_APPLICATION_ID = int.from_bytes(b"VRTN")
_PAGE = 2000
_ROW = "partition, id, CAST(body AS BLOB)"  # A body that was edited by hand is text, not a blob.
_ADD = (
    "INSERT INTO records VALUES (?, ?, ?) ON CONFLICT (partition, id) DO UPDATE SET body = excluded.body "
    "WHERE CAST(body AS BLOB) IS NOT excluded.body AND digest(excluded.body) = id"
)
MAGIC = b"SQLite format 3\0"


class SqliteStore:
    """A SQLite file. It connects for each operation, which is cheap, and safe across threads and forks.

    It keeps the rollback journal, because a WAL database opens neither in a read-only folder nor over NFS.
    """

    def __init__(self, path: Path, *, timeout: float, make_folder: bool = False) -> None:
        self._path, self._timeout, self._make_folder = path.absolute(), timeout, make_folder
        self.name = str(self._path)

    def add(self, rows: Sequence[Row]) -> int:
        return self._write([], rows)

    def exchange(self, removed: Sequence[Key], added: Sequence[Row]) -> None:
        self._write(removed, added)
        # This only gives space back, so it may fail on a full disk or a busy file.
        with suppress(sqlite3.Error), self._connect("rw") as db:
            db.execute("VACUUM")

    def _write(self, removed: Sequence[Key], rows: Sequence[Row]) -> int:
        with self._errors("written"):
            if self._make_folder:
                self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._connect("rwc") as db:
                # Spilling would lock readers out for all of a large import, and not just for its commit.
                db.execute("PRAGMA cache_spill = OFF")
                db.execute("BEGIN IMMEDIATE")
                if not self._is_set_up(db):
                    db.execute("CREATE TABLE records (partition TEXT, id TEXT, body BLOB NOT NULL, "
                               "PRIMARY KEY (partition, id))")  # fmt: skip
                    db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                # Set every time, because only a write reveals that the file is read-only.
                db.execute(f"PRAGMA user_version = {FORMAT}")
                db.executemany("DELETE FROM records WHERE partition = ? AND id = ?", removed)
                db.create_function("digest", 1, digest)
                added = db.executemany(_ADD, rows).rowcount
                db.execute("COMMIT")
                return max(added, 0)

    def read(self, partitions: Sequence[str]) -> list[Row]:
        query = f"SELECT {_ROW} FROM records WHERE partition = ?"
        return [Row(*row) for row in self._select(query, [(name,) for name in dict.fromkeys(partitions)])]

    def scan(self, prefix: str = "") -> Iterator[Row]:
        return map(Row._make, self._pages(_ROW, prefix))

    def first(self, start: str) -> str | None:
        query = "SELECT partition FROM records WHERE partition >= ? ORDER BY 1 LIMIT 1"
        found = self._select(query, [(start,)])
        return str(found[0][0]) if found else None

    def keys(self, prefix: str) -> Iterator[Key]:
        return self._pages("partition, id", prefix)

    def tallies(self, prefix: str, depth: int) -> dict[str, RowTally]:
        return tally(self.scan(prefix), depth)

    def _pages(self, columns: str, prefix: str) -> Iterator[Any]:
        # In pages, so that a slow reader never holds the lock that writers need.
        where = "(partition, id) > (?, ?) AND partition < ?"
        query = f"SELECT {columns} FROM records WHERE {where} ORDER BY 1, 2 LIMIT {_PAGE}"
        after = (prefix, "")
        while page := self._select(query, [(*after, prefix + "\U0010ffff")]):
            yield from page
            after = page[-1][:2]

    def _select(self, query: str, parameters: Sequence[tuple[str, ...]]) -> list[Any]:
        with self._errors("read"):
            if not self._path.exists() and (self._make_folder or self._path.parent.is_dir()):
                return []
            # "rw" falls back to reading where it may not write, and can roll back a killed writer's journal.
            with self._connect("rw") as db:
                db.execute("BEGIN")
                if not self._is_set_up(db):
                    return []
                return [row for values in parameters for row in db.execute(query, values)]

    def _connect(self, mode: str) -> closing[sqlite3.Connection]:
        if self._path.is_dir():
            raise DatabaseError(f"The database {self.name} is a folder. Name a file in it.")
        if not self._path.parent.is_dir():
            raise DatabaseError(f"The database {self.name} cannot be opened: its folder does not exist.")
        uri = f"{self._path.as_uri()}?mode={mode}"
        return closing(sqlite3.connect(uri, uri=True, timeout=self._timeout, isolation_level=None))

    def _is_set_up(self, db: sqlite3.Connection) -> bool:
        """False for an empty file. Another program's file, or a newer format, is an error."""
        (application,) = db.execute("PRAGMA application_id").fetchone()
        if application != _APPLICATION_ID:
            if application or db.execute("SELECT 1 FROM sqlite_master").fetchone():
                raise DatabaseError(f"{self.name} is another program's SQLite file, not a veritune database.")
            return False
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version != FORMAT:
            raise newer_format(f"The database {self.name}", version)
        return True

    @contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise DatabaseError(f"The database {self.name} cannot be {verb}: {error}.") from None


def is_named(path: Path) -> bool:
    """Whether a path is a SQLite file, or is plainly meant for one."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(MAGIC)) == MAGIC:
                    return True
    return path.suffix.lower() in (".db", ".sqlite", ".sqlite3")
