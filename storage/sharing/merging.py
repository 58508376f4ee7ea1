"""Adds the records of one store to another. Import, export and sync all do their writing through this.

Records never change, so merging is taking a union, and gives the same result in any order. A record
that is damaged counts as missing, so a good copy repairs it.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from veritune.storage import partitions, resolve
from veritune.storage.errors import DatabaseError, unreadable
from veritune.storage.formats import database_file
from veritune.storage.partitions import INDEXES, KIND, SCOPE
from veritune.storage.queries import DECIDING, ScopeRecords, deciding_rows, parse, parse_facts
from veritune.storage.records import Record
from veritune.storage.selection import Selection
from veritune.storage.stores.base import Row, Store, keys, kinds, tallies
from veritune.storage.stores.json_file import JsonStore
from veritune.storage.stores.memory import MemoryStore
from veritune.storage.wording import counted

log = logging.getLogger("veritune")

_PAGE = 500  # Partitions that are read at once.
_DEEPEST = 16  # The most segments of a partition's name by which a server tallies.


@dataclass(frozen=True)
class Counts:
    """What a database or a file received.

    `added` entries were new to it, and the others it `already_had`. Of its winners, `replaced` lost to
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


class Merge:
    """Collects and checks the rows that a target lacks, so that they can be counted, then written at once."""

    def __init__(self, target: Store) -> None:
        self._target, self._before = target, contents(target)
        self._filer, self._rows, self._source_entries = partitions.Filer(), dict[str, Row](), 0
        self._repaired: set[str] = set()

    def take(self, source: Store, *selections: Selection) -> "Merge":
        """Collects the selected rows of `source` that the target lacks. Nothing is written yet."""
        for selection in selections:
            missing = _MissingRows(source, self._before, selection)
            for row in missing:
                try:
                    self._filer.check(row)
                except DatabaseError as error:
                    raise unreadable(source.name, error) from None
                self._rows[row.id] = row
            self._source_entries += missing.entries
            self._repaired |= missing.repaired
        return self

    @property
    def rows(self) -> list[Row]:
        """The collected rows, and the indexes that lead to them."""
        return [*self._rows.values(), *self._filer.indexes()]

    def counts(self) -> Counts:
        """What the target will receive. Call it before `write`."""
        replaced = revoked = 0
        for before, after in self.changes():
            still_win = {entry.id for entry in after.winners}
            lost = [entry for entry in before.winners if entry.id not in still_win]
            wrong = sum(not resolve.live([entry], after.revocations) for entry in lost)
            replaced, revoked = replaced + len(lost) - wrong, revoked + wrong
        by_kind = Counter(partitions.kind_of(row.partition) for row in self._rows.values())
        added, revocations, trials = (by_kind.pop(kind, 0) for kind in ("entry", "revocation", "trial"))
        had = max(self._source_entries - added, 0)
        return Counts(added, had, replaced, revoked, revocations, trials, by_kind.total())

    def changes(self) -> Iterator[tuple[ScopeRecords, ScopeRecords]]:
        """The target's records before and after the merge, for each scope whose winners it could change."""
        by_place = defaultdict(list)
        for row in self._rows.values():
            if partitions.kind_of(row.partition) in DECIDING:
                by_place[partitions.place_of(row.partition)].append(row)
        indexes = keys(self._before, "entry-index/") if by_place else ()
        known = {partitions.place_of(name) for name, _ in indexes}
        for place in filter(known.__contains__, by_place):
            whole = (row for row in deciding_rows(self._before, place) if row.is_whole)
            before, added = (parse_facts(rows, self._before) for rows in (whole, by_place[place]))
            yield ScopeRecords(before), ScopeRecords([*before, *added])

    def prove_writable(self) -> None:
        """Raises if `write` would be refused."""
        if isinstance(self._target, JsonStore):
            self._whole_file(self._before)
            if self._rows:
                self._target.prove_writable()
        elif self._rows:
            self._target.add([])

    def write(self) -> None:
        if not self._rows:
            self.prove_writable()  # A file that stays damaged is an error, even with nothing to add.
        elif isinstance(self._target, JsonStore):
            with self._target.locked():
                self._target.write(self._whole_file(contents(self._target)))
        else:
            self._target.add(self.rows)
        if self._repaired:
            log.warning("Repaired %s in %s.", counted(len(self._repaired), "record"), self._target.name)

    def _whole_file(self, file: Store) -> list[Row]:
        """A file's rows after the merge. It raises if a damaged one has no good copy."""
        kept = [row for row in file.scan() if row.id not in self._repaired]
        database_file.expect_whole(kept, file.name)
        return [*kept, *self.rows]


