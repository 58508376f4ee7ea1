import re

import pytest
import torch
import triton
import triton.language as tl
from torch._inductor.utils import run_and_get_code

import veritune as vt

pytestmark = [pytest.mark.gpu, pytest.mark.triton, pytest.mark.filterwarnings("ignore::veritune.MissWarning")]


@triton.jit
def scale(x, out, n, stride, BLOCK: tl.constexpr, STRAY: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at + STRAY, 2 * tl.load(x + at * stride, at < n), at < n)


def scaler(*strays):
    configs = [triton.Config({"BLOCK": 128 << n, "STRAY": stray}) for n, stray in enumerate(strays)]
    return vt.autotune(configs, [])(scale)


def doubled(kernel, x):
    out, n = torch.empty(len(x), dtype=x.dtype, device=x.device), len(x)
    kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n, x.stride(0))
    return out


def test_repeated_launches_follow_alignment_strides_streams_and_graph_capture():
    kernel, x = scaler(0, 0), torch.randn(4096, device="cuda")
    for view in 2 * [x, x[1:1025], x[:1001], x[::2]]:
        assert torch.equal(doubled(kernel, view), 2 * view)
    with pytest.raises(ValueError, match="cpu tensor"):
        doubled(kernel, x.cpu())
    vt.refresh()
    with vt.tuning() as results, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = doubled(kernel, doubled(kernel, x))
    x.normal_()
    graph.replay()
    assert torch.equal(out, 4 * x)
    assert results == []


def test_a_backward_pass_is_tuned_past_an_illegal_access():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, grad: doubled(kernel, grad))

    kernel, x = scaler(1 << 40, 0, 0), torch.randn(4096, device="cuda", requires_grad=True)
    with vt.tuning() as results:
        Double.apply(x).backward(x.detach())
    assert torch.equal(x.grad, 2 * x)
    assert [trial.status for trial in results[0].rejected] == ["crashed"]


def test_it_compiles_as_one_graph_that_holds_the_winner():
    kernel, x = scaler(-1, 0, 0), torch.randn(4096, device="cuda")
    with vt.tuning():
        doubled(kernel, x)
    compiled = torch.compile(lambda x: doubled(kernel, x + 1), fullgraph=True)
    result, [code] = run_and_get_code(compiled, x)
    assert torch.equal(result, 2 * (x + 1))
    assert re.findall(r"configs=\[(.*?)\]", code)[0].count("STRAY") == 1
