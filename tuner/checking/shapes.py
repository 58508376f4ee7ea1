"""The shapes on which a winner is checked across its bucket."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from veritune.storage.bucket import Bucket, is_size
from veritune.storage.values import Shape, key_of

_CORNERS = 16
_STEPS, _HALVINGS, _DIVISORS_UP_TO = 4, 8, 8192


def _top(part: Any, tuned: int) -> int:
    return int(part[1]) if part[1] is not None else max(4 * tuned, part[0] + 16)


def _sizes(low: int, high: int, rng: random.Random) -> list[int]:
    """Both edges, 1 and 2, and sizes that are odd, even and multiples of 16, which compile differently."""
    if high - low < 4:
        return list(range(low, high + 1))
    middle = rng.randint(low, high)
    sizes = [low, high, 1, 2, high - 1, middle // 4 * 4 + 2, -(-low // 16) * 16, high // 16 * 16]
    if high > 4 * low:  # A wide bucket crosses block sizes that its edges say nothing of.
        sizes += [(high >> shift) | 1 for shift in range(1, high.bit_length(), 2)]
    return [size for size in dict.fromkeys(sizes) if low <= size <= high]


def sample_shapes(
    shape: Shape, bucket: Bucket, seed: int, realise: Callable[[Shape], dict[str, Any] | None]
) -> list[dict[str, Any]]:
    """Each size moved alone, then the corners. One that `realise` refuses gives way to one near it."""
    rng = random.Random(seed)
    edges = {name: (part[0], _top(part, shape[name])) for name, part in bucket.spans.items()}
    alone = [{name: size} for name, (low, high) in edges.items() for size in _sizes(low, high, rng)]
    if 2 ** len(edges) <= _CORNERS:
        corners: Iterable[Iterable[int]] = itertools.product(*edges.values())
    else:
        mixed = ([rng.choice(pair) for pair in edges.values()] for _ in range(_CORNERS - 2))
        corners = [*zip(*edges.values(), strict=True), *mixed]
    found = {key_of(shape): dict(shape)}
    for moved in [*alone, *(dict(zip(edges, corner, strict=True)) for corner in corners)]:
        for candidate in shapes_towards({**shape, **moved}, shape):
            if real := found.get(key_of(candidate)) or realise(candidate):
                found.setdefault(key_of(real), real)
                break
    return list(found.values())[1:]


def shapes_towards(start: Shape, tuned: Shape) -> Iterator[dict[str, Any]]:
    """`start`, then shapes between it and the tuned one, which is known to make sense.

    Most conditions on a size are a bound, or a divisor, which the tuned size then has too.
    """

    def rounded(name: str, divisor: int) -> int:
        size: int = start[name]
        return size + -size % divisor if size < tuned[name] else size - size % divisor

    def stepped(name: str, step: int) -> int:
        return int(start[name] + max(-step, min(step, tuned[name] - start[name])))

    moved = [name for name in start if start[name] != tuned[name] and is_size(start[name])]
    # Lazily: finding them takes milliseconds, and `start` itself nearly always serves.
    divisors = (d for d in range(2, _DIVISORS_UP_TO) if any(tuned[name] % d == 0 for name in moved))
    changes = itertools.chain(
        ({name: stepped(name, step) for name in moved} for step in range(_STEPS + 1)),
        ({name: rounded(name, math.gcd(d, tuned[name])) for name in moved} for d in divisors),
        (
            {name: tuned[name] + (start[name] - tuned[name] >> n) for name in moved}
            for n in range(1, _HALVINGS)
        ),
    )
    seen = {key_of(tuned)}
    for shape in ({**start, **change} for change in changes):
        if key_of(shape) not in seen:
            seen.add(key_of(shape))
            yield shape
