import itertools
import re
from pathlib import Path

import pytest
import torch

import veritune as vt
from veritune.kernels import qk_topk
from veritune.kernels.qk_topk_impl import threshold, tournament, written

pytestmark = [
    pytest.mark.triton,
    pytest.mark.filterwarnings("ignore::veritune.MissWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:triton.runtime.interpreter"),
]
BLOCKS = {"BLOCK_L": 16, "BLOCK_S": 32, "num_warps": 4, "num_stages": 3}
CONFIGS = {
    "insertion": {"algorithm": "insertion", **BLOCKS},
    "bitonic": {"algorithm": "bitonic", **BLOCKS},
    "split": {"algorithm": "insertion", **BLOCKS, "SPLIT": 4},
    "threshold": {"algorithm": "threshold", **BLOCKS, "BLOCK_L": 64, "BLOCK_S": 64, "descriptors": True},
    "written": {"algorithm": "written", "BLOCK_L": 16, "BLOCK_S": 32, "num_warps": 4},
    "tournament": {"algorithm": "tournament", "BLOCK_L": 16, "BLOCK_S": 32, "num_warps": 4, "MEMBERS": 4},
}
each_algorithm = pytest.mark.parametrize("algorithm", CONFIGS)


def config(algorithm, **changes):
    return CONFIGS[algorithm] | changes


def make(B, L, S, H, D, device, dtype=torch.float16):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(B, size, H, D, generator=generator).to(device, dtype) for size in (L, S)]


def assert_right(queries, keys, k, config=None):
    values, indices = qk_topk(queries, keys, k, config=config)
    scores = (queries.double()[:, :, None] * keys.double()[:, None]).sum(-1).transpose(2, 3).float()
    close = {"rtol": 1e-5, "atol": 5e-5, "equal_nan": True}
    torch.testing.assert_close(values, scores.topk(k).values, **close)
    torch.testing.assert_close(values, scores.gather(-1, indices.long()), **close)
    assert indices.dtype == torch.int32
    assert (indices.sort().values.diff() > 0).all()


@each_algorithm
@pytest.mark.parametrize(
    ("sizes", "k", "dtype"),
    [((2, 17, 67, 2, 20), 3, torch.float16), ((1, 3, 200, 1, 40), 8, torch.float32)],
)
def test_awkward_sizes_match_torch(device, algorithm, sizes, k, dtype):
    assert_right(*make(*sizes, device, dtype), k, config(algorithm))


@pytest.mark.parametrize("algorithm", ["insertion", "bitonic", "written", "tournament"])
@pytest.mark.parametrize(("sizes", "k"), [((1, 1, 1, 1, 1), 1), ((1, 2, 19, 1, 256), 19)])
def test_all_the_keys(device, algorithm, sizes, k):
    assert_right(*make(*sizes, device), k, config(algorithm))


def test_default_takes_a_k_beyond_registers(device):
    assert_right(*make(1, 1, 1100, 1, 16, device), 1030)


@pytest.mark.parametrize("algorithm", ["written", "tournament"])
def test_written_scores_go_in_slabs(device, monkeypatch, algorithm):
    for slab in (64, 400):  # Part of a batch, and two batches.
        monkeypatch.setattr(written, "SLAB", slab)
        assert_right(*make(3, 5, 20, 1, 16, device), 2, config(algorithm))


@pytest.mark.parametrize(("columns", "k"), [(128, 9), (64, 20)])
def test_a_threshold_with_more_or_fewer_groups_than_columns(device, monkeypatch, columns, k):
    monkeypatch.setattr(threshold, "in_one_pass", lambda *given, redo: None)  # It would hide a fault.
    queries, keys = make(2, 70, 403, 2, 24, device)
    assert_right(queries.abs(), -keys.abs(), k, config("threshold", BLOCK_L=128, BLOCK_S=columns))


@pytest.mark.parametrize("descriptors", [False, True])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_threshold_of_minus_infinity_takes_no_column_past_the_keys(device, descriptors):
    queries, keys = make(1, 2, 63, 1, 16, device)
    keys[0, 5:, 0, 0] = -torch.inf
    assert_right(queries.abs(), keys, 60, config("threshold", descriptors=descriptors))


