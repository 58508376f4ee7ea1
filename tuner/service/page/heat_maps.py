"""Lays out the heat maps, which show the shapes that are tuned, stale, imported or missed.

A kernel has one map for each kind of call: its dtype, layout, conditions and gradients. One size runs across
the columns, and the other sizes that vary label the rows. Each entry and each miss is a mark in one cell.
"""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from veritune.storage.bucket import Bucket, pow2_range
from veritune.storage.misses import MissedShape
from veritune.storage.records import Record
from veritune.storage.values import Shape, words
from veritune.tuner.service.page import limits, templating
from veritune.tuner.service.page.coverage import STATES, KernelCoverage, ShownEntry, State, mean_gain

K = TypeVar("K", bound=Hashable)
Mark = ShownEntry | MissedShape
# A cell gets a stronger colour at each of these gains, or counts of missed calls.
GAIN_STEPS = (1.05, 1.25, 2.0)
_MISS_STEPS = (100, 10_000)
_LINES = 2  # A cell's tooltip describes this many misses, and this many entries.


class Tick(NamedTuple):
    """A position on a size's axis: a range of ints from `low` to `high`, or any other value as a `word`."""

    word: str | None = None
    low: float = 0
    high: float = 0

    @classmethod
    def of(cls, part: object) -> "Tick":
        if isinstance(part, list | tuple):
            return cls(None, part[0], math.inf if part[1] is None else part[1])
        return cls(repr(part), part, part) if isinstance(part, float) else cls(str(part))

    @property
    def order(self) -> tuple[bool, float, float, str]:
        return self.word is not None, self.high, self.low, self.word or ""

    @property
    def is_range(self) -> bool:
        return self.low != self.high

    @property
    def rounded(self) -> "Tick":
        """The power-of-two bucket that holds this tick, or the tick itself if none does."""
        around = self if self.word is not None else Tick(None, *pow2_range(int(self.low)))
        return around if self.high <= around.high else self

    @property
    def is_power(self) -> bool:
        """Whether this is a power-of-two bucket, such as 257-512."""
        return self.is_range and self.high != math.inf and (self.low, self.high) == pow2_range(int(self.low))

    @property
    def in_full(self) -> str:
        if self.word is not None:
            return self.word
        if self.high == math.inf:
            return f"{self.low}+"
        return f"{self.low}-{self.high}" if self.is_range else str(self.low)

    def __str__(self) -> str:
        return f"≤{_abbreviate(int(self.high))}" if self.is_power else self.in_full


@dataclass(frozen=True)
class Axes:
    """The sizes that label the columns and the rows, that never vary, and that there is no room to show."""

    across: str | None
    down: list[str]
    fixed: list[str]
    merged: list[str]


@dataclass(frozen=True)
class MapCell:
    """A cell, which shows the most urgent state of its marks. `entry` is the id of one of its entries."""

    state: State
    level: int
    label: str
    description: str
    count: int
    entry: str | None


@dataclass(frozen=True)
class HeatMap:
    """One map. `grouped` has the sizes that were rounded to powers of two, and `left_out` counts marks."""

    id: str
    title: str
    fixed: str
    axes: Axes
    grouped: list[str]
    columns: list[Tick]
    rows: list[tuple[tuple[Tick, ...], list[MapCell | None]]]
    left_out: int

    @property
    def has_powers(self) -> bool:
        return any(tick.is_power for tick in (*self.columns, *(t for row, _ in self.rows for t in row)))

    @property
    def has_crowds(self) -> bool:
        return any(cell and cell.count > 1 for _, row in self.rows for cell in row)


def marks_by_map(coverage: KernelCoverage) -> list[list[Mark]]:
    """Splits the entries and misses by the kind of call and its size names. The largest map comes first."""
    found = defaultdict[object, list[Mark]](list)
    for winner in coverage.current:
        found[_map_key(coverage, winner.entry, winner.entry.bucket)].append(winner)
    for missed in coverage.misses:
        found[_map_key(coverage, missed.last, missed.last.shape)].append(missed)
    return sorted(found.values(), key=len, reverse=True)


