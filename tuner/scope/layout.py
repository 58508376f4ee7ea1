"""How a tensor lies in memory, in the terms that can change which config is right or best."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from veritune.tuner.scope.symbols import is_traced

_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Layout:
    """A tensor's strides and alignment without its sizes: `x.T` has one layout, however large `x` is.

    Attributes:
        order: The axes from the outermost in memory. Empty for a row-major tensor of any rank.
        density: "dense", "padded" (gaps between rows), "strided" (between elements) or "overlapping".
        broadcast: The axes whose stride is 0.
        aligned: Its address is a multiple of 16 bytes.
        large: It needs 64-bit offsets.
    """

    order: tuple[int, ...] = ()
    density: str = "dense"
    broadcast: tuple[int, ...] = ()
    aligned: bool = True
    large: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        if tensor.layout is not torch.strided or tensor.numel() == 0:
            return cls()
        sizes, strides = tensor.shape, tensor.stride()
        # The stride of an axis of size 1 means nothing, so such an axis keeps its own place.
        moving = [axis for axis, size in enumerate(sizes) if size > 1 and strides[axis]]
        by_stride = sorted(moving, key=lambda axis: -strides[axis])
        placed = dict(zip(moving, by_stride, strict=True))
        density, extent = "dense", 1
        for axis in reversed(by_stride):
            if strides[axis] < extent:
                density = "overlapping"
            elif strides[axis] > extent and density == "dense":
                density = "strided" if extent == 1 else "padded"
            extent += strides[axis] * (sizes[axis] - 1)
        return cls(
            order=() if moving == by_stride else tuple(placed.get(axis, axis) for axis in range(len(sizes))),
            density=density,
            broadcast=tuple(axis for axis, size in enumerate(sizes) if size > 1 and not strides[axis]),
            aligned=misalignment(tensor) == 0,
            large=max(extent, tensor.numel()) > _INT32_MAX,
        )

    def words(self) -> list[str]:
        """The layout as a scope stores it. A plain contiguous tensor has no words."""

        def axes(name: str, which: tuple[int, ...]) -> str:
            return f"{name}={','.join(map(str, which))}" if which else ""

        words = [
            axes("order", self.order),
            "" if self.density == "dense" else self.density,
            axes("broadcast", self.broadcast),
            "" if self.aligned else "unaligned",
            "64-bit" if self.large else "",
        ]
        return [word for word in words if word]

    @classmethod
    def parse(cls, words: Sequence[str]) -> "Layout":
        """The inverse of `words`."""
        named = dict(word.partition("=")[::2] for word in words)
        order, broadcast = (
            tuple(map(int, filter(None, named.get(n, "").split(",")))) for n in ("order", "broadcast")
        )
        density = next((word for word in ("padded", "strided", "overlapping") if word in named), "dense")
        return cls(order, density, broadcast, "unaligned" not in named, "64-bit" in named)

    def example(self, rank: int, dtype: torch.dtype) -> torch.Tensor:
        """A tiny tensor with this layout, except that it is never `large` or overlapping."""
        strides, step = [0] * rank, 1 + (self.density == "strided")
        for axis in (axis for axis in reversed(self.order or range(rank)) if axis not in self.broadcast):
            strides[axis], step = step, 2 * step + (self.density == "padded")
        return torch.empty(step + 1, dtype=dtype).as_strided([2] * rank, strides, int(not self.aligned))


def dtype_of(tensor: torch.Tensor) -> str:
    """A tensor's dtype by name, such as "float16"."""
    return str(tensor.dtype).removeprefix("torch.")


def misalignment(tensor: torch.Tensor) -> int:
    """A tensor's address modulo 16."""
    if is_traced(tensor):
        return tensor.storage_offset() * tensor.itemsize % 16  # type: ignore[return-value]
    try:
        return tensor.data_ptr() & 15
    except RuntimeError:  # Under vmap or grad, a tensor has no address.
        return 0
