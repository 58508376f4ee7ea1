"""Chooses the shapes on which a winner is checked, so that it can be served across its whole bucket."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from veritune.storage.bucket import Bucket, is_size
from veritune.storage.values import Shape, key_of

_CORNERS = 16  # A bucket with more corners than this has only a sample of them checked.
# The limits of each way in which `shapes_towards` moves a size.
_STEPS, _DIVISORS_UP_TO, _HALVINGS = 4, 8192, 8


def sample_shapes(
    shape: Shape, bucket: Bucket, seed: int, realise: Callable[[Shape], dict[str, Any] | None]
) -> list[dict[str, Any]]:
    """Shapes of the bucket other than the tuned `shape`: first with one size changed, then the corners.

    `realise` returns the shape that a call made for some sizes really has, or None if there is no such call.
    A shape that it refuses is replaced by the nearest one that it accepts.
    """
    rng = random.Random(seed)
    edges = {name: (span[0], _upper_edge(span, shape[name])) for name, span in bucket.spans.items()}
    alone = [{name: size} for name, (low, high) in edges.items() for size in _sizes_to_check(low, high, rng)]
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
    """Yields `start`, then shapes between it and the `tuned` one, for a kernel that may decline `start`.

    A kernel's condition on a size is usually a bound or a divisor, and the tuned size meets it. So each size
    takes a few small steps, is rounded to each divisor of the tuned size, and then halves its distance to it.
    """

    def rounded(name: str, divisor: int) -> int:
        size: int = start[name]
        return size + -size % divisor if size < tuned[name] else size - size % divisor

    def stepped(name: str, step: int) -> int:
        return int(start[name] + max(-step, min(step, tuned[name] - start[name])))

    moved = [name for name in start if start[name] != tuned[name] and is_size(start[name])]
    # This is a generator, as finding the divisors takes milliseconds and `start` is nearly always accepted.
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


def _upper_edge(span: Any, tuned: int) -> int:
    """The largest size to check. A span with no top is checked up to four times the tuned size."""
    return int(span[1]) if span[1] is not None else max(4 * tuned, span[0] + 16)


def _sizes_to_check(low: int, high: int, rng: random.Random) -> list[int]:
    """Both edges, 1 and 2, and sizes that are odd, even and multiples of 16, which compile differently."""
    if high - low < 4:
        return list(range(low, high + 1))
    middle = rng.randint(low, high)
    sizes = [low, high, 1, 2, high - 1, middle // 4 * 4 + 2, -(-low // 16) * 16, high // 16 * 16]
    if high > 4 * low:  # A wide bucket crosses several block sizes, so check between its edges too.
        sizes += [(high >> shift) | 1 for shift in range(1, high.bit_length(), 2)]
    return [size for size in dict.fromkeys(sizes) if low <= size <= high]
