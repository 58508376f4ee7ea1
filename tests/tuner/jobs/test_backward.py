"""Jobs on arguments that need gradients."""

import time

import pytest
import torch
from subclasses import quantised
from toys import tune

import veritune as vt
from veritune.tuner.jobs.misses import MissTuner
from veritune.tuner.jobs.options import Options
from veritune.tuner.lookup.serving import flush_misses

pytestmark = pytest.mark.slow


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, way):
        ctx.x, ctx.way = x.detach(), way
        time.sleep({"right": 0.002, "slow backward": 0.001, "right too": 0.006}.get(way, 0))
        return x * x

    @staticmethod
    def backward(ctx, seed):
        if ctx.way == "raises":
            raise NotImplementedError("there is no backward")
        time.sleep(0.01 * (ctx.way == "slow backward"))
        is_wrong = ctx.way == "wrong" or (ctx.way == "wrong if odd" and len(seed) % 2)
        return seed * ctx.x * (1 if is_wrong else 2), None


def square(*ways, **declared):
    def kernel(x, *, config):
        return x.detach() ** 2 if config["way"] == "detached" else Square.apply(x, config["way"])

    usual = {"space": {"way": ways}, "shape": lambda x: {"n": len(x)}, "reference": lambda x: x * x}
    return vt.tunable(**usual | declared)(kernel)


def vector(n=64, requires_grad=True):
    return (torch.randn(n, requires_grad=requires_grad),)


def statuses(result):
    return {trial.config["way"]: trial.status for trial in result.trials}


def test_a_winner_has_the_right_gradient_across_its_bucket_and_is_fastest_with_it():
    ways = "detached", "wrong", "wrong if odd", "raises", "slow backward", "right"
    kernel = square(*ways, inputs=lambda n: vector(n, requires_grad=False), buckets="pow2")
    (leaf,) = vector()
    result = tune(kernel, (leaf * 2,))
    assert statuses(result) == dict(zip(ways, ["wrong"] * 3 + ["failed", "ok", "ok"], strict=True))
    assert result.winner == {"way": "right"} and result.reference_us
    assert result.entry.to_json()["backward"] == ["x"] and len(result.entry.checked) > 1
    assert leaf.grad is None


def test_check_finds_a_wrong_gradient_on_what_inputs_makes():
    with pytest.raises(AssertionError, match='the gradient of argument "x" differs'):
        vt.check(square("right", "wrong", inputs=lambda n: vector(n)), [{"n": 8}], device="cpu", quick=True)


@pytest.mark.parametrize("reference", [None, lambda x: x.detach() ** 2], ids=["none", "with no gradient"])
def test_configs_vote_on_gradients_that_no_reference_gives(reference):
    result = tune(square("wrong", "right", "right too", reference=reference), vector())
    assert result.winner == {"way": "right"} and statuses(result)["wrong"] == "wrong"
    assert result.entry.backward == ["x"] and result.reference_us is None
    assert "disagree with the default on the gradients" in " ".join(result.notes)

    tied = tune(square("wrong", "right", reference=reference, name="tied"), vector())
    assert "gradients" in " ".join(tied.notes)
    assert tied.entry.backward == [] if reference else tied.entry is None


@pytest.mark.parametrize("way", ["detached", "raises"])
def test_a_kernel_with_no_backward_is_tuned_forward(way):
    result = tune(square(way), (torch.nn.Parameter(torch.randn(8)),))
    assert result.winner and b'backward":' not in result.entry.body
    assert ("there is no backward" in " ".join(result.notes)) == (way == "raises")


def test_random_results_are_tuned_forward():
    def dropout(x, config=None):
        return torch.dropout(x, 0.5, True)

    kernel = vt.tunable(space={"a": [0]}, reference=lambda x: dropout(x), compare=lambda got, *_: got.any())(
        dropout
    )
    result = tune(kernel, vector())
    assert result.entry.backward == [] and "random" in " ".join(result.notes)


def test_verify_checks_the_gradients_that_an_entry_names_or_that_inputs_asks_for(db):
    plain = {"inputs": lambda n: vector(n, requires_grad=False)}
    tune(square("right", **plain), vector())
    [renewed] = vt.verify(square("right", version=2, **plain), device="cpu")
    assert (renewed.status, renewed.stored.backward) == ("adopted", ["x"])

    for ways, status in [(["right"], "ok"), (["wrong", "right"], "revoked")]:
        kernel = square(*ways, inputs=lambda n: vector(n), name=ways[0])
        with torch.no_grad():
            assert tune(kernel, {"n": 8}).entry.backward == []
        assert [each.status for each in vt.verify(kernel, device="cpu")] == [status]
    assert [entry.backward for entry in db.entries("right")] == [["x"]]


@pytest.mark.filterwarnings("ignore::veritune.MissWarning")
def test_a_miss_is_tuned_with_its_wrapper_its_coded_floats_and_its_gradients(db):
    def compute(x, weight, scales, packed):
        return x * weight.dense() * scales.float() + packed.view(torch.uint8)

    def inputs(n):
        codes = torch.randint(120, 130, (2, n), dtype=torch.uint8)
        scales, packed = codes[0].view(torch.float8_e8m0fnu), codes[1].view(torch.float4_e2m1fn_x2)
        return torch.randn(n), quantised(n), scales, packed

    @vt.tunable(
        space={"a": [0]}, shape=lambda x: {"n": len(x)}, inputs=inputs, reference=compute, buckets="pow2"
    )
    def dequantise(x, weight, scales, packed, *, config):
        return compute(x, weight, scales, packed)

    x, weight, *rest = inputs(16)
    dequantise(x.requires_grad_(), weight, *rest)
    flush_misses()
    tuner = MissTuner(db, Options(device="cpu"))
    tuner.tune(dequantise, tuner.waiting(None))
    [result] = tuner.results
    assert result.entry.backward == ["x"] and len(result.entry.checked) > 1
    assert dequantise.lookup(x, weight, *rest).source == "exact"
    assert result.entry.scope.arguments["weight['codes']"] == "int8"


def test_inference_and_training_each_get_their_own_winner():
    kernel, (x,) = square("slow backward", "right"), vector()
    with torch.inference_mode():
        assert tune(kernel, (x,)).winner == {"way": "slow backward"}
        kernel(x)
    with pytest.warns(vt.GradientWarning, match='of "x"') as caught:
        kernel(x), kernel(x)
    assert len(caught) == 1

    assert tune(kernel, (x,)).winner == {"way": "right"}  # The finished search does not stand in.
    tune(kernel, (x.detach(),), retune=True)
    assert kernel.lookup(x).config == {"way": "right"} and "backward" in kernel.lookup(x).reason
    assert kernel.lookup(x.detach()).config == {"way": "slow backward"}
    assert "ended before" in " ".join(tune(kernel, (x,)).notes)


def test_a_check_that_no_gradient_passes_leaves_the_forward_winner_served():
    kernel, (x,) = square("wrong"), vector()
    assert tune(kernel, (x.detach(),)).winner and tune(kernel, (x,)).winner is None
    assert kernel.lookup(x.detach()).source == "exact"
    assert [each.status for each in vt.verify(kernel, calls=[(x,)])] == ["failed"]
