"""A Triton backward, which runs on autograd's own thread, and coded floats in GPU memory."""

import pytest
import torch
import triton
import triton.language as tl

import veritune as vt

pytestmark = pytest.mark.gpu

E8M0, FP4 = torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
FAULTS = ["second input", "half written", "no mask", "illegal access"]


@triton.jit
def _gate(x, w, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(x + at, at < n).to(tl.float32), tl.load(w + at, at < n).to(tl.float32)
    tl.store(out + at, tl.sigmoid(a) * b, at < n)


@triton.jit
def _gate_backward(seed, x, w, dx, dw, n, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if FAULT == "illegal access":
        x += 2**45
    g = tl.load(seed + at, at < n).to(tl.float32)
    s, b = tl.sigmoid(tl.load(x + at, at < n).to(tl.float32)), tl.load(w + at, at < n).to(tl.float32)
    if FAULT == "no mask":
        tl.store(dx + at, g * b * s * (1 - s))
    elif FAULT == "half written":
        tl.store(dx + at, g * b * s * (1 - s), at < n // 2)
    else:
        tl.store(dx + at, g * b * s * (1 - s), at < n)
    if FAULT == "second input":
        tl.store(dw + at, s, at < n)
    else:
        tl.store(dw + at, g * s, at < n)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, fault, block):
        ctx.save_for_backward(x, w)
        ctx.fault, ctx.block, out = fault, block, torch.empty_like(x)
        _gate[(triton.cdiv(len(x), block),)](x, w, out, len(x), block)
        return out

    @staticmethod
    def backward(ctx, seed):
        x, w = ctx.saved_tensors
        dx, dw, grid = torch.empty_like(x), torch.empty_like(w), (triton.cdiv(len(x), ctx.block),)
        _gate_backward[grid](seed.contiguous(), x, w, dx, dw, len(x), ctx.fault, ctx.block)
        return dx, dw, None, None


def gate_inputs(n, dtype, device):
    return tuple(torch.randn(n, dtype=dtype, device=device, requires_grad=True) for _ in range(2))


@vt.tunable(
    space=[{"FAULT": FAULTS, "BLOCK": [256]}, {"FAULT": ["none"], "BLOCK": [128, 512]}],
    default={"FAULT": "none", "BLOCK": 128},
    shape=lambda x: {"n": len(x)},
    buckets="pow2",
    inputs=gate_inputs,
    reference=lambda x, w: (x.float().sigmoid() * w.float()).to(x.dtype),
)
def gate(x, w, *, config):
    return Gate.apply(x, w, config["FAULT"], config["BLOCK"])


def test_faults_in_a_triton_backward_leave_the_right_winner():
    [result] = vt.tune(gate, [{"n": 100_003}], dtype=torch.bfloat16, exhaustive=True)

    status = {trial.config["FAULT"]: trial.status for trial in result.trials}
    assert status == dict.fromkeys(FAULTS, "wrong") | {"illegal access": "crashed", "none": "ok"}
    assert result.entry.backward == ["x", "w"] and len(result.entry.checked) > 1 and result.reference_us

    x, w = gate_inputs(70_001, torch.bfloat16, "cuda")
    assert gate.lookup(x, w).source == "exact"
    gate(x, w).sum().backward()
    torch.testing.assert_close(w.grad, x.detach().float().sigmoid().bfloat16())


def test_coded_floats_are_checked_in_gpu_memory():
    def requantise(x, scales, packed, more=0, bit=0):
        exponents, codes = scales.view(torch.uint8), packed.view(torch.uint8)
        return x * scales.float(), (exponents + more).view(E8M0), (codes ^ bit).view(FP4)

    @vt.tunable(space={"way": ["right", "scale", "value"]}, reference=lambda *args: requantise(*args))
    def kernel(x, scales, packed, *, config):
        return requantise(x, scales, packed, int(config["way"] == "scale"), int(config["way"] == "value"))

    codes = torch.randint(120, 130, (2, 256), dtype=torch.uint8, device="cuda")
    call = torch.randn(256, device="cuda"), codes[0].view(E8M0), codes[1].view(FP4)
    [result] = vt.tune(kernel, [call], exhaustive=True)
    status = {trial.config["way"]: trial.status for trial in result.trials}
    assert status == {"right": "ok", "scale": "wrong", "value": "wrong"}
