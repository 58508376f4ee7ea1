"""A tensor as sizes and strides alone, which is all that a launch is worked out from."""

import math
from typing import NamedTuple

from veritune.kernels.sizes import Ints


class Strided(NamedTuple):
    """A tensor's sizes and strides. The arbitrary stride of an axis of size 1 is 0, lest it narrow loads."""

    sizes: Ints
    strides: Ints

    @classmethod
    def of(cls, sizes: Ints, strides: Ints) -> "Strided":
        return cls(sizes, tuple(stride * (size > 1) for size, stride in zip(sizes, strides, strict=True)))

    @classmethod
    def dense(cls, sizes: Ints) -> "Strided":
        return cls.of(sizes, tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))))

    @property
    def reach(self) -> int:
        """No less than any offset, or any count of elements."""
        last = sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
        return max(last, math.prod(self.sizes))

    def merged(self, axis: int) -> int | None:
        """The stride that walks this axis and the next as one, if there is one."""
        (outer, inner), (slow, fast) = self.sizes[axis : axis + 2], self.strides[axis : axis + 2]
        return slow if inner == 1 else fast if outer == 1 or slow == inner * fast else None
