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
    """Tuned configs, in a SQLite file, in Redis, behind `veritune serve`, or in a read-only JSON export.

    `url` is a path, a Redis or http URL, or a package's file from `importlib.resources`. Left out, it
    is VERITUNE_DB, else a file in the user's data folder.
    Nothing is opened or created until it is needed. `timeout` is the seconds to wait for a locked file.

    Its interface is `best`, `entries`, `export`, `import_`, `sync`, `diff` and `prune`. The rest is internal.
    """

    def __init__(self, url: "Location | Store | None" = None, *, timeout: float = 60.0) -> None:
        self.location = url  # As it was given, for another process to open. It may hold a password.
        is_store = hasattr(url, "scan")
        super().__init__(url if is_store else open_store(url, timeout=timeout))  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"Database({self.store.name!r})"

    def best(self, kernel: str, shape: Shape, dtype: object = None, device: object = None) -> Entry | None:
        """The winning entry for a shape, or None.

        This has no code to fingerprint, so it matches the fields that it is given. Where several scopes
        match, it returns the newest and logs that it did. `device` is a model's name, "cuda", "cpu" or
        "interpreter". `shape` may also give arguments that are bools, strings or None, to choose a scope.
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
        """The winning entry of each scope and bucket, stale and imported ones included."""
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
        """Writes a JSON file that serves as a database, or adds to the database that `file` names.

        `kernel`, a name or several, and `device` choose records. `format` is "json", "csv", "python",
        "vllm" or "sglang"; for the last two `file` is a folder. For all but the first, `only` chooses among
        winners, as in {"K": 4096}, and `check` writes nothing: `added` is then 0 if the files are up to date.
        A file of another kind is replaced only with `force`.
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
        """Adds the records of files, folders or other databases: all of them, or after an error none.

        Only a broken file in a folder is no error: it is named in a warning, and skipped.

        `kernel` and `device` choose the records. Other tools' files say less, so for those `kernel` is the
        name to store under, `device` and `dtype` fill in what is missing, and `sizes` gives the shape, or the
        names of the file's unnamed sizes. `format` is found from the contents unless it is given.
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
        """Gives each database what the other has. Returns what this one received, and what the other did.

        By default, trials are copied into any database but a JSON file.
        """
        from veritune.storage.sharing.merging import sync

        store = (other if isinstance(other, Database) else Database(other)).store
        return sync(self.store, store, Selection(kernel, device), trials, dry_run)

    def diff(
        self, other: "Location | Database", *, kernel: str | None = None, device: str | None = None
    ) -> list["Difference"]:
        """The buckets in which the two databases have different winners, and revocations that one lacks."""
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
        """Drops trials and misses older than `days`, and scopes whose entries were superseded as long ago.

        `stale` also drops superseded scopes with entries that have no successor, and `imported` what came
        from other tools. What is revoked or replaced stays so.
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
