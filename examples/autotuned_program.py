"""A program that uses triton.autotune and knows nothing of veritune. One of its configs is wrong.

veritune run --tune -- python examples/autotuned_program.py

Without a GPU, set TRITON_INTERPRET=1.
"""

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": block}) for block in (128, 256, 512)], key=["cols"])
@triton.jit
def sum_rows(x, out, cols, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    total = tl.zeros([BLOCK], tl.float32)
    for block in range(cols // BLOCK):  # The bug: this drops the end of a row that BLOCK does not divide.
        total += tl.load(x + row * cols + block * BLOCK + tl.arange(0, BLOCK))
    tl.store(out + row, tl.sum(total))


x = torch.randn(2, 768, device="cuda" if torch.cuda.is_available() else "cpu")
out = x.new_empty(len(x))
sum_rows[(len(x),)](x, out, x.shape[1])
print(f"{sum_rows.best_config.kwargs} is off by {(out - x.sum(1)).abs().max():.4f}")
