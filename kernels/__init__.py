"""The built-in Triton kernels. They use veritune's public interface only, as a user's would."""

from veritune.kernels.reduction.reduce import reduce
from veritune.kernels.selection.qk_topk import qk_topk

__all__ = ["qk_topk", "reduce"]
