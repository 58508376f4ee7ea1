"""A program for `veritune run`, with kernels under `vt.autotune` and under `triton.autotune`.

It launches each once. Releases have pinned their fingerprints, so add kernels, and never edit one.
"""

import torch
import triton
import triton.language as tl

import veritune as vt

N = 48


def blocks(**options):
    return [triton.Config({"BLOCK": block}, **options) for block in (32, 64)]


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def launch_of(n, dtype, device):
    x = torch.randn(n, dtype=dtype, device=device)
    return vt.Call(x, torch.empty_like(x), n, grid=grid)


@vt.autotune(blocks(), ["n"], reference=lambda x: 2 * x, inputs=launch_of, buckets="pow2")
@triton.jit
def with_inputs(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


def closely(got, expected, args):
    torch.testing.assert_close(got, expected)


@vt.autotune(
    blocks(num_warps=2), ["n"], buckets=[64], scratch="work", compare=closely, name="renamed", version="b"
)
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def with_a_comparison(x, work, out, n, TO: tl.constexpr, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(work + at, at, at < n)
    tl.store(out + at, tl.load(x + at, at < n).to(TO), at < n)


def clear(args):
    args["total"].zero_()


@vt.autotune(blocks(pre_hook=clear), ["n"], pre_hook=lambda args, reset_only=False: None, precision="tf32")
@triton.jit
def with_hooks(x, total, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + at, at < n, 0.0)))


@triton.heuristics({"HAS_BIAS": lambda args: args["bias"] is not None})
@triton.autotune(blocks(), ["n"], restore_value=["x"])
@triton.jit
def updated_in_place(x, bias, n, HAS_BIAS: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + (tl.load(bias) if HAS_BIAS else 1.0), at < n)


@triton.autotune(blocks(), ["n"])
@triton.jit
def with_partial_sums(x, sums, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(x + at, at < n, 0.0)))


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (2, 4)], [])
@triton.jit
def with_a_product(x, out):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + at, tl.dot(tl.load(x + at), tl.load(x + at)))


if __name__ == "__main__":
    torch.manual_seed(0)
    x = torch.randn(N)
    with_inputs[grid](x, torch.empty(N), N)
    with_a_comparison[grid](x, torch.empty(N), torch.empty(N), N, tl.float16)
    with_hooks[grid](x, torch.zeros(1), N)
    updated_in_place[grid](x, None, N)
    with_partial_sums[grid](x, torch.zeros(2), N)
    with_a_product[(1,)](torch.randn(16, 16), torch.empty(16, 16))
