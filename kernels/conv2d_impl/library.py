"""The `library` algorithm: torch's own convolution, which is mostly cuDNN on an NVIDIA GPU."""

import torch

from veritune.kernels.conv2d_impl.implicit_gemm import uses_tf32
from veritune.kernels.conv2d_impl.shapes import Geometry

# What `F.conv2d` calls, with cuDNN's settings as arguments. As in matmul's library, naming the overload keeps
# autocast and TF32 out of the scopes of the calls that they cannot change.
_convolve = torch.ops.aten._convolution.default


def library(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, g: Geometry) -> torch.Tensor:
    """Returns the result, in the layout that torch chose."""
    # For a filter of even span, "same" adds one more row below or column to the right than torch can.
    below = (g.p - 1) * g.stride[0] + (g.r - 1) * g.dilation[0] >= g.h + 2 * g.padding[0]
    right = (g.q - 1) * g.stride[1] + (g.s - 1) * g.dilation[1] >= g.w + 2 * g.padding[1]
    if below or right:
        x = torch.constant_pad_nd(x, (0, int(right), 0, int(below)))
    y: torch.Tensor = _convolve(
        *(x, weight, bias, g.stride, g.padding, g.dilation),
        transposed=False,
        output_padding=(0, 0),
        groups=g.groups,
        benchmark=False,  # It would wait for the GPU, and might choose another algorithm in each process.
        deterministic=True,
        cudnn_enabled=True,
        allow_tf32=uses_tf32(x),
    )
    return y
