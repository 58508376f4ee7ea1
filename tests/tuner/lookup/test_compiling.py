"""Under torch.compile a call runs the config that it would run without."""

import dataclasses

import pytest
import torch
from facts import revocation
from serving import DECLARED, ran, scaling, winner
from torch._dynamo.testing import CompileCounter

import veritune as vt
from veritune import kernels

pytestmark = pytest.mark.filterwarnings("ignore::veritune.MissWarning")


@pytest.fixture(autouse=True)
def no_graphs_from_other_tests():
    yield
    torch.compiler.reset()


def ones(rows):
    return torch.ones(rows, 4)


def compiled(function, backend="eager", **options):
    return torch.compile(lambda *args: function(*args), fullgraph=True, backend=backend, **options)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, True])
def test_each_shape_gets_its_own_winner_and_buckets_with_one_winner_share_a_graph(db, dynamic):
    kernel, graphs = scaling(), CompileCounter()
    db.add(winner(kernel, block, ones(rows)) for block, rows in [(2, 16), (3, 32), (2, 128)])
    function = compiled(kernel, graphs, dynamic=dynamic)
    sizes = [9, 16, 17, 32, 33, 64, 65, 128, 129, 8, 5, 12, 500]
    assert [ran(function, ones(rows)) for rows in sizes] == [2, 2, 3, 3, 1, 1, 2, 2, 1, 1, 1, 2, 1]
    assert graphs.frame_count == (3 if dynamic else 4)
    assert ran(function, torch.ones(4, 16).T) == 1


def test_a_winner_of_many_buckets_is_told_from_the_rest(db):
    kernel = scaling(buckets={})
    db.add(winner(kernel, 2, ones(low), bucket={"rows": [low, low + 2]}) for low in range(10, 400, 10))
    function = compiled(kernel, dynamic=True)
    assert [ran(function, ones(rows)) for rows in (21, 22, 23, 29, 30, 20)] == [2, 2, 1, 1, 2, 2]


@pytest.mark.slow
def test_where_defaults_revocations_and_the_nearest_bucket_are_followed_too(db):
    kernel = scaling(
        where=lambda config, shape: config["BLOCK"] != 2 or shape["rows"] % 2 == 0,
        default=lambda shape: {"BLOCK": 3 if shape["rows"] > 40 else 4},
    )
    near = scaling(name="near", fallback="nearest")
    entry = winner(kernel, 2, ones(16))
    wrong = revocation(3, scope=entry.scope).model_copy(update={"shape": {"rows": 51, "cols": 4}})
    db.add([entry, wrong, winner(near, 2, ones(8)), winner(near, 3, ones(128))])
    sizes = [10, 11, 12, 50, 51, 52, 20]
    for each, expected in [(kernel, [2, 4, 2, 3, 1, 3, 4]), (near, [2, 2, 2, 3, 3, 3, 2])]:
        function = compiled(each, dynamic=True)
        assert [ran(function, ones(n)) for n in sizes] == [ran(each, ones(n)) for n in sizes] == expected
        torch.compiler.reset()


def test_a_refresh_compiles_again_only_if_the_winners_have_changed(db):
    kernel, graphs = scaling(), CompileCounter()
    function = compiled(kernel, graphs)
    assert ran(function, ones(16)) == 1
    vt.refresh()
    assert (ran(function, ones(16)), graphs.frame_count) == (1, 1)
    db.add([winner(kernel, 3, ones(16))])
    vt.refresh()
    assert (ran(function, ones(16)), graphs.frame_count) == (3, 2)


@pytest.mark.slow
def test_a_config_may_decline_and_gradients_flow(db):
    @dataclasses.dataclass
    class Options:
        bias: torch.Tensor

    @vt.tunable(**DECLARED)
    def picky(x, options, most=9, *, config):
        if config["BLOCK"] > most:
            raise vt.NotApplicable("too large")
        return x * config["BLOCK"] + options.bias

    x, options = ones(16).requires_grad_(), Options(torch.zeros(4))
    db.add([winner(picky, 3, x, options)])
    both = compiled(lambda x: picky(x, options) + 10 * picky(x + 0, Options(x[0] * 0), most=2), "aot_eager")
    both(x).sum().backward()
    assert x.grad.unique().tolist() == [13]


def test_two_kernels_of_one_function_do_not_share_a_graph(db):
    one, other = scaling(), scaling(name="other")
    db.add([winner(other, 3, ones(16))])
    function = torch.compile(lambda kernel, x: kernel(x), fullgraph=True, backend="eager")
    assert [function(kernel, ones(16))[0, 0] for kernel in (one, other)] == [1, 3]
    assert ran(torch.compile(other, fullgraph=True, backend="eager"), ones(16)) == 3
    assert ran(compiled(lambda x: one(x, config={"BLOCK": 4})), ones(16)) == 4


@pytest.mark.slow
def test_a_kernel_that_cannot_be_traced_still_runs_where_graphs_may_break(db):
    @vt.tunable(**DECLARED)
    def breaking(x, *, config):
        torch._dynamo.graph_break()
        return x * config["BLOCK"]

    db.add([winner(breaking, 3, ones(16))])
    function = torch.compile(lambda x: breaking(x + 0) + 0, backend="eager")
    assert [ran(function, ones(rows)) for rows in (16, 40, 12, 16)] == [3, 1, 3, 3]


def test_a_kernel_may_be_a_method_or_an_attribute():
    class Layer(torch.nn.Module):
        @vt.tunable(space={"BLOCK": [3]})
        def scaled(self, x, *, config):
            return x * config["BLOCK"]

    layer = Layer()
    layer.kernel = scaling(default={"BLOCK": 2})
    assert ran(compiled(lambda x: layer.kernel(layer.scaled(x))), ones(4)) == 6


def test_export_gets_the_winner(db):
    kernel = scaling()
    db.add([winner(kernel, 3, ones(16))])

    class Model(torch.nn.Module):
        def forward(self, x):
            return kernel(x)

    assert ran(torch.export.export(Model(), (ones(16),)).module(), ones(16)) == 3


@pytest.mark.triton
def test_built_in_kernels_are_one_op_for_every_size(device):
    def model(x):
        best = kernels.topk(kernels.matmul(x, x.T), 2)
        scores, _ = kernels.qk_topk(x[None, :, None], x[None, :, None], 2)
        image = kernels.conv2d(x[None, None], x[None, None, :2, :2], padding=1)
        return kernels.reduce(best.values, dim=1), best.indices, scores, image

    function = compiled(model, "aot_eager", dynamic=True)
    for rows in (5, 7):
        x = torch.randn(rows, 16, device=device, dtype=torch.float16)
        # On a GPU, torch's own choice of a convolution for the reference may guard on sizes.
        with torch.compiler.set_stance("default" if rows == 5 or device == "cuda" else "fail_on_recompile"):
            torch.testing.assert_close(function(x), model(x))
