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
    return isinstance(part, list | tuple)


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


def grains(bucket: Bucket) -> dict[str, Grain]:
    """How finely each size of a bucket can be filed, so that every shape in it leads to the same place."""

    def grain(part: Any) -> Grain:
        if not is_range(part) or part[0] == part[1]:
            return "exact"
        return "pow2" if _covers(pow2_range(part[0]), part) else "wide"

    return {name: grain(part) for name, part in bucket.items()}


def cell(shape: Shape, grain: Mapping[str, Grain]) -> dict[str, Any] | None:
    """Where buckets of that grain which hold `shape` are filed; None if there can be none."""
    if shape.keys() != grain.keys() or not all(is_size(shape[n]) or grain[n] == "exact" for n in shape):
        return None
    return {
        name: pow2_range(value) if grain[name] == "pow2" else value
        for name, value in shape.items()
        if grain[name] != "wide"
    }


def lowest(bucket: Bucket) -> dict[str, Any]:
    """The smallest shape in a bucket."""
    return {name: part[0] if is_range(part) else part for name, part in bucket.items()}


def describe(bucket: Bucket) -> str:
    """`rows=257-512 cols=2+ k=8`."""

    def text(part: Any) -> str:
        if not is_range(part):
            return str(part)
        low, high = part
        return f"{low}+" if high is None else str(low) if low == high else f"{low}-{high}"

    return " ".join(f"{name}={text(part)}" for name, part in bucket.items())
