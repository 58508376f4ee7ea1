"""The built-in Triton kernels. They use veritune's public interface only, as a user's would.

Each has a folder, such as topk_impl for topk. The suffix keeps a folder from shadowing its kernel.
"""

import sys

from veritune.kernels.conv2d_impl.conv2d import conv2d
from veritune.kernels.matmul_impl.matmul import matmul
from veritune.kernels.qk_topk_impl.qk_topk import qk_topk
from veritune.kernels.reduce_impl.reduce import reduce
from veritune.kernels.topk_impl.topk import topk

__all__ = ["conv2d", "matmul", "qk_topk", "reduce", "topk"]

# Pickles and recorded misses name a kernel by its module, so the paths of the first release stay importable.
for _folder, _name in (
    ("convolution", "conv2d"),
    ("products", "matmul"),
    ("scores", "qk_topk"),
    ("reduction", "reduce"),
    ("selection", "topk"),
):
    # Not `__name__`: in a checkout, transformers imports this folder as `kernels`, taking it for another.
    _module, _old = sys.modules[f"veritune.kernels.{_name}_impl.{_name}"], f"veritune.kernels.{_folder}"
    sys.modules[_old] = sys.modules[f"{_old}.{_name}"] = _module