def _map_key(coverage: KernelCoverage, record: Record, shape: Shape) -> tuple[object, ...]:
    scope = record.scope
    parts = (
        scope.arguments.items(),
        scope.conditions.items(),
        coverage.values_of(record),
        record.backward,
        shape,
    )
    return scope.dtype, *(tuple(sorted(part)) for part in parts)


def heat_map(coverage: KernelCoverage, marks: Sequence[Mark], cells: int) -> HeatMap:
    """Lays out one map in about as many `cells`. If it must, it keeps the fullest rows and columns."""
    winners, misses = _by_kind(marks)
    buckets = [winner.entry.bucket for winner in winners]
    shapes = [Bucket.exact(missed.last.shape) for missed in misses]
    first = winners[0].entry if buckets else misses[0].last
    sizes = {name: _ticks(name, buckets, shapes) for name in (buckets or shapes)[0]}
    grouped = {name: fewer for name, ticks in sizes.items() if (fewer := _coarser(ticks))}
    sizes = _join_equal_sizes(sizes | grouped)
    chosen = _choose_axes(sizes, cells)
    xs = [Tick("")] * len(marks) if chosen.across is None else sizes[chosen.across]
    ys = [tuple(sizes[name][index] for name in chosen.down) for index in range(len(marks))]
    grid = defaultdict[tuple[Tick, tuple[Tick, ...]], list[Mark]](list)
    for x, y, mark in zip(xs, ys, winners + misses, strict=True):
        grid[x, y].append(mark)

    columns = _with_gaps(_fullest(xs, limits.COLUMNS))
    room = max(1, min(limits.ROWS, cells // len(columns)))
    rows = sorted(_fullest(ys, room), key=lambda row: [tick.order for tick in row])
    if len(chosen.down) == 1 and len(filled := _with_gaps({row[0] for row in rows})) <= room:
        rows = [(tick,) for tick in filled]
    drawn = [(y, [_cell(grid[x, y]) if (x, y) in grid else None for x in columns]) for y in rows]
    return HeatMap(
        id=templating.anchor(coverage.id, _map_key(coverage, first, (buckets or shapes)[0])),
        title=coverage.describe(first),
        fixed=" ".join(f"{name}={sizes[name][0].in_full}" for name in chosen.fixed),
        axes=chosen,
        grouped=list(grouped),
        columns=columns,
        rows=drawn,
        left_out=len(marks) - sum(cell.count for _, row in drawn for cell in row if cell),
    )


def _fullest(places: Sequence[K], limit: int) -> set[K]:
    return {place for place, _ in Counter(places).most_common(limit)}


def _by_kind(marks: Sequence[Mark]) -> tuple[list[ShownEntry], list[MissedShape]]:
    return [m for m in marks if isinstance(m, ShownEntry)], [m for m in marks if isinstance(m, MissedShape)]


def _cell(marks: Sequence[Mark]) -> MapCell:
    winners, misses = _by_kind(marks)
    winners.sort(key=lambda winner: STATES.index(winner.state))
    lines = [*map(_describe_miss, misses[:_LINES]), *map(_describe_entry, winners[:_LINES])]
    if len(marks) > len(lines):
        lines.append(f"and {len(marks) - len(lines):,} more")
    state: State = "missed" if misses else winners[0].state
    level, label = 0, "stale" if state == "stale" else "import"
    if state == "missed":
        calls = sum(missed.count for missed in misses)
        level, label = bisect.bisect(_MISS_STEPS, calls), f"! {templating.brief(calls)}"
    elif state == "tuned":
        gain = mean_gain(winner.gain for winner in winners)
        level, label = bisect.bisect(GAIN_STEPS, gain or 1), templating.times(gain) or "tuned"
    entry = winners[0].entry.id if winners else None
    return MapCell(state, level, label, "\n".join(lines), len(marks), entry)


def _describe_miss(missed: MissedShape) -> str:
    return f"Missed: {words(missed.last.shape) or 'no sizes'}, by {templating.many(missed.count, 'call')}"


def _describe_entry(winner: ShownEntry) -> str:
    entry = winner.entry
    state = f"Stale ({winner.stale})" if winner.stale else winner.state.capitalize()
    if winner.state == "imported":
        state += f" from {entry.origin.tool}, not served until verified"
    gain = winner.gain and f"{templating.times(winner.gain)} the default's speed"
    facts = [entry.bucket.label, words(entry.config), templating.duration(entry.time_us), gain]
    return f"{state}: {templating.joined(facts)}"


def _ticks(name: str, buckets: Sequence[Bucket], shapes: Sequence[Bucket]) -> list[Tick]:
    """Returns the tick of each entry's bucket on one size's axis, then the tick of each missed shape."""
    tuned, missed = ([Tick.of(each[name]) for each in some] for some in (buckets, shapes))
    known = sorted(set(tuned), key=lambda tick: (tick.high - tick.low, tick.order))
    exact, wide = set(known), [tick for tick in known if tick.is_range]

    def bucket_of(size: Tick) -> Tick:
        if size in exact or size.word is not None or not wide:
            return size
        return next((tick for tick in wide if tick.low <= size.low <= tick.high), size.rounded)

    places = {size: bucket_of(size) for size in set(missed)}
    return tuned + [places[size] for size in missed]


def _coarser(found: list[Tick]) -> list[Tick] | None:
    """Rounds ticks to powers of two if there are too many to show and that helps. Else returns None."""
    places = {tick: tick.rounded for tick in set(found)}
    is_better = len(places) > max(limits.COLUMNS, len(set(places.values())))
    return [places[tick] for tick in found] if is_better else None


def _choose_axes(sizes: dict[str, list[Tick]], cells: int) -> Axes:
    """Puts across the size that leaves the fewest rows. Each combination of the other sizes is a row."""
    spread = {name: len(set(column)) for name, column in sizes.items()}
    fixed = [name for name in sizes if spread[name] == 1]
    varying = sorted((name for name in sizes if spread[name] > 1), key=lambda name: (-spread[name], name))
    if not varying:
        return Axes(None, [], fixed, [])

    def rows(names: Iterable[str]) -> int:
        return len(set(zip(*(sizes[name] for name in names), strict=True)))

    def cost(name: str) -> tuple[bool, int]:
        return spread[name] > limits.COLUMNS, min(rows(set(varying) - {name}), limits.ROWS)

    across = min(varying, key=cost)
    down, merged = [name for name in varying if name != across], []
    while len(down) > 1 and rows(down) > min(limits.ROWS, cells // min(spread[across], limits.COLUMNS)):
        merged.append(down.pop())
    return Axes(across, sorted(down, key=lambda name: (spread[name], name)), fixed, sorted(merged))


def _join_equal_sizes(sizes: dict[str, list[Tick]]) -> dict[str, list[Tick]]:
    """Gives one axis to sizes that vary but are always equal, as an image's height and width often are."""
    twins = defaultdict[object, list[str]](list)
    for name, column in sizes.items():
        twins[tuple(column) if len(set(column)) > 1 else name].append(name)
    return {" = ".join(names): sizes[names[0]] for names in twins.values()}


def _with_gaps(found: set[Tick]) -> list[Tick]:
    """Sorts ticks. Between power-of-two buckets it adds the missing ones, so that a gap is visible."""
    ordered = sorted(found, key=lambda tick: tick.order)
    others = {tick for tick in found if not tick.is_power}
    if others != found and others <= {Tick(None, size, size) for size in (0, 1, 2)}:
        filled = ordered[:1]
        while filled[-1].high < ordered[-1].high:
            filled.append(Tick(None, *pow2_range(int(filled[-1].high) + 1)))
        if len(filled) <= min(limits.COLUMNS, 2 * len(found) + 4):
            return filled
    return ordered


def _abbreviate(size: int) -> str:
    for unit, bits in (("G", 30), ("M", 20), ("K", 10)):
        if size >> bits:
            return f"{size >> bits}{unit}"
    return str(size)
