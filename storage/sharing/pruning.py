"""Drops old trials, old misses and superseded scopes. It keeps all that stops an entry from coming back."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta

from veritune.storage import partitions, resolve
from veritune.storage.compilers import is_behind
from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.misses import highest, summed
from veritune.storage.queries import Queries, ScopeRecords, parse
from veritune.storage.records import Entry, Grain, Origin, Replacement, Scope, StoredTrial, TrialIndex
from veritune.storage.selection import Selection
from veritune.storage.stores.base import Key, Prunable, Row, Store
from veritune.storage.values import Shape, key_of


@dataclass(frozen=True)
class Pruned:
    """The numbers of dropped scopes, of the entries in them, and of dropped trials and missed shapes."""

    scopes: int = 0
    entries: int = 0
    trials: int = 0
    misses: int = 0

    def to_json(self) -> dict[str, int]:
        return asdict(self)


def prune(
    store: Store, selection: Selection, days: float, *, stale: bool, imported: bool, dry_run: bool
) -> Pruned:
    """`Database.prune` describes the arguments."""
    if isinstance(days, bool) or not isinstance(days, int | float) or not 0 <= days < math.inf:
        raise InputError(f"days must be a number from 0 up, not {days!r}.")
    if not isinstance(store, Prunable) and hasattr(store, "server"):
        raise DatabaseError(f"{store.name} cannot be pruned over HTTP. Prune the database that it serves.")
    if not isinstance(store, Prunable):
        raise DatabaseError(f"{store.name} cannot be pruned. Prune its source, and export that again.")
    cutoff = (datetime.now(UTC) - timedelta(days=min(days, 36500))).isoformat(timespec="microseconds")
    indexes = Queries(store).indexes(selection.kernel)
    scopes = {index.scope.id: index.scope for index in indexes if selection.admits(index.scope)}.values()
    dead = list(_superseded(store, [scope for scope in scopes if not scope.is_imported], cutoff, stale))
    if imported:
        of_other_tools = (ScopeRecords.of(store, partitions.place(s)) for s in scopes if s.is_imported)
        dead += [each for each in of_other_tools if each.entries and each.newest <= cutoff]
    trials, emptied = _old_trials(store, selection, cutoff)
    entries = [entry for records in dead for entry in records.entries]
    indexed = store.read([partitions.of_scope("entry-index", each.entries[0].scope) for each in dead])
    counts, misses = _old_misses(store, selection, cutoff)
    # Trials and misses go first: that adds nothing, and on a full server it makes room for the next step.
    if (trials or counts) and not dry_run:
        store.exchange([*trials, *counts, *(row[:2] for row in emptied)], [])
        _restore_indexes(store, emptied)
    if entries and not dry_run:
        # A dropped entry no longer ends those that it replaced, so an old export could bring them back.
        ended = (Replacement(scope=entry.scope, entry=id) for entry in entries for id in entry.replaces)
        rows = [*map(partitions.Filer().row, entries), *indexed]
        store.exchange([row[:2] for row in rows], list(partitions.rows(*ended)))
        _restore_indexes(store, indexed)
    return Pruned(len(dead), len(entries), len(trials), misses)


def _superseded(store: Store, scopes: Iterable[Scope], cutoff: str, stale: bool) -> Iterator[ScopeRecords]:
    """The scopes whose live entries all had successors by `cutoff`, for later code or a later compiler.

    With `stale`, it is enough that the kernel had been tuned at all for later code or a later compiler,
    with evidence as good.
    """
    by_kernel_and_device = defaultdict(list)
    for scope in scopes:
        by_kernel_and_device[scope.kernel, scope.hardware].append(scope)
    for group in by_kernel_and_device.values():
        if len({(scope.code, scope.compiler) for scope in group}) == 1:
            continue
        stored = [ScopeRecords.of(store, partitions.place(scope)) for scope in group]
        successors = [entry for each in stored for entry in each.live if entry.origin.created <= cutoff]
        by_cell = _EntriesByCell(successors)
        # A scope with no live entry needs no successor. It must still be old: a lift may bring one back.
        for records in (each for each in stored if each.entries and each.newest <= cutoff):
            last = max(records.entries, key=lambda entry: entry.origin.created)
            best = min(resolve.EVIDENCE_RANK[entry.evidence] for entry in records.entries)
            as_good = (new for new in successors if resolve.EVIDENCE_RANK[new.evidence] <= best)
            if (stale and any(_is_later(new, last, stale) for new in as_good)) or all(
                any(
                    resolve.supersedes(new, old) and _is_later(new, old, stale)
                    for new in by_cell.near(old.shape)
                )
                for old in records.live
            ):
                yield records


def _is_later(successor: Entry, entry: Entry, stale: bool) -> bool:
    """Whether an entry was made after another, for a later version of its code or its compiler."""
    return (
        (successor.scope.code, successor.scope.compiler) != (entry.scope.code, entry.scope.compiler)
        and successor.origin.is_same_project(entry.origin)
        and (successor.scope.code == entry.scope.code or _is_edit(successor.origin, entry.origin, stale))
        and successor.origin.created > entry.origin.created
        and not is_behind(successor.scope.compiler, entry.scope.compiler)
    )


def _is_edit(new: Origin, old: Origin, in_doubt: bool) -> bool:
    """Whether other code is an edit of one kernel, and not a namesake, such as another from its factory."""
    if new.package == old.package == "veritune":  # A built-in kernel's name is unique.
        return True
    definitions, variants = (
        [getattr(origin, field, None) for origin in (new, old)] for field in ("definition", "variant")
    )
    if all(definitions):
        return definitions[0] == definitions[1] and variants[0] == variants[1]
    # Early entries have only a module. That is enough if the other is known to be a plain function of it.
    modules = {origin.declared_in.removesuffix(".py") for origin in (new, old) if origin.declared_in}
    return len(modules) <= 1 and not any(variants) and (in_doubt or any(definitions))


class _EntriesByCell:
    """Entries, filed as a store files them, so that the few which may hold a shape are found quickly."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._cells: dict[tuple[tuple[str, Grain], ...], dict[str, list[Entry]]] = defaultdict(dict)
        for entry in entries:
            grain, cell = partitions.filing(entry.bucket)
            self._cells[tuple(grain.items())].setdefault(key_of(cell), []).append(entry)

    def near(self, shape: Shape) -> Iterator[Entry]:
        for grain, cells in self._cells.items():
            yield from cells.get(key_of(partitions.cell(shape, dict(grain)) or {}), ())


