"""The tutorial's kernel: a softmax in Triton, some of whose configs are wrong.

veritune tune examples/softmax.py:softmax rows=4 cols=1000

Without a GPU, set TRITON_INTERPRET=1.
"""

import torch
import triton
import triton.language as tl

import veritune as vt


@triton.jit
def softmax_kernel(x, y, cols, BLOCK: tl.constexpr):
    start, col = tl.program_id(0) * cols, tl.arange(0, BLOCK)
    row = tl.load(x + start + col, col < cols, other=-float("inf"))
    exp = tl.exp(row - tl.max(row))
    tl.store(y + start + col, exp / tl.sum(exp), col < cols)


@vt.tunable(
    space={"BLOCK": [512, 1024, 2048], "num_warps": [2, 4]},
    default={"BLOCK": 2048, "num_warps": 4},
    shape=lambda x: {"rows": x.shape[0], "cols": x.shape[1]},
    buckets="pow2",
    inputs=lambda rows, cols, dtype, device: (torch.randn(rows, cols, dtype=dtype, device=device),),
    reference=lambda x: x.softmax(-1),
)
def softmax(x, *, config):
    y = torch.empty_like(x)
    softmax_kernel[(x.shape[0],)](x, y, x.shape[1], **config)
    return y
