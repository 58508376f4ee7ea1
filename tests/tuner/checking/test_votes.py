"""Votes among configs that round a cancellation in different ways, beside configs that are really wrong."""

import gc
import itertools
import weakref

import pytest
import torch

import veritune as vt
from veritune.tuner.checking.case import Case, CheckPolicy
from veritune.tuner.checking.gradients import Backward
from veritune.tuner.checking.guards import POISONS
from veritune.tuner.checking.mismatch import Mismatch
from veritune.tuner.checking.roles import find_roles

BF16 = torch.bfloat16


def operands(dtype=BF16, size=4096):
    """In the first 64 elements, the two products are large and nearly equal."""
    q, cos, k, sin = torch.randn(4, size, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    q[:64] *= 8 if dtype is BF16 else 1e5
    k[:64] = q[:64] * cos[:64] / sin[:64]
    return tuple(each.to(dtype) for each in (q, cos, k, sin))


def rounded(q, cos, k, sin):
    return q * cos - k * sin


def fused(q, cos, k, sin):
    return (q.double() * cos - k * sin).to(q.dtype)


def fused_the_other_way(q, cos, k, sin):
    return (q * cos - k.double() * sin).to(q.dtype)


RIGHT = [rounded, fused, fused_the_other_way]


def case_of(ways, args, **policy):
    kernel = vt.tunable(space={"way": range(len(ways))}, name="k")(
        lambda *args, config: ways[config["way"]](*args)
    )
    configs = [{"way": way} for way in range(len(ways))]
    return Case(kernel.declaration, {"args": args}, policy=CheckPolicy(configs, **policy)), configs


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_configs_that_round_a_cancellation_differently_all_agree(dtype):
    args = operands(dtype)
    first, second = rounded(*args).double(), fused(*args).double()
    plain = 2 * max(torch.finfo(dtype).eps, 2**-14) * (first.abs() + first.square().mean().sqrt())
    assert ((first - second).abs() > plain).any()
    case, configs = case_of(RIGHT, args)
    assert case.vote(configs)[1] == [0, 1, 2]
    for config in configs:
        case.check(config, POISONS[1])


def test_a_config_may_round_a_cancellation_differently_in_each_run():
    ways = itertools.cycle(RIGHT)
    case, [config] = case_of([lambda *args: next(ways)(*args)], operands())
    assert case.check_against_itself(config)


@pytest.mark.parametrize(("asks_all", "runs"), [(True, 7), (False, 5)])
def test_a_later_vote_ends_once_it_is_decided(asks_all, runs):
    ran = []
    ways = [lambda x, factor=factor: ran.append(factor) or x * factor for factor in (0, 2, 2, 2, 2, 2, 2)]
    case, _ = case_of(ways, (x := torch.arange(8),), asks_all_voters=asks_all)
    assert torch.equal(case.expected.output.result, 2 * x)
    assert len(ran) == runs


def test_a_vote_that_chooses_the_voters_asks_every_config():
    case, configs = case_of([lambda x: 2 * x] * 5, (torch.arange(8),), asks_all_voters=False)
    assert case.vote(configs)[1] == [0, 1, 2, 3, 4]


def test_an_output_that_has_passed_excuses_no_other():
    args, spoilt = operands(), iter([False, False, True])

    def sometimes_wrong(*args):
        out = fused(*args)
        out.view(-1)[-1] += 1000 * next(spoilt)
        return out

    case, configs = case_of([rounded, rounded, sometimes_wrong], args)
    case.expected = case.vote(configs[:2])[0]
    for poison in POISONS:
        case.check(configs[2], poison)
    with pytest.raises(Mismatch, match="differs in 1 of"):
        case.check(configs[2], POISONS[0])


def test_gradients_may_cancel_too():
    class Rotate(torch.autograd.Function):
        @staticmethod
        def forward(context, x, way, *args):
            context.slope = way(*args)
            return x.clone()

        @staticmethod
        def backward(context, seed):
            return context.slope, *[None] * 5

    ways = [lambda x, *args, way=way: Rotate.apply(x, way, *args) for way in RIGHT]
    backward = Backward(["args[0]"], ["result"], is_voted=True)
    case, configs = case_of(ways, (torch.randn(4096).to(BF16), *operands()), backward=backward)
    assert case.gradient_check.seeds
    assert case.vote_on_gradients(configs)[1] == [0, 1, 2]


def one_element_off(*args):
    out = rounded(*args)
    out[-1] += 0.25
    return out


def small_values_zeroed(*args):
    out = rounded(*args)
    return out.where(out.abs() > 0.1, 0)


def cancellations_off(*args):
    out = rounded(*args)
    out[:64] += 1
    return out


@pytest.mark.parametrize("wrong", [one_element_off, small_values_zeroed, cancellations_off])
def test_a_wrong_config_is_outvoted_even_if_it_votes_first(wrong):
    case, configs = case_of([wrong, *RIGHT], operands())
    assert case.vote(configs)[1] == [1, 2, 3]


def test_accumulating_in_16_bits_is_outvoted():
    def in_16_bits(x):
        return sum(x.unbind(-1), torch.zeros(len(x), dtype=BF16))

    x = torch.randn(64, 512, generator=torch.Generator().manual_seed(0)).to(BF16)
    case, configs = case_of([lambda x: x.sum(-1), lambda x: x.flip(-1).sum(-1), in_16_bits], (x,))
    assert case.vote(configs)[1] == [0, 1]


def test_a_steep_float32_input_does_not_widen_the_tolerance_of_a_16_bit_one():
    def decay(x, start, end):
        return (x * (end - start).exp()).to(BF16)

    args = operands()[1], torch.full((4096,), 50.0), torch.full((4096,), 50.0)
    case, configs = case_of([decay, decay, lambda *args: 1.08 * decay(*args)], args)
    assert case.vote(configs)[1] == [0, 1]


def test_a_racy_voter_earns_no_tolerance_by_its_race():
    runs = itertools.count()

    def racy(*args):
        out = rounded(*args)
        out[-1] += 100 * (next(runs) % 3 == 2)
        return out

    case, configs = case_of([racy, one_element_off, rounded], operands())
    assert case.vote(configs)[1] == [0, 2]


def test_garbage_does_not_excuse_itself():
    def reads_garbage(x):
        return x + 1e-3 * torch.empty(len(x), dtype=torch.uint8)

    case, [config] = case_of([reads_garbage], (torch.randn(64),))
    with pytest.raises(Mismatch, match="differs in 64 of 64"):
        case.check_against_itself(config)


def test_voters_that_agree_are_not_run_again_and_keep_no_case_alive():
    runs = []
    case, configs = case_of([lambda x: runs.append(1) or 2 * x] * 3, (torch.randn(64),))
    case.check(configs[0], POISONS[0])
    assert len(runs) == 4
    gc.disable()
    try:
        alive = weakref.ref(case)
        del case
        assert alive() is None
    finally:
        gc.enable()


def test_a_cancellation_does_not_turn_an_output_into_workspace():
    def kernel(args, out, other, *, config):
        end = len(out) // 2 if config["way"] == 2 else len(out)  # The last one stops early.
        out[:end] = RIGHT[config["way"]](*args)[:end]
        other.copy_(args[0])

    declaration = vt.tunable(space={"way": range(3)})(kernel).declaration
    out, other = torch.randn(2, 4096).to(BF16)
    case = Case(declaration, {"args": operands(), "out": out.clone(), "other": other.clone()})
    assert find_roles(case, [{"way": way} for way in range(3)], (), poison=True).written["out"] == "output"
