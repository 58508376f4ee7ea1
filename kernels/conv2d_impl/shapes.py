"""Checks conv2d's arguments, and works out the sizes and strides from which a launch is planned.

The results are hashable and hold no tensors, so the algorithms cache each launch by them.
"""

import functools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

import veritune as vt
from veritune.kernels.common import arguments, precision
from veritune.kernels.common.launch import Ints

Pair = tuple[int, int]
IntOrPair = int | Sequence[int]


class Layer(NamedTuple):
    """The sizes that are compiled into the device code. Filters and channels are counted for one group."""

    groups: int
    filters: int
    channels: int
    r: int
    s: int
    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    is_padded: bool


class Geometry(NamedTuple):
    """The sizes: x is (n, c, h, w), the weight (k, c / groups, r, s), the result (n, k, p, q)."""

    n: int
    c: int
    h: int
    w: int
    k: int
    r: int
    s: int
    p: int
    q: int
    stride: Pair
    padding: Pair  # Above and to the left. "same" may add one more below and to the right.
    dilation: Pair
    groups: int
    is_padded: bool
    is_channels_last: bool  # Whether the result is.

    def layer(self, channels: int) -> Layer:
        """`channels` is a group's channels, with the padding that packing adds."""
        steps = *self.stride, *self.padding, *self.dilation
        return Layer(self.groups, self.k // self.groups, channels, self.r, self.s, *steps, self.is_padded)


class Strided(NamedTuple):
    """A tensor's sizes and strides. An axis of size 1 gets stride 0, since any other could narrow loads."""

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
        """An upper bound on every offset and on the number of elements, to tell whether int32 is enough."""
        last = sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
        return max(last, math.prod(self.sizes))

    def merged(self, axis: int) -> int | None:
        """The stride that walks this axis and the next as one, if there is one."""
        (outer, inner), (slow, fast) = self.sizes[axis : axis + 2], self.strides[axis : axis + 2]
        return slow if inner == 1 else fast if outer == 1 or slow == inner * fast else None


def result_dtype(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.dtype:
    tensors = {"x": x, "weight": weight} if bias is None else {"x": x, "weight": weight, "bias": bias}
    for name, tensor in tensors.items():
        arguments.check_tensor("conv2d", name, tensor)
    return precision.result_dtype("conv2d", **tensors)


def geometry_of(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: IntOrPair,
    padding: IntOrPair | str,
    dilation: IntOrPair,
    groups: int,
) -> Geometry:
    if x.dim() not in (3, 4):
        raise vt.InputError(f"conv2d's x must be (N, C, H, W) or (C, H, W), not {tuple(x.shape)}.")
    if weight.dim() != 4:
        raise vt.InputError(f"conv2d's weight must be (K, C / groups, R, S), not {tuple(weight.shape)}.")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise vt.InputError(
            f"conv2d's bias must be ({weight.shape[0]},), one value for each filter, not {tuple(bias.shape)}."
        )
    x = x if x.dim() == 4 else x[None]
    return _geometry(
        x.shape,
        x.stride(),
        weight.shape,
        weight.stride(),
        _pair("stride", stride, 1),
        padding if isinstance(padding, str) else _pair("padding", padding, 0),
        _pair("dilation", dilation, 1),
        arguments.as_int("conv2d", "groups", groups),
    )


@functools.lru_cache(maxsize=1024)
def _geometry(
    x_shape: Ints,
    x_strides: Ints,
    weight_shape: Ints,
    weight_strides: Ints,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair,
    groups: int,
) -> Geometry:
    def refuse(cause: str) -> vt.InputError:
        return vt.InputError(
            f"conv2d cannot apply a weight of {tuple(weight_shape)} to {tuple(x_shape)}: {cause}."
        )

    (n, c, h, w), (k, group_channels, r, s) = x_shape, weight_shape
    if groups < 1 or k < groups or k % groups:
        raise refuse(
            f"groups={groups} must be positive, and leave each group an equal share of the {k} filters"
        )
    if c != group_channels * groups:
        raise refuse(f"with groups={groups} it needs {group_channels * groups} channels, and x has {c}")
    if r == 0 or s == 0:
        raise refuse("the filter is empty")
    if n and c and (h == 0 or w == 0):
        raise refuse("only the batch or the channels of x may be empty")

    span_h, span_w = dilation[0] * (r - 1) + 1, dilation[1] * (s - 1) + 1
    added_h, added_w = _added(padding, stride, span_h, span_w)
    if span_h > h + added_h or span_w > w + added_w:
        raise refuse(
            f"the filter spans {span_h} x {span_w}, and the padded image only {h + added_h} x {w + added_w}"
        )
    p, q = (h + added_h - span_h) // stride[0] + 1, (w + added_w - span_w) // stride[1] + 1
    return Geometry(
        *(n, c, h, w, k, r, s, p, q),
        stride=stride,
        padding=(added_h // 2, added_w // 2),
        dilation=dilation,
        groups=groups,
        is_padded=added_h + added_w > 0,
        is_channels_last=_is_channels_last(x_shape, x_strides)
        or _is_channels_last(weight_shape, weight_strides),
    )


def _added(padding: Pair | str, stride: Pair, span_h: int, span_w: int) -> Pair:
    """The number of rows and of columns of zeros that padding adds, on both sides together."""
    if not isinstance(padding, str):
        return 2 * padding[0], 2 * padding[1]
    if padding == "valid":
        return 0, 0
    if padding != "same":
        raise vt.InputError(f'conv2d has no padding {padding!r}. Use "valid", "same", an int or a pair.')
    if stride != (1, 1):
        raise vt.InputError(
            f'conv2d\'s padding="same" needs a stride of 1, not {stride}. Give the padding as ints.'
        )
    return span_h - 1, span_w - 1


def _is_channels_last(shape: Ints, strides: Ints) -> bool:
    """Whether strides rise in the order C, W, H, N. As in torch, NCHW wins where sizes of 1 allow both."""
    floor = strides[1]
    if floor == 0 or 0 in shape:
        return False
    for axis in (1, 3, 2, 0):
        if strides[axis] < floor or (axis == 0 and floor == strides[1]):
            return False
        floor = strides[axis] * shape[axis]
    return True


def _pair(name: str, value: IntOrPair, least: int) -> Pair:
    values = value if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, 2):
        raise vt.InputError(f"conv2d's {name} must be an int or a pair of ints, not {value}.")
    pair = arguments.as_int("conv2d", name, values[0]), arguments.as_int("conv2d", name, values[-1])
    if min(pair) < least:
        raise vt.InputError(f"conv2d's {name} must be at least {least}, not {value}.")
    return pair


def as_pair(name: str, size: int | str) -> Pair:
    """Parses a size of the shape that is an int, or rows and columns as in "2x1"."""
    if isinstance(size, int):
        return size, size
    if not (found := re.fullmatch(r"(\d+)x(\d+)", str(size))) or found[1] == found[2]:
        raise vt.InputError(f"conv2d has no {name} {size!r}. Use an int, or two that differ, as in 2x1.")
    return int(found[1]), int(found[2])
