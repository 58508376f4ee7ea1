"""The check of a backward pass, on gradients that are right in other ways and ones that are subtly wrong."""

import pytest
import torch
from subclasses import Quantised, quantised

import veritune as vt
from veritune.tuner.checking.case import Case, CheckPolicy
from veritune.tuner.checking.gradients import Backward
from veritune.tuner.checking.guards import POISONS
from veritune.tuner.checking.mismatch import Mismatch
from veritune.tuner.processes import pickling
from veritune.tuner.scope.tensors import needing_gradients

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


class Custom(torch.autograd.Function):
    """`backward` gets the seeds and then the tensors."""

    @staticmethod
    def forward(ctx, forward, backward, *tensors):
        ctx.function, ctx.tensors = backward, [tensor.detach() for tensor in tensors]
        return forward(*tensors)

    @staticmethod
    def backward(ctx, *seeds):
        return None, None, *ctx.function(*seeds, *ctx.tensors)


def check(run, reference, x, w, **declared):
    declare = vt.tunable(space={"a": [0]}, reference=reference, name="k", **declared)
    labels = needing_gradients(arguments := {"x": x, "w": w})
    policy, sent = CheckPolicy(), pickling.unpack(pickling.pack(arguments))
    case = Case(declare(lambda x, w, config: run(x, w)).declaration, sent, policy=policy)
    outputs = [name for name, has_one in case.differentiable({}, labels).items() if has_one]
    assert outputs
    policy.backward = Backward(labels, outputs)
    for poison in POISONS:
        case.check({}, poison)
    case.check_without_gradients({})


def randn(*shape, dtype=F32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(*shape, generator=generator).to(dtype).requires_grad_()


def product(x, w):
    return x * w


def check_product(backward, dtype=F32, **declared):
    x, w = randn(300, 16, dtype=dtype), randn(16, dtype=dtype)
    check(lambda x, w: Custom.apply(product, backward, x, w), product, x, w, **declared)


def all_but_the_last_row(values):
    out = torch.empty_like(values)
    out[:-1] = values[:-1]
    return out


def overrun(values):
    out = torch.empty_like(values).copy_(values)
    out.as_strided((1,), (1,), out.numel()).zero_()
    return out


def past_the_end(seed):
    return seed + 0 * seed.as_strided((1,), (1,), seed.numel())


WRONG = {
    "in the second input": (lambda s, x, w: (s * w, (s * x)[1:].sum(0)), 'gradient of argument "w" differs'),
    "missing": (lambda s, x, w: (s * w, None), 'gradient of argument "w" .* got 0, '),
    "right for seeds of ones": (lambda s, x, w: (w.expand_as(s), x.sum(0)), 'gradient of argument "x"'),
    "unwritten": (lambda s, x, w: (all_but_the_last_row(s * w), (s * x).sum(0)), "16 of 4800 .* got nan"),
    "writes past its end": (lambda s, x, w: (overrun(s * w), (s * x).sum(0)), "writes past the end"),
    "reads past the seed": (lambda s, x, w: (past_the_end(s) * w, (s * x).sum(0)), "got nan"),
    "changes an input": (lambda s, x, w: (s * w, x.mul_(s).sum(0)), 'it changes argument "x"'),
    "sums in 16 bits": (lambda s, x, w: (s * w, sum((s * x).bfloat16()).float()), 'argument "w" differs'),
}


@pytest.mark.parametrize(("backward", "evidence"), WRONG.values(), ids=WRONG)
def test_a_wrong_gradient_is_caught(backward, evidence):
    with pytest.raises(Mismatch, match=evidence):
        check_product(backward)


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_a_backward_may_sum_in_another_order_and_overwrite_its_seed(dtype):
    def backward(seed, x, w, by=1.0):
        total = sum(part.sum(0) for part in (seed.float() * x).flip(0).chunk(7))
        return seed.mul_(w * by), total.to(dtype)

    check_product(backward, dtype)
    with pytest.raises(Mismatch):
        check_product(lambda *args: backward(*args, by=1.1), dtype)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("cols", [1, 2, 64])
def test_terms_that_cancel_may_round_another_way(dtype, cols):
    def norm(x, w):
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w).to(dtype)

    def backward(seed, x, w):
        x, seed = x.float(), seed.float()
        scale = 1 / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()
        unit, weighted = x * scale, seed * w
        dx = scale * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
        return dx.to(dtype), (seed * unit).sum(0).to(dtype)

    x, w = randn(200, cols, dtype=dtype), randn(cols, dtype=dtype)
    check(lambda x, w: Custom.apply(norm, backward, x, w), norm, x, w)


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_attention_may_recompute_its_weights_and_use_its_rounded_output(dtype):
    def weights(q, k):
        scores = q.float() @ k.float().T / 8
        return scores.masked_fill(torch.ones(128, 128, dtype=torch.bool).triu(1), -torch.inf).softmax(-1)

    def attend(q, kv):
        return (weights(q, kv[0]) @ kv[1].float()).to(dtype)

    def backward(seed, q, kv):
        p, seed, (k, v) = weights(q, kv[0]), seed.float(), kv.float()
        delta = (attend(q, kv).float() * seed).sum(-1, keepdim=True)
        ds = (p * (seed @ v.T - delta) / 8).to(dtype).float()
        return (ds @ k).to(dtype), torch.stack([ds.T @ q.float(), p.to(dtype).float().T @ seed]).to(dtype)

    q, kv = randn(128, 64, dtype=dtype), randn(2, 128, 64, dtype=dtype)
    check(lambda q, kv: Custom.apply(attend, backward, q, kv), attend, q, kv)


