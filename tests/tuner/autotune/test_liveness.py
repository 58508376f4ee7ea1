"""Watching whether a tensor is read again before it is freed."""

import pytest
import torch

import veritune as vt
from veritune.tuner.autotune.liveness import InputWatch


def watch(tensor, **how):
    """Stands for a launch. Each has a history of its own."""
    if (found := InputWatch.of("k", object(), {"work": tensor})) is not None:
        found.start(**how)
    return found


@pytest.mark.parametrize("make", [lambda x: 3 * x, lambda x: (3 * x).view(2, -1)], ids=["tensor", "view"])
@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_tensor_that_is_only_described_and_then_freed_is_dead(make, needs_grad):
    work = make(torch.ones(4, requires_grad=needs_grad))
    seen = watch(work)
    made = [torch.empty_like(work), work.new_zeros(work.shape, dtype=work.dtype), torch.ones(1).to(work)]
    assert {type(each) for each in made} == {torch.Tensor}
    assert not seen.is_decided
    del work
    assert seen.is_dead


READS = [
    torch.sum,
    torch.Tensor.data_ptr,
    torch.Tensor.numpy,
    repr,
    lambda t: t.T,
    lambda t: torch.cat([t, t]),
]


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("through_its_base", [False, True])
def test_any_use_is_a_read_and_ends_the_watch(read, through_its_base):
    base = torch.ones(2, 2)
    work = base[:1]
    seen = watch(work)
    read(base if through_its_base else work)
    assert (type(work), type(base), vars(work)) == (torch.Tensor, torch.Tensor, {})
    del work, base
    assert seen.is_decided
    assert not seen.is_dead


def accumulated_into(work):
    leaf = torch.zeros(4, requires_grad=True)
    leaf.grad = work
    leaf.sum().backward()
    return leaf.grad - 1


def as_a_seed(work):
    leaf = torch.zeros(4, requires_grad=True)
    return torch.autograd.grad(1 * leaf, leaf, work)[0]


@pytest.mark.parametrize(
    "read",
    [
        lambda t: torch.as_tensor(t, dtype=torch.float64),
        lambda t: torch.empty(0).set_(t).clone(),
        torch.vmap(torch.abs),
        accumulated_into,
        as_a_seed,
    ],
)
def test_a_read_that_only_the_dispatcher_sees_counts_too(read):
    seen = watch(work := torch.arange(4.0))
    assert read(work).tolist() == [0, 1, 2, 3] and seen.is_decided and not seen.is_dead
    assert work.add_(1) is work and type(work) is torch.Tensor


def test_a_tensor_whose_memory_was_given_to_another_is_not_dead():
    seen, other = watch(work := torch.ones(4)), torch.zeros(4)
    other.data = work
    del work, other
    assert not seen.is_dead


@pytest.mark.parametrize(
    "hold", [torch.flatten, torch.detach, torch.Tensor.numpy, lambda t: t * torch.ones(1, requires_grad=True)]
)
def test_memory_that_something_else_can_reach_cannot_be_watched(hold):
    work = torch.ones(2, 2)
    held = hold(work)
    assert watch(work) is None, held


@pytest.mark.parametrize("fate", ["dropped", "returned", "saved", "dropped forward"])
def test_in_a_custom_function_a_tensor_must_die_before_that_returns(fate):
    seen = []

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            if fate in ("saved", "dropped forward"):
                seen.append(watch(work := 3 * x))
            if fate == "saved":
                context.save_for_backward(work)
            return x.clone()

        @staticmethod
        def backward(context, seed):
            work = 3 * seed
            if fate in ("dropped", "returned"):
                seen.append(watch(work))
            return work if fate == "returned" else seed

    x = torch.ones(4, requires_grad=True)
    Function.apply(2 * x).sum().backward()
    assert torch.equal(x.grad, torch.full((4,), 6.0 if fate == "returned" else 2.0))
    assert (seen[0].is_decided, seen[0].is_dead) == (True, fate.startswith("dropped"))


def test_a_tensor_is_watched_in_inference_mode():
    with torch.inference_mode():
        seen = watch(work := torch.ones(4))
        assert torch.as_tensor(work, dtype=torch.int32).tolist() == [1] * 4 == work.tolist()
    assert seen.is_decided and not seen.is_dead


def test_a_compiled_function_reads_too():
    seen = watch(work := torch.ones(4))
    assert torch.compile(lambda t: t + 1, backend="aot_eager")(work).tolist() == [2.0] * 4
    del work
    assert not seen.is_dead


@pytest.mark.parametrize("read", [torch.sum, as_a_seed])
def test_reading_what_was_overwritten_is_an_error(read):
    watch(work := torch.ones(4), is_overwritten=True)
    with pytest.raises(vt.VerituneError, match="k has overwritten work as workspace"):
        read(work)
