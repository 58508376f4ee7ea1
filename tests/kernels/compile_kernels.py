"""Compiles what a call would launch, for sm_90 and with no GPU. Run it without Triton's interpreter.

Standard input is a JSON list of [kernel, sizes, dtype, config]. Each gives a line of JSON: its binaries.
"""

import json
import re
import sys
import time
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from veritune import kernels
from veritune.kernels import arguments

binaries = []


def compile_instead_of_launching():
    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        began = time.monotonic()
        binary = run(self, *args, grid=grid, warmup=True, **kwargs)
        ptx = binary.asm["ptx"]
        binaries.append(
            {
                "hash": binary.hash,
                "grid": grid,
                "seconds": round(time.monotonic() - began, 2),
                "shared": binary.metadata.shared,
                "tf32": ".tf32" in ptx,
                "loads": sorted(set(re.findall(r"ld\.global\S*|cp\.async\.c\w", ptx))),
            }
        )

    triton.JITFunction.run = compile_only
    # Meta tensors stand in for a GPU's: they have sizes and strides, and take no memory.
    arguments.readable = lambda kernel, name, tensor: tensor


if __name__ == "__main__":
    compile_instead_of_launching()
    for name, sizes, dtype, config in json.load(sys.stdin):
        kernel = getattr(kernels, name)
        made = kernel.declaration.inputs(**sizes, dtype=getattr(torch, dtype), device="meta")
        kernel(*made, config=config or kernel.declaration.default(sizes))
        print(json.dumps(binaries), flush=True)
        binaries.clear()
