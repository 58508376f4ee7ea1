"""The contract of a store: a set of rows that only grows, unless it is pruned. Three methods are enough."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from veritune.storage.values import digest

Key = tuple[str, str]  # A row's partition and id.


class Row(NamedTuple):
    """One record as a store holds it. `id` is the hash of `body`."""

    partition: str
    id: str
    body: bytes

    @property
    def is_whole(self) -> bool:
        return digest(self.body) == self.id


class Store(Protocol):
    """Holds rows by partition, safely across threads and processes. Every failure is a `DatabaseError`.

    A store on another machine also has a `server`, which identifies it whatever the password or token.
    """

    name: str  # What to call the store in messages. It never holds a password.

    def add(self, rows: Sequence[Row]) -> int:
        """Adds the rows that it lacks, all or none, and counts them. No rows test that it can write.

        A row that it has is never changed, except that a whole copy takes the place of a damaged one.
        """

    def read(self, partitions: Sequence[str]) -> list[Row]:
        """The rows of these partitions. Reading creates nothing."""

    def scan(self, prefix: str = "") -> Iterator[Row]:
        """The rows of every partition whose name starts with `prefix`."""


class RowTally(NamedTuple):
    """The number of some rows and the sum of their ids. Ids are hashes, so equal tallies mean equal rows.

    `checksum` shows damage. It sums 32 bits of each body's SHA-1, the one hash that Redis's scripts have.
    """

    rows: int = 0
    total: int = 0
    checksum: int = 0


@runtime_checkable
class Listing(Protocol):
    """A store that can say what it holds without sending the rows. For other stores, `scan` is used."""

    def first(self, start: str) -> str | None:
        """The name of the first partition from `start` on."""

    def keys(self, prefix: str) -> Iterator[Key]:
        """The keys of the rows that `scan` gives."""

    def tallies(self, prefix: str, depth: int) -> dict[str, RowTally]:
        """Those rows, grouped by the first `depth` segments of their partitions' names."""


@runtime_checkable
class Prunable(Protocol):
    """A store from which rows can be removed."""

    def exchange(self, removed: Sequence[Key], added: Sequence[Row]) -> None:
        """Removes some rows and adds others, all or none."""


def kinds(store: Store) -> Iterator[str]:
    """The kinds of record in a store. A `Listing` skips from kind to kind, past its millions of trials."""
    if not isinstance(store, Listing):
        yield from tallies(store, "", 1)
        return
    start = ""
    while (name := store.first(start)) is not None:
        kind, is_more, _ = name.partition("/")
        yield kind
        start = kind + ("0" if is_more else "\x01")  # "0" is the next character after "/".


def keys(store: Store, prefix: str) -> Iterator[Key]:
    """`Listing.keys`, for any store."""
    return store.keys(prefix) if isinstance(store, Listing) else (row[:2] for row in store.scan(prefix))


def tallies(store: Store, prefix: str, depth: int) -> dict[str, RowTally]:
    """`Listing.tallies`, for any store."""
    return store.tallies(prefix, depth) if isinstance(store, Listing) else tally(store.scan(prefix), depth)


def tally(found: Iterable[Row], depth: int) -> dict[str, RowTally]:
    """Tallies sorted rows by group. A name is split only when it is outside the group of the one before."""
    groups: dict[str, list[int]] = {}
    inside, sums = "\0", [0, 0, 0]
    for partition, id, body in found:
        if not partition.startswith(inside):
            group = "/".join(partition.split("/", depth)[:depth])
            inside = f"{group}/" if group.count("/") == depth - 1 else "\0"
            sums = groups.setdefault(group, [0, 0, 0])
        sums[0] += 1
        sums[2] += int.from_bytes(hashlib.sha1(body, usedforsecurity=False).digest()[:4])
        try:
            sums[1] += int(id, 16)
        except ValueError:
            continue  # A damaged row. It shows when it is read.
    return {group: RowTally(*sums) for group, sums in groups.items()}
