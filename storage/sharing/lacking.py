"""Finding the rows of one store that another lacks. What both have is compared by tallies, not read."""

from collections.abc import Iterator

from veritune.storage import partitions
from veritune.storage.errors import DatabaseError
from veritune.storage.partitions import INDEXES, KIND, SCOPE
from veritune.storage.records import Record, Scope
from veritune.storage.selection import Selection
from veritune.storage.stores.base import Row, Store, keys, tallies

_PAGE = 500
_ENDINGS = ("replacement", "revocation")


class Lacking:
    """Walks the selected rows of `source` that `target` lacks, less the indexes, which follow from them.

    Afterwards `entries` is the number of selected entries in the source, lacking or not.
    """

    def __init__(self, source: Store, target: Store, selection: Selection) -> None:
        self._source, self._target, self._selection = source, target, selection
        self._is_admitted: dict[str, bool] = {}
        self.entries = 0

    def __iter__(self) -> Iterator[Row]:
        kernel, device = self._selection.kernel, self._selection.device
        # The kinds are those that the source has, so that a later veritune's are among them.
        ours = tallies(self._source, "", KIND)
        theirs = tallies(self._target, "", KIND) if ours else {}
        left_out = {*INDEXES, *(() if self._selection.trials else ["trial"])}
        for kind in sorted({*ours, *_ENDINGS} - left_out) if ours else ():
            if kind in _ENDINGS:  # Afresh, and after the entries: a job or a prune may be at work.
                ours |= tallies(self._source, f"{kind}/", KIND)
            if kind not in ours:
                continue
            if (kernel, device) != (None, None) or theirs.get(kind) not in (None, ours[kind]):
                yield from self._by_scope(kind, partitions.of_kernel(kind, kernel))
                continue
            self.entries += ours[kind].rows if kind == "entry" else 0
            if kind not in theirs:
                yield from self._source.scan(f"{kind}/")

    def _by_scope(self, kind: str, prefix: str) -> Iterator[Row]:
        theirs = tallies(self._target, prefix, SCOPE)
        for group, ours in tallies(self._source, prefix, SCOPE).items():
            if not self._admits(group):
                continue
            self.entries += ours.rows if kind == "entry" else 0
            if group not in theirs:
                yield from self._source.scan(group)
            elif theirs[group] != ours:
                absent = set(keys(self._source, group)) - set(keys(self._target, group))
                names = sorted({partition for partition, _ in absent})
                for start in range(0, len(names), _PAGE):
                    yield from (r for r in self._source.read(names[start : start + _PAGE]) if r[:2] in absent)

    def _admits(self, group: str) -> bool:
        if self._selection.device is None:
            return True
        if (place := partitions.place_of(group)) not in self._is_admitted:
            scope = self._scope(place, group)
            self._is_admitted[place] = scope is not None and self._selection.admits(scope)
        return self._is_admitted[place]

    def _scope(self, place: str, group: str) -> Scope | None:
        row = next(iter(self._source.read([f"entry-index/{place}"]) or self._source.scan(group)), None)
        try:
            return row and Record.parse(row.id, row.body).scope
        except DatabaseError as error:
            raise unreadable(self._source, error) from None


def unreadable(store: Store, error: DatabaseError) -> DatabaseError:
    return DatabaseError(f"The database {store.name} cannot be read. {error}")
