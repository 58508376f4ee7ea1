"""The axes of a heat map: each size's ticks, and which sizes go across and which go down."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from veritune.storage.bucket import Bucket, pow2_range
from veritune.tuner.service.page import bounds

_NO_TOP = math.inf


class Tick(NamedTuple):
    """A range of ints, or any other value."""

    word: str | None = None
    low: float = 0
    high: float = 0

    @classmethod
    def of(cls, part: object) -> "Tick":
        if isinstance(part, list | tuple):
            return cls(None, part[0], _NO_TOP if part[1] is None else part[1])
        return cls(repr(part), part, part) if isinstance(part, float) else cls(str(part))

    @property
    def order(self) -> tuple[bool, float, float, str]:
        return self.word is not None, self.high, self.low, self.word or ""

    @property
    def is_range(self) -> bool:
        return self.low != self.high

    @property
    def rounded(self) -> "Tick":
        """The range up to a power of two that holds it, if one does."""
        around = self if self.word is not None else Tick(None, *pow2_range(int(self.low)))
        return around if self.high <= around.high else self

    @property
    def is_power(self) -> bool:
        """Whether it is a range such as 257-512."""
        return self.is_range and self.high != _NO_TOP and (self.low, self.high) == pow2_range(int(self.low))

    @property
    def in_full(self) -> str:
        if self.word is not None:
            return self.word
        return (
            f"{self.low}+"
            if self.high == _NO_TOP
            else f"{self.low}-{self.high}"
            if self.is_range
            else str(self.low)
        )

    def __str__(self) -> str:
        return f"≤{_power(int(self.high))}" if self.is_power else self.in_full


def _power(size: int) -> str:
    for unit, bits in (("G", 30), ("M", 20), ("K", 10)):
        if size >> bits:
            return f"{size >> bits}{unit}"
    return str(size)


def ticks(name: str, buckets: Sequence[Bucket], shapes: Sequence[Bucket]) -> list[Tick]:
    """The place of each entry's bucket on one size's axis, then that of each missed shape."""
    tuned, missed = ([Tick.of(each[name]) for each in some] for some in (buckets, shapes))
    known = sorted(set(tuned), key=lambda tick: (tick.high - tick.low, tick.order))
    exact, wide = set(known), [tick for tick in known if tick.is_range]

    def bucket_of(size: Tick) -> Tick:
        if size in exact or size.word is not None or not wide:
            return size
        return next((tick for tick in wide if tick.low <= size.low <= tick.high), size.rounded)

    places = {size: bucket_of(size) for size in set(missed)}
    return tuned + [places[size] for size in missed]


def coarser(found: list[Tick]) -> list[Tick] | None:
    """By powers of two, where there are too many ticks to show and that makes them fewer."""
    places = {tick: tick.rounded for tick in set(found)}
    is_better = len(places) > max(bounds.COLUMNS, len(set(places.values())))
    return [places[tick] for tick in found] if is_better else None


@dataclass(frozen=True)
class Axes:
    """The sizes that label the columns and the rows, those that never vary, and those with no room."""

    across: str | None
    down: list[str]
    fixed: list[str]
    merged: list[str]


def choose(sizes: dict[str, list[Tick]], cells: int) -> Axes:
    """A table with one size across, and a row for each combination of the others: as few rows as can be."""
    spread = {name: len(set(column)) for name, column in sizes.items()}
    fixed = [name for name in sizes if spread[name] == 1]
    varying = sorted((name for name in sizes if spread[name] > 1), key=lambda name: (-spread[name], name))
    if not varying:
        return Axes(None, [], fixed, [])

    def rows(names: Iterable[str]) -> int:
        return len(set(zip(*(sizes[name] for name in names), strict=True)))

    def cost(name: str) -> tuple[bool, int]:
        return spread[name] > bounds.COLUMNS, min(rows(set(varying) - {name}), bounds.ROWS)

    across = min(varying, key=cost)
    down, merged = [name for name in varying if name != across], []
    while len(down) > 1 and rows(down) > min(bounds.ROWS, cells // min(spread[across], bounds.COLUMNS)):
        merged.append(down.pop())
    return Axes(across, sorted(down, key=lambda name: (spread[name], name)), fixed, sorted(merged))


def with_twins_joined(sizes: dict[str, list[Tick]]) -> dict[str, list[Tick]]:
    """Sizes that vary and are always equal, as an image's height and width often are, share an axis."""
    twins = defaultdict[object, list[str]](list)
    for name, column in sizes.items():
        twins[tuple(column) if len(set(column)) > 1 else name].append(name)
    return {" = ".join(names): sizes[names[0]] for names in twins.values()}


def with_gaps(found: set[Tick]) -> list[Tick]:
    """In order. Where they are buckets of powers of two, those between them too, so that a hole shows."""
    ordered = sorted(found, key=lambda tick: tick.order)
    others = {tick for tick in found if not tick.is_power}
    if others != found and others <= {Tick(None, size, size) for size in (0, 1, 2)}:
        filled = ordered[:1]
        while filled[-1].high < ordered[-1].high:
            filled.append(Tick(None, *pow2_range(int(filled[-1].high) + 1)))
        if len(filled) <= min(bounds.COLUMNS, 2 * len(found) + 4):
            return filled
    return ordered
