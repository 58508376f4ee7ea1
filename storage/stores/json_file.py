"""An exported file as a store: on disk, or among a package's resources, zipped or not."""

import fcntl
import gzip
import io
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.formats import database_file, files
from veritune.storage.stores.base import Row
from veritune.storage.stores.memory import MemoryStore

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable


class JsonStore:
    """An exported file, read-only for jobs. It is read and checked whole, and again when it has changed."""

    def __init__(self, file: "Traversable") -> None:
        if not hasattr(file, "is_file"):
            raise InputError(f"A {type(file).__name__} is not a database. Give a path, or redis://host:port.")
        self.file, self.name = file, str(file)
        self._loaded: tuple[object, MemoryStore] | None = None

    def add(self, rows: Sequence[Row]) -> int:
        raise DatabaseError(
            f"The database {self.name} is an exported file, which is read-only. "
            "Write to a SQLite file (*.db) or to Redis, and export that."
        )

    def read(self, partitions: Sequence[str]) -> list[Row]:
        return self.load().read(partitions)

    def scan(self, prefix: str = "") -> Iterator[Row]:
        return self.load().scan(prefix)

    def load(self) -> MemoryStore:
        """The file's present rows."""
        stamp, loaded = self._stamp(), self._loaded
        if loaded is None or loaded[0] != stamp:
            self._loaded = loaded = stamp, self.read_file()
        return loaded[1]

    def read_file(self, *, for_repair: bool = False) -> MemoryStore:
        """Like `load`, with no cache. With `for_repair`, it also gives the rows that are damaged."""
        try:
            with self._open() as file:
                return MemoryStore(self.name, database_file.read(file, self.name, for_repair=for_repair))
        except InputError as error:
            raise DatabaseError(str(error)) from None
        except (OSError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            if isinstance(error, FileNotFoundError | KeyError):
                cause = "there is no such file. Only `veritune export` makes one; a job writes to *.db"
            raise DatabaseError(f"The database {self.name} cannot be read: {cause}.") from None

    def exists(self) -> bool:
        """Whether there is a file to read. An empty one, such as `mktemp` makes, does not count."""
        with suppress(OSError):
            if isinstance(self.file, Path) and self.file.parent.is_dir():
                return self.file.exists() and self.file.stat().st_size > 0
        return True  # Reading the file will name the fault.

    def prove_writable(self) -> None:
        if not os.access(self.path.resolve().parent, os.W_OK) or not files.is_replaceable(self.path):
            raise DatabaseError(f"The database {self.name} cannot be written: it or its folder is read-only.")

    @property
    def path(self) -> Path:
        if not isinstance(self.file, Path):
            raise DatabaseError(f"The database {self.name} is inside a package, and cannot be written.")
        return self.file

    def write(self, rows: Iterable[Row]) -> None:
        """Replaces the whole file. Call it under `locked`."""
        with files.replacing(self.path) as file:
            if not self.name.lower().endswith(".gz"):
                file.writelines(database_file.lines(rows))
                size, limit = file.tell(), database_file.MAX_BYTES
            else:
                with gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
                    packed.writelines(database_file.lines(rows))
                    size, limit = packed.tell(), files.MAX_BYTES
            if size > limit:
                raise InputError(
                    f"{self.name} would hold more than {limit >> 20} MB, and could not be read back. "
                    "Export one kernel or one device at a time."
                )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Makes writers take turns. The lock is on the folder, as each writer puts a new file in place."""
        with ExitStack() as held:
            with suppress(OSError):  # Some network file systems have no locks.
                folder = os.open(self.path.resolve().parent, os.O_RDONLY)
                held.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)
            yield

    def _stamp(self) -> object:
        """A value that changes when the file does."""
        with suppress(OSError):
            if isinstance(self.file, Path):
                status = self.file.stat()
                return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size
        return None

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with ExitStack() as opened:
            source = self.file
            if isinstance(source, Path):
                archive = next((parent for parent in source.parents if parent.is_file()), None)
                if archive is not None:  # Such as pkg.whl/pkg/tuned.json, which is how Python spells it.
                    packed = opened.enter_context(zipfile.ZipFile(archive))
                    source = zipfile.Path(packed, source.relative_to(archive).as_posix())
            file = opened.enter_context(source.open("rb"))
            is_on_disk = isinstance(source, Path) and source.is_file()
            yield file if is_on_disk else io.BytesIO(files.contents(file, self.name))