def sync(
    a: Store, b: Store, selection: Selection, trials: bool | None, dry_run: bool
) -> tuple[Counts, Counts]:
    """Gives each store what the other has. Returns what `a` received, and what `b` did."""

    def merge(source: Store, target: Store) -> Merge:
        wanted = not isinstance(target, JsonStore) if trials is None else trials
        return Merge(target).take(contents(source), replace(selection, trials=wanted))

    to_a, to_b = merge(b, a), merge(a, b)
    counts = to_a.counts(), to_b.counts()
    if counts == (Counts(), Counts()):
        log.warning("Neither %s nor %s has any entry%s.", a.name, b.name, selection)
    if not dry_run:
        to_a.prove_writable()
        to_b.prove_writable()
        to_a.write()
        to_b.write()
    return counts


def contents(store: Store) -> Store:
    """The store to read from. A JSON file that has not been written yet reads as empty."""
    if isinstance(store, JsonStore):
        return store.read_file(for_repair=True) if store.exists() else MemoryStore(store.name)
    return store


class _MissingRows:
    """Iterates over the selected rows of `source` that `target` lacks, or has only in damaged form.

    It compares tallies first, so rows that both stores have are not read. Afterwards `entries` is the number
    of selected entries in the source, whether the target has them or not, and `repaired` has the ids of the
    damaged rows. Indexes follow from the other rows, so they come only as repairs.
    """

    def __init__(self, source: Store, target: Store, selection: Selection) -> None:
        self._source, self._target, self._selection = source, target, selection
        self._is_admitted: dict[str, bool] = {}
        self.entries, self.repaired = 0, set[str]()

    def __iter__(self) -> Iterator[Row]:
        source, target, selection = self._source, self._target, self._selection
        # Every kind that the source has, including a later veritune's. Replacements and revocations are read
        # after entries, even if there were none at first, because a job or a prune may write one meanwhile.
        left_out = set() if selection.trials else {"trial", "trial-index", "miss"}
        for kind in sorted({*kinds(source), "replacement", "revocation"} - left_out):
            prefix = partitions.of_kernel(kind, selection.kernel)
            if selection.device is not None:
                yield from self._by_scope(kind, prefix)
            elif not (theirs := tallies(target, prefix, KIND)):
                for row in () if kind in INDEXES else source.scan(prefix):
                    self.entries += kind == "entry"
                    yield row
            elif tallies(source, prefix, KIND) != theirs:
                yield from self._by_scope(kind, prefix)
            elif kind == "entry":
                self.entries += theirs[kind].rows

    def _by_scope(self, kind: str, prefix: str) -> Iterator[Row]:
        theirs = tallies(self._target, prefix, SCOPE)
        for group, ours in tallies(self._source, prefix, SCOPE).items():
            if not self._admits(group):
                continue
            self.entries += ours.rows if kind == "entry" else 0
            if group not in theirs:
                yield from () if kind in INDEXES else self._source.scan(group)
            elif theirs[group] != ours:
                yield from self._by_partition(kind, group)

    def _by_partition(self, kind: str, group: str) -> Iterator[Row]:
        ours, theirs = (tallies(store, group, _DEEPEST) for store in (self._source, self._target))
        names = sorted(name for name in ours if ours[name] != theirs.get(name))
        for start in range(0, len(names), _PAGE):
            page = names[start : start + _PAGE]
            held = {row[:2]: row for row in _read(self._target, [name for name in page if name in theirs])}
            for row in _read(self._source, page):
                if row[:2] not in held:
                    if kind not in INDEXES:
                        yield row
                elif not held[row[:2]].is_whole and row.is_whole:
                    self.repaired.add(row.id)
                    yield row

    def _admits(self, group: str) -> bool:
        """Whether a group of partitions, which share a scope, is on the selected device."""
        if self._selection.device is None:
            return True
        if (place := partitions.place_of(group)) not in self._is_admitted:
            row = next(iter(self._source.read([f"entry-index/{place}"]) or self._source.scan(group)), None)
            record = row and parse(Record, row, self._source)
            self._is_admitted[place] = record is not None and self._selection.admits(record.scope)
        return self._is_admitted[place]


def _read(store: Store, groups: list[str]) -> list[Row]:
    """The rows of groups that were tallied at the greatest depth. Only the longest are no whole names."""
    cut = [name for name in groups if name.count("/") + 1 == _DEEPEST]
    return [*(store.read(groups) if groups else ()), *(r for name in cut for r in store.scan(f"{name}/"))]
