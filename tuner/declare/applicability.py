"""Where in a bucket `where` allows a config, in the two forms that an entry stores.

`applicability` gives a rule, for readers that do not have the kernel's code. `refusals` gives its answers on
fixed shapes, by which a reader that has the code can tell whether an edit has widened it.
"""

import bisect
import itertools
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from veritune.storage.bucket import Applies, Bucket, Range, Steps
from veritune.storage.values import Config, Shape
from veritune.tuner.declare.declaration import Declaration

_RUN = 512  # So many sizes in a row are asked at each end of a range. It is also the largest odd step found.
_SAMPLES = 128
_NO_TOP = 2**62
_EDGE, _SPREAD = 64, 128  # The sizes in `bucket_shapes` at each edge of a range, and between the edges.


def allows(declaration: Declaration, config: Config, shape: Shape) -> bool:
    """Whether `where` allows a config. It need not make sense of every size, so an error means no."""
    try:
        return declaration.applies(config, shape)
    except Exception:
        return False


def refusals(declaration: Declaration, config: Config, bucket: Bucket, tuned: Shape) -> int:
    """A bit for each of the `bucket_shapes`, which is set if `where` keeps the config out there."""
    shapes = enumerate(bucket_shapes(bucket, tuned) if declaration.where else ())
    return sum(1 << at for at, shape in shapes if not allows(declaration, config, shape))


def bucket_shapes(bucket: Bucket, tuned: Shape) -> Iterator[dict[str, Any]]:
    """Shapes across a bucket: with one size changed, and then with all of them.

    They are part of the stored format, and must never change.
    """
    sizes: dict[str, list[int]] = {}
    for name, (low, top) in sorted(bucket.spans.items()):
        high = top if top is not None else max(1024 * tuned[name], 2**20)
        step = max((high - low) // _SPREAD, 1)
        between = (size >> at % 8 << at % 8 for at, size in enumerate(range(low, high, step)))
        edges = itertools.chain(range(low, low + _EDGE), range(high - _EDGE, high + 1))
        every = range(low, high + 1) if high - low < 2 * _EDGE + _SPREAD else (*edges, *between)
        sizes[name] = sorted({size for size in every if low <= size <= high})
        yield from ({**tuned, name: size} for size in sizes[name])
    for turn in range(_SPREAD if len(sizes) > 1 else 0):
        picks = {
            name: each[zlib.crc32(f"{turn} {name}".encode()) % len(each)] for name, each in sizes.items()
        }
        yield {**tuned, **picks}


def applicability(declaration: Declaration, config: Config, bucket: Bucket, tuned: Shape) -> Applies:
    """The ranges of the bucket that `where` narrows for a config, or "irregular" if no such rule fits.

    Nearly every `where` asks for a multiple, a least size or a greatest one. This finds that rule by asking,
    and then tests it: on every size of a range up to a thousand long, and on a sample of a longer one.
    """
    if declaration.where is None:
        return {}

    def is_allowed(sizes: Shape) -> bool:
        return allows(declaration, config, {**tuned, **sizes})

    rule = {name: _steps(name, span, tuned[name], is_allowed) for name, span in bucket.spans.items()}
    for sizes in _probes(bucket, rule):
        if is_allowed(sizes) != all(size in _sizes(rule[name]) for name, size in sizes.items()):
            return "irregular"
    return {name: steps for name, steps in rule.items() if steps != (*bucket[name], 1)}


def _steps(name: str, span: Range, tuned: int, is_allowed: Callable[[Shape], bool]) -> Steps:
    """The rule for one size, with the others as they were tuned."""
    whole = _sizes((*span, 1))
    divisors = sorted(
        n for n in {*range(1, _RUN), *(1 << n for n in range(62)), tuned} if n and tuned % n == 0
    )
    step = next(
        (
            n
            for n in divisors
            if any(size in whole and is_allowed({name: size}) for size in (tuned - n, tuned + n))
        ),
        None,
    )
    if step is None:
        return tuned, tuned, 1
    below, above = range(tuned, whole.start - 1, -step), range(tuned, whole.stop, step)
    low, high = (
        side[bisect.bisect_left(side, True, 1, key=lambda size: not is_allowed({name: size})) - 1]
        for side in (below, above)
    )
    return low, None if span[1] is None and high == above[-1] else high, step


def _probes(bucket: Bucket, rule: dict[str, Steps]) -> Iterator[Shape]:
    """Sizes on which to test a rule: along each range, and then across all of them, as for M * N <= limit."""
    rng = random.Random(0)
    allowed = {name: _sizes(steps) for name, steps in rule.items()}
    wholes = {name: _sizes((*span, 1)) for name, span in bucket.spans.items()}
    for name, whole in wholes.items():
        ends = {size for sizes in (whole, allowed[name]) for size in (*sizes[:_RUN], *sizes[-_RUN:])}
        yield from ({name: size} for size in ends)

    def pick(sizes: range) -> int:
        return rng.choice(
            [sizes[0], sizes[-1], rng.choice(sizes[: 1 << rng.randrange(len(sizes).bit_length() + 1)])]
        )

    for _ in range(_SAMPLES if rule else 0):
        yield {name: pick(sizes) for name, sizes in allowed.items()}
        yield {name: pick(rng.choice([sizes, wholes[name]])) for name, sizes in allowed.items()}


def _sizes(steps: Steps) -> range:
    low, high, step = steps
    return range(low, (_NO_TOP if high is None else high) + 1, step)
