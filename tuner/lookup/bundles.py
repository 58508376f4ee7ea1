"""The entries that a kernel's package ships with it, beneath those of the user's database."""

import logging
import weakref
from collections import defaultdict
from collections.abc import Iterable

from veritune.storage import partitions, resolve
from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.records import Entry, EntryIndex, Revocation, Scope
from veritune.storage.stores.json_file import JsonStore
from veritune.storage.values import Config, Shape, key_of
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.lookup.turns import building

log = logging.getLogger("veritune")


def database_of(declaration: Declaration) -> Database:
    """A kernel's bundle alone, for those who ask for it by name. Unlike a lookup, they hear of its faults."""
    if declaration.bundled is None:
        raise InputError(f"{declaration.name} has no bundle. A kernel names one with tunable's bundled=.")
    return Database(JsonStore(declaration.bundled).load())


class Bundle:
    """Read whole, so that a fault shows here and in no later question. It is then empty, with a `failure`."""

    def __init__(self, declaration: Declaration) -> None:
        self.failure: str | None = None
        self.indexes: list[EntryIndex] = []
        self.entries: dict[str, list[Entry]] = defaultdict(list)  # By scope, best first.
        self.revocations: list[Revocation] = []
        if declaration.bundled is None:
            return
        try:
            with building.take():
                self._read(database_of(declaration), declaration.name)
        except Exception as error:  # A package's own loader may raise anything.
            self.failure = str(error) if isinstance(error, DatabaseError) else repr(error)
            log.debug("%s's bundle is passed over. %s", declaration.name, self.failure)

    def _read(self, database: Database, kernel: str) -> None:
        rows = database.store.scan(partitions.of_kernel("revocation", kernel))
        revocations = [Revocation.parse(row.id, row.body) for row in rows]
        live, self.indexes, self.revocations = database.live(kernel), database.indexes(kernel), revocations
        for entry in live:
            self.entries[entry.scope.id].append(entry)


# A refresh makes lookups a new database, and so has the bundles read again.
_read: weakref.WeakKeyDictionary[Database, dict[tuple[str, str], Bundle]] = weakref.WeakKeyDictionary()


class LayeredDatabase:
    """What a kernel's lookups read. The user's entries come first, and the user's revocations end any."""

    def __init__(self, declaration: Declaration, database: Database) -> None:
        self._declaration, self.own = declaration, database

    @property
    def bundle(self) -> Bundle:
        declaration, known = self._declaration, _read.setdefault(self.own, {})
        key = declaration.name, str(declaration.bundled)
        return known.get(key) or known.setdefault(key, Bundle(declaration))

    def indexes(self) -> list[EntryIndex]:
        return [*self.own.indexes(self._declaration.name), *self.bundle.indexes]

    def holding(self, scope: Scope, shape: Shape, judge: resolve.Judge) -> list[Entry]:
        return [*self.own.holding(scope, shape, judge), *self.bundled(scope, judge, shape)]

    def in_scope(self, scope: Scope, judge: resolve.Judge) -> list[Entry]:
        return [*self.own.in_scope(scope, judge), *self.bundled(scope, judge)]

    def bundled(self, scope: Scope, judge: resolve.Judge, shape: Shape | None = None) -> list[Entry]:
        """The bundle's live entries of a scope, best first: all, or those that hold a shape."""
        entries = self.shipped(scope, shape)
        return resolve.live(entries, self.revocations(scope, [entry.config for entry in entries]), judge)

    def shipped(self, scope: Scope, shape: Shape | None) -> list[Entry]:
        """The same, with those that have been revoked since."""
        entries = self.bundle.entries.get(scope.id, ())
        return [entry for entry in entries if shape is None or entry.bucket.holds(shape)]

    def is_bundled(self, entry: Entry) -> bool:
        """By identity: a copy that the user has imported is the user's."""
        return any(entry is each for each in self.bundle.entries.get(entry.scope.id, ()))

    def revocations(self, scope: Scope, configs: Iterable[Config] | None = None) -> list[Revocation]:
        wanted = None if configs is None else {key_of(config): config for config in configs}
        return self.own.revocations(scope, None if wanted is None else wanted.values()) + [
            each
            for each in self.bundle.revocations
            if each.scope.id == scope.id and (wanted is None or key_of(each.config) in wanted)
        ]
