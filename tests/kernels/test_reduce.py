import itertools

import pytest
import torch

import veritune as vt
from veritune.kernels import reduce

pytestmark = [
    pytest.mark.triton,
    pytest.mark.filterwarnings("ignore::veritune.MissWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:triton.runtime.interpreter"),
]
each_strategy = pytest.mark.parametrize("strategy", ["block", "atomic", "two_pass"])


def config(strategy, **changes):
    blocks = {"strategy": strategy, "BLOCK_OUT": 32, "BLOCK_N": 8, "num_warps": 2, "num_stages": 1}
    return blocks | ({} if strategy == "block" else {"SPLIT": 4}) | changes


def make(sizes, device, dtype=torch.float32):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def assert_right(x, dim, config=None):
    expected = x.double().sum(dim).to(x.dtype)
    got = reduce(x, dim, config=config)
    torch.testing.assert_close(got, expected, rtol=torch.finfo(x.dtype).eps, atol=1e-3, equal_nan=True)


@each_strategy
@pytest.mark.parametrize(
    ("sizes", "dim"),
    [((32, 64), 1), ((45, 37), 0), ((2, 2, 3, 20), 2), ((3, 41, 5), -2), ((77,), -1), ((1, 1), 0), ((), 0)],
)
def test_awkward_sizes_match_torch(device, strategy, sizes, dim):
    assert_right(make(sizes, device), dim, config(strategy))


@each_strategy
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x[0].T, id="transposed"),
        pytest.param(lambda x: x[1:, 1:, 3:], id="offset"),
        pytest.param(lambda x: x[:, ::2, ::3], id="stepped"),
        pytest.param(lambda x: x[:, :1].expand(-1, 19, -1), id="broadcast"),
        pytest.param(lambda x: x.permute(1, 2, 0), id="permuted"),
        pytest.param(lambda x: x.view(3, 12, 4, 5).permute(0, 1, 3, 2), id="no single inner stride"),
        pytest.param(lambda x: torch.complex(x, x).conj().imag, id="negated"),
    ],
)
def test_views_are_read_through_their_strides(device, strategy, view):
    assert_right(view(make((3, 12, 20), device)), 1, config(strategy))


@each_strategy
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sums_accumulate_in_float32(device, strategy, dtype):
    x = torch.ones(96, dtype=dtype, device=device)
    x[:8], x[-8:] = 4096, -4096  # A 16-bit total that holds these drops every 1.
    assert reduce(x, 0, config=config(strategy, num_stages=3)).item() == 80


@each_strategy
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_infinities_and_nan_spread_as_in_torch(device, strategy):
    x = make((32, 64), device)
    x[0, 3], x[1, 60], x[2, 0], x[2, 63] = torch.inf, torch.nan, torch.inf, -torch.inf
    assert_right(x, 1, config(strategy))


@pytest.mark.parametrize(("sizes", "dim"), [((0, 5), 0), ((0, 5), 1), ((2, 3, 0), 1)])
def test_empty_tensors_sum_to_zeros(device, sizes, dim):
    assert_right(make(sizes, device), dim)


@pytest.mark.parametrize(("sizes", "dim"), [((7, 33), 1), ((1100, 20), 0), ((40001,), 0)])
def test_default_matches_torch(device, sizes, dim):
    assert_right(make(sizes, device), dim)


@each_strategy
def test_64_bit_arithmetic_gives_the_same_sums(device, strategy, monkeypatch):
    monkeypatch.setattr("veritune.kernels.reduction.strategies.INT32_MAX", 0)
    assert_right(make((3, 41, 5), device), 1, config(strategy))


@pytest.mark.gpu
@each_strategy
def test_bfloat16_on_many_blocks(device, strategy):
    assert_right(make((9, 5000, 24), device, torch.bfloat16), 1, config(strategy, BLOCK_N=64, num_stages=3))


@pytest.mark.gpu
def test_an_axis_past_32_bits(device):
    x = torch.zeros(2**31 + 8, dtype=torch.bfloat16, device=device)
    x[0], x[2**31 - 1], x[-1] = 1, 2, 4
    assert reduce(x, 0).item() == 7


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: (x, 2), "dim must be from -2 to 1"),
        (lambda x: (x, (0, 1)), "dim must be an int"),
        (lambda x: (x, 0, "mean"), "no op 'mean'"),
        (lambda x: (x.long(), 0), "not torch.int64"),
        (lambda x: (x.double(), 0), "not torch.float64"),
        (lambda x: (x.to_sparse(), 0), "dense tensor"),
        (lambda x: (x.tolist(), 0), "x must be a tensor"),
        (lambda x: (x.requires_grad_(), 0), "no gradients"),
    ],
)
@pytest.mark.parametrize("given", [None, config("block")])
def test_unsupported_input_is_refused_by_cause(device, spoil, message, given):
    with pytest.raises(vt.InputError, match=message):
        reduce(*spoil(make((3, 4), device)), config=given)


def test_cpu_tensors_are_refused_outside_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(vt.InputError, match="runs on a GPU, but x is on cpu"):
        reduce(torch.ones(3), 0)


def test_parameters_are_taken_where_no_gradient_is_wanted(device):
    with torch.no_grad():
        assert_right(make((32, 64), device).requires_grad_(), 1, config("block"))


def test_default_applies_to_every_shape():
    for outer, n, inner in itertools.product([0, 1, 3, 20, 100, 1000, 5000, 2**16, 2**23, 2**32], repeat=3):
        shape = {"outer": outer, "n": n, "inner": inner, "op": "sum"}
        assert reduce.declaration.default(shape) in reduce.declaration.space_for(shape, None), shape
