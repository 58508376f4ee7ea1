import itertools
import math
from pathlib import Path

import pytest
import torch

import veritune as vt
from veritune.kernels import topk
from veritune.kernels.topk_impl import sampling
from veritune.kernels.topk_impl.rows import Rows

pytestmark = [
    pytest.mark.triton,
    pytest.mark.filterwarnings("ignore::veritune.MissWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:triton.runtime.interpreter"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
CONFIGS = {
    "groups": {"algorithm": "groups", "GROUPS": 32, "MEMBERS": 4, "BLOCK_ROWS": 4, "num_warps": 1},
    "sample": {"algorithm": "sample", "SAMPLES": 256, "BLOCK": 512, "RUN": 128, "num_warps": 1},
    "sort": {"algorithm": "sort", "RUN": 128, "num_warps": 1},
}
each_algorithm = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


def randn(*sizes, device, dtype=torch.float32):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def assert_right(x, k, dim=-1, largest=True, config=None):
    got, expected = topk(x, k, dim, largest, config=config), torch.topk(x, k, dim, largest)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(got.values, expected.values, **exactly)
    torch.testing.assert_close(x.gather(dim, got.indices), expected.values, **exactly)
    assert got.indices.dtype == torch.int64
    assert x.ndim == 0 or (got.indices.sort(dim).values.diff(dim=dim) > 0).all()


@each_algorithm
@pytest.mark.parametrize(
    ("rows", "cols", "k", "dtype"),
    [(3, 20, 5, torch.float32), (1, 1, 1, torch.float32), (2, 301, 7, torch.bfloat16)],
)
def test_awkward_sizes_match_torch(device, config, rows, cols, k, dtype):
    assert_right(randn(rows, cols, device=device, dtype=dtype), k, config=config)


@each_algorithm
@pytest.mark.parametrize(("dtype", "largest"), [(torch.float16, True), (torch.float32, False)])
def test_ties_infinities_and_nan_rank_as_in_torch(device, config, dtype, largest):
    x = randn(4, 259, device=device, dtype=dtype).round()
    x[0], x[1, 2:], x[2, 3:] = 0, -math.inf, math.nan
    x[3, [4, 9, 100, 258]] = torch.tensor([math.nan, -math.nan, math.inf, -math.inf]).to(x)
    assert_right(x, 5, largest=largest, config=config)


def test_the_smallest_16_bit_values_with_nan_last(device):
    x = randn(2, 150, device=device, dtype=torch.float16)
    x[0, 3:], x[1, 7] = math.nan, -math.inf
    assert_right(x, 5, largest=False, config=CONFIGS["groups"])


@each_algorithm
def test_a_middle_axis_of_a_sliced_view(device, config):
    assert_right(randn(2, 3, 271, device=device)[:, 1:, 1::2].transpose(1, 2), 5, 1, config=config)


def test_a_view_that_no_three_strides_describe(device):
    assert_right(randn(3, 2, 9, 2, device=device).permute(1, 0, 3, 2), 5, config=CONFIGS["groups"])


@pytest.mark.parametrize(
    ("cols", "k", "name"), [(150, 150, "sort"), (900, 140, "sample"), (250, 70, "sample")]
)
def test_a_k_longer_than_a_run(device, cols, k, name):
    assert_right(randn(1, cols, device=device), k, config=CONFIGS[name])


@pytest.mark.parametrize(
    ("cols", "k", "run", "warps", "dtype", "largest"),
    [
        (500, 128, 128, 1, torch.float32, True),  # One program takes four tiles in turn.
        (513, 100, 128, 2, torch.float16, False),  # A fifth tile needs a merge.
        (1025, 1000, 1024, 1, torch.float16, True),
        (300, 300, 512, 4, torch.float32, False),
        (140, 64, 64, 1, torch.float32, True),  # A thread holds a single couple.
    ],
)
def test_long_runs_are_sorted_from_any_order(device, cols, k, run, warps, dtype, largest):
    x = randn(3, cols, device=device, dtype=dtype)
    x[0], x[1] = torch.arange(cols), x[1].round()
    x[1, ::7], x[1, 1::7], x[1, 2::7] = math.nan, -math.inf, math.inf
    assert_right(x, k, largest=largest, config={"algorithm": "sort", "RUN": run, "num_warps": warps})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_threshold_is_found_on_either_side_of_the_first_guess(device, dtype):
    x = randn(5, 512, device=device, dtype=dtype)
    x[1], x[2], x[3, 5] = -x[1].abs(), 3, 6e4
    x[4, :2] = torch.tensor([math.nan, -math.inf])
    lengths = sampling.narrow(
        Rows.of(x), 100, True, 512, 512
    ).lengths  # All are sampled, so none is repaired.
    assert ((lengths >= 100) & (lengths <= 103)).all()


@pytest.mark.parametrize("block", [1024, 2048])
def test_a_thread_collects_all_of_its_32_columns(device, block):
    x = torch.arange(2100.0, device=device).flip(0)[None]
    assert_right(x, block, config=CONFIGS["sample"] | {"SAMPLES": 4096, "BLOCK": block, "RUN": 2048})


@pytest.mark.parametrize(("cols", "largest"), [(2**16, True), (2**16, False), (2**16 + 1, True)])
def test_sampled_16_bit_values_keep_their_indices_around_16_bits(device, cols, largest):
    x, sign = randn(1, cols, device=device, dtype=torch.float16).round(), 1 if largest else -1
    x[0, [0, 2**15, -1]], x[0, 7] = sign * math.inf, math.nan
    assert_right(x, 40, largest=largest, config=CONFIGS["sample"] | {"SAMPLES": 8192, "BLOCK": 8192})


def test_more_runs_than_one_merge_takes(device):
    config = {"algorithm": "groups", "GROUPS": 2, "MEMBERS": 1, "BLOCK_ROWS": 1, "num_warps": 1}
    assert_right(randn(1, 131, device=device), 1, config=config)


@pytest.mark.parametrize("outliers", [100.0, -100.0], ids=["too few candidates", "too many"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_row_that_defeats_the_sample_is_done_again(device, outliers, dtype):
    x, every = randn(1, 1024, device=device, dtype=dtype), 4
    bits = torch.arange(1, 257) * 0x2C1B3C6D % 2**32
    bits = (bits ^ (bits >> 15)) * 0x297A2D39 % 2**32
    bits = (bits ^ (bits >> 13)) * 0x5BD1E995 % 2**32
    x[0, torch.arange(256) * every + (bits * every >> 32)] += outliers
    least, _, room = sampling._plan(130, every)
    assert least < 130 < room < 768
    assert_right(x, 130, config=CONFIGS["sample"])


@pytest.mark.parametrize(("sizes", "k", "dim"), [((0, 4), 2, 1), ((3, 0), 0, 1), ((3, 4), 0, 0), ((), 1, 0)])
def test_empty_tensors_and_scalars(device, sizes, k, dim):
    assert_right(randn(*sizes, device=device), k, dim)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: (x, 7), "k=7 of 6"),
        (lambda x: (x, -1), "k=-1"),
        (lambda x: (x, 2.0), "k must be an int"),
        (lambda x: (x, 1, 2), "dim must be from -2 to 1"),
        (lambda x: (x, 1, 0, "yes"), "largest must be a bool"),
        (lambda x: (x.long(), 1), "not torch.int64"),
        (lambda x: (x.requires_grad_(), 1), "no gradients"),
        (lambda x: (x[0, :1].expand(2**32), 1), "an axis of up to"),
    ],
)
@pytest.mark.parametrize("config", [None, CONFIGS["sort"]])
def test_unsupported_input_is_refused_by_cause(device, call, message, config):
    with pytest.raises(vt.InputError, match=message):
        topk(*call(randn(3, 6, device=device)), config=config)


def test_groups_decline_a_k_above_their_number(device):
    with pytest.raises(vt.NotApplicable, match="GROUPS must be at least"):
        topk(randn(1, 100, device=device), 33, config=CONFIGS["groups"])


def test_every_shape_has_a_default_in_the_space_that_takes_its_k():
    sizes = [0, 1, 3, 20, 64, 300, 5000, 2**17, 2**26]
    for rows, cols, k, across in itertools.product(sizes, sizes, sizes, [{}, {"across": True}]):
        shape = {"rows": rows, "cols": cols, "k": min(k, cols), **across}
        default = topk.declaration.default(shape)
        assert default in topk.declaration.space_for(shape, None), shape
        assert default.get("GROUPS", math.inf) >= shape["k"], shape


@pytest.mark.parametrize(("run", "warps"), [(2048, 16), (512, 2)])
def test_a_config_that_the_first_release_could_store_still_applies(run, warps):
    """`verify` fails an entry whose config does not. The first of these was a winner in that release."""
    config = {"algorithm": "sample", "SAMPLES": 4096, "BLOCK": 512, "RUN": run, "num_warps": warps}
    assert topk.declaration.applies(config, {"rows": 300, "cols": 30001, "k": 3000})


@each_algorithm
def test_each_algorithm_compiles(compiled, config, target):
    assert compiled("topk", {"rows": 64, "cols": 4096, "k": 2}, config=config, target=target)


def test_a_run_moves_between_threads_only_to_trade_keys(compiled):
    config = {"algorithm": "sort", "RUN": 512, "num_warps": 2}
    [binary] = compiled("topk", {"rows": 64, "cols": 512, "k": 512}, "float16", config)
    code = Path(binary["files"]["runs_kernel.ttgir"]).read_text()
    assert code.count("ttg.convert_layout") <= 2 + 3 + 3 + 2  # Two loops, a merge of tiles, and two stores.


def test_a_sample_of_float32_compiles_with_long_pairs(compiled):
    assert compiled("topk", {"rows": 64, "cols": 4096, "k": 2}, "float32", CONFIGS["sample"])


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "dtype"), [(5, torch.bfloat16), (300, torch.float32)])
def test_an_axis_past_32_bit_offsets(device, k, dtype):
    x = torch.zeros(2**31 + 4099, dtype=dtype, device=device)
    places = torch.arange(k, device=device) * 13 + (len(x) - 13 * k)
    x[places] = torch.arange(k, 0, -1, dtype=dtype, device=device)
    assert torch.equal(topk(x, k).indices, places)


@pytest.mark.gpu
def test_rows_past_32_bit_offsets(device):
    x = torch.empty(33, 2**26, dtype=torch.bfloat16, device=device)[:, :100].normal_()
    assert_right(x, 5, config=CONFIGS["groups"])
    assert_right(x, 5, 0, config=CONFIGS["groups"])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_check_passes_over_every_algorithm(dtype):
    [report] = vt.check(topk, [{"rows": 40, "cols": 500, "k": 40}], dtype=dtype, quick=True)
    assert {trial.config["algorithm"] for trial in report.trials if trial.status == "ok"} == set(CONFIGS)
