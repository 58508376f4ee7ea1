"""Samples of real spaces, each config checked as a finalist is. None may be rejected."""

import pytest
import torch

import veritune as vt
from baselines.plain import plain_matmul, plain_qk_topk

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("kernel", "sizes"),
    [(plain_matmul, {"M": 512, "N": 512, "K": 4096}), (plain_qk_topk, {"G": 2, "L": 512, "S": 512, "k": 16})],
    ids=["matmul", "qk_topk"],
)
def test_right_configs_pass_in_bfloat16(kernel, sizes):
    [report] = vt.check(kernel, [sizes], dtype=torch.bfloat16, trials=10)
    assert [trial.status for trial in report.trials] == ["ok"] * 10 and report.notes == []


def test_a_workload_too_large_for_float64_is_still_checked():
    @vt.tunable(
        space={"way": ["right", "drops a part"]},
        shape=lambda x: {"rows": len(x)},
        inputs=lambda rows, dtype, device: (torch.randn(rows, 2**16, dtype=dtype, device=device),),
        reference=lambda x: x.sum(-1),
    )
    def huge(x, *, config):
        parts = x.view(len(x), 256, 256).sum(-1, dtype=torch.float32)
        return parts[:, config["way"] != "right" :].sum(-1).to(x.dtype)

    rows = torch.cuda.mem_get_info()[0] // 5 // 2**17  # A fifth of the memory, and four fifths in float64.
    with pytest.raises(AssertionError) as raised:
        vt.check(huge, [{"rows": rows}], dtype=torch.bfloat16, quick=True)
    assert [trial.status for trial in raised.value.reports[0].trials] == ["ok", "wrong"]
