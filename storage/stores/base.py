"""The contract of a store: a set of rows that only grows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol


class Row(NamedTuple):
    partition: str
    id: str
    body: bytes


class Store(Protocol):
    """Safe to use from several threads and processes. Every failure is a `DatabaseError`."""

    @property
    def name(self) -> str:
        """What to call the store in messages. It never holds a password."""

    def add(self, rows: Sequence[Row]) -> int:
        """Adds the absent rows, all or none, and counts them. With no rows, it proves that it could."""

    def read(self, partitions: Sequence[str]) -> list[Row]:
        """The rows of these partitions. Reading creates nothing."""

    def scan(self, prefix: str = "") -> Iterator[Row]:
        """The rows of every partition whose name starts with `prefix`."""
