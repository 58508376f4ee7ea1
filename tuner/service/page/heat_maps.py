"""Which shapes are tuned, stale, imported or missed: a map for each dtype and layout of a kernel."""

from __future__ import annotations

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from veritune.storage.bucket import Bucket, pow2_range
from veritune.storage.misses import MissedShape
from veritune.storage.records import Scope
from veritune.storage.values import Shape, words
from veritune.tuner.service.page import limits, templating
from veritune.tuner.service.page.coverage import STATES, Standing, State, Winner, mean_gain

K = TypeVar("K", bound=Hashable)
GAIN_STEPS = (1.05, 1.25, 2.0)
_MISS_STEPS = (100, 10_000)
_LINES = 2


@dataclass
class Group:
    """Entries and misses: those of one map, or of one of its cells."""

    winners: list[Winner] = field(default_factory=list)
    misses: list[MissedShape] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.winners) + len(self.misses)

    def add(self, mark: Winner | MissedShape) -> None:
        if isinstance(mark, Winner):
            self.winners.append(mark)
        else:
            self.misses.append(mark)


@dataclass(frozen=True)
class Cell:
    """It shows the state that most needs attention. `entry` is the id of an entry in it."""

    state: State
    level: int
    label: str
    description: str
    count: int
    entry: str | None


@dataclass(frozen=True)
class HeatMap:
    id: str
    title: str
    fixed: str
    axes: Axes
    grouped: list[str]
    columns: list[Tick]
    rows: list[tuple[tuple[Tick, ...], list[Cell | None]]]
    left_out: int

    @property
    def has_powers(self) -> bool:
        return any(tick.is_power for tick in (*self.columns, *(t for row, _ in self.rows for t in row)))

    @property
    def has_crowds(self) -> bool:
        return any(cell and cell.count > 1 for _, row in self.rows for cell in row)


def groups(standing: Standing) -> list[Group]:
    """Those of each map, the largest first."""
    found = defaultdict[object, Group](Group)
    for winner in standing.current:
        found[_kind(winner.entry.scope, winner.entry.bucket)].add(winner)
    for missed in standing.misses:
        found[_kind(missed.last.scope, missed.last.shape)].add(missed)
    return sorted(found.values(), key=len, reverse=True)


def _kind(scope: Scope, shape: Shape) -> tuple[object, ...]:
    return scope.dtype, tuple(sorted(scope.arguments.items())), tuple(sorted(shape))


def heat_map(group: Group, cells: int) -> HeatMap:
    buckets = [winner.entry.bucket for winner in group.winners]
    shapes = [Bucket.exact(missed.last.shape) for missed in group.misses]
    scope = group.winners[0].entry.scope if buckets else group.misses[0].last.scope
    sizes = {name: ticks(name, buckets, shapes) for name in (buckets or shapes)[0]}
    grouped = {name: fewer for name, ticks in sizes.items() if (fewer := coarser(ticks))}
    sizes = with_twins_joined(sizes | grouped)
    chosen = choose(sizes, cells)
    xs = [Tick("")] * len(group) if chosen.across is None else sizes[chosen.across]
    ys = [tuple(sizes[name][index] for name in chosen.down) for index in range(len(group))]
    grid = defaultdict[tuple[Tick, tuple[Tick, ...]], Group](Group)
    marks: list[Winner | MissedShape] = [*group.winners, *group.misses]
    for x, y, mark in zip(xs, ys, marks, strict=True):
        grid[x, y].add(mark)

    columns = with_gaps(_fullest(xs, limits.COLUMNS))
    room = max(1, min(limits.ROWS, cells // len(columns)))
    rows = sorted(_fullest(ys, room), key=lambda row: [tick.order for tick in row])
    if len(chosen.down) == 1 and len(filled := with_gaps({row[0] for row in rows})) <= room:
        rows = [(tick,) for tick in filled]
    drawn = [(y, [_cell(grid[x, y]) if (x, y) in grid else None for x in columns]) for y in rows]
    return HeatMap(
        id=templating.anchor(scope.kernel, scope.device, _kind(scope, (buckets or shapes)[0])),
        title=templating.layout(scope),
        fixed=" ".join(f"{name}={sizes[name][0].in_full}" for name in chosen.fixed),
        axes=chosen,
        grouped=list(grouped),
        columns=columns,
        rows=drawn,
        left_out=len(group) - sum(cell.count for _, row in drawn for cell in row if cell),
    )


def _fullest(places: Sequence[K], limit: int) -> set[K]:
    return {place for place, _ in Counter(places).most_common(limit)}


def _cell(group: Group) -> Cell:
    winners = sorted(group.winners, key=lambda winner: STATES.index(winner.state))
    lines = [_missed(each) for each in group.misses[:_LINES]] + [_won(each) for each in winners[:_LINES]]
    if len(group) > len(lines):
        lines.append(f"and {len(group) - len(lines):,} more")
    state: State = "missed" if group.misses else winners[0].state
    level, label = 0, "stale" if state == "stale" else "import"
    if state == "missed":
        calls = sum(missed.count for missed in group.misses)
        level, label = bisect.bisect(_MISS_STEPS, calls), f"! {templating.brief(calls)}"
    elif state == "tuned":
        gain = mean_gain(winner.gain for winner in winners)
        level, label = bisect.bisect(GAIN_STEPS, gain or 1), templating.times(gain) or "tuned"
    return Cell(state, level, label, "\n".join(lines), len(group), winners[0].entry.id if winners else None)


def _missed(missed: MissedShape) -> str:
    return f"Missed: {words(missed.last.shape) or 'no sizes'}, by {templating.many(missed.count, 'call')}"


def _won(winner: Winner) -> str:
    entry = winner.entry
    state = f"Stale ({winner.stale})" if winner.stale else winner.state.capitalize()
    if winner.state == "imported":
        state += f" from {entry.origin.tool}, not served until verified"
    gain = winner.gain and f"{templating.times(winner.gain)} the default's speed"
    facts = [str(entry.bucket), words(entry.config), templating.duration(entry.time_us), gain]
    return f"{state}: {templating.joined(facts)}"


_NO_TOP = math.inf


class Tick(NamedTuple):
    """A range of ints, or any other value."""

    word: str | None = None
    low: float = 0
    high: float = 0

    @classmethod
    def of(cls, part: object) -> Tick:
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
    def rounded(self) -> Tick:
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
    is_better = len(places) > max(limits.COLUMNS, len(set(places.values())))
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
        return spread[name] > limits.COLUMNS, min(rows(set(varying) - {name}), limits.ROWS)

    across = min(varying, key=cost)
    down, merged = [name for name in varying if name != across], []
    while len(down) > 1 and rows(down) > min(limits.ROWS, cells // min(spread[across], limits.COLUMNS)):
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
        if len(filled) <= min(limits.COLUMNS, 2 * len(found) + 4):
            return filled
    return ordered
