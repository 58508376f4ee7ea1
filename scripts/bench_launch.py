"""The host time of one launch through vt.autotune, beside triton.autotune and triton.jit. Needs a GPU.

Exit status 1 if a launch takes more than half the time of triton.autotune's.
"""

import statistics
import sys
import tempfile
import time
import warnings

import veritune as vt

vt.prestart()

import torch  # noqa: E402
import triton  # noqa: E402
import triton.language as tl  # noqa: E402

ROUNDS, LAUNCHES = 15, 400


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit
def product(a, b, c, M, N, K, am, ak, bk, bn, cm, cn, BLOCK: tl.constexpr, RELU: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols, inner = tl.arange(0, 32)[None, :], tl.arange(0, 32)
    left = tl.load(a + rows * am + inner[None, :] * ak, (rows < M) & (inner[None, :] < K), 0.0)
    right = tl.load(b + inner[:, None] * bk + cols * bn, (inner[:, None] < K) & (cols < N), 0.0)
    total = tl.dot(left, right)
    tl.store(c + rows * cm + cols * cn, tl.maximum(total, 0) if RELU else total, (rows < M) & (cols < N))


def cases():
    """Each has a name, a function, a key, a grid, arguments and keywords."""
    x, y, out = (torch.randn(1024, device="cuda") for _ in range(3))
    a, b, c = (torch.randn(32, 32, device="cuda", dtype=torch.float16) for _ in range(3))
    sizes = (32, 32, 32, *a.stride(), *b.stride(), *c.stride())

    def over(n):
        return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)

    relu = triton.heuristics({"RELU": lambda args: args["N"] > 16})
    yield "4 arguments, fixed grid", add, ["n"], (64,), (x, y, out, 1024), {}
    yield "4 arguments, grid function", add, ["n"], over(1024), (x, y, out, 1024), {}
    yield "13 arguments, grid function", product, ["M", "N", "K"], over(32), (a, b, c, *sizes), {"RELU": True}
    yield "13 arguments, heuristic below", relu(product), ["M", "N", "K"], over(32), (a, b, c, *sizes), {}


def host_us(kernels, grid, args):
    """The median over rounds in which the kernels take turns. The GPU's queue never fills."""
    times = [[] for _ in kernels]
    for _ in range(ROUNDS + 1):
        for (kernel, kwargs), taken in zip(kernels, times, strict=True):
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(LAUNCHES):
                kernel[grid](*args, **kwargs)
            taken.append((time.perf_counter() - began) / LAUNCHES * 1e6)
    return [statistics.median(taken[1:]) for taken in times]


def main():
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU.")
    warnings.simplefilter("ignore", vt.MissWarning)
    print(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}; microseconds of host time a launch")
    print(f"{'':31} triton.jit  triton.autotune  vt.autotune  ratio  on a miss  ratio")
    worst = 0.0
    for name, function, key, grid, args, kwargs in cases():
        configs = [triton.Config({"BLOCK": block}) for block in (16, 32)]
        tuned, untuned = (vt.autotune(configs, key, name=which)(function) for which in (name, "untuned"))
        with vt.tuning() as results:
            tuned[grid](*args, **kwargs)
        assert results[0].winner, results[0].notes
        kernels = [(function, kwargs | tuned.best_config.kwargs)]
        kernels += [(each, kwargs) for each in (triton.autotune(configs, key)(function), tuned, untuned)]
        jit, theirs, hit, miss = host_us(kernels, grid, args)
        ours = f"{hit:12.1f} {hit / theirs:6.2f} {miss:10.1f} {miss / theirs:6.2f}"
        print(f"{name:31} {jit:10.1f} {theirs:16.1f} {ours}", flush=True)
        worst = max(worst, hit / theirs)
    sys.exit(worst > 0.5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        vt.use(f"{folder}/launches.db")
        main()
