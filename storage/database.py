"""A database: the questions that are asked of a store's records."""

import logging
import os
from collections.abc import Iterable, Sequence
from typing import TypeVar

from veritune.storage import partitions, ranges, resolve, settings
from veritune.storage.dtypes import dtype_name
from veritune.storage.errors import DatabaseError
from veritune.storage.records import Entry, EntryIndex, Record, Revocation, Scope, StoredTrial, TrialIndex
from veritune.storage.stores.base import Row, Store
from veritune.storage.stores.urls import open_store
from veritune.storage.values import Config, Shape, key_of

log = logging.getLogger("veritune")
R = TypeVar("R", bound=Record)


class Database:
    """Tuned configs, in a SQLite file or on a Redis server.

    `url` is a path or a Redis URL. Left out, it is VERITUNE_DB, else a file in the user's data folder.
    Nothing is opened or created until it is needed.
    """

    def __init__(self, url: "str | os.PathLike[str] | Store | None" = None, *, timeout: float = 60.0) -> None:
        is_location = url is None or isinstance(url, str | os.PathLike)
        self.store: Store = open_store(url, timeout=timeout) if is_location else url  # type: ignore[arg-type, assignment]

    def __repr__(self) -> str:
        return f"Database({self.store.name!r})"

    def best(self, kernel: str, shape: Shape, dtype: object = None, device: object = None) -> Entry | None:
        """The winning entry for a shape, or None.

        This has no code to fingerprint, so it matches the fields that it is given. Where several scopes
        match, it returns the newest and logs that it did. `device` is a model's name, "cuda", "cpu" or
        "interpreter".
        """
        shape = {name: size.item() if hasattr(size, "item") else size for name, size in shape.items()}
        dtype = None if dtype is None else dtype_name(dtype)
        indexes = [
            index
            for index in self.indexes(kernel)
            if (dtype is None or index.scope.dtype in (dtype, None)) and _on(index.scope, device)
        ]
        by_scope: dict[str, Entry] = {}
        for entry in filter(resolve.served, self._live(self._holding(indexes, shape))):
            by_scope.setdefault(entry.scope.id, entry)
        newest = max(by_scope.values(), key=lambda entry: (entry.origin.created, entry.id), default=None)
        if newest and len(by_scope) > 1:
            log.warning(
                "%s has entries for this shape in %d scopes (devices, compilers, layouts or versions of "
                "its code). This is the newest, from %s with %s.",
                *(kernel, len(by_scope), newest.device, newest.scope.compiler),
            )
        return newest

    def entries(self, kernel: str | None = None) -> list[Entry]:
        """The winning entry of each scope and bucket."""
        winners: dict[tuple[str, str], Entry] = {}
        for entry in self._live(self._scan(Entry, "entry", kernel)):
            winners.setdefault((entry.scope.id, key_of(entry.bucket)), entry)

        def order(entry: Entry) -> tuple[object, ...]:
            sizes = [(n, v, "") if ranges.is_size(v) else (n, 0, str(v)) for n, v in entry.shape.items()]
            return entry.kernel, entry.device, entry.dtype or "", sizes, entry.id

        return sorted(winners.values(), key=order)

    def add(self, records: Iterable[Entry | Revocation | StoredTrial]) -> None:
        """Stores records, all or none. With no records, it proves that the database can be written."""
        self.store.add(list(dict.fromkeys(row for record in records for row in partitions.rows(record))))

    def indexes(self, kernel: str | None = None) -> list[EntryIndex]:
        """The scopes that have entries."""
        return self._scan(EntryIndex, "entry-index", kernel)

    def holding(self, scope: Scope, shape: Shape, judge: resolve.Judge = None) -> list[Entry]:
        """The live entries of a scope whose buckets hold a shape, best first."""
        indexes = self._read(EntryIndex, [partitions.of_scope("entry-index", scope)])
        return self._live(self._holding(indexes, shape), judge)

    def in_scope(self, scope: Scope, judge: resolve.Judge = None) -> list[Entry]:
        """Every live entry of a scope, best first."""
        return self._live(self._parse(Entry, self.store.scan(partitions.of_scope("entry", scope))), judge)

    def revocations(self, scope: Scope, configs: Iterable[Config]) -> list[Revocation]:
        return self._read(Revocation, [partitions.of_revocations(scope, config) for config in configs])

    def trials(self, scope: Scope, shape: Shape) -> list[StoredTrial]:
        """Every trial on one shape, oldest first."""
        trials = self._read(StoredTrial, [partitions.of_trials(scope, shape)])
        return sorted(trials, key=lambda trial: (trial.created, trial.id))

    def workloads(self, kernel: str) -> list[TrialIndex]:
        """The scopes and shapes on which a kernel has trials."""
        return self._scan(TrialIndex, "trial-index", kernel)

    def _holding(self, indexes: Iterable[EntryIndex], shape: Shape) -> list[Entry]:
        names = [name for index in indexes if (name := partitions.of_entries(index, shape))]
        return [entry for entry in self._read(Entry, names) if ranges.holds(entry.bucket, shape)]

    def _live(self, entries: Sequence[Entry], judge: resolve.Judge = None) -> list[Entry]:
        names = [partitions.of_revocations(entry.scope, entry.config) for entry in entries]
        return resolve.live(entries, self._read(Revocation, names), judge)

    def _read(self, kind: type[R], names: Sequence[str]) -> list[R]:
        return self._parse(kind, self.store.read(names)) if names else []

    def _scan(self, kind: type[R], name: str, kernel: str | None) -> list[R]:
        return self._parse(kind, self.store.scan(partitions.of_kernel(name, kernel)))

    def _parse(self, kind: type[R], rows: Iterable[Row]) -> list[R]:
        # A damaged record is an error, never passed over: it might be the revocation that matters.
        found = list(rows)
        try:
            return [kind.parse(row.id, row.body) for row in found]
        except DatabaseError as error:
            raise DatabaseError(f"The database {self.store.name} cannot be read. {error}") from None


def _on(scope: Scope, device: object) -> bool:
    """Whether a scope is on the device that a user named. A model's name matches whole: H20 is not H200."""
    if device is None:
        return True
    word = str(device).strip().lower()
    if word.partition(":")[0] in ("cuda", "gpu"):
        return scope.sm_count > 0
    if word == "cpu":
        return scope.sm_count == 0 and (scope.arch == "interpreter") == settings.interpreting()
    name = scope.device.lower()
    return word in (name, name.removeprefix("nvidia ").removeprefix("amd "), scope.arch.lower())
