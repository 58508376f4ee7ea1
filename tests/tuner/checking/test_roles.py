"""Finding out how each argument of a call is to be checked. The kernels are plain PyTorch."""

import pytest
import torch

import veritune as vt
from veritune.tuner.checking.case import Case
from veritune.tuner.checking.roles import find_roles

X = torch.arange(1.0, 65.0).sqrt()


def garbage(size=64):
    return torch.rand(size) * 1e30


def roles(body, out, extra=None, x=X, blocks=(8, 16, 32), updated=()):
    def kernel(x, out, extra, *, config):
        body(x, x if out is None else out, extra, config["BLOCK"])

    declaration = vt.tunable(space={"BLOCK": blocks})(kernel).declaration
    case = Case(declaration, {"x": x, "out": out, "extra": extra})
    return find_roles(case, [{"BLOCK": b} for b in blocks], updated, poison=True).written


@pytest.mark.parametrize("held", [garbage(), torch.zeros(64), torch.full((64,), torch.nan), 2 * X])
def test_what_is_overwritten_is_an_output_even_if_it_held_the_answer(held):
    assert roles(lambda x, out, *_: out.copy_(2 * x), held) == {"out": "output"}


def test_integers_that_held_the_answer_are_an_output_too():
    assert roles(lambda x, out, *_: out.copy_(x.argmax()), X.argmax().view(1)) == {"out": "output"}
    whole = torch.arange(64)
    assert roles(lambda x, out, *_: out.copy_(x + 1), whole + 1, x=whole) == {"out": "output"}


def test_what_is_read_as_well_is_updated():
    assert roles(lambda x, out, *_: out.add_(x), torch.zeros(64)) == {"out": "updated"}
    assert roles(lambda x, out, *_: out.add_(1), torch.zeros(3, dtype=torch.int32)) == {"out": "updated"}
    assert roles(lambda x, out, *_: out.clamp_(max=5), torch.full((3,), 9)) == {"out": "updated"}
    assert roles(lambda x, *_: x.mul_(2), None) == {"x": "updated"}
    assert roles(lambda x, out, *_: out.copy_(2 * x), X) == {"x": "updated", "out": "updated"}


def test_an_argument_that_feeds_another_before_it_is_overwritten_is_updated():
    def swap(x, out, extra, _):
        extra.copy_(out)
        out.copy_(x)

    assert roles(swap, -X, garbage()) == {"out": "updated", "extra": "output"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_saved_first", [True, False])
def test_a_state_that_is_saved_over_an_equal_one_is_updated(dtype, is_saved_first):
    def step(x, out, extra, _):
        saved, state = (out, extra) if is_saved_first else (extra, out)
        saved.copy_(state)
        state.copy_(x)

    found = roles(step, torch.zeros(64, dtype=dtype), torch.zeros(64, dtype=dtype))
    assert [found["out"], found["extra"]] == ["output", "updated"][:: 1 if is_saved_first else -1]


def test_a_part_is_a_patch_unless_the_rest_was_filled():
    def half(x, out, *_):
        out[:32] = x[:32]

    assert roles(half, garbage()) == {"out": "patch"}
    assert roles(half, torch.zeros(64)) == {"out": "updated"}


def test_a_config_may_skip_zeros_that_the_caller_put_there():
    def causal(x, out, _, block):
        out[: 32 + block] = torch.where(torch.arange(64) < 32, x, 0)[: 32 + block]

    assert roles(causal, torch.zeros(64)) == {"out": "updated"}


@pytest.mark.parametrize(("held", "updated"), [(garbage(8), ()), (torch.zeros(8), ("out",))])
def test_one_sum_for_each_block_is_partial_sums(held, updated):
    def sums(x, out, _, block):
        out[: 64 // block] = x.view(-1, block).sum(1)

    assert roles(sums, held, updated=updated) == {"out": "sums"}


def test_what_each_config_lays_out_its_own_way_is_workspace_unless_nothing_else_is_written():
    def maxima(x, out, extra, block):
        extra[: 64 // block] = x.view(-1, block).amax(1)
        if out is not x:
            out.copy_(extra[: 64 // block].max())

    assert roles(maxima, garbage(1), garbage(8)) == {"out": "output", "extra": "workspace"}
    assert roles(maxima, None, garbage(8)) == {"extra": "output"}


def test_a_buffer_that_few_configs_use_is_workspace_but_an_input_that_one_changes_is_not():
    def split(x, out, extra, block):
        out.copy_(extra.copy_(x) if block == 8 else x)

    def spoiler(x, out, _, block):
        out.copy_(x)
        x.mul_(block != 8)

    assert roles(split, garbage(), garbage()) == {"out": "output", "extra": "workspace"}
    assert roles(spoiler, garbage()) == {"x": "updated", "out": "output"}


@pytest.mark.parametrize("blocks", [(8, 64), (8, 16, 64), (8, 64, 128)])
def test_a_second_output_that_some_configs_leave_short_is_no_workspace(blocks):
    def short(x, out, extra, block):
        out.copy_(x)
        extra[:block] = x[:block]

    assert roles(short, garbage(), garbage(), blocks=blocks) == {"out": "output", "extra": "output"}