@pytest.mark.parametrize(("S", "k", "members", "fold"), [(61, 7, 8, 1), (333, 7, 4, 4), (30, 9, 8, 1)])
def test_a_tournament_finds_the_best_wherever_they_lie(device, S, k, members, fold):
    groups, folded, _ = tournament.plan(S, k, members)
    assert folded == fold
    columns = torch.arange(S, device=device)
    in_one_fold = columns // members % groups == 1
    orders = [columns, -columns, -(columns % members), in_one_fold * columns, columns * 0]
    keys = torch.stack(orders, 1).to(torch.float16)[None, :, :, None]
    assert_right(torch.ones_like(keys[:, :1]), keys - 400, k, config("tournament", MEMBERS=members))


def test_a_tournament_declines_a_round_too_wide_for_a_program(device):
    with pytest.raises(vt.NotApplicable, match="gives a round of 8192"):
        qk_topk(*make(1, 1, 300, 1, 8, device), 200, config=config("tournament", MEMBERS=32))


def test_a_threshold_redoes_only_queries_whose_scores_tie(device, monkeypatch):
    queries, keys = make(1, 40, 300, 1, 16, device)
    queries[0, 21], marks = 0, []
    monkeypatch.setattr(threshold, "in_one_pass", lambda *given, redo: marks.append(redo))
    qk_topk(queries, keys, 8, config=config("threshold"))
    assert marks[0].nonzero().tolist() == [[21]]
    monkeypatch.undo()
    assert_right(queries, keys, 8, config("threshold"))


@each_algorithm
def test_views_are_read_through_their_strides(device, algorithm):
    queries, keys = make(2, 9, 71, 2, 25, device)
    queries = queries.permute(3, 2, 0, 1).contiguous().permute(2, 3, 1, 0)[:, 2:, :, 1:13]
    assert_right(queries, keys[:1, 1:, :, 1::2].expand(2, -1, -1, -1), 3, config(algorithm))


@each_algorithm
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_ties_infinities_and_nan_keep_distinct_indices(device, algorithm):
    queries = torch.ones(1, 1, 4, 16, dtype=torch.float16, device=device)
    keys = -torch.ones(1, 69, 4, 16, dtype=torch.float16, device=device)
    keys[0, 2:, 1, 0] = -torch.inf
    keys[0, 35, 2, 0], keys[0, 3, 2, 0], keys[0, 9, 2, 0] = torch.nan, -torch.nan, torch.inf
    keys[0, :, 3, 0] = torch.nan
    assert_right(queries, keys, 5, config(algorithm))


@pytest.mark.parametrize(("sizes", "k"), [((0, 3, 4, 1, 8), 2), ((1, 0, 4, 1, 8), 2), ((1, 3, 0, 2, 8), 0)])
def test_empty_results_have_their_shape(device, sizes, k):
    assert_right(*make(*sizes, device), k)


def test_vectors_of_no_length_score_zero(device):
    assert_right(*make(1, 2, 3, 1, 0, device), 2)


@each_algorithm
def test_bfloat16_matches_torch(device, algorithm):
    assert_right(*make(1, 5, 80, 1, 32, device, torch.bfloat16), 4, config(algorithm))


@pytest.mark.gpu
@each_algorithm
def test_bfloat16_on_blocks_tall_enough_for_hoppers_instructions(device, algorithm):
    assert_right(*make(1, 300, 517, 2, 128, device, torch.bfloat16), 16, config(algorithm, BLOCK_L=64))


