"""Tunes, then serves, kernels of fla-core and liger-kernel with `veritune run`, forward and backward.

Needs a GPU, and `pip install --no-deps fla-core liger-kernel einops`. It runs one program four times, each
in a fresh process, with one compile cache that starts empty. It prints each closing summary, with the
configs that were rejected, and each op's first-call latency and its error against the run without veritune.
Exit status 1 if results differ, or a kernel was not served.
"""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Each has a module, a function in it, and the shapes of its arguments.
OPS = {
    "l2norm": ("fla.modules.norm.l2norm", "l2norm", [(4, 1024, 8, 128)]),
    "hgrn": ("fla.ops.hgrn", "chunk_hgrn", [(4, 1024, 512)] * 2),
    "dyt": ("liger_kernel.ops.dyt", "LigerDyTFunction", [(2048, 4096), (1,), (4096,), (4096,)]),
    "simple_gla": ("fla.ops.simple_gla", "chunk_simple_gla", [(2, 1024, 4, 64)] * 3 + [(2, 1024, 4)]),
    "mlp": ("liger_kernel.ops.mlp", "LigerMLPFunction", [(2, 512, 256), (512, 256), (512, 256), (256, 512)]),
}
GATED = ("hgrn", "simple_gla")  # Their last argument is the logarithm of a decay.
TOLERANCE = 0.01  # of a result's norm; bfloat16 rounds to 0.004


def program(ops, out):
    """An ordinary user of the two packages. It knows nothing of veritune."""
    import torch

    found = {op: getattr(importlib.import_module(OPS[op][0]), OPS[op][1]) for op in ops}
    results = {}
    for op, function in found.items():
        torch.manual_seed(0)
        inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) / 4 for shape in OPS[op][2]]
        if op in GATED:
            inputs[-1] = torch.nn.functional.logsigmoid(inputs[-1] + 3)
        inputs = [tensor.requires_grad_() for tensor in inputs]
        torch.cuda.synchronize()
        began = time.perf_counter()
        output = getattr(function, "apply", function)(*inputs)
        output = output[0] if isinstance(output, tuple) else output
        gradients = torch.autograd.grad(output, inputs, torch.randn_like(output))
        torch.cuda.synchronize()
        results[op] = time.perf_counter() - began, [each.detach().cpu() for each in (output, *gradients)]
    torch.save(results, out)


def error(got, expected):
    pairs = zip(got, expected, strict=True)
    errors = [(one.double() - other.double()).norm() / other.double().norm() for one, other in pairs]
    return max(float(each.nan_to_num(float("inf"))) for each in errors)


def compare(ops, folder):
    import torch

    veritune = [sys.executable, "-m", "veritune", "run", "--db", str(folder / "run.db")]
    runs = {
        "run --tune": [*veritune, "--tune", "--"],
        "run": [*veritune, "--"],
        "Triton": [],
        "Triton again": [],  # fla has Triton keep its timings on disk.
    }
    environment = os.environ | {"TRITON_CACHE_DIR": str(folder / "triton")}
    results = {}
    for name, prefix in runs.items():
        command = [*prefix, sys.executable, __file__, *ops, "--program", str(folder / "out.pt")]
        began = time.perf_counter()
        subprocess.run(
            command,
            env=environment | {"VERITUNE_ON_MISS": "error"} if name == "run" else environment,
            check=True,
        )
        results[name] = torch.load(folder / "out.pt")
        first_calls = ", ".join(f"{op} {results[name][op][0]:.2f} s" for op in ops)
        print(f"{name}: {time.perf_counter() - began:.1f} s in all; first calls: {first_calls}\n", flush=True)
    print(f"{torch.cuda.get_device_name()}; seconds of the first call, forward and backward")
    print(f"{'':12}{''.join(f'{name:>14}' for name in runs)}  error when tuning, when serving")
    worst = 0.0
    for op in ops:
        errors = [error(results[name][op][1], results["Triton"][op][1]) for name in ("run --tune", "run")]
        seconds = "".join(f"{results[name][op][0]:14.2f}" for name in runs)
        print(f"{op:12}{seconds}  {errors[0]:.1e}, {errors[1]:.1e}")
        worst = max(worst, *errors)
    return worst <= TOLERANCE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=["l2norm", "hgrn", "dyt"], help=f"any of {', '.join(OPS)}")
    parser.add_argument("--program", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.ops) - OPS.keys():
        parser.error(f"no op {unknown.pop()}: choose among {', '.join(OPS)}")
    if options.program:
        program(options.ops, options.program)
    else:
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(not compare(options.ops, Path(folder)))
