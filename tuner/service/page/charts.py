"""Computes the coordinates of the SVG charts, which the templates draw."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from veritune.tuner.service.page import limits
from veritune.tuner.service.page.coverage import State

# The edges of the plot in a progress chart of 440 by 190. Rejected configs have a strip above it.
LEFT, RIGHT, TOP, BOTTOM, STRIP = 72, 428, 28, 156, 12
_GAIN_LOW, _GAIN_WIDTH, _COVERAGE_WIDTH = 0.8, 120, 140


@dataclass(frozen=True)
class ProgressChart:
    """The SVG paths of a search's progress. Each tick is a position and its value."""

    dots: str
    crosses: str
    best: str
    default_y: int | None
    x_ticks: list[tuple[int, int]]
    y_ticks: list[tuple[int, float]]
    is_capped: bool


def progress(
    times: Sequence[float | None], rejected: Sequence[int], default_us: float | None
) -> ProgressChart:
    """Plots each trial's time and the best so far, on a log scale. At least one trial must have a time."""
    timed = [(index, time) for index, time in enumerate(times) if time]
    known = [time for _, time in timed] + ([default_us] if default_us else [])
    low = min(known)
    # A few configs that are a hundred times slower would flatten the part that matters.
    high = max(min(max(known), 8 * low), timed[0][1], default_us or 0, 1.1 * low)
    span = math.log(high) - math.log(low)

    def x(index: int) -> int:
        return LEFT + round((index + 0.5) / len(times) * (RIGHT - LEFT))

    def y(time: float) -> int:
        return BOTTOM - 6 - round((math.log(min(time, high)) - math.log(low)) / span * (BOTTOM - TOP - 6))

    steps = {x(timed[0][0]): y(fastest := timed[0][1])}
    for index, time in timed:
        if time < fastest:
            steps[x(index)] = y(fastest := time)
    line = "".join(f"H{at}V{to}" for at, to in steps.items())
    dots = timed[:: math.ceil(len(timed) / limits.DOTS)]
    return ProgressChart(
        dots="".join(f"M{x(index)} {y(time)}h0" for index, time in dots),
        crosses="".join(f"M{at - 3} {STRIP - 3}l6 6m0-6l-6 6" for at in sorted({x(i) for i in rejected})),
        best=f"M{x(timed[0][0])} {y(timed[0][1])}{line}H{RIGHT}",
        default_y=y(default_us) if default_us else None,
        x_ticks=[(x(count - 1), count) for count in sorted({1, (len(times) + 1) // 2, len(times)})],
        y_ticks=[(y(time), time) for time in (low, math.sqrt(low) * math.sqrt(high), high)],
        is_capped=max(known) > high,
    )


def gain_bar(gain: float, top: float) -> tuple[int, int, int]:
    """Returns the position of 1x, and the start and width of a gain's bar, on a log scale up to `top`."""

    def x(ratio: float) -> int:
        span = math.log(max(top, 2) / _GAIN_LOW)
        return round(math.log(min(max(ratio, _GAIN_LOW), max(top, 2)) / _GAIN_LOW) / span * _GAIN_WIDTH)

    return x(1), min(x(1), x(gain)), abs(x(gain) - x(1))


def coverage_bar(counts: Mapping[State, int]) -> list[tuple[State, float, float]]:
    """Returns the start and width of each state's part of a bar. Even the smallest part is visible."""
    order: tuple[State, ...] = ("tuned", "stale", "imported", "missed")
    present = [state for state in order if counts.get(state)]
    parts, start = [], 1.0
    for state in present:
        width = 2 + (_COVERAGE_WIDTH - 4 * len(present)) * counts[state] / sum(counts.values())
        parts.append((state, round(start, 1), round(width, 1)))
        start += width + 2
    return parts
