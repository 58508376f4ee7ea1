"""Which scopes later code or a later compiler has taken over from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from veritune.storage import partitions, resolve
from veritune.storage.compilers import release
from veritune.storage.records import Entry, Grain, Scope
from veritune.storage.sharing.standing import Standing
from veritune.storage.stores.base import Store
from veritune.storage.values import Shape, key_of


def superseded(store: Store, scopes: Iterable[Scope], cutoff: str, *, is_lenient: bool) -> Iterator[Standing]:
    """Those whose live entries all had successors by `cutoff`, for later code or a later compiler.

    Leniently, it is enough that the kernel was tuned for those at all.
    """
    lineages = defaultdict(list)
    for scope in scopes:
        lineages[scope.kernel, scope.hardware].append(scope)
    for lineage in (each for each in lineages.values() if len({(s.code, s.compiler) for s in each}) > 1):
        standings = [Standing.of(store, partitions.place(scope)) for scope in lineage]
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
