"""Dropping what no longer earns its room, and keeping all that stops an entry from coming back."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta

from veritune.storage import partitions, resolve
from veritune.storage.compilers import release
from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.misses import highest, summed
from veritune.storage.queries import Queries, ScopeRecords
from veritune.storage.records import Entry, Grain, Replacement, Scope, StoredTrial, TrialIndex
from veritune.storage.selection import Selection
from veritune.storage.stores.base import Key, Prunable, Row, Store
from veritune.storage.values import Shape, key_of


@dataclass(frozen=True)
class Pruned:
    """How many dead scopes were dropped, with how many entries, and how many trials and missed shapes."""

    scopes: int = 0
    entries: int = 0
    trials: int = 0
    misses: int = 0

    def to_json(self) -> dict[str, int]:
        return asdict(self)


def prune(
    store: Store, selection: Selection, days: float, *, stale: bool, imported: bool, dry_run: bool
) -> Pruned:
    if isinstance(days, bool) or not isinstance(days, int | float) or not 0 <= days < math.inf:
        raise InputError(f"days must be a number from 0 up, not {days!r}.")
    if not isinstance(store, Prunable) and hasattr(store, "server"):
        raise DatabaseError(f"{store.name} cannot be pruned over HTTP. Prune the database that it serves.")
    if not isinstance(store, Prunable):
        raise DatabaseError(f"{store.name} cannot be pruned. Prune its source, and export that again.")
    cutoff = (datetime.now(UTC) - timedelta(days=min(days, 36500))).isoformat(timespec="microseconds")
    indexes = Queries(store).indexes(selection.kernel)
    scopes = {index.scope.id: index.scope for index in indexes if selection.admits(index.scope)}.values()
    dead = list(superseded(store, [s for s in scopes if not s.is_imported], cutoff, is_lenient=stale))
    foreign = (ScopeRecords.of(store, partitions.place(s)) for s in scopes if imported and s.is_imported)
    dead += [each for each in foreign if each.entries and each.newest <= cutoff]
    trials, emptied = _old_trials(store, selection, cutoff)
    entries = [entry for standing in dead for entry in standing.entries]
    emptied += store.read([partitions.of_scope("entry-index", each.entries[0].scope) for each in dead])
    counts, misses = _old_misses(store, selection, cutoff)
    if (entries or trials or counts) and not dry_run:
        # An entry is ended by the one that replaced it. With that one gone, an old copy would bring it back.
        ended = (Replacement(scope=entry.scope, entry=id) for entry in entries for id in entry.replaces)
        rows = [*map(partitions.Filer().row, entries), *emptied]
        store.exchange([*(row[:2] for row in rows), *trials, *counts], list(partitions.rows(*ended)))
        _restore_indexes(store, emptied)
    return Pruned(len(dead), len(entries), len(trials), misses)


def _old_misses(store: Store, selection: Selection, cutoff: str) -> tuple[list[Key], int]:
    """The records of shapes that are tuned or no longer asked for, and counts that a higher one overtook."""
    going, shapes, filer = list[Key](), 0, partitions.Filer()
    for missed in summed(Queries(store), selection):
        is_over = missed.is_tuned or missed.last.created <= cutoff
        kept = set() if is_over else {miss.id for miss in highest(missed.records)}
        going += [filer.row(miss)[:2] for miss in missed.records if miss.id not in kept]
        shapes += is_over
    return going, shapes


def _old_trials(store: Store, selection: Selection, cutoff: str) -> tuple[list[Key], list[Row]]:
    """Also the indexes of the workloads that lose all their trials."""
    old, emptied = list[Key](), []
    for row in store.scan(partitions.of_kernel("trial-index", selection.kernel)):
        index = TrialIndex.parse(row.id, row.body)
        if selection.admits(scope := index.scope):
            # An imported trial has no time of its own, so that importing it again adds nothing.
            undated = ScopeRecords.of(store, partitions.place(scope)).newest if scope.is_imported else ""
            rows = store.read([partitions.of_trials(scope, index.shape)])
            going = [r[:2] for r in rows if (StoredTrial.parse(r.id, r.body).created or undated) <= cutoff]
            old += going
            emptied += [row] if len(going) == len(rows) else []
    return old, emptied


def _restore_indexes(store: Store, removed: Sequence[Row]) -> None:
    """For what a job stored while the prune was deciding: lookups would not find it."""
    filer = partitions.Filer()
    for name in {index.partition for index in removed}:
        for row in store.scan(name.replace("-index", "", 1) + "/"):
            filer.check(row)
    if indexes := filer.indexes():
        store.add(indexes)


# MERGED Which scopes later code or a later compiler has taken over from.


def superseded(
    store: Store, scopes: Iterable[Scope], cutoff: str, *, is_lenient: bool
) -> Iterator[ScopeRecords]:
    """Those whose live entries all had successors by `cutoff`, for later code or a later compiler.

    Leniently, it is enough that the kernel was tuned for those at all.
    """
    lineages = defaultdict(list)
    for scope in scopes:
        lineages[scope.kernel, scope.hardware].append(scope)
    for lineage in (each for each in lineages.values() if len({(s.code, s.compiler) for s in each}) > 1):
        standings = [ScopeRecords.of(store, partitions.place(scope)) for scope in lineage]
        settled = [e for standing in standings for e in standing.live if e.origin.created <= cutoff]
        filed = _Filed(settled)
        for standing in (standing for standing in standings if standing.entries):
            last = max(standing.entries, key=lambda entry: entry.origin.created)
            is_behind = is_lenient and any(_is_later(successor, last) for successor in settled)
            if is_behind or all(
                any(resolve.supersedes(new, e) and _is_later(new, e) for new in filed.near(e.shape))
                for e in standing.live
            ):
                yield standing


class _Filed:
    """Entries, filed as a store files them, so that those which may hold a shape are found at once."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._cells: dict[tuple[tuple[str, Grain], ...], dict[str, list[Entry]]] = defaultdict(dict)
        for entry in entries:
            grain, cell = partitions.filing(entry.bucket)
            self._cells[tuple(grain.items())].setdefault(key_of(cell), []).append(entry)

    def near(self, shape: Shape) -> Iterator[Entry]:
        for grain, cells in self._cells.items():
            yield from cells.get(key_of(partitions.cell(shape, dict(grain)) or {}), ())


def _is_later(successor: Entry, entry: Entry) -> bool:
    return (
        (successor.scope.code, successor.scope.compiler) != (entry.scope.code, entry.scope.compiler)
        and successor.origin.is_same_project(entry.origin)
        and successor.origin.created > entry.origin.created
        and release(successor.scope.compiler) >= release(entry.scope.compiler)
    )