def _old_trials(store: Store, selection: Selection, cutoff: str) -> tuple[list[Key], list[Row]]:
    """The keys of the old trials, and the index rows of the workloads that lose all their trials."""
    old, emptied = list[Key](), []
    for row in store.scan(partitions.of_kernel("trial-index", selection.kernel)):
        index = parse(TrialIndex, row, store)
        if selection.admits(scope := index.scope):
            # An imported trial has no time of its own, so that importing it again adds nothing.
            undated = ScopeRecords.of(store, partitions.place(scope)).newest if scope.is_imported else ""
            rows = store.read([partitions.of_trials(scope, index.shape)])
            dropped = [r[:2] for r in rows if (parse(StoredTrial, r, store).created or undated) <= cutoff]
            old += dropped
            emptied += [row] if len(dropped) == len(rows) else []
    return old, emptied


def _old_misses(store: Store, selection: Selection, cutoff: str) -> tuple[list[Key], int]:
    """The keys of the misses to drop, and the number of shapes that lose all of theirs.

    Those shapes are tuned, or no longer asked for. Other shapes keep the highest count of each counter.
    """
    dropped, shapes, filer = list[Key](), 0, partitions.Filer()
    for missed in summed(Queries(store), selection):
        is_settled = missed.is_tuned or missed.last.created <= cutoff
        kept = set() if is_settled else {miss.id for miss in highest(missed.records)}
        dropped += [filer.row(miss)[:2] for miss in missed.records if miss.id not in kept]
        shapes += is_settled
    return dropped, shapes


def _restore_indexes(store: Store, removed: Sequence[Row]) -> None:
    """Puts back the indexes of what a job stored during the prune, which lookups would not find otherwise."""
    filer = partitions.Filer()
    for name in {index.partition for index in removed}:
        for row in store.scan(name.replace("-index", "", 1) + "/"):
            filer.check(row)
    indexes = filer.indexes()
    stored = store.read([index.partition for index in indexes])
    if lost := {*indexes} - {*stored}:  # A full server refuses even rows that it has.
        store.add(list(lost))
