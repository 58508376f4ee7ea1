"""A real call keeps its bucket even where `inputs` makes tensors of another rank."""

import math

import pytest
import torch
from toys import tune

import veritune as vt


def axis_sum(function):
    return vt.tunable(
        space={"a": [0]},
        shape=lambda x, dim: {
            "outer": math.prod(x.shape[:dim]),
            "n": x.shape[dim],
            "inner": math.prod(x.shape[dim + 1 :]),
        },
        buckets="pow2",
        inputs=lambda outer, n, inner, dtype: (torch.randn(outer, n, inner, dtype=dtype), 1),
        reference=lambda x, dim: x.sum(dim),
        name="axis_sum",
    )(lambda x, dim, *, config: function(x, dim))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "dim", "bucket"),
    [
        pytest.param(torch.randn(7, 6).T, 0, {"n": [5, 8], "inner": [5, 8]}, id="fewer axes"),
        pytest.param(
            torch.randn(2, 2, 3, 7).permute(0, 3, 1, 2), 1, {"n": [5, 8], "inner": [5, 8]}, id="more"
        ),
    ],
)
def test_a_permuted_call_of_another_rank_gets_its_bucket(x, dim, bucket):
    result = tune(axis_sum(lambda x, dim: x.sum(dim)), (x, dim))
    assert {name: list(result.entry.bucket[name]) for name in bucket} == bucket


def test_the_bucket_is_checked_in_the_layout_of_the_call():
    def wrong_at_five_channels_last(x, dim):
        return x.sum(dim) + (x.shape[dim] == 5 and x.dim() == 4 and x.stride(dim) == 1)

    result = tune(axis_sum(wrong_at_five_channels_last), (torch.randn(2, 2, 3, 7).permute(0, 3, 1, 2), 1))
    assert list(result.entry.bucket["n"]) == [7, 7]
    assert "n=5" in " ".join(result.notes)


def test_an_axis_that_fits_only_because_the_call_is_square_does_not_end_the_job():
    @vt.tunable(
        space={"a": [0]},
        shape=lambda x, dim: {"rows": x.numel() // x.shape[dim], "cols": x.shape[dim]},
        buckets="pow2",
        inputs=lambda rows, cols, dtype: (torch.randn(rows, cols, dtype=dtype), -1),
        reference=lambda x, dim: x.sum(dim),
    )
    def total(x, dim, *, config):
        return x.sum(dim)

    assert list(tune(total, (torch.randn(4, 4), 0)).entry.bucket["rows"]) == [3, 4]