@pytest.mark.gpu
@each_algorithm
def test_offsets_past_32_bits(device, algorithm):
    spread = torch.empty(1, 80, 1, 2**25, dtype=torch.bfloat16, device=device)
    queries, keys = spread[..., :32].normal_(), spread[..., 32:64].normal_()
    assert_right(queries, keys, 4, config(algorithm))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda q, keys: (q[0], keys[0], 2), "4 axes"),
        (lambda q, keys: (q, keys[..., :4], 2), "B, H and D must agree"),
        (lambda q, keys: (q, keys.float(), 2), "one dtype"),
        (lambda q, keys: (q, keys.to("meta"), 2), "one device"),
        (lambda q, keys: (q.int(), keys.int(), 2), "not torch.int32"),
        (lambda q, keys: (q, None, 2), "keys must be a tensor"),
        (lambda q, keys: (q, keys, 7), "k=7 of S=6"),
        (lambda q, keys: (q, keys, -1), "k=-1"),
        (lambda q, keys: (q, keys, 2.0), "k must be an int"),
        (lambda q, keys: (q.repeat(1, 1, 1, 33), keys.repeat(1, 1, 1, 33), 2), "D up to 256"),
        (lambda q, keys: (q, keys.requires_grad_(), 2), "no gradients, but keys"),
    ],
)
@pytest.mark.parametrize("given", [None, config("insertion")])
def test_unsupported_input_is_refused_by_cause(device, spoil, message, given):
    with pytest.raises(vt.InputError, match=message):
        qk_topk(*spoil(*make(1, 3, 6, 1, 8, device)), config=given)


def test_bitonic_declines_a_tile_narrower_than_k(device):
    with pytest.raises(vt.NotApplicable, match="BLOCK_S of at least 64"):
        qk_topk(*make(1, 1, 40, 1, 8, device), 33, config=config("bitonic"))


def test_inputs_decline_more_than_all_the_keys(device):
    with pytest.raises(vt.NotApplicable, match="k=9 of S=8"):
        qk_topk.declaration.inputs(B=1, L=1, S=8, H=1, D=8, k=9, dtype=torch.float16, device=device)


def test_default_applies_to_every_shape():
    lengths = [0, 1, 17, 64, 100, 5000, 2**20]
    for L, S, D, k in itertools.product(lengths, lengths, [1, 20, 128, 256], [0, 1, 33, 100, 256, 300, 5000]):
        shape = {"B": 1, "L": L, "S": S, "H": 8, "D": D, "k": min(k, S)}
        assert qk_topk.declaration.default(shape) in qk_topk.declaration.space_for(shape, None), shape


@each_algorithm
def test_each_algorithm_compiles(compiled, algorithm, target):
    sizes = {"B": 1, "L": 64, "S": 128, "H": 1, "D": 16, "k": 2}
    assert compiled("qk_topk", sizes, config=config(algorithm), target=target)


def test_a_threshold_loads_the_next_tile_before_each_product_with_two_buffers(compiled):
    sizes = {"B": 1, "L": 64, "S": 512, "H": 1, "D": 64, "k": 2}
    files = compiled("qk_topk", sizes, config=config("threshold", num_stages=2))[0]["files"]
    code = Path(files["collect_kernel.ttgir"]).read_text()
    steps = re.findall(r"ttng\.(async_tma_copy|warp_group_dot )", code)
    assert steps == 2 * (2 * ["async_tma_copy"] + 2 * ["warp_group_dot "])
    assert set(re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x", code)) == {"2"}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@each_algorithm
def test_check_passes_over_every_algorithm(algorithm, dtype):
    sizes = {"B": 1, "L": 200, "S": 700, "H": 2, "D": 64, "k": 5}
    [report] = vt.check(qk_topk, [sizes], config(algorithm), dtype=dtype)
    assert [trial.status for trial in report.trials] == ["ok"]


@pytest.mark.gpu
def test_the_default_needs_little_more_memory_than_its_results(device):
    queries, keys = make(1, 4096, 4096, 8, 128, device, torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    default = qk_topk.declaration.default(qk_topk.query(vt.Call(queries, keys, 8)).shape)
    before = torch.cuda.memory_allocated()
    values, indices = qk_topk(queries, keys, 8, config=default)
    assert torch.cuda.max_memory_allocated() - before <= 2.1 * (values.nbytes + indices.nbytes)


def test_float32_scores_do_not_use_tf32(compiled):
    sizes = {"B": 1, "L": 512, "S": 512, "H": 1, "D": 128, "k": 1}
    assert not compiled("qk_topk", sizes, "float32", config("insertion"))[0]["tf32"]
