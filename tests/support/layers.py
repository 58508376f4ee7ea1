"""Small layers in every format, and running an engine's kernel on one without a job."""

from dataclasses import replace

import torch

from veritune.tuner.engines.layers import Layer

_SMALL = Layer(M=5, E=4, N=64, K=128, topk=2, routing=1)
EXPERTS = {
    "16 bits": _SMALL,
    "ungated": replace(_SMALL, gated=False, N=48),
    "few tokens": replace(_SMALL, M=1, E=8),
    "experts on two GPUs": replace(_SMALL, ep=2),
    "a shared expert": replace(_SMALL, shared=1),
    "fp8": replace(_SMALL, quant="fp8_w8a8"),
    "fp8 by channel": replace(_SMALL, quant="fp8_w8a8", per_channel_quant=True),
    "block fp8": replace(_SMALL, quant="fp8_w8a8", block_n=64, block_k=64),
    "int8": replace(_SMALL, quant="int8_w8a8", per_channel_quant=True),
    "block int8": replace(_SMALL, quant="int8_w8a8", block_n=64, block_k=64),
    "int8 weights": replace(_SMALL, quant="int8_w8a16", per_channel_quant=True),
    "int8 groups": replace(_SMALL, quant="int8_w8a16", block_k=32),
    "int8 groups with zeros": replace(_SMALL, quant="int8_w8a16", block_k=32, zero_points=True),
    "int4": replace(_SMALL, quant="int4_w4a16", block_k=32),
    "int4 with zeros": replace(_SMALL, quant="int4_w4a16", block_k=32, zero_points=True),
}
DENSE = Layer(M=5, N=96, K=256, quant="fp8_w8a8", block_n=64, block_k=64)
TILE = {
    "BLOCK_SIZE_M": 16,
    "BLOCK_SIZE_N": 64,
    "BLOCK_SIZE_K": 64,
    "GROUP_SIZE_M": 1,
    "num_warps": 4,
    "num_stages": 2,
}


class SeemsOnGpu(torch.Tensor):
    """vLLM uses TMA only on weights that say that they are on a GPU."""

    device = property(lambda self: torch.device("cuda"))


def arguments_for(kernel, layer, dtype, device, *, pretend=False):
    torch.manual_seed(layer.M)
    like, first, *rest = kernel.declaration.inputs(dtype=dtype, device=torch.device(device), **layer.sizes)
    if pretend and layer.E:
        stacks = {name: getattr(first, name) for name in ("up", "down")}
        first = replace(
            first, **{n: replace(w, values=w.values.as_subclass(SeemsOnGpu)) for n, w in stacks.items()}
        )
    return like, first, *rest


def check(kernel, layer, config, device, dtype=torch.float16, *, pretend=False):
    """Returns the output, if it is right."""
    declaration, arguments = kernel.declaration, arguments_for(kernel, layer, dtype, device)
    named = dict(zip(declaration.signature.names, arguments, strict=True))
    exact = declaration.signature.prepare(declaration.reference, named)()
    got = kernel(*arguments_for(kernel, layer, dtype, device, pretend=pretend), config=config)
    declaration.compare(got, exact, arguments)
    return got
