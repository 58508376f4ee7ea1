"""A right config must not be rejected, whatever its arguments are."""

import dataclasses
import time

import pytest
import torch
from toys import contest, row_sum, tune

import veritune as vt


def passes(kernel, workload):
    result = tune(kernel, workload)
    assert [trial.reason for trial in result.trials if trial.status != "ok"] == []
    assert result.entry.runs >= 64
    return result


def test_bits_that_change_from_run_to_run_pass():
    passes(contest(lambda x: x[:, torch.randperm(x.shape[1])].sum(-1)), {"rows": 4, "cols": 500})


@pytest.mark.parametrize(
    "reference", [lambda x: x.mul_(2).add_(1), lambda x: x * 2 + 1], ids=["in place", "pure"]
)
def test_a_kernel_in_place_starts_each_run_from_the_same_values_and_leaves_the_callers_alone(reference):
    @vt.tunable(space={"a": [0, 1]}, mutates=["x"], reference=reference)
    def in_place(x, *, config):
        assert x.max() < 1, "it was not restored"
        x.mul_(2).add_(1)

    x = torch.rand(99)
    before = x.clone()
    passes(in_place, (x,))
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    "reference", [lambda x, out, work: torch.neg(x, out=out), lambda x: -x], ids=["fills", "returns"]
)
@pytest.mark.parametrize("returns", [True, False])
def test_outputs_and_scratch_may_be_written(reference, returns):
    @vt.tunable(space={"a": [0, 1]}, outputs=["out"], scratch=["work"], reference=reference)
    def negate(x, out, work, *, config):
        out.copy_(work.copy_(x).neg_())
        return out if returns else None

    passes(negate, (torch.randn(9), torch.empty(9), torch.empty(9)))


@dataclasses.dataclass
class Batch:
    lengths: torch.Tensor
    scale: float


def test_arguments_of_every_kind_arrive_as_they_were_given():
    def compute(base, view, bits, mask, nothing, batch, extra):
        return (
            view[mask].sum() * batch.scale + batch.lengths[-1] + nothing.sum() + extra["more"][0],
            bits.sum(),
            ~mask,
        )

    @vt.tunable(space={"a": [0, 1]}, reference=compute)
    def anything(base, view, bits, mask, nothing, batch, extra, *, config):
        assert view.data_ptr() == base.data_ptr() + 4 and bits.data_ptr() == base.data_ptr()
        assert (view.stride(), view.storage_offset()) == ((2,), 1)
        return compute(base, view, bits, mask, nothing, batch, extra)

    base = torch.randn(16)
    extra = {"more": [torch.ones(1).expand(3)], "name": "x", "dtype": torch.half, "call": len}
    mask, batch = torch.arange(8) > 2, Batch(torch.arange(4), 0.5)
    passes(
        anything,
        vt.Call(base, base[1::2], base.view(torch.int32), mask, torch.empty(0, 3), batch, extra=extra),
    )


def test_an_output_that_is_also_the_input_is_not_poisoned():
    @vt.tunable(space={"a": [0, 1]}, outputs="out", reference=lambda x, out: out.copy_(x + 1))
    def increment(x, out, *, config):
        torch.add(x, 1, out=out)

    x = torch.randn(9)
    passes(increment, (x, x))


def test_fresh_values_keep_the_order_that_a_kernel_relies_on():
    @vt.tunable(space={"a": [0, 1]}, reference=lambda edges, x: (edges[None] < x[:, None]).sum(-1))
    def rank(edges, x, *, config):
        return torch.searchsorted(edges, x)

    passes(rank, (torch.randn(50).sort().values, torch.randn(9)))


def test_a_config_may_decline_some_shapes_of_its_bucket():
    def even_only(x):
        if x.shape[1] % 2:
            raise vt.NotApplicable("odd")
        return x.sum(-1)

    kernel = contest(even_only)
    assert all(shape["cols"] % 2 == 0 for shape in passes(kernel, {"rows": 16, "cols": 64}).entry.checked)
    with pytest.warns(vt.MissWarning, match="declined the stored config"):
        assert kernel(torch.ones(16, 63))[0] == 63


@pytest.mark.slow
def test_a_winner_that_is_no_faster_gives_way_to_the_default():
    @vt.tunable(space={"copy": range(6)}, default={"copy": 9}, reference=row_sum)
    def alike(x, *, config):
        time.sleep(0.005)
        return x.sum(-1)

    assert passes(alike, (torch.ones(2, 2),)).winner == {"copy": 9}


def test_sizes_and_flags_that_follow_from_other_sizes_keep_the_bucket():
    @vt.tunable(
        space={"a": [0, 1]},
        shape=lambda x, **_: {"n": len(x), "half": len(x) // 2},
        buckets="pow2",
        inputs=lambda n, dtype, device: (torch.randn(n), n % 2 == 0),
        reference=lambda x, **rest: x * rest["alpha"],
    )
    def derived(x, is_even, *, alpha=2.0, config):
        assert is_even == (len(x) % 2 == 0)
        return x * alpha

    entry = passes(derived, {"n": 100}).entry
    assert entry.bucket == {"n": (65, 128), "half": (33, 64)}
    assert {"n": 66, "half": 33} in entry.checked


@pytest.mark.slow
def test_the_timeout_is_for_one_run_and_not_for_all_that_a_timing_takes():
    @vt.tunable(space={"a": [0]}, reference=torch.neg)
    def slow(x, *, config):
        time.sleep(0.5)
        return -x

    assert tune(slow, (torch.ones(2),), timeout=0.95, seconds=12).winner == {"a": 0}


def test_outputs_may_be_resized():
    @vt.tunable(space={"a": [0]}, outputs="out", reference=lambda x, out: torch.mul(x, 2, out=out))
    def doubled(x, out, *, config):
        return torch.add(x, torch.empty(1).resize_(len(x)).copy_(x), out=out)

    passes(doubled, (torch.randn(5000), torch.empty(0)))


def test_a_reference_in_place_that_changes_no_value_is_still_in_place():
    def sort(x):
        values, order = x.sort()
        x.copy_(values)
        return order

    @vt.tunable(space={"a": [0]}, mutates="x", reference=sort)
    def sorting(x, *, config):
        return sort(x)

    passes(sorting, (torch.ones(1),))


def test_the_callers_autocast_holds_in_the_worker():
    with torch.autocast("cpu"):
        passes(
            contest(lambda x: x @ x.bfloat16(), lambda x: x.bfloat16() @ x, inputs=None), (torch.randn(4, 4),)
        )


class Settings(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@dataclasses.dataclass
class Lazy:
    bias: float
    table: object = dataclasses.field(init=False)


def test_arguments_may_be_a_dict_with_attributes_a_half_made_dataclass_and_a_generator():
    def reference(x, settings, lazy, generator):
        return x * settings.scale + lazy.bias + torch.rand(len(x), generator=generator)

    @vt.tunable(space={"a": [1, 2]}, reference=reference)
    def noisy(x, settings, lazy, generator, *, config):
        return reference(x, settings, lazy, generator)

    result = tune(noisy, (torch.randn(4), Settings(scale=torch.randn(4)), Lazy(1.0), torch.Generator()))
    assert result.winner and not result.rejected


def test_a_reference_may_update_an_argument_through_its_data():
    @vt.tunable(space={"a": [1]}, mutates="p", reference=lambda p, g: p.data.add_(g))
    def step(p, g, *, config):
        p.data += g

    assert tune(step, (torch.randn(4), torch.randn(4))).winner == {"a": 1}
