"""The `library` algorithm: torch's own product, which is cuBLAS on an NVIDIA GPU."""

import threading

import torch

import veritune as vt
from veritune.kernels.common.arguments import Config
from veritune.kernels.common.launch import INT32_MAX
from veritune.kernels.matmul_impl.operands import Problem

# The operands are cast before this runs, and the kernel reads autocast and TF32 itself. Code that named
# `torch.matmul` would have those modes in the scope of every call, even where they change nothing.
_product = torch.ops.aten.matmul.default
# The switches that let cuBLAS add in 16 bits. All but the last are on as torch starts.
_SHORTCUTS = {
    torch.float32: (),
    torch.bfloat16: ("allow_bf16_reduced_precision_reduction",),
    torch.float16: ("allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation"),
}
_switching = threading.Lock()  # They are the whole process's, and a product lets other threads run.
# From these sizes and multiplies on, padded copies are far quicker than cuBLAS is on unaligned lines.
_LARGE_SIDE, _LARGE_WORK = 128, 1 << 30


def is_slow_on(problem: Problem, dtype: torch.dtype) -> bool:
    """Whether this is a large 16-bit product with a line that does not start at a multiple of 16 bytes."""
    _, _, batch, m, n, k, left, right = problem
    is_large = min(m, n, k) >= _LARGE_SIDE and batch * m * n * k >= _LARGE_WORK
    return is_large and dtype is not torch.float32 and (min(left.vector, right.vector) < 8 or n % 8 != 0)


def library(a: torch.Tensor, b: torch.Tensor, problem: Problem, config: Config) -> torch.Tensor:
    """Torch has no argument that asks for sums in float32, so its switches are off during the launch."""
    _, _, batch, m, n, k, left, right = problem
    if max(batch, m, n, k, left.stride_row, left.stride_k, right.stride_row, right.stride_k) > INT32_MAX:
        raise vt.NotApplicable(f"The library takes sizes and strides of at most {INT32_MAX}.")
    switches = torch.backends.cuda.matmul
    with _switching:
        were_on = [name for name in _SHORTCUTS[a.dtype] if getattr(switches, name)]
        try:
            for name in were_on:
                setattr(switches, name, False)
            c: torch.Tensor = _product(a, b)
        finally:
            for name in were_on:
                setattr(switches, name, True)
    return c.contiguous()
