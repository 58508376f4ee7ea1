"""Real Triton kernels with real faults, each of them faster than the right config."""

import pytest
import torch
import triton
import triton.language as tl

import veritune as vt

pytestmark = pytest.mark.gpu


@triton.jit
def _row_sums(x, out, rows, cols, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) if FAULT == "overflow" else tl.program_id(0).to(tl.int64)
    start = x + row * cols
    if FAULT == "illegal access":
        start += 2**45
    total = tl.zeros((BLOCK,), tl.float32)
    for at in range(0, cols, BLOCK):
        col = at + tl.arange(0, BLOCK)
        total += (tl.load(start + col) if FAULT == "no mask" else tl.load(start + col, col < cols, 0.0)).to(
            tl.float32
        )
    if FAULT == "hang":  # noqa: SIM102
        if row == 0:
            began = tl.extra.cuda.globaltimer()
            while tl.extra.cuda.globaltimer() - began < 6_000_000_000:  # It ends by itself.
                total += 0.0
    if FAULT == "uncleared atomic":
        tl.atomic_add(out + row, tl.sum(total))
    else:
        tl.store(out + row, tl.sum(total), (row < rows // 2) | (FAULT != "half written"))


FAULTS = ["illegal access", "hang", "half written", "uncleared atomic", "no mask", "overflow"]


@vt.tunable(
    space=[{"FAULT": FAULTS, "BLOCK": [4096]}, {"FAULT": ["none"], "BLOCK": [128, 512]}],
    default={"FAULT": "none", "BLOCK": 32},
    shape=lambda x: {"rows": x.shape[0], "cols": x.shape[1]},
    buckets={"cols": "pow2"},
    inputs=lambda rows, cols, dtype, device: (torch.randn(rows, cols, dtype=dtype, device=device),),
    reference=lambda x: x.sum(-1, dtype=torch.float32),
)
def row_sums(x, *, config):
    out = torch.empty(x.shape[0], device=x.device)
    _row_sums[(x.shape[0],)](x, out, *x.shape, **config)
    return out


def test_six_faults_in_one_job_leave_the_right_winner():
    [result] = vt.tune(row_sums, [{"rows": 2**16 + 64, "cols": 2**15}], dtype=torch.bfloat16, timeout=3)

    status = {trial.config["FAULT"]: trial.status for trial in result.trials}
    assert status.pop("overflow") in ("crashed", "wrong")
    assert status.pop("no mask") == "wrong"
    assert status == {
        "illegal access": "crashed",
        "hang": "timeout",
        "half written": "wrong",
        "uncleared atomic": "wrong",
        "none": "ok",
    }
    assert result.winner == {"FAULT": "none", "BLOCK": 512}
    x = torch.randn(2**16 + 64, 2**15 - 3, dtype=torch.bfloat16, device="cuda")
    assert row_sums.lookup(x).source == "exact"
    torch.testing.assert_close(row_sums(x), x.sum(-1, dtype=torch.float32), atol=1e-2, rtol=1e-4)


@triton.jit
def _first_blocks(x, out, cols, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for at in range(0, tl.minimum(cols, 8 * BLOCK), BLOCK):
        col = at + tl.arange(0, BLOCK)
        total += tl.load(x + tl.program_id(0) * cols + col, col < cols, 0.0)
    tl.store(out + tl.program_id(0), tl.sum(total))


def test_block_sizes_that_are_fast_because_they_are_wrong_are_rejected_with_the_values():
    @vt.tunable(space={"BLOCK": vt.pow2(64, 2048)}, reference=lambda x: x.sum(-1))
    def first_blocks(x, *, config):
        out = x.new_empty(x.shape[0])
        _first_blocks[(x.shape[0],)](x, out, x.shape[1], **config)
        return out

    x = torch.randn(4096, 8192, device="cuda")
    before = x.clone()
    [result] = vt.tune(first_blocks, [(x,)])

    assert {trial.config["BLOCK"] for trial in result.rejected} == {64, 128, 256, 512}
    assert all(" got " in trial.reason and ", expected " in trial.reason for trial in result.rejected)
    assert result.winner["BLOCK"] >= 1024
    assert torch.equal(x, before)
    torch.testing.assert_close(first_blocks(x), x.sum(-1), atol=1e-3, rtol=1e-4)


@triton.jit
def _product(a, b, c, BLOCK: tl.constexpr, BROKEN: tl.constexpr):
    at = tl.arange(0, BLOCK + BROKEN)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for _ in range(tl.num_programs(0) * 8):
        total = tl.dot(tl.load(a + at), tl.trans(tl.load(b + at)), total)
        at += 64 * BLOCK
    tl.store(c, tl.sum(total) * 0 + 1)


def test_what_does_not_compile_load_or_fit_fails_with_one_line():
    @vt.tunable(
        space=[
            {"BLOCK": [64], "BROKEN": [0, 1], "num_stages": [1], "hoard": [False]},
            {"BLOCK": [128], "BROKEN": [0], "num_stages": [8], "hoard": [False]},
            {"BLOCK": [64], "BROKEN": [0], "num_stages": [1], "hoard": [True]},
        ],
        reference=lambda a: torch.ones(1, device=a.device),
    )
    def product(a, *, config):
        c = torch.empty(2**40 if config["hoard"] else 1, device=a.device)
        _product[(1,)](a, a, c, config["BLOCK"], config["BROKEN"], num_stages=config["num_stages"])
        return c

    [result] = vt.tune(product, [(torch.randn(1024, 64, dtype=torch.float16, device="cuda"),)])

    reasons = sorted(trial.reason for trial in result.rejected)
    assert [trial.status for trial in result.rejected] == ["failed"] * 3
    assert "out of memory" in reasons[0] and "shared memory" in reasons[1] and "power of 2" in reasons[2]
    assert not any("\n" in reason for reason in reasons)
    assert result.winner == {"BLOCK": 64, "BROKEN": 0, "num_stages": 1, "hoard": False}
