"""Limits on what a page reads and shows, however large the database. The page says what it leaves out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

# These are for the whole page, and are divided among its kernels.
SECTIONS = 100
MAPS = 150
CELLS = 15_000
ENTRIES = 2000
MISSES = 500
SEARCHES = 200
TRIALS = 50_000
REJECTIONS = 3000
REVOCATIONS = 1000
JOBS = 50
JOBS_SEARCHED = 1000  # The jobs that are read to find those of one kernel or device.
WORKERS = 200
# With more entries and misses than this, a live page shows one kernel on one device at a time.
UNFOLDED = 1000

# These are for one heat map, one chart or one piece of text.
COLUMNS = 24
ROWS = 64
DOTS = 200
CHARACTERS = 2000


@dataclass(frozen=True)
class Excerpt(Generic[T]):
    """The part of a list that is shown, and the length of the whole list."""

    shown: Sequence[T]
    total: int

    @classmethod
    def first(cls, items: Sequence[T], limit: int) -> "Excerpt[T]":
        return cls(items[:limit], len(items))

    @property
    def left_out(self) -> int:
        return self.total - len(self.shown)


def shares(wants: Iterable[int], budget: int) -> list[int]:
    """Divides a budget equally. If one wants less than its share, the others get what is left."""
    given = list(wants)
    for served, index in enumerate(sorted(range(len(given)), key=given.__getitem__)):
        given[index] = min(given[index], budget // (len(given) - served))
        budget -= given[index]
    return given
