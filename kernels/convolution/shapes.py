"""From conv2d's arguments to the sizes that name a problem, and back."""

import re
from typing import Any

import torch

import veritune as vt
from veritune.kernels import arguments
from veritune.kernels.convolution.geometry import IntOrPair, Pair, geometry_of
from veritune.kernels.products import precision

_LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


def result_dtype(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.dtype:
    tensors = {"x": x, "weight": weight} if bias is None else {"x": x, "weight": weight, "bias": bias}
    for name, tensor in tensors.items():
        arguments.check_tensor("conv2d", name, tensor)
    return precision.result_dtype("conv2d", **tensors)


def _as_size(pair: Pair) -> int | str:
    return pair[0] if pair[0] == pair[1] else f"{pair[0]}x{pair[1]}"


def as_pair(name: str, size: int | str) -> Pair:
    """A size that is an int, or rows and columns as in "2x1"."""
    if isinstance(size, int):
        return size, size
    if not (found := re.fullmatch(r"(\d+)x(\d+)", str(size))) or found[1] == found[2]:
        raise vt.InputError(f"conv2d has no {name} {size!r}. Use an int, or two that differ, as in 2x1.")
    return int(found[1]), int(found[2])


def shape_of(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: IntOrPair,
    padding: IntOrPair | str,
    dilation: IntOrPair,
    groups: int,
) -> dict[str, Any]:
    result_dtype(x, weight, bias)
    g = geometry_of(x, weight, bias, stride, padding, dilation, groups)
    return {
        "N": g.n,
        "C": g.c,
        "H": g.h,
        "W": g.w,
        "K": g.k,
        "R": g.r,
        "S": g.s,
        "stride": _as_size(g.stride),
        "padding": "same" if padding == "same" else _as_size(g.padding),
        "dilation": _as_size(g.dilation),
        "groups": g.groups,
        "bias": bias is not None,
        "layout": "nhwc" if g.is_channels_last else "nchw",
    }


def inputs(
    N: int,
    C: int,
    H: int,
    W: int,
    K: int,
    R: int,
    S: int,
    dtype: torch.dtype,
    device: torch.device,
    stride: int | str = 1,
    padding: int | str = 0,
    dilation: int | str = 1,
    groups: int = 1,
    bias: bool = False,
    layout: str = "nchw",
) -> tuple[Any, ...]:
    arguments.check_job("conv2d", dtype, device)
    if layout not in _LAYOUTS:
        raise vt.InputError(f"conv2d has no layout {layout!r}. Use nchw or nhwc.")

    def random(*sizes: int) -> torch.Tensor:
        return torch.empty(sizes, dtype=dtype, device=device, memory_format=_LAYOUTS[layout]).normal_()

    made: tuple[Any, ...] = (
        random(N, C, H, W),
        random(K, C // max(groups, 1), R, S),
        torch.randn(K, dtype=dtype, device=device) if bias else None,
        as_pair("stride", stride),
        "same" if padding == "same" else as_pair("padding", padding),
        as_pair("dilation", dilation),
        groups,
    )
    try:
        is_channels_last = geometry_of(*made).is_channels_last
    except vt.InputError as error:
        raise vt.NotApplicable(str(error)) from None
    if is_channels_last != (layout == "nhwc"):
        raise vt.NotApplicable("At these sizes channels-last is the same as NCHW. Use layout=nchw.")
    return made
