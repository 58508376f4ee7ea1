"""A call that needs gradients gets the entry that has them checked, or else one warning."""

import warnings

import pytest
import torch
from serving import DECLARED, ran, scaling, winner

import veritune as vt

X = torch.ones(16, 4)


def trained(entry, *labels):
    return vt.Entry.model_validate(entry.model_dump() | {"backward": list(labels)})


def warnings_of(function, *args):
    with warnings.catch_warnings(record=True, action="always") as caught:
        function(*args)
    return [each for each in caught if each.category is vt.GradientWarning]


def test_the_first_call_that_needs_gradients_warns_whatever_came_before(db):
    kernel, x = scaling(), X.clone().requires_grad_()
    db.add([winner(kernel, 2, X)])
    with torch.no_grad():
        assert not warnings_of(kernel, x)
    assert not warnings_of(kernel, X) and not warnings_of(kernel.lookup, x)
    [warning] = warnings_of(kernel, x)
    assert 'the gradient of "x"' in str(warning.message) and warning.filename == __file__
    assert not warnings_of(kernel, x) and not warnings_of(kernel, x[:15])


@pytest.mark.parametrize(
    ("run", "count"),
    [(lambda x: x.argmax(), 0), (lambda x: (x, x.detach() * 2), 0), (lambda x: x.mul_(2) is None, 1)],
    ids=["no gradient", "the argument's own", "in place"],
)
def test_only_a_gradient_that_the_kernel_makes_warns(db, run, count):
    kernel = vt.tunable(**DECLARED, name="k")(lambda x, config: run(x))
    db.add([winner(kernel, 2, X)])
    assert len(warnings_of(kernel, X.clone().requires_grad_() * 2)) == count


def test_each_call_gets_the_entry_for_its_gradients(db):
    kernel = vt.tunable(**DECLARED, name="k")(lambda x, w, config: x * w * config["BLOCK"])
    x = X.clone().requires_grad_()
    db.add([winner(kernel, 2, X, X, bucket={"rows": [16, 16]}), trained(winner(kernel, 3, X, X), "x")])
    assert [ran(lambda each: kernel(each, X), each) for each in (X, x, X, x)] == [2, 3, 2, 3]
    assert "backward" in kernel.lookup(x, X).reason and not warnings_of(kernel, x[:15], X[:15])
    [warning] = warnings_of(kernel, x, x)
    assert 'of "w"' in str(warning.message)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, seed):
        return 2 * seed


@pytest.mark.slow
def test_a_compiled_call_warns_too(db):
    @vt.tunable(**DECLARED)
    def kernel(x, *, config):
        return Double.apply(x)

    db.add([winner(kernel, 2, X)])
    function = torch.compile(lambda x: kernel(x), fullgraph=True, backend="eager")
    try:
        assert [len(warnings_of(function, x)) for x in (X, X.clone().requires_grad_())] == [0, 1]
    finally:
        torch.compiler.reset()
