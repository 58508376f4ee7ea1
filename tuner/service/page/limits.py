"""How much a page reads and shows, however large the database. The page says what it leaves out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

# For the whole page. Its kernels share each of them.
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
JOBS_SEARCHED = 1000  # for those of one kernel
WORKERS = 200

# For one heat map, one chart and one piece of text.
COLUMNS = 24
ROWS = 64
DOTS = 200
CHARACTERS = 2000


@dataclass(frozen=True)
class Some(Generic[T]):
    """The part of a list that is shown."""

    shown: Sequence[T]
    total: int

    @classmethod
    def first(cls, items: Sequence[T], limit: int) -> "Some[T]":
        return cls(items[:limit], len(items))

    @property
    def left_out(self) -> int:
        return self.total - len(self.shown)


def shares(wants: Iterable[int], budget: int) -> list[int]:
    """Equal parts of a budget. What one does not want goes to the others."""
    given = list(wants)
    for served, index in enumerate(sorted(range(len(given)), key=given.__getitem__)):
        given[index] = min(given[index], budget // (len(given) - served))
        budget -= given[index]
    return given
