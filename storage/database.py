"""`Database`, the public face of storage: finding winners, and sharing them.

Each method that shares records imports its module when it is called, so that a lookup starts quickly.
"""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from veritune.storage.bounded import Bounded
from veritune.storage.errors import InputError
from veritune.storage.queries import Queries, R
from veritune.storage.records import Entry, Record
from veritune.storage.selection import Selection, by_flags, candidates, differences, newest_first
from veritune.storage.stores.base import Row, Store
from veritune.storage.stores.urls import Location, existing_store, open_store
from veritune.storage.values import Shape, dtype_name
from veritune.storage.wording import listing

if TYPE_CHECKING:
    from veritune.storage.sharing.diff import Difference
    from veritune.storage.sharing.merging import Counts
    from veritune.storage.sharing.pruning import Pruned

log = logging.getLogger("veritune")


class Database(Queries):
    """A database of tuned configs: a SQLite file, Redis, a `veritune serve`, or a read-only JSON export.

    Nothing is opened or created until it is needed, and torch is never imported. The public methods are
    `best`, `entries`, `export`, `import_`, `sync`, `diff` and `prune`.

    Args:
        url: A file's path, a Redis or http URL, or a package's file from `importlib.resources`. The default
            is VERITUNE_DB, or else a file in the user's data folder.
        timeout: The seconds to wait for a file that another process has locked.
    """

    def __init__(self, url: "Location | Store | None" = None, *, timeout: float = 60.0) -> None:
        self.location = url  # As it was given, for another process to open. It may hold a password.
        is_store = hasattr(url, "scan")
        super().__init__(url if is_store else open_store(url, timeout=timeout))  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"Database({self.store.name!r})"

    def best(self, kernel: str, shape: Shape, dtype: object = None, device: object = None) -> Entry | None:
        """Returns the winning entry for a shape, or None. It does not need the kernel's code.

        So it cannot tell which version of the kernel or of the compiler you mean. If entries from several
        scopes match, it returns the newest, and logs a warning.

        Args:
            kernel: The kernel's name in the database.
            shape: The sizes by name. It may also have arguments that are bools, strings or None, such as
                `largest=True`, to choose among entries.
            dtype: Match only entries for this dtype.
            device: Match only entries for this device: a model's name, "cuda", "cpu" or "interpreter".
        """
        if not isinstance(kernel, str) or not isinstance(shape, Mapping):
            raise InputError('best takes a name and a dict of sizes, as in best("row_sum", {"rows": 64}).')
        shape = {name: size.item() if hasattr(size, "item") else size for name, size in shape.items()}
        dtype = None if dtype is None else dtype_name(dtype)
        indexes, shape = by_flags(candidates(self.indexes(kernel), dtype, device), shape)
        winners = newest_first(self._live(self._holding(indexes, shape)))
        if len(winners) > 1:
            log.warning(
                "%s has entries for this shape in %d scopes, which differ in %s. "
                "This is the newest, from %s with %s.",
                *(kernel, len(winners), listing(differences([entry.scope for entry in winners]))),
                *(winners[0].device, winners[0].scope.compiler),
            )
        return winners[0] if winners else None

    def entries(self, kernel: str | None = None) -> list[Entry]:
        """Returns the winning entry of each scope and bucket, including stale and imported ones.

        Args:
            kernel: Return only the entries of the kernel with this name.
        """
        return self.winning_entries(kernel)

    def export(
        self,
        file: "str | os.PathLike[str] | Database",
        *,
        kernel: str | Sequence[str] | None = None,
        device: str | None = None,
        trials: bool = False,
        format: str | None = None,
        only: Mapping[str, object] | None = None,
        force: bool = False,
        check: bool = False,
    ) -> "Counts":
        """Writes the entries to a file that can be served or imported, or in a format for another tool.

        Args:
            file: The file to write, a folder for "vllm" and "sglang", or another database to add to.
            kernel: Export only the kernel with this name, or those in a list of names.
            device: Export only this device's records: a model's name, "cuda" or "cpu".
            trials: Also export every trial, so that searches can be resumed from the file.
            format: "json", "csv", "python", "vllm" or "sglang". By default the file's suffix decides, or else
                it is "json". Only a JSON file works as a database.
            only: Chooses among winners that the format cannot tell apart, as in `{"K": 4096}`. Not for
                "json".
            force: Overwrite a file of another kind.
            check: Write nothing, and return counts whose `added` is 0 if the files are up to date. Not for
                "json".

        Returns:
            Counts of what the file received, as for `import_`.
        """
        from veritune.storage.sharing.exporting import Export, export

        names = [kernel] if kernel is None or isinstance(kernel, str) else list(dict.fromkeys(kernel))
        if not names:
            raise InputError("kernel is an empty list. Name some, or leave it out for all.")
        selections = [Selection(name, device, trials) for name in names]
        return export(self, file, Export(selections, format, only or {}, force, check))

    def import_(
        self,
        *sources: "Location | Database",
        kernel: str | None = None,
        device: str | None = None,
        format: str | None = None,
        dtype: object = None,
        sizes: Sequence[str] | Shape | None = None,
        dry_run: bool = False,
    ) -> "Counts":
        """Adds the records of files, folders or other databases. After an error, nothing has been added.

        The one exception is a broken file within a folder, which is skipped with a warning. Configs from
        other tools are not served until `verify` has checked them.

        Args:
            *sources: Exports, databases, other tools' files, or folders of those.
            kernel: Import only this kernel's records. For another tool's file, the name to store them under.
            device: Import only this device's records. It is also the device of a file that names none.
            format: "json", "vllm", "sglang", "triton", "kernel-tuner" or "t4". By default the contents
                decide.
            dtype: The dtype of another tool's file that names none.
            sizes: For another tool's file: names for its unnamed sizes, or the whole shape as a dict.
            dry_run: Count what would change, and change nothing.

        Returns:
            Counts of the entries that were `added` and that the database `already_had`, of its winners that
                were `replaced` or `revoked`, and of the new `revocations`, `trials` and `other` records.
        """
        from veritune.storage.formats.imported import Labels
        from veritune.storage.sharing.importing import import_all

        labels = Labels(kernel, device, None if dtype is None else dtype_name(dtype), sizes)
        return import_all(self, sources, Selection(kernel, device), labels, format, dry_run)

    def sync(
        self,
        other: "Location | Database",
        *,
        kernel: str | None = None,
        device: str | None = None,
        trials: bool | None = None,
        dry_run: bool = False,
    ) -> tuple["Counts", "Counts"]:
        """Copies records both ways, so that each of two databases has what the other has.

        Args:
            other: The other database, or its path or URL.
            kernel: Copy only the records of the kernel with this name.
            device: Copy only this device's records: a model's name, "cuda" or "cpu".
            trials: Whether to copy trials too. By default they go into any database but a JSON file.
            dry_run: Count what would change, and change nothing.

        Returns:
            Counts of what this database received and of what the other did, as for `import_`.
        """
        from veritune.storage.sharing.merging import sync

        store = (other if isinstance(other, Database) else Database(other)).store
        return sync(self.store, store, Selection(kernel, device), trials, dry_run)

    def diff(
        self, other: "Location | Database", *, kernel: str | None = None, device: str | None = None
    ) -> list["Difference"]:
        """Finds the buckets in which two databases have different winners, and revocations that one lacks.

        Args:
            other: The other database, or its path or URL.
            kernel: Compare only the kernel with this name.
            device: Compare only this device's records: a model's name, "cuda" or "cpu".

        Returns:
            The differences. Each has this database's record as `a` and the other's as `b`, or None for no
                record.
        """
        from veritune.storage.sharing.diff import diff

        store = other.store if isinstance(other, Database) else existing_store(other)
        return diff(self.store, store, Selection(kernel, device))

    def prune(
        self,
        *,
        days: float = 30,
        kernel: str | None = None,
        device: str | None = None,
        stale: bool = False,
        imported: bool = False,
        dry_run: bool = False,
    ) -> "Pruned":
        """Deletes old trials and misses, and the entries that newer code or a newer compiler has superseded.

        What was revoked or replaced stays so.

        Args:
            days: Delete only what is at least this old, or was superseded at least this long ago.
            kernel: Prune only the kernel with this name.
            device: Prune only this device's records: a model's name, "cuda" or "cpu".
            stale: Also delete the entries of superseded code or compilers that no newer entry has replaced.
            imported: Also delete what was imported from other tools.
            dry_run: Count what would be deleted, and change nothing.

        Returns:
            Counts of the deleted `scopes`, `entries`, `trials` and `misses`.
        """
        from veritune.storage.sharing.pruning import prune

        return prune(
            self.store, Selection(kernel, device), days, stale=stale, imported=imported, dry_run=dry_run
        )


class CachedDatabase(Database):
    """Keeps up to `limit` parsed records, for serving. A record never changes, so none is ever stale.

    It reads the store as often as `Database` does. `lock` is entered around each parse, and not for a hit.
    """

    def __init__(
        self,
        store: Store,
        limit: int = 8192,
        lock: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        super().__init__(store)
        self._records, self._parsing_lock = Bounded[tuple[type, str], Record](limit), lock

    def _record(self, kind: type[R], row: Row) -> R:
        record = self._records.get((kind, row.id))
        if not isinstance(record, kind):
            with self._parsing_lock():
                self._records.put((kind, row.id), record := super()._record(kind, row))
        return record
