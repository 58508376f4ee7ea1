"""A cache of limited size, for paths on which a lock or an LRU's bookkeeping would cost too much."""

import random
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")
_random = random.Random(0)  # Our own, so that the program's random numbers are left as they are.


class Bounded(dict[K, V]):
    """A dict whose `put` drops a random eighth of the keys when it is full. Reads cost what a dict's do.

    Dropping the oldest keys, or all of them, would always miss on a cycle that is one key too long.
    """

    def __init__(self, limit: int = 8192) -> None:
        self._limit, self.has_dropped = limit, False

    def put(self, key: K, value: V) -> V:
        """Stores the value and returns it."""
        if len(self) >= self._limit:
            keys, self.has_dropped = list(self.copy()), True
            for old in _random.sample(keys, len(keys) // 8):
                self.pop(old, None)
        self[key] = value
        return value