def test_only_the_outputs_that_have_gradients_get_seeds():
    def reference(x, w):
        return {"best": x.argmax(), "y": x * w, "sum": x.sum(), "z": x + w}

    def run(x, w, gain=1):
        z = Custom.apply(torch.add, lambda seed, x, w: (seed, gain * seed), x, w)
        return reference(x, w) | {"sum": x.sum().detach(), "z": z}

    check(run, reference, randn(8), randn(8))
    with pytest.raises(Mismatch, match='gradient of argument "w"'):
        check(lambda x, w: run(x, w, 2), reference, randn(8), randn(8))


@pytest.mark.parametrize("reference", [product, lambda x, w: x.mul_(w)], ids=["pure", "in place"])
def test_an_activation_may_be_updated_in_place(reference):
    x, w = randn(8) * 2, randn(8)
    check(lambda x, w: x.mul_(w), reference, x, w, mutates="x")
    with pytest.raises(Mismatch, match='gradient of argument "w"'):
        check(lambda x, w: x.mul_(w.detach()), reference, x, w, mutates="x")


def test_the_parameters_of_submodules_are_checked_and_keep_their_grad():
    def run(x, model, bias=lambda bias: bias):
        return torch.addmm(bias(model[2].bias), model[:2](x), model[2].weight.T)

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))
    check(run, lambda x, w: w(x), torch.randn(5, 8), model)
    with pytest.raises(Mismatch, match=r"gradient of argument .*'2'.*'bias'"):
        check(lambda x, w: run(x, w, torch.detach), lambda x, w: w(x), torch.randn(5, 8), model)
    assert [parameter.grad for parameter in model.parameters()] == [None] * 4


def test_gradients_reach_a_wrapper_and_the_tensors_inside_one():
    def inner(x, w):
        return Quantised.dense(x) * w

    scales = Quantised(quantised(8).codes, randn(8)).requires_grad_()
    for x, reference in [(quantised(8).requires_grad_(), product), (scales, inner)]:
        check(reference, reference, x, randn(8))
        with pytest.raises(Mismatch, match='gradient of argument "x'):
            check(lambda x, w: x.dense().detach() * w, reference, x, randn(8))


def test_a_path_that_only_inference_takes_is_checked():
    with pytest.raises(Mismatch, match="output 0 differs"):
        check(lambda x, w: x * w if torch.is_grad_enabled() else x + w, product, randn(8), randn(8))


def test_a_compare_that_loosens_the_tolerance_does_so_for_gradients():
    def off_by(factor):
        return lambda seed, x, w: (seed * w * factor, (seed * x).sum(0))

    def loose(got, expected, args):
        return torch.allclose(got, expected, rtol=0.02, atol=1e-4)

    check_product(off_by(1.01), compare=loose)
    for compare in (loose, lambda got, expected, args: True):
        with pytest.raises(Mismatch, match="gradient"):
            check_product(off_by(1.1), compare=compare)


def test_a_top_k_may_come_in_any_order():
    def top(x, k, gain=1):
        values, indices = x.topk(k)
        return (values + (values - values.detach()) * (gain - 1)).flip(-1), indices.flip(-1)

    check(top, lambda x, w: x.topk(w), randn(4, 32), 3, compare=vt.compare_topk())
    with pytest.raises(Mismatch, match="gradient"):
        check(lambda x, k: top(x, k, 2), lambda x, w: x.topk(w), randn(4, 32), 3, compare=vt.compare_topk())
