"""Declares conv2d, a two-dimensional convolution, with its algorithms and its reference."""

from collections.abc import Callable
from typing import Any

import torch

import veritune as vt
from veritune.kernels import bundle
from veritune.kernels.common import arguments, precision
from veritune.kernels.common.arguments import Config
from veritune.kernels.conv2d_impl import shapes, space
from veritune.kernels.conv2d_impl.direct import direct
from veritune.kernels.conv2d_impl.implicit_gemm import implicit_gemm, uses_tf32
from veritune.kernels.conv2d_impl.library import library
from veritune.kernels.conv2d_impl.shapes import IntOrPair, Pair, as_pair, geometry_of

ALGORITHMS: dict[str, Callable[..., Any]] = {
    "implicit_gemm": implicit_gemm,
    "direct": direct,
    "library": library,
}
_LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


def reference(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> torch.Tensor:
    if uses_tf32(x) and not torch.is_autocast_enabled("cuda"):
        x, weight = precision.as_tf32(x), precision.as_tf32(weight)
    return torch.nn.functional.conv2d(x, weight, bias, stride, padding, dilation, groups)


def _shape(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: IntOrPair,
    padding: IntOrPair | str,
    dilation: IntOrPair,
    groups: int,
) -> dict[str, Any]:
    shapes.result_dtype(x, weight, bias)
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


def _as_size(pair: Pair) -> int | str:
    """Writes a pair as a size of the shape: an int if both are equal, else as in "2x1"."""
    return pair[0] if pair[0] == pair[1] else f"{pair[0]}x{pair[1]}"


def _inputs(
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


@vt.tunable(
    space=space.SPACE,
    where=space.applies,
    default=space.default,
    shape=_shape,
    buckets={"N": "pow2", "H": "pow2", "W": "pow2"},
    inputs=_inputs,
    reference=reference,
    unscoped="padding",  # The shape has it, whether it was given by name or by number.
    bundled=bundle.file_of("conv2d"),
)
def conv2d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair | str = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    *,
    config: Config,
) -> torch.Tensor:
    """Slides filters over images, accumulating in float32.

    Args:
        x: An (N, C, H, W) or (C, H, W) tensor of float16, bfloat16 or float32, with any strides.
        weight: K filters, as (K, C / groups, R, S), of the same dtype.
        bias: A value to add for each filter, as (K,).
        stride: The step from one result to the next: an int, or a pair for rows and columns.
        padding: Zeros on each side: an int, a pair, "valid" (none) or "same" (to keep H and W).
        dilation: The step from one tap of a filter to the next: an int or a pair.
        groups: Channels and filters are cut into this many groups, and each filter sees its own group's.

    Returns:
        What `torch.nn.functional.conv2d` does. It is channels-last if x or the weight is.
    """
    dtype = shapes.result_dtype(x, weight, bias)
    g = geometry_of(x, weight, bias, stride, padding, dilation, groups)
    algorithm = arguments.chosen("conv2d", config, "algorithm", ALGORITHMS)
    images = precision.readable_as("conv2d", "x", x if x.dim() == 4 else x[None], dtype)
    weight = precision.readable_as("conv2d", "weight", weight, dtype)
    if bias is not None:
        bias = precision.readable_as("conv2d", "bias", bias, dtype).contiguous()

    layout = torch.channels_last if g.is_channels_last else torch.contiguous_format
    sizes = (g.n, g.k if g.c else 0, g.p, g.q)  # As in torch, no channels in give no channels out.
    if algorithm is library and 0 not in sizes:
        y = library(images, weight, bias, g).contiguous(memory_format=layout)
    else:
        y = torch.empty(sizes, dtype=images.dtype, device=x.device, memory_format=layout)
        if y.numel():
            with arguments.on_device_of(x):
                algorithm(images, weight, bias, y, g, config)
    return (y if x.dim() == 4 else y[0]).to(dtype)
