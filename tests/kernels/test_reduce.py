import math

import pytest
import torch

import veritune as vt
from veritune.kernels import reduce
from veritune.kernels.reduce_impl import tiles

pytestmark = [
    pytest.mark.triton,
    pytest.mark.filterwarnings("ignore::veritune.MissWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:triton.runtime.interpreter"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
OPS = ["sum", "mean", "amax", "amin", "prod", "argmax", "logsumexp"]
STRATEGIES = ["block", "atomic", "two_pass", "last_block"]
each_op, each_strategy = pytest.mark.parametrize("op", OPS), pytest.mark.parametrize("strategy", STRATEGIES)


def config(strategy, **changes):
    blocks = {"strategy": strategy, "BLOCK_OUT": 64, "BLOCK_N": 32, "num_warps": 4, "num_stages": 1}
    return blocks | ({} if strategy == "block" else {"SPLIT": 2}) | changes


def make(sizes, device, dtype=torch.float32):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def assert_same(got, expected, dtype):
    expected = expected.to(dtype) if expected.is_floating_point() else expected
    torch.testing.assert_close(
        got, expected, rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-4, equal_nan=True
    )


def assert_right(x, dim, op="sum", config=None, **options):
    expected = getattr(torch, op)(x.double(), dim, **options)
    assert_same(reduce(x, dim, op, config=config, **options), expected, x.dtype)


@each_op
@each_strategy
def test_every_op_treats_nan_infinities_and_ties_as_torch_does(device, strategy, op):
    x, inf = make((16, 40), device), math.inf
    x[1], x[2], x[3], x[4] = -inf, inf, math.nan, 0.0
    x[4, :35] = -0.0
    x[5], x[6] = -x[5].abs(), x[6].abs()
    for row, (first, second) in enumerate(
        [(inf, 1), (inf, inf), (inf, -inf), (-inf, 1), (inf, math.nan), (-math.nan, math.nan), (900, 900)], 7
    ):
        x[row, 5], x[row, 33] = first, second  # In different parts, the later one in an earlier lane.
    x[14] -= 200 * (op == "logsumexp")
    assert_right(x, 1, op, config(strategy, BLOCK_OUT=16))


@each_strategy
@pytest.mark.parametrize(("sizes", "dim"), [((32, 64), 1), ((2, 2, 3, 20), 2), ((3, 41, 5), -2)])
def test_awkward_sizes_match_torch(device, strategy, sizes, dim):
    assert_right(make(sizes, device), dim, "sum", config(strategy))


@pytest.mark.parametrize(
    ("view", "dim", "op", "strategy"),
    [
        pytest.param(lambda x: x[:2, :3, :20].permute(2, 0, 1), 2, "sum", "block", id="permuted"),
        pytest.param(
            lambda x: x[:, :5].permute(2, 1, 0), 0, "argmax", "last_block", id="results out of order"
        ),
        pytest.param(lambda x: x[1:, 1:9, 3:-2], 2, "argmax", "two_pass", id="rows off the boundary"),
        pytest.param(lambda x: x[1:, 1:, 3:-2], 1, "sum", "last_block", id="columns off the boundary"),
        pytest.param(lambda x: x.flatten()[1:70], 0, "mean", "block", id="offset"),
        pytest.param(lambda x: x[:, ::2, ::3], 1, "amin", "atomic", id="stepped"),
        pytest.param(lambda x: x[:, :1].expand(-1, 9, -1), (0, 1), "sum", "block", id="broadcast"),
        pytest.param(lambda x: torch.complex(x, x).conj().imag[0], 1, "amax", "block", id="negated"),
        pytest.param(lambda x: x[:, :4], [2, 0], "logsumexp", "two_pass", id="axes apart"),
        pytest.param(lambda x: x[:, :4, :8].mT, None, "argmax", "atomic", id="index in another order"),
    ],
)
def test_views_are_read_through_their_strides(device, view, dim, op, strategy):
    x = view(make((3, 12, 40), device, torch.float32 if op == "amax" else torch.float16).round())
    assert_right(x, dim, op, config(strategy))


@pytest.mark.parametrize(
    ("sizes", "op", "strategy"),
    [((131, 7), "argmax", "two_pass"), ((2, 133, 3), "sum", "two_pass"), ((35, 20), "prod", "atomic")],
)
def test_narrow_and_odd_rows_are_read_several_at_a_time(device, sizes, op, strategy):
    x = make(sizes, device, torch.float16)
    x[..., -1, 1] = 5  # In the last row, which the others do not fill.
    assert_right(x, -2, op, config(strategy))


def test_argmax_and_prod_take_several_axes(device):
    x = make((3, 4, 5), device)
    rows = x.transpose(0, 1).flatten(1)
    assert_same(reduce(x, (2, 0), "argmax"), rows.argmax(1), x.dtype)
    assert_same(reduce(x, (2, 0), "prod", keepdim=True), rows.prod(1).view(1, 4, 1), x.dtype)


@pytest.mark.parametrize("dim", [None, (), [-1, 0], 1])
def test_keepdim_leaves_reduced_axes_at_size_1(device, dim):
    assert_right(make((4, 8), device), dim, keepdim=True)


@pytest.mark.parametrize(("op", "dim"), [("sum", 0), ("argmax", -1), ("sum", None)])
def test_a_scalar_has_one_axis_to_reduce(device, op, dim):
    assert_right(make((), device), dim, op, keepdim=True)


@each_strategy
def test_sums_accumulate_in_float32(device, strategy):
    x = torch.ones(96, dtype=torch.bfloat16, device=device)
    x[:8], x[-8:] = 4096, -4096  # A 16-bit total that holds these drops every 1.
    got = reduce(x, 0, config=config(strategy, BLOCK_OUT=1, num_stages=3))
    assert (got.item(), got.dtype) == (80, torch.bfloat16)


@each_op
@pytest.mark.parametrize(("sizes", "dim"), [((0, 5), 0), ((0, 5), 1), ((2, 3, 0), 1), ((0, 0), -1)])
def test_empty_tensors_give_or_raise_what_torch_does(device, op, sizes, dim):
    x = make(sizes, device)
    try:
        getattr(torch, op)(x, dim)
    except (IndexError, RuntimeError) as error:
        with pytest.raises(type(error), match=f"cannot take the {op} of no elements") as raised:
            reduce(x, dim, op)
        assert isinstance(raised.value, vt.InputError)
    else:
        assert_right(x, dim, op)


@pytest.mark.parametrize(("sizes", "dim"), [((7, 33), 1), ((1100, 20), 0), ((40001,), 0)])
def test_default_matches_torch(device, sizes, dim):
    assert_right(make(sizes, device), dim)


@pytest.mark.parametrize("strategy", ["atomic", "two_pass"])
def test_64_bit_arithmetic_gives_the_same_results(device, strategy, monkeypatch):
    monkeypatch.setattr(tiles, "INT32_MAX", 0)
    assert_right(make((2, 67, 5), device), 1, "argmax", config(strategy, BLOCK_N=8))


def test_a_stride_at_the_edge_of_32_bits(device):
    x = torch.empty(2**31 + 8, dtype=torch.float16, device=device).as_strided((3, 8), (2**30, 1))
    assert_right(x.copy_(make((3, 8), device)), 1)  # Only these pages are ever touched.


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: vt.Call(x, 2), "dim must be from -2 to 1"),
        (lambda x: vt.Call(x, (0, -2)), "names axis 0 twice"),
        (lambda x: vt.Call(x, (0, 1.0)), "dim must be an int"),
        (lambda x: vt.Call(x, 0, "max"), "no op 'max'. Use sum, mean, amax"),
        (lambda x: vt.Call(x, 0, True), "no op True"),
        (lambda x: vt.Call(x, 0, keepdim="no"), "keepdim must be True or False"),
        (lambda x: vt.Call(x.long(), 0), "not torch.int64"),
        (lambda x: vt.Call(x.double(), 0), "not torch.float64"),
        (lambda x: vt.Call(x.to_sparse(), 0), "dense tensor"),
        (lambda x: vt.Call(x.tolist(), 0), "x must be a tensor"),
        (lambda x: vt.Call(x.requires_grad_(), 0), "no gradients"),
    ],
)
@pytest.mark.parametrize("given", [None, config("block")])
def test_unsupported_input_is_refused_by_cause(device, spoil, message, given):
    call = spoil(make((3, 4), device))
    with pytest.raises(vt.InputError, match=message):
        reduce(*call.args, **call.kwargs, config=given)


def test_cpu_tensors_are_refused_outside_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(vt.InputError, match="runs on a GPU, but x is on cpu"):
        reduce(torch.ones(3), 0)


def test_parameters_are_taken_where_no_gradient_is_lost(device):
    x = make((16, 40), device).requires_grad_()
    assert_right(x, 1, "argmax", config("block", BLOCK_OUT=16))
    with torch.no_grad():
        assert_right(x, 1, "sum", config("block", BLOCK_OUT=16))
