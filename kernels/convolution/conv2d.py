"""A two-dimensional convolution."""

from typing import Any

import torch

import veritune as vt
from veritune.kernels import arguments, bundle
from veritune.kernels.arguments import Config
from veritune.kernels.convolution import shapes, space
from veritune.kernels.convolution.direct import direct
from veritune.kernels.convolution.geometry import IntOrPair, geometry_of
from veritune.kernels.convolution.implicit_gemm import implicit_gemm, uses_tf32
from veritune.kernels.products import precision

ALGORITHMS = {"implicit_gemm": implicit_gemm, "direct": direct}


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


@vt.tunable(
    space=space.SPACE,
    where=space.applies,
    default=space.default,
    shape=shapes.shape_of,
    buckets={"N": "pow2", "H": "pow2", "W": "pow2"},
    inputs=shapes.inputs,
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
    y = torch.empty(sizes, dtype=images.dtype, device=x.device, memory_format=layout)
    if y.numel():
        with arguments.on_device_of(x):
            algorithm(images, weight, bias, y, g, config)
    return (y if x.dim() == 4 else y[0]).to(dtype)
