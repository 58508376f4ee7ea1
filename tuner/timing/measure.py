"""How many readings to take, and in what order."""

import random
import statistics
import time
from collections.abc import Callable, Sequence

Read = Callable[[int], list[float]]

_FAR_BEHIND = 1.3
_SLOW_US = 200_000
_READINGS, _TRIAL_US = 15, 30_000
_ROUNDS, _FEWEST_ROUNDS, _PER_ROUND, _ROUND_US = 15, 5, 5, 5_000


def measure(read: Read, best_us: float | None) -> float:
    """A trial's time. A config whose luckiest reading is far behind the best is not worth more of them."""
    readings = read(1)
    if readings[0] < _SLOW_US:
        readings += read(2)
    if best_us is None or min(readings) < _FAR_BEHIND * best_us:
        wanted = min(_READINGS, max(3, int(_TRIAL_US / max(min(readings), 1.0))))
        readings += read(wanted - len(readings))
    return round(statistics.median(readings), 3)


def interleave(reads: Sequence[Read], seconds: float, limit: float) -> list[list[float]]:
    """Each one's time in each round. Orders are shuffled and then reversed, so that drift favours none.

    It takes about `seconds`, or longer if that leaves too few rounds, but stops after `limit`.
    """
    began, rng = time.monotonic(), random.Random(0)
    times: list[list[float]] = [[] for _ in reads]
    order = list(range(len(reads)))
    for done in range(1, _ROUNDS + 1):
        order = rng.sample(order, len(order)) if done % 2 else order[::-1]
        for at in order:
            count = min(_PER_ROUND, max(1, int(_ROUND_US / max(times[at][-1], 1.0)))) if times[at] else 1
            times[at].append(round(statistics.median(reads[at](count)), 3))
        next_end = (time.monotonic() - began) * (done + 1) / done
        if next_end > (seconds if done >= _FEWEST_ROUNDS else limit):
            break
    return times
