"""Tunes, then serves, kernels of fla-core and liger-kernel with `veritune run`, forward and backward.

Needs a GPU, and `pip install --no-deps fla-core liger-kernel einops`. It runs one program four times, each
in a fresh process. Only the first, which tunes, starts with an empty compile cache. It prints each closing
summary, with the configs that were rejected, and each op's first-call latency and its error against the run
without veritune. Exit status 1 if results differ, or a kernel was not served.
"""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import PIPE

# Each has a module, a function in it, and the shapes of its arguments.
OPS = {
    "l2norm": ("fla.modules.norm.l2norm", "l2norm", [(4, 1024, 8, 128)]),
    "hgrn": ("fla.ops.hgrn", "chunk_hgrn", [(4, 1024, 512)] * 2),
    "dyt": ("liger_kernel.ops.dyt", "LigerDyTFunction", [(2048, 4096), (1,), (4096,), (4096,)]),
    "simple_gla": ("fla.ops.simple_gla", "chunk_simple_gla", [(2, 1024, 4, 64)] * 3),
    "mlp": ("liger_kernel.ops.mlp", "LigerMLPFunction", [(2, 512, 256), (512, 256), (512, 256), (256, 512)]),
}
READY = "imported\n"
TOLERANCE = 0.01  # of a result's norm; bfloat16 rounds to 0.004


def program(ops, out):
    """An ordinary user of the two packages. It knows nothing of veritune."""
    import torch

    found = {op: getattr(importlib.import_module(OPS[op][0]), OPS[op][1]) for op in ops}
    print(READY, end="", flush=True)
    input()
    results = {}
    for op, function in found.items():
        torch.manual_seed(0)
        inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) / 4 for shape in OPS[op][2]]
        if op == "hgrn":  # It takes the logarithm of a decay.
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


def run_in_turn(runs, ops, folder, is_cold=False):
    """The processes import side by side, and then each has the machine for its first calls."""
    import torch

    started = {}
    for name, (prefix, variables) in runs.items():
        command = [*prefix, sys.executable, __file__, *ops, "--program", str(folder / name)]
        cache = f"cache-{len(started)}" if is_cold else "cache"
        environment = os.environ | variables | {"TRITON_CACHE_DIR": str(folder / cache)}
        started[name] = subprocess.Popen(command, env=environment, stdin=PIPE, stdout=PIPE, text=True)
    for process in started.values():
        next((line for line in process.stdout if line == READY), None)
    for name, process in started.items():
        process.communicate("\n")
        if process.returncode:
            sys.exit(f"{name} ended with status {process.returncode}.")
        results = torch.load(folder / name)
        print(f"{name}: {', '.join(f'{op} {results[op][0]:.2f} s' for op in ops)}\n", flush=True)
        yield name, results


def compare(ops, folder, is_cold):
    import torch

    veritune = [sys.executable, "-m", "veritune", "run", "--db", str(folder / "run.db")]
    results = dict(run_in_turn({"run --tune": ([*veritune, "--tune", "--"], {})}, ops, folder))
    fresh = {
        "run": ([*veritune, "--"], {"VERITUNE_ON_MISS": "error"}),
        "Triton": ([], {}),
        "Triton again": ([], {}),  # fla has Triton keep its timings on disk.
    }
    if is_cold:
        del fresh["Triton again"]
    results |= run_in_turn(fresh, ops, folder, is_cold)
    print(f"{torch.cuda.get_device_name()}; seconds of the first call, forward and backward")
    print(f"{'':12}{''.join(f'{name:>14}' for name in results)}  error when tuning, when serving")
    worst = 0.0
    for op in ops:
        errors = [error(results[name][op][1], results["Triton"][op][1]) for name in ("run --tune", "run")]
        seconds = "".join(f"{results[name][op][0]:14.2f}" for name in results)
        print(f"{op:12}{seconds}  {errors[0]:.1e}, {errors[1]:.1e}")
        worst = max(worst, *errors)
    return worst <= TOLERANCE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=["l2norm", "dyt"], help=f"any of {', '.join(OPS)}")
    parser.add_argument("--cold", action="store_true", help="give every process an empty compile cache")
    parser.add_argument("--program", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.ops) - OPS.keys():
        parser.error(f"no op {unknown.pop()}: choose among {', '.join(OPS)}")
    if options.program:
        program(options.ops, options.program)
    else:
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(not compare(options.ops, Path(folder), options.cold))
