"""Bundles: the entries that a package ships with its kernel, which serve beneath the user's own."""

import logging
import weakref
from collections import defaultdict
from collections.abc import Iterable

from veritune.storage import resolve
from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.records import Entry, EntryIndex, Revocation, Scope
from veritune.storage.stores.json_file import JsonStore
from veritune.storage.values import Config, Shape, key_of
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.lookup.threads import parsing_lock

log = logging.getLogger("veritune")

# A bundle is cached with the database above it. A refresh makes a new database, so it is then read again.
_bundles: "weakref.WeakKeyDictionary[Database, dict[tuple[str, str], Bundle]]" = weakref.WeakKeyDictionary()


class LayeredDatabase:
    """The user's database, `own`, over a kernel's bundle.

    The user's entries come first, and the user's revocations apply to bundled entries too.
    """

    def __init__(self, declaration: Declaration, database: Database) -> None:
        self._declaration, self.own = declaration, database

    @property
    def bundle(self) -> "Bundle":
        """Read on first use, so a call that the user has tuned never opens it."""
        declaration, known = self._declaration, _bundles.setdefault(self.own, {})
        key = declaration.name, str(declaration.bundled)
        return known.get(key) or known.setdefault(key, Bundle(declaration))

    def indexes(self) -> list[EntryIndex]:
        return [*self.own.indexes(self._declaration.name), *self.bundle.indexes]

    def scopes(self) -> list[Scope]:
        """Each scope in which the kernel has entries, once."""
        return list({index.scope.id: index.scope for index in self.indexes()}.values())

    def holding(self, scope: Scope, shape: Shape, judge: resolve.Judge) -> list[Entry]:
        return [*self.own.holding(scope, shape, judge), *self.bundled(scope, judge, shape)]

    def in_scope(self, scope: Scope, judge: resolve.Judge) -> list[Entry]:
        return [*self.own.in_scope(scope, judge), *self.bundled(scope, judge)]

    def revocations(self, scope: Scope, configs: Iterable[Config] | None = None) -> list[Revocation]:
        wanted = None if configs is None else {key_of(config): config for config in configs}
        return self.own.revocations(scope, None if wanted is None else wanted.values()) + [
            each
            for each in self.bundle.revocations
            if each.scope.id == scope.id and (wanted is None or key_of(each.config) in wanted)
        ]

    def bundled(self, scope: Scope, judge: resolve.Judge, shape: Shape | None = None) -> list[Entry]:
        """Like `Bundle.holding`, less the entries that have been revoked since."""
        entries = self.bundle.holding(scope, shape)
        return resolve.live(entries, self.revocations(scope, [entry.config for entry in entries]), judge)

    def is_bundled(self, entry: Entry) -> bool:
        """It compares identities, since a copy that the user has imported is the user's own."""
        return any(entry is each for each in self.bundle.entries.get(entry.scope.id, ()))


class Bundle:
    """A kernel's bundle in memory. If it cannot be read, it is empty and `failure` says why.

    It is read whole, so that a damaged record shows here and never in a later lookup.
    """

    def __init__(self, declaration: Declaration) -> None:
        self.failure: str | None = None
        self.indexes: list[EntryIndex] = []
        self.entries: dict[str, list[Entry]] = defaultdict(list)  # By scope, best first.
        self.revocations: list[Revocation] = []
        if declaration.bundled is None:
            return
        try:
            with parsing_lock.hold():
                self._read(database_of(declaration), declaration.name)
        except Exception as error:  # A package's own loader may raise anything.
            self.failure = str(error) if isinstance(error, DatabaseError) else repr(error)
            log.debug("%s's bundle is ignored. %s", declaration.name, self.failure)

    def holding(self, scope: Scope, shape: Shape | None) -> list[Entry]:
        """A scope's entries, best first: those that hold the shape, or all if there is none."""
        entries = self.entries.get(scope.id, ())
        return [entry for entry in entries if shape is None or entry.bucket.holds(shape)]

    def _read(self, database: Database, kernel: str) -> None:
        revocations = database.all_revocations(kernel)
        live, self.indexes, self.revocations = database.live(kernel), database.indexes(kernel), revocations
        for entry in live:
            self.entries[entry.scope.id].append(entry)


def database_of(declaration: Declaration) -> Database:
    """A kernel's bundle as a database of its own, for `--bundled`. Unlike a lookup, it raises on a fault."""
    if declaration.bundled is None:
        raise InputError(f"{declaration.name} has no bundle. A kernel names one with tunable's bundled=.")
    return Database(JsonStore(declaration.bundled).load())
