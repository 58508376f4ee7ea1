"""Compiles what a call would launch, with no GPU. Run it without Triton's interpreter.

Each line of standard input is JSON: [kernel, sizes, dtype, config, target]. Each gives a line of JSON: the
binaries of that call, or null if it declined.
"""

import json
import re
import sys
import time
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import veritune as vt
from veritune import kernels
from veritune.kernels.common import arguments, launch

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), launch.Gpu(108, 163 * 1024, 80)),
    "sm_90": (GPUTarget("cuda", 90, 32), launch.Gpu(132, 227 * 1024, 90)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), launch.Gpu(304, 64 * 1024, 0)),
}
binaries = []
_run = triton.JITFunction.run


def _compile_only(self, *args, grid, warmup, **kwargs):
    began = time.monotonic()
    binary = _run(self, *args, grid=grid, warmup=True, **kwargs)
    ptx = binary.asm.get("ptx", "")
    binaries.append(
        {
            "name": binary.name,
            "hash": binary.hash,
            "grid": grid,
            "seconds": round(time.monotonic() - began, 2),
            "shared": binary.metadata.shared,
            "files": dict(binary.metadata_group),
            "tf32": ".tf32" in ptx,
            "loads": sorted(set(re.findall(r"ld\.global\S*|cp\.async\.c\w|cp\.async\.bulk\.tensor", ptx))),
        }
    )


def compile_instead_of_launching(name="sm_90"):
    target, gpu = TARGETS[name]
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: name, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    triton.JITFunction.run = _compile_only
    # Meta tensors stand in for a GPU's: they have sizes and strides, and take no memory.
    arguments.readable = lambda kernel, name, tensor: tensor
    launch._without_gpu = lambda: gpu
    launch.gpu_of.cache_clear()


def binaries_of(name, sizes, dtype, config=None, target="sm_90"):
    compile_instead_of_launching(target)
    binaries.clear()
    kernel = getattr(kernels, name)
    made = kernel.declaration.inputs(**sizes, dtype=getattr(torch, dtype), device="meta")
    call = made if isinstance(made, vt.Call) else vt.Call(*made)
    shape = kernel.declaration.shape_of(kernel.declaration.signature.bind(call))
    try:
        kernel(*call.args, **call.kwargs, config=config or kernel.declaration.default(shape))
    except vt.NotApplicable:
        return None
    return list(binaries)


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        print(json.dumps(binaries_of(*json.loads(line))), file=answers, flush=True)
