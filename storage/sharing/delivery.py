"""Records on their way into a store: all checked first, then written at once."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from veritune.storage import partitions, resolve
from veritune.storage.errors import DatabaseError, unreadable
from veritune.storage.selection import Selection
from veritune.storage.sharing.lacking import Lacking
from veritune.storage.sharing.standing import DECIDING, Standing
from veritune.storage.stores.base import Row, Store, keys
from veritune.storage.stores.json_file import JsonStore
from veritune.storage.stores.memory import MemoryStore


@dataclass(frozen=True)
class Counts:
    """What a database or a file received.

    `added` entries were new to it, and the others it `already_had`. Of its winners, `replaced` gave way to
    another entry, and `revoked` turned out to be wrong. `revocations` and `trials` count the new ones, and
    `other` the new records of any other kind.
    """

    added: int = 0
    already_had: int = 0
    replaced: int = 0
    revoked: int = 0
    revocations: int = 0
    trials: int = 0
    other: int = 0

    def to_json(self) -> dict[str, int]:
        return asdict(self)


def contents(store: Store) -> Store:
    """What a store holds, where a file that is yet to be written holds nothing."""
    if isinstance(store, JsonStore):
        return store.load() if store.exists() else MemoryStore(store.name)
    return store


class Delivery:
    def __init__(self, target: Store) -> None:
        self._target, self._before = target, contents(target)
        self._filer, self._rows, self._offered = partitions.Filer(), dict[str, Row](), 0

    def take(self, source: Store, selection: Selection) -> "Delivery":
        """Adds what the target lacks of `source`. Nothing is written yet."""
        lacking = Lacking(source, self._before, selection)
        for row in lacking:
            try:
                self._filer.check(row)
            except DatabaseError as error:
                raise unreadable(source.name, error) from None
            self._rows[row.id] = row
        self._offered += lacking.entries
        return self

    @property
    def rows(self) -> list[Row]:
        return [*self._rows.values(), *self._filer.indexes()]

    def counts(self) -> Counts:
        """Ask before `write`."""
        replaced = revoked = 0
        for before, after in self.changes():
            still_win = {entry.id for entry in after.winners.values()}
            lost = [entry for entry in before.winners.values() if entry.id not in still_win]
            wrong = sum(not resolve.live([entry], after.revocations) for entry in lost)
            replaced, revoked = replaced + len(lost) - wrong, revoked + wrong
        kinds = Counter(partitions.kind_of(row.partition) for row in self._rows.values())
        added, revocations, trials = (kinds.pop(kind, 0) for kind in ("entry", "revocation", "trial"))
        had = max(self._offered - added, 0)
        return Counts(added, had, replaced, revoked, revocations, trials, kinds.total())

    def changes(self) -> Iterator[tuple[Standing, Standing]]:
        """Each scope in which the target has entries that these rows could end, before them and after."""
        by_place = defaultdict(list)
        for row in self._rows.values():
            if partitions.kind_of(row.partition) in DECIDING:
                by_place[partitions.place_of(row.partition)].append(row)
        known = (
            {partitions.place_of(name) for name, _ in keys(self._before, "entry-index/")} if by_place else ()
        )
        for place in filter(known.__contains__, by_place):
            before = Standing.of(self._before, place)
            yield before, before.after(by_place[place])

    def prove_writable(self) -> None:
        if self._rows and isinstance(self._target, JsonStore):
            self._target.prove_writable()
        elif self._rows:
            self._target.add([])

    def write(self) -> None:
        if self._rows and isinstance(self._target, JsonStore):
            with self._target.locked():
                self._target.write([*contents(self._target).scan(), *self.rows])
        elif self._rows:
            self._target.add(self.rows)
