"""Traces an engine's kernels for sm_90 with no GPU, and builds their binaries as the compile pool does.

Run it without Triton's interpreter. With a second argument it builds every format, which takes minutes.
"""

import json
import sys
from dataclasses import replace

import light_engines
import torch
from compiling import compile_for_hopper
from layers import EXPERTS, TILE, arguments_for

from veritune.tuner import compilers
from veritune.tuner.compilers.protocol import Trace
from veritune.tuner.engines.engine import engine_named
from veritune.tuner.engines.layers import Layer, joined
from veritune.tuner.engines.plan import BATCH_SIZES
from veritune.tuner.processes import pickling

light_engines.device.capability = 90
engine, compiler = engine_named(sys.argv[1]), compilers.KNOWN["triton"]
kernels = {kind: engine.kernel(kind) for kind in ("moe", "gemm")}
compile_for_hopper()


def missing(layer, config):
    arguments = arguments_for(kernels[layer.kind], layer, torch.bfloat16, "cpu", pretend=True)
    with compiler.trace(trace := Trace()):
        kernels[layer.kind](*arguments, config=config)
    return trace.missing


qwen = Layer(E=128, N=16, K=16, topk=8, routing=1)
variants = {missing(replace(qwen, M=tokens), TILE)[0].key for tokens in BATCH_SIZES}

blocks = {"quant": "fp8_w8a8", "block_n": 128, "block_k": 128}
tile = TILE | {"BLOCK_SIZE_K": 128}
calls = [
    (Layer(M=8, E=2, N=128, K=4096, topk=2, routing=1, **blocks), joined(tile, tile | {"USE_TMA": True})),
    (Layer(M=8, N=128, K=256, **blocks), tile),
]
if sys.argv[2:]:
    calls += [(layer, TILE | ({"SPLIT_K": 1} if engine.name == "vllm" else {})) for layer in EXPERTS.values()]
binaries = {binary.key: binary for call in calls for binary in missing(*call)}
for binary in binaries.values():
    packed = (pickling.pack(part, jit_by_value=True) for part in (binary.function, binary.recipe))
    assert compiler.build(*map(pickling.unpack, packed)) == binary.key
left = sum(len(missing(*call)) for call in calls)
print(json.dumps({"variants": len(variants), "built": len(binaries), "left": left}))
