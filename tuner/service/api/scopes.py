"""A kernel's scopes as of one read, and which of them a lookup means."""

import asyncio
import json

from veritune.storage.bounded import Bounded
from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.records import EntryIndex
from veritune.storage.selection import is_on
from veritune.storage.stores.base import Store
from veritune.storage.values import Shape
from veritune.storage.wording import listing, refuse_unknown_sizes


class Scopes:
    def __init__(self, store: Store, kernel: str, indexes: list[EntryIndex], read_at: float) -> None:
        self._store, self._kernel, self.read_at = store, kernel, read_at
        self._indexes = [index for index in indexes if not index.scope.is_imported]
        self._sizes = {frozenset(index.grain): list(index.grain) for index in self._indexes}
        arguments = {name for index in self._indexes for name in index.scope.arguments}
        self._flags = arguments.difference(*self._sizes)  # Such as largest=True: in the scope, not the shape.
        self._chosen = Bounded[tuple[str | None, str | None], list[EntryIndex]](64)
        self._words: asyncio.Future[Shape] | None = None

    async def matching(
        self, asked: Shape, dtype: str | None, device: str | None
    ) -> tuple[list[EntryIndex], Shape]:
        """The indexes to look in, and the shape to look for."""
        if (indexes := self._chosen.get((dtype, device))) is None:
            typed = (each for each in self._indexes if dtype is None or each.scope.dtype in (dtype, None))
            indexes = self._chosen.put((dtype, device), [each for each in typed if is_on(each.scope, device)])
        for flag in self._flags.intersection(asked):
            indexes = [each for each in indexes if each.scope.arguments.get(flag) == json.dumps(asked[flag])]
        shape = {name: value for name, value in asked.items() if name not in self._flags}
        if self._sizes and frozenset(shape) not in self._sizes:
            return indexes, await self._completed(shape)
        return indexes, shape

    async def _completed(self, shape: Shape) -> Shape:
        """As for `get`, a size may be left out if it is a word that all entries share, such as op=sum."""
        sizes = max(self._sizes.values(), key=lambda sizes: len(shape.keys() & sizes))
        refuse_unknown_sizes(self._kernel, shape, sizes)
        self._words = self._words or asyncio.ensure_future(asyncio.to_thread(self._agreed_words))
        known = {**await asyncio.shield(self._words), **shape}
        if missing := [size for size in sizes if size not in known]:
            raise InputError(
                f"{self._kernel} needs a value for {listing(missing)}. Its sizes are {listing(sizes)}."
            )
        return {size: known[size] for size in sizes}

    def _agreed_words(self) -> Shape:
        shapes = [
            each.shape for each in Database(self._store).entries(self._kernel) if not each.scope.is_imported
        ]
        words = {
            name: value for shape in shapes[:1] for name, value in shape.items() if isinstance(value, str)
        }
        return {
            name: word for name, word in words.items() if all(shape.get(name) == word for shape in shapes)
        }
