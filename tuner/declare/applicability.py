"""Where in a bucket `where` allows a config, as plain data for readers that do not have the kernel's code.

Nearly every `where` asks for a multiple, a least size or a greatest one. This finds that rule by asking,
and then tests it: on every size of a range up to a thousand long, and on a sample of a longer one.
"""

import bisect
import random
from collections.abc import Callable, Iterator

from veritune.storage.bucket import Applies, Bucket, Range, Steps
from veritune.storage.values import Config, Shape
from veritune.tuner.declare.declaration import Declaration

_RUN = 512  # So many sizes in a row are asked at each end of a range. It is also the largest odd step found.
_SAMPLES = 128
_NO_TOP = 2**62


def applicability(declaration: Declaration, config: Config, bucket: Bucket, tuned: Shape) -> Applies:
    """The ranges of the bucket that `where` narrows for a config, or "irregular" if no such rule fits."""
    if declaration.where is None:
        return {}

    def allows(sizes: Shape) -> bool:
        try:
            return declaration.applies(config, {**tuned, **sizes})
        except Exception:  # It need not make sense of every size, such as 0.
            return False

    rule = {name: _steps(name, span, tuned[name], allows) for name, span in bucket.spans.items()}
    for sizes in _probes(bucket, rule):
        if allows(sizes) != all(size in _sizes(rule[name]) for name, size in sizes.items()):
            return "irregular"
    return {name: steps for name, steps in rule.items() if steps != (*bucket[name], 1)}


def _steps(name: str, span: Range, tuned: int, allows: Callable[[Shape], bool]) -> Steps:
    """The rule for one size, with the others as they were tuned."""
    whole = _sizes((*span, 1))
    divisors = sorted(
        n for n in {*range(1, _RUN), *(1 << n for n in range(62)), tuned} if n and tuned % n == 0
    )
    step = next(
        (
            n
            for n in divisors
            if any(size in whole and allows({name: size}) for size in (tuned - n, tuned + n))
        ),
        None,
    )
    if step is None:
        return tuned, tuned, 1
    below, above = range(tuned, whole.start - 1, -step), range(tuned, whole.stop, step)
    low, high = (
        side[bisect.bisect_left(side, True, 1, key=lambda size: not allows({name: size})) - 1]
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
