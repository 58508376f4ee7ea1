"""What a question without the kernel's code means, for `Database.best`, `get` and the server."""

from collections.abc import Iterable, Sequence

from veritune.storage import resolve
from veritune.storage.errors import InputError
from veritune.storage.records import Entry, EntryIndex
from veritune.storage.selection import is_on
from veritune.storage.values import Shape
from veritune.storage.wording import listing, refuse_unknown_sizes


def candidates(indexes: Iterable[EntryIndex], dtype: str | None, device: object) -> list[EntryIndex]:
    """Those whose entries may be served, of this dtype and on this device. None stands for any."""
    typed = (index for index in indexes if dtype is None or index.scope.dtype in (dtype, None))
    return [index for index in typed if not index.scope.is_imported and is_on(index.scope, device)]


def newest_first(live: Iterable[Entry]) -> list[Entry]:
    """The winner of each scope, from the live entries that hold a shape, best first."""
    by_scope: dict[str, Entry] = {}
    for entry in filter(resolve.served, live):
        by_scope.setdefault(entry.scope.id, entry)
    return sorted(by_scope.values(), key=lambda entry: (entry.origin.created, entry.id), reverse=True)


def shared_words(entries: Iterable[Entry]) -> Shape:
    """The sizes that are one word in all entries, such as op=sum. A question may leave those out."""
    first, *others = [entry.shape for entry in entries if resolve.served(entry)] or [{}]
    words = {name: value for name, value in first.items() if isinstance(value, str)}
    return {name: word for name, word in words.items() if all(shape.get(name) == word for shape in others)}


class Sizes:
    """The names that a kernel's stored shapes have."""

    def __init__(self, kernel: str, indexes: Sequence[EntryIndex]) -> None:
        self._kernel, indexes = kernel, candidates(indexes, None, None)
        self._known = {frozenset(index.grain): list(index.grain) for index in indexes}
        arguments = {name for index in indexes for name in index.scope.arguments}
        self._flags = arguments.difference(*self._known)  # Such as largest=True: in the scope, not the shape.

    def are_lacking(self, given: Shape) -> bool:
        """Whether a question leaves some out. It is refused if it names one that the kernel has not."""
        if not self._known or (names := frozenset(given) - self._flags) in self._known:
            return False
        refuse_unknown_sizes(self._kernel, [name for name in given if name in names], self._closest(given))
        return True

    def completed(self, given: Shape, words: Shape) -> Shape:
        """With those that it lacks taken from the `shared_words`."""
        sizes = self._closest(given)
        if missing := [size for size in sizes if size not in given and size not in words]:
            raise InputError(
                f"{self._kernel} needs a value for {listing(missing)}. Its sizes are {listing(sizes)}."
            )
        return {**given, **{size: words[size] for size in sizes if size not in given}}

    def _closest(self, given: Shape) -> list[str]:
        return max(self._known.values(), key=lambda sizes: len(given.keys() & sizes))
