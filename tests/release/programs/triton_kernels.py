"""The built-in kernels, and others that launch Triton functions.

Releases have pinned their fingerprints, so add kernels and calls, and never edit one.
"""

import torch
import triton
import triton.language as tl

import veritune as vt
from veritune.kernels import conv2d, matmul, qk_topk, reduce, topk

SLOPE = tl.constexpr(0.01)
ACCUMULATOR = tl.float32


@triton.jit
def leaky(x):
    return tl.where(x > 0, x, x * SLOPE)


@triton.jit(do_not_specialize=["n"])
def activate_kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, leaky(tl.load(x + at, at < n).to(ACCUMULATOR)), at < n)


@vt.tunable(
    space={"BLOCK": vt.pow2(32, 128), "num_warps": [2, 4]},
    shape=lambda x: {"n": x.numel()},
    buckets="pow2",
    inputs=lambda n, dtype, device: (torch.randn(n, dtype=dtype, device=device),),
    reference=torch.nn.functional.leaky_relu,
)
def activate(x, *, config):
    out = torch.empty_like(x)
    activate_kernel[(triton.cdiv(x.numel(), config["BLOCK"]),)](x, out, x.numel(), **config)
    return out


@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def copy_kernel(x, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, EVEN or at < n), at < n)


@vt.tunable(space={"BLOCK": [32, 64]}, outputs="out")
def with_heuristics(x, out, *, config):
    copy_kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x), **config)


@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64}, num_warps=8)], key=["n"])
@triton.jit
def fill_kernel(out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 1.0, at < n)


@vt.tunable(space={"parts": [1, 2]}, outputs="out")
def with_an_autotuner(out, *, config):
    for part in out.chunk(config["parts"]):
        fill_kernel[(len(part),)](part, len(part))


X, IMAGES, HEADS = torch.zeros(16, 32), torch.zeros(1, 4, 8, 8), torch.zeros(1, 16, 2, 16)
CALLS = {
    activate: [vt.Call(X)],
    with_heuristics: [vt.Call(X[0], out=X[1])],
    with_an_autotuner: [vt.Call(X[0])],
    conv2d: [
        vt.Call(IMAGES, torch.zeros(4, 4, 3, 3), padding="same"),
        vt.Call(
            IMAGES.to(memory_format=torch.channels_last), torch.zeros(4, 2, 3, 3), X[0, :4], (2, 1), groups=2
        ),
    ],
    matmul: [vt.Call(X, X.T), vt.Call(HEADS.half(), X.half())],
    qk_topk: [vt.Call(HEADS.bfloat16(), HEADS.bfloat16(), 8)],
    reduce: [vt.Call(X, 0), vt.Call(IMAGES, (2, 3), "amax", keepdim=True)],
    topk: [vt.Call(X, 4), vt.Call(X.half(), 4, dim=0, largest=False)],
}
SIZES = {
    activate: {"n": 100},
    conv2d: {"N": 1, "C": 4, "H": 8, "W": 8, "K": 4, "R": 3, "S": 3},
    matmul: {"M": 16, "N": 16, "K": 32},
    qk_topk: {"B": 1, "L": 16, "S": 16, "H": 2, "D": 16, "k": 8},
    reduce: {"outer": 1, "n": 16, "inner": 32},
    topk: {"rows": 16, "cols": 32, "k": 4},
}
