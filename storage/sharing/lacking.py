"""Finding the rows of one store that another lacks. What both have is compared by tallies, not read."""

from collections.abc import Iterator

from veritune.storage import partitions
from veritune.storage.errors import DatabaseError, unreadable
from veritune.storage.partitions import INDEXES, KIND, SCOPE
from veritune.storage.records import Record, Scope
from veritune.storage.selection import Selection
from veritune.storage.stores.base import Row, Store, keys, kinds, tallies

_PAGE = 500


class Lacking:
    """Walks the selected rows of `source` that `target` lacks, less the indexes, which follow from them.

    Afterwards `entries` is the number of selected entries in the source, lacking or not.
    """

    def __init__(self, source: Store, target: Store, selection: Selection) -> None:
        self._source, self._target, self._selection = source, target, selection
        self._is_admitted: dict[str, bool] = {}
        self.entries = 0

    def __iter__(self) -> Iterator[Row]:
        source, target, selection = self._source, self._target, self._selection
        # Whatever kinds the source has, so a later veritune's too. Replacements and revocations are read
        # after entries, even if there were none at first: a job or a prune may write one meanwhile.
        left_out = {*INDEXES, *(() if selection.trials else ["trial", "miss"])}
        for kind in sorted({*kinds(source), "replacement", "revocation"} - left_out):
            prefix = partitions.of_kernel(kind, selection.kernel)
            if selection.device is not None:
                yield from self._by_scope(kind, prefix)
            elif not (theirs := tallies(target, prefix, KIND)):
                for row in source.scan(prefix):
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
            raise unreadable(self._source.name, error) from None
