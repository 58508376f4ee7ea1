"""A dict that stays small however many keys it meets."""

import random
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")
_chance = random.Random(0)  # Not the program's own stream of numbers.


class Bounded(dict[K, V]):
    """When it is full, `put` drops an eighth of it at random. It needs no lock, and a read costs no more.

    Dropping the oldest, or all, would lose every key of a cycle that is one key too long.
    """

    def __init__(self, limit: int = 8192) -> None:
        self._limit = limit

    def put(self, key: K, value: V) -> V:
        if len(self) >= self._limit:
            keys = list(self.copy())
            for old in _chance.sample(keys, len(keys) // 8):
                self.pop(old, None)
        self[key] = value
        return value
