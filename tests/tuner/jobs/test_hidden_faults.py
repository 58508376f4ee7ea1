"""Wrong configs that a plain comparison on the given call would pass. In each test it is the fastest."""

import functools
import math
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from toys import contest, row_sum, trial_of, tune

import veritune as vt


def drops_the_tail(x):
    return x[:, :8].sum(-1)


def takes_the_first_for_all(x):
    return x[:, 0] * x.shape[1]


@pytest.mark.parametrize(
    ("fast", "value"), [(drops_the_tail, 0.0), (drops_the_tail, math.nan), (takes_the_first_for_all, 1.0)]
)
def test_a_warm_up_batch_of_one_value_does_not_certify_a_wrong_config(fast, value):
    result = tune(contest(fast, inputs=None, buckets=None), (torch.full((4, 64), value),))
    assert result.winner == {"way": "slow"} and trial_of(result, "fast").status == "wrong"


def test_a_constant_that_the_reference_insists_on_is_left_as_it_is(caplog):
    def reference(x):
        assert x.min() == x.max()
        return row_sum(x)

    kernel = contest(takes_the_first_for_all, reference, inputs=None, buckets=None)
    assert tune(kernel, (torch.ones(4, 64),)).winner == {"way": "fast"}
    assert "inputs of one value throughout" in caplog.text


@pytest.mark.parametrize("make", [torch.randn, torch.zeros], ids=["beside real data", "in a warm-up batch"])
def test_a_mask_of_zeros_stays_a_mask(make):
    @vt.tunable(space={"a": [1, 2]}, reference=lambda x, mask: (x + mask).softmax(-1))
    def masked(x, mask, *, config):
        return x.masked_fill(mask < 0, -math.inf).softmax(-1)

    assert not tune(masked, (make(4, 8), torch.zeros(4, 8))).rejected


def test_a_mask_of_ones_is_not_scaled():
    @vt.tunable(space={"a": [1, 2]}, reference=lambda x, mask: x * mask)
    def masked(x, mask, *, config):
        return torch.where(mask != 0, x, 0)

    assert not tune(masked, (torch.randn(4, 8), torch.ones(8))).rejected


@functools.cache
def table(n):
    return torch.zeros(n)


@pytest.mark.slow
def test_a_config_is_not_right_by_a_table_that_another_has_filled():
    def fills(x):
        return x * table(x.shape[1]).copy_(torch.arange(x.shape[1]))

    def forgets(x):
        return x * table(x.shape[1])

    kernel = contest(forgets, lambda x: x * torch.arange(x.shape[1]), fills, buckets=None)
    result = tune(kernel)
    assert result.winner == {"way": "slow"} and trial_of(result, "fast").status == "wrong"
    with pytest.raises(AssertionError, match="way=fast: output 0 differs"):
        vt.check(kernel, [result.shape], device="cpu")


def up_to_60(x):
    if x.shape[1] > 60:
        raise vt.NotApplicable("it is too wide")
    return row_sum(x)


def test_a_shape_that_only_the_reference_declines_is_not_covered():
    result = tune(contest(row_sum, up_to_60, row_sum), {"rows": 16, "cols": 40})
    assert result.entry.bucket["cols"] == (33, 40) and "the reference declines it" in result.notes[0]


@pytest.mark.parametrize("way", [up_to_60, lambda x: x.sum(-1) + x.new_zeros(60 - x.shape[1]).sum()])
def test_a_shape_that_the_config_refuses_too_does_not_cut_the_bucket(way):
    result = tune(contest(way, up_to_60, way), {"rows": 16, "cols": 40})
    assert result.entry.bucket["cols"] == (33, 64) and not result.rejected


def test_an_object_may_grow_a_table_of_its_own():
    def scaled(x, ramp):
        ramp.steps = ramp.steps if len(ramp.steps) >= len(x) else torch.arange(len(x))
        return x * ramp.steps

    @vt.tunable(space={"a": [1]}, reference=scaled)
    def kernel(x, ramp, *, config):
        return scaled(x, ramp)

    assert tune(kernel, (torch.randn(8), SimpleNamespace(steps=torch.arange(2)))).winner == {"a": 1}


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("x", lambda x, held, array: x.t_()),
        ("x", lambda x, held, array: setattr(x, "data", torch.zeros_like(x))),
        ("held['w']", lambda x, held, array: held.update(w=held["w"] * 0)),
        ("array", lambda x, held, array: array.fill(0)),
    ],
    ids=["transposed", "given other memory", "replaced in its dict", "a NumPy array"],
)
def test_an_input_may_not_change_in_other_ways_than_its_bytes(name, spoil):
    @vt.tunable(space={"way": ["fast", "slow"]}, reference=lambda x, held, array: x * float(array[0]))
    def kernel(x, held, array, *, config):
        result = x * float(array[0])
        spoil(x, held, array) if config["way"] == "fast" else time.sleep(0.002)
        return result

    result = tune(kernel, (torch.randn(2, 3), {"w": torch.ones(1)}, np.ones(1)))
    assert (
        result.winner == {"way": "slow"} and f'changes argument "{name}"' in trial_of(result, "fast").reason
    )
