"""A bucket as it is stored: inclusive ranges, so that a reader needs no rule."""

from collections.abc import Mapping
from typing import Any, Literal

from veritune.storage.values import Shape

# An int has `[low, high]`, with None for no top. Any other value stands for itself.
Bucket = Mapping[str, Any]
Grain = Literal["exact", "pow2", "wide"]


def is_size(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def is_range(part: object) -> bool:
    return isinstance(part, (list, tuple))


def exact_bucket(shape: Shape) -> dict[str, Any]:
    return {name: [value, value] if is_size(value) else value for name, value in shape.items()}


def pow2_range(size: int) -> list[int]:
    """0, 1, 2, 3-4, 5-8 and so on. A negative number, such as an axis, is alone."""
    if size <= 1:
        return [size, size]
    high = 1 << (size - 1).bit_length()
    return [high // 2 + 1, high]


def _covers(outer: Any, inner: Any) -> bool:
    if not (is_range(outer) and is_range(inner)):
        return type(outer) is type(inner) and bool(outer == inner)
    return bool(
        outer[0] <= inner[0] and (outer[1] is None or (inner[1] is not None and inner[1] <= outer[1]))
    )


def encloses(outer: Bucket, inner: Bucket) -> bool:
    return outer.keys() == inner.keys() and all(_covers(outer[name], inner[name]) for name in outer)


def holds(bucket: Bucket, shape: Shape) -> bool:
    return encloses(bucket, exact_bucket(shape))


def width(bucket: Bucket) -> tuple[int, int]:
    """A sort key, smaller for a bucket inside another: ranges with no top, then shapes held."""
    topless, count = 0, 1
    for low, high in filter(is_range, bucket.values()):
        topless += high is None
        count *= (2**63 if high is None else high) - low + 1
    return topless, count


def filing(bucket: Bucket) -> tuple[dict[str, Grain], dict[str, Any]]:
    """How finely each size of a bucket can be filed, so that every shape in it leads to the same place,
    and the `cell` that they all have at that grain."""
    grain: dict[str, Grain] = {}
    place = {}
    for name, part in bucket.items():
        if not is_range(part):
            grain[name], place[name] = "exact", part
        elif part[0] == part[1]:
            grain[name], place[name] = "exact", part[0]
        elif part[1] is not None and part[1] <= (around := pow2_range(part[0]))[1]:
            grain[name], place[name] = "pow2", around
        else:
            grain[name] = "wide"
    return grain, place


def cell(shape: Shape, grain: Mapping[str, Grain]) -> dict[str, Any] | None:
    """Where buckets of that grain which hold `shape` are filed; None if there can be none."""
    if shape.keys() != grain.keys() or not all(is_size(shape[n]) or grain[n] == "exact" for n in shape):
        return None
    return {
        name: pow2_range(value) if grain[name] == "pow2" else value
        for name, value in shape.items()
        if grain[name] != "wide"
    }


def describe(bucket: Bucket) -> str:
    """`rows=257-512 cols=2+ k=8`."""

    def text(part: Any) -> str:
        if not is_range(part):
            return str(part)
        low, high = part
        return f"{low}+" if high is None else str(low) if low == high else f"{low}-{high}"

    return " ".join(f"{name}={text(part)}" for name, part in bucket.items())
