"""Winners as one Python module that imports nothing, for a library that cannot depend on veritune.

Its `best` makes the choice that a lookup does: the first entry, in the order of their rank, whose bucket
holds the sizes and whose config `where` allows there. All text from the database is written with `ascii`, so
none can end a string or a comment.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from veritune.storage.bucket import Applies, Bucket, Steps, is_range
from veritune.storage.formats import traits
from veritune.storage.records import Entry
from veritune.storage.values import Config

log = logging.getLogger("veritune")

_APPLIES = TypeAdapter[Applies](Applies)

_TITLE = "# Tuned kernel configs, written by `veritune export --format python`."
_PREFACE = """\
# Do not edit it: export it again. With --check, the same command fails if this file is out of date.
#
# Nothing here can see a call's tensors or the kernel's code. The configs hold only for these:"""
_BEST = '''
def best(kernel, device, dtype, {slash}**sizes):
    """The config for a call as a new dict, or None outside what was checked.

    `device` is the model's name, as in WINNERS. `dtype` is a name such as "float16", or a torch.dtype.
    """
    dtype = None if dtype is None else str(dtype).rpartition(".")[2]
    sizes = {{name: size.item() if hasattr(size, "item") else size for name, size in sizes.items()}}
    for bucket, config in WINNERS.get((kernel, device, dtype), ()):
        if bucket.keys() == sizes.keys() and all(_holds(bucket[name], sizes[name]) for name in bucket):
            return None if config is None else dict(config)
    return None


def _holds(part, size):
    if not isinstance(part, tuple):
        return type(size) is type(part) and size == part
    low, high, step = part
    return type(size) is int and low <= size and (high is None or size <= high) and size % step == 0
'''


def text_of(live: Sequence[Entry]) -> str:
    """The module for these served entries, sorted best first. The same winners give the same text."""
    by_key = defaultdict(list)
    for entry in live:
        by_key[entry.kernel, entry.device, entry.dtype].append(entry)
    header, body = [_TITLE, _PREFACE], []
    for key, entries in sorted(by_key.items(), key=lambda pair: ascii(pair[0])):
        # The newest come first, so that a refusal does not suggest shipping the winners of old code.
        by_age = sorted(entries, key=lambda entry: entry.origin.created, reverse=True)
        scopes = {entry.scope.id: entry for entry in by_age}.values()
        traits.refuse_mixing([*map(traits.of_scope, scopes)], what := f"best({', '.join(map(repr, key))})")
        traits.refuse_mixed_values(by_age, what)
        header += ["#", f"# {key!a}", *_described(entries[0])]
        body += [f"    {key!a}: [", *(f"        {row!a}," for row in _rows(entries)), "    ],"]
    # A size with the name of a parameter, such as a convolution's `kernel`, can only be given beside it.
    clashes = any(entry.bucket.keys() & {"kernel", "device", "dtype"} for entry in live)
    legend = (
        "# Rows of (sizes, config). A range is (lowest, highest, step), and the first row that fits wins."
    )
    table = ["", legend, "# fmt: off", "WINNERS = {", *body, "}", "# fmt: on", ""]
    return "\n".join([*header, *table, _BEST.format(slash="/, " * clashes)])


def starts_one(text: str) -> bool:
    """Whether a file that starts with this text is such a module. A licence may have been put before it."""
    return _TITLE in text.splitlines()


def _described(entry: Entry) -> Iterator[str]:
    """The header's lines for an entry's scope."""
    for name, text in traits.of_scope(entry).items():
        if name not in ("device", "dtype"):
            yield "#     " + ascii(f"{name}: {text}")[1:-1]


def _rows(ranked: Sequence[Entry]) -> list[tuple[Bucket, Config | None]]:
    """The rows of one scope. Times rank its entries, so only overlapping ones keep that order."""
    rows: list[tuple[int, list[Any], str, Bucket, Config | None]] = []
    for entry in ranked:
        config = dict(sorted(entry.config.items()))
        for sizes, is_known in _coverage(entry):
            earlier = [(depth, other) for depth, _, _, other, _ in rows if other.overlaps(sizes)]
            if not any(_encloses(other, sizes) for _, other in earlier):
                depth = max((depth + 1 for depth, _ in earlier), default=0)
                lows = [part[0] for part in sizes.values() if is_range(part)]
                rows.append((depth, lows, ascii(sizes), sizes, config if is_known else None))
    return [row[3:] for row in sorted(rows, key=lambda row: row[:3])]


def _coverage(entry: Entry) -> Iterator[tuple[Bucket, bool]]:
    """The sizes for which a lookup considers an entry, each with whether it is known to be served there.

    The ranges of these buckets are `Steps`.
    """
    bucket = _with_steps(entry.bucket)
    if (applies := _applies(entry)) == "irregular":
        log.warning(
            "%s's `where` follows no simple rule in %s. There the module has only the checked shapes.",
            *(entry.kernel, entry.bucket.label),
        )
        for shape in filter(entry.bucket.holds, entry.checked):
            yield _with_steps(Bucket.exact(shape)), True
        yield bucket, False
    else:
        yield bucket | {name: steps for name, steps in applies.items() if name in bucket}, True


def _with_steps(bucket: Bucket) -> Bucket:
    return Bucket({name: (*part, 1) if is_range(part) else part for name, part in sorted(bucket.items())})


def _applies(entry: Entry) -> Applies:
    try:
        return _APPLIES.validate_python(getattr(entry, "applies", None))
    except ValidationError:
        return _as_checked(entry)


def _as_checked(entry: Entry) -> dict[str, Steps]:
    """For an early entry, which does not say where it applies: what its checked shapes have in common.

    Those include the edges of its bucket and an odd size, unless `where` rules them out.
    """
    found = {}
    for name, (_, high) in entry.bucket.spans.items() if len(entry.checked) > 1 else ():
        sizes = [size for shape in entry.checked if isinstance(size := shape.get(name), int)]
        if sizes:
            found[name] = min(sizes), high and max(sizes), math.gcd(*sizes) or 1
    return found


def _encloses(outer: Bucket, inner: Bucket) -> bool:
    """Like `Bucket.encloses`, with the steps too."""
    ranges = (name for name in outer if is_range(outer[name]))
    return outer.encloses(inner) and all(inner[name][2] % outer[name][2] == 0 for name in ranges)
