"""Which shapes are tuned, stale, imported or missed: a map for each dtype and layout of a kernel."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from veritune.storage.bucket import Bucket
from veritune.storage.misses import Missed
from veritune.storage.records import Scope
from veritune.storage.values import Shape, words
from veritune.tuner.service.page import axes, bounds, text
from veritune.tuner.service.page.axes import Tick
from veritune.tuner.service.page.standings import STATES, Standing, State, Winner, mean_gain

K = TypeVar("K", bound=Hashable)
GAIN_STEPS = (1.05, 1.25, 2.0)
_MISS_STEPS = (100, 10_000)
_LINES = 2


@dataclass
class Group:
    """Entries and misses: those of one map, or of one of its cells."""

    winners: list[Winner] = field(default_factory=list)
    misses: list[Missed] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.winners) + len(self.misses)

    def add(self, mark: Winner | Missed) -> None:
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
    axes: axes.Axes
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
    sizes = {name: axes.ticks(name, buckets, shapes) for name in (buckets or shapes)[0]}
    grouped = {name: fewer for name, ticks in sizes.items() if (fewer := axes.coarser(ticks))}
    sizes = axes.with_twins_joined(sizes | grouped)
    chosen = axes.choose(sizes, cells)
    xs = [Tick("")] * len(group) if chosen.across is None else sizes[chosen.across]
    ys = [tuple(sizes[name][index] for name in chosen.down) for index in range(len(group))]
    grid = defaultdict[tuple[Tick, tuple[Tick, ...]], Group](Group)
    marks: list[Winner | Missed] = [*group.winners, *group.misses]
    for x, y, mark in zip(xs, ys, marks, strict=True):
        grid[x, y].add(mark)

    columns = axes.with_gaps(_fullest(xs, bounds.COLUMNS))
    room = max(1, min(bounds.ROWS, cells // len(columns)))
    rows = sorted(_fullest(ys, room), key=lambda row: [tick.order for tick in row])
    if len(chosen.down) == 1 and len(filled := axes.with_gaps({row[0] for row in rows})) <= room:
        rows = [(tick,) for tick in filled]
    drawn = [(y, [_cell(grid[x, y]) if (x, y) in grid else None for x in columns]) for y in rows]
    return HeatMap(
        id=text.anchor(scope.kernel, scope.device, _kind(scope, (buckets or shapes)[0])),
        title=text.layout(scope),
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
        level, label = bisect.bisect(_MISS_STEPS, calls), f"! {text.brief(calls)}"
    elif state == "tuned":
        gain = mean_gain(winner.gain for winner in winners)
        level, label = bisect.bisect(GAIN_STEPS, gain or 1), text.times(gain) or "tuned"
    return Cell(state, level, label, "\n".join(lines), len(group), winners[0].entry.id if winners else None)


def _missed(missed: Missed) -> str:
    return f"Missed: {words(missed.last.shape) or 'no sizes'}, by {text.many(missed.count, 'call')}"


def _won(winner: Winner) -> str:
    entry = winner.entry
    state = f"Stale ({winner.stale})" if winner.stale else winner.state.capitalize()
    if winner.state == "imported":
        state += f" from {entry.origin.tool}, not served until verified"
    gain = winner.gain and f"{text.times(winner.gain)} the default's speed"
    facts = [str(entry.bucket), words(entry.config), text.duration(entry.time_us), gain]
    return f"{state}: {text.joined(facts)}"
