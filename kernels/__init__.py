"""The built-in Triton kernels. They use veritune's public interface only, as a user's would."""

from veritune.kernels.convolution.conv2d import conv2d
from veritune.kernels.products.matmul import matmul
from veritune.kernels.reduction.reduce import reduce
from veritune.kernels.scores.qk_topk import qk_topk
from veritune.kernels.selection.topk import topk

__all__ = ["conv2d", "matmul", "qk_topk", "reduce", "topk"]
