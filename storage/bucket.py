"""A bucket: the set of shapes that one entry covers."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from veritune.storage.values import Shape

# Both ends are included. A range whose top is None has no upper limit.
Range = tuple[int, int | None]
# The sizes of a range that a number divides: (lowest, highest, that number).
Steps = tuple[int, int | None, int]
# An entry's `applies`: the ranges that `where` narrows for its config, unless no such rule describes it.
Applies = dict[str, Steps] | Literal["irregular"]


class Bucket(dict[str, Any]):
    """Maps each name of a shape to a `Range` if its value is a size, and otherwise to that exact value.

    `Bucket({"rows": (257, 512), "op": "sum"})` holds the shape `{"rows": 300, "op": "sum"}`. It lists the
    ranges themselves, so a reader does not need the rule that made them.

    It is a dict, and prints as one, because programs use `Entry.bucket` as a dict.
    """

    __slots__ = ()

    @classmethod
    def exact(cls, shape: Shape) -> Self:
        """The bucket that holds this shape and no other."""
        return cls({name: (value, value) if is_size(value) else value for name, value in shape.items()})

    def holds(self, shape: Shape) -> bool:
        """Whether the shape has exactly this bucket's names, and lies inside it."""
        return len(shape) == len(self) and self.admits(shape)

    def admits(self, sizes: Shape) -> bool:
        """Like `holds`, for part of a shape: the bucket may have names that `sizes` leaves out."""
        return all(
            name in self and _covers(self[name], (value, value) if is_size(value) else value)
            for name, value in sizes.items()
        )

    def encloses(self, other: "Bucket") -> bool:
        """Whether this bucket holds every shape that the other does."""
        return self.keys() == other.keys() and all(_covers(self[name], other[name]) for name in self)

    def overlaps(self, other: "Bucket") -> bool:
        """Whether some shape lies in both."""
        return self.keys() == other.keys() and all(_meet(self[name], other[name]) for name in self)

    @property
    def spans(self) -> dict[str, Range]:
        """The ranges that have more than one size."""
        return {name: part for name, part in self.items() if is_range(part) and part[0] != part[1]}

    @property
    def width(self) -> tuple[int, int]:
        """A sort key that puts a bucket before any that encloses it: unlimited ranges, then shapes held."""
        unlimited, shapes = 0, 1
        for low, high in filter(is_range, self.values()):
            unlimited += high is None
            shapes *= (2**63 if high is None else high) - low + 1
        return unlimited, shapes

    def narrowed(self, tuned: Shape, unchecked: Iterable[Shape]) -> "Bucket":
        """This bucket, cut back to the tuned size on each side where a shape could not be checked."""
        bucket = self
        # Shapes that differ in few sizes go first: cutting those off may leave out the corners too.
        for shape in sorted(unchecked, key=lambda shape: sum(shape[n] != tuned[n] for n in tuned)):
            if bucket.holds(shape):
                bucket = bucket | {
                    name: (bucket[name][0], size) if shape[name] > size else (size, bucket[name][1])
                    for name, size in tuned.items()
                    if shape[name] != size
                }
        return bucket

    @property
    def label(self) -> str:
        """The bucket as people read it: `rows=257-512 cols=2+ k=8`."""
        return " ".join(f"{name}={_describe(part)}" for name, part in self.items())

    def __or__(self, parts: Mapping[str, Any]) -> "Bucket":  # type: ignore[override]
        return Bucket({**self, **parts})


def is_size(value: object) -> bool:
    """Whether a value of a shape can lie in a range. A bool is an int to Python, but no size."""
    return isinstance(value, int) and not isinstance(value, bool)


def is_range(part: object) -> bool:
    """Whether a part of a bucket is a range, and not an exact value."""
    return isinstance(part, (list, tuple))


def pow2_range(size: int) -> tuple[int, int]:
    """The one of 0, 1, 2, 3-4, 5-8 and so on that holds a size. A negative number, like an axis, is alone."""
    if size <= 1:
        return size, size
    high = 1 << (size - 1).bit_length()
    return high // 2 + 1, high


def _covers(outer: Any, inner: Any) -> bool:
    if not (is_range(outer) and is_range(inner)):
        return type(outer) is type(inner) and bool(outer == inner)
    return bool(
        outer[0] <= inner[0] and (outer[1] is None or (inner[1] is not None and inner[1] <= outer[1]))
    )


def _meet(one: Any, other: Any) -> bool:
    if not (is_range(one) and is_range(other)):
        return _covers(one, other)
    return all(high is None or high >= max(one[0], other[0]) for high in (one[1], other[1]))


def _describe(part: Any) -> str:
    if not is_range(part):
        return str(part)
    low, high = part
    return f"{low}+" if high is None else str(low) if low == high else f"{low}-{high}"
