import itertools
from types import SimpleNamespace

import pytest
import torch
from programs import ROOT, forked
from serving import winner
from switches import cublas_switches

import veritune as vt
from veritune.kernels import matmul
from veritune.kernels.common.launch import gpu_of
from veritune.kernels.matmul_impl import library, operands, persistent, pointers
from veritune.kernels.matmul_impl.operands import problem_of

pytestmark = [
    pytest.mark.triton,
    pytest.mark.filterwarnings("ignore::veritune.MissWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:triton.runtime.interpreter"),
]
TILES = {"BLOCK_M": 64, "BLOCK_N": 32, "BLOCK_K": 32, "num_warps": 4, "num_stages": 2}
CONFIGS = {
    "plain": {"algorithm": "plain", **TILES},
    "split_k": {"algorithm": "split_k", **TILES, "SPLIT": 4},
    "persistent": {
        "algorithm": "persistent",
        **TILES,
        "BLOCK_N": 48,
        "PER_SM": 1,
    },
}
LIBRARY = {"algorithm": "library"}
LARGE = {"batch": 1, "M": 4096, "N": 4096, "K": 4096}
each_algorithm = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
with_library = pytest.mark.parametrize("config", [*CONFIGS.values(), LIBRARY], ids=[*CONFIGS, "library"])
# The plain product is split-K's kernel with one part.
each_reader = pytest.mark.parametrize(
    "config", [CONFIGS["split_k"], CONFIGS["persistent"], LIBRARY], ids=["pointers", "descriptors", "library"]
)


def make(sizes, device, dtype=torch.float16):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(sum(sizes))).to(device, dtype)


def assert_right(a, b, config=None):
    got = matmul(a, b, config=config)
    expected = (a.double() @ b.double()).to(a.dtype)
    torch.testing.assert_close(got, expected, rtol=torch.finfo(a.dtype).eps, atol=1e-4, equal_nan=True)
    assert got.is_contiguous()


@with_library
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (37, 45, 77), (72, 104, 40), (136, 8, 168)])
def test_awkward_sizes_match_torch(device, config, m, n, k):
    assert_right(make((m, k), device), make((k, n), device), config)


@each_reader
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((40,), (40,)),
        ((40,), (3, 40, 8)),
        ((3, 5, 40), (40,)),
        ((2, 3, 5, 40), (40, 8)),
        ((5, 40), (3, 40, 8)),
        ((2, 1, 2, 5, 40), (3, 1, 40, 8)),
    ],
)
def test_vectors_and_batches_broadcast_as_in_torch(device, config, a, b):
    assert_right(make(a, device), make(b, device), config)


@with_library
def test_keys_by_queries_over_a_batch_and_on_its_views(device, config):
    k, q = make((2, 2, 3, 40, 24), device)
    assert_right(k.mT, q, config)
    assert_right(k[1, 2].mT, q[1, 2], config)


@each_reader
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x[:, 8:, 8:].mT, id="transposed"),
        pytest.param(lambda x: x[1:, 3:, 3:], id="unaligned"),
        pytest.param(lambda x: x[:, ::2, ::2], id="stepped"),
        pytest.param(lambda x: x[:, :1].expand(-1, 48, -1), id="broadcast rows"),
        pytest.param(lambda x: x.view(48, 3, 48).transpose(0, 1), id="batch inside rows"),
    ],
)
def test_views_are_read_through_their_strides(device, config, view):
    a, b = make((2, 3, 48, 48), device)
    assert_right(view(a), view(b), config)


def test_a_broadcast_operand_is_not_copied(device, monkeypatch):
    seen = []
    monkeypatch.setattr(pointers, "_launch", lambda a, b, *_, **__: seen.extend([a, b]))
    a, b = make((4, 1, 5, 8), device), make((3, 8, 6), device)
    assert matmul(a, b, config=CONFIGS["plain"]).shape == (4, 3, 5, 6)
    assert [tensor.data_ptr() for tensor in seen] == [a.data_ptr(), b.data_ptr()]


def test_a_batch_that_meets_one_matrix_is_one_tall_product(device):
    arguments = {"a": make((2, 3, 5, 8), device), "b": make((8, 7), device)}
    assert matmul.declaration.shape_of(arguments) == {"batch": 1, "M": 30, "N": 7, "K": 8}


@each_reader
def test_large_unaligned_operands_are_read_from_padded_copies(device, config, monkeypatch):
    monkeypatch.setattr(operands, "_ENOUGH_REUSE", 32)
    monkeypatch.setattr(operands, "_ENOUGH_WORK", 0)
    a, b = make((2, 37, 35), device), make((35, 51), device).expand(2, -1, -1)
    *copies, _ = operands.aligned(a.mT, a, problem_of(a.mT, a))
    assert [copy.stride() for copy in copies] == [(37 * 64, 1, 64), (37 * 64, 64, 1)]
    assert_right(a, b, config)
    assert_right(b.mT, a.mT, config)


def test_rows_that_straddle_sectors_are_copied_only_when_asked(device, monkeypatch):
    monkeypatch.setattr(operands, "_ENOUGH_REUSE", 32)
    monkeypatch.setattr(operands, "_ENOUGH_WORK", 0)
    a, b = make((32, 40), device), make((40, 48), device)
    for is_asked, pitches in [(False, [40, 48]), (True, [64, 48])]:
        assert [x.stride(0) for x in operands.aligned(a, b, problem_of(a, b), is_asked)[:2]] == pitches
    assert_right(a, b, CONFIGS["persistent"] | {"REPACK": True})


@each_reader
def test_float32_keeps_its_precision(device, config):
    assert_right(make((24, 72), device, torch.float32), make((72, 40), device, torch.float32), config)


@with_library
def test_products_accumulate_in_float32(device, config):
    a = torch.ones(8, 136, dtype=torch.float16, device=device)
    b = a.T.contiguous()
    a[:, :8], a[:, -8:] = 4096, -4096  # A 16-bit total that holds these drops every 1.
    assert matmul(a, b, config=config).eq(120).all()


@with_library
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_infinities_and_nan_stay_in_their_rows_and_columns(device, config):
    a, b = make((24, 40), device), make((40, 24), device)
    a[0, 39], a[23, 0], b[3, 23] = torch.inf, torch.nan, -torch.inf
    assert_right(a, b, config)


@pytest.mark.parametrize(("a", "b"), [((3, 0), (0, 4)), ((0, 3), (3, 4)), ((0, 2, 3), (3, 4)), ((0,), (0,))])
def test_empty_operands_give_zeros(device, a, b):
    assert_right(make(a, device), make(b, device))


@pytest.mark.parametrize(("m", "n", "k"), [(64, 64, 64), (3, 5, 4500)])
def test_default_matches_torch(device, m, n, k):
    assert_right(make((m, k), device), make((k, n), device))


@pytest.mark.parametrize("config", [CONFIGS["plain"], LIBRARY], ids=["plain", "library"])
def test_autocast_chooses_the_dtype_as_in_torch(device, config):
    a, b = make((24, 40), device, torch.float32), make((40, 24), device)
    with torch.autocast(device, torch.float16):
        torch.testing.assert_close(matmul(a, b, config=config), a @ b)


@pytest.mark.parametrize("reduction", [True, False, (False, False)])
def test_the_library_may_not_add_in_16_bits_and_leaves_torchs_switches_as_they_were(
    device, monkeypatch, reduction
):
    def switches():
        names = "accumulation", "reduced_precision_reduction", "reduced_precision_reduction_split_k"
        return [getattr(torch.backends.cuda.matmul, f"allow_fp16_{name}") for name in names]

    def failing_product(a, b):
        raise MemoryError(switches())

    with cublas_switches(allow_fp16_accumulation=True, allow_fp16_reduced_precision_reduction=reduction):
        a, before = make((8, 8), device), switches()
        matmul(a, a, config=LIBRARY)
        assert switches() == before
        monkeypatch.setattr(library, "_product", failing_product)
        with pytest.raises(MemoryError, match=r"\[False, False, "):
            matmul(a, a, config=LIBRARY)
        assert switches() == before


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "is_kept"),
    [(129, 128, 128, torch.float16, True), (128, 129, 128, torch.float32, True)]
    + [(128, n, k, torch.float16, False) for n, k in ((129, 128), (128, 130))],
)
def test_the_library_leaves_large_unaligned_products_to_the_default(
    device, monkeypatch, m, n, k, dtype, is_kept
):
    calls = []
    monkeypatch.setattr(library, "_LARGE_WORK", 128**3)
    monkeypatch.setattr(library, "_product", lambda a, b: calls.append(1) or a @ b)
    assert_right(make((m, k), device, dtype), make((k, n), device, dtype), LIBRARY)
    assert len(calls) == is_kept


def test_the_library_declines_a_size_past_32_bits(device):
    a = make((1, 1), device).expand(1, 2**31)
    with pytest.raises(vt.NotApplicable, match="at most 2147483647"):
        matmul(a, a.T, config=LIBRARY)


def test_a_scope_names_autocast_and_tf32_only_where_they_change_the_call(device):
    def scopes():
        return [matmul.query(vt.Call(each, each)).scope for each in (half, half.float())]

    half = make((8, 8), device)
    usual = scopes()
    with torch.autocast(device, torch.float16):
        assert [new == old for new, old in zip(scopes(), usual, strict=True)] == [True, False]
    with cublas_switches(fp32_precision="tf32"):
        assert [new == old for new, old in zip(scopes(), usual, strict=True)] == [True, False]


@pytest.mark.slow
def test_the_library_runs_under_torch_compile_where_it_is_the_winner(device, db):
    x = make((8, 8), device)
    db.add([winner(matmul, LIBRARY, x, x)])
    assert matmul.lookup(x, x).config == LIBRARY
    compiled = torch.compile(lambda x: matmul(x, x), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), matmul(x, x, config=LIBRARY))


def test_64_bit_arithmetic_gives_the_same_product(device, monkeypatch):
    monkeypatch.setattr(pointers, "INT32_MAX", 0)
    assert_right(make((2, 37, 77), device), make((2, 77, 45), device), CONFIGS["split_k"])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a: (a, a), "a has 4 columns, but b has 3 rows"),
        (lambda a: (a.expand(2, 3, 4), a.T.expand(3, 4, 3)), "batch sizes 2 and 3"),
        (lambda a: (a, a[0, 0]), "at least one axis"),
        (lambda a: (a, a.T.float()), "a is torch.float16, but b is torch.float32"),
        (lambda a: (a, a.T.to("meta")), "b is on meta"),
        (lambda a: (a.double(), a.T.double()), "not torch.float64"),
        (lambda a: (a.to_sparse(), a.T), "dense tensor"),
        (lambda a: (a, 2.0), "b must be a tensor"),
        (lambda a: (a, a.T.requires_grad_()), "no gradients"),
    ],
)
@pytest.mark.parametrize("given", [None, CONFIGS["plain"]])
def test_unsupported_input_is_refused_by_cause(device, spoil, message, given):
    with pytest.raises(vt.InputError, match=message):
        matmul(*spoil(make((3, 4), device)), config=given)


def test_bfloat16_comes_back_as_bfloat16(device):
    assert_right(make((64, 64), device, torch.bfloat16), make((64, 64), device, torch.bfloat16))


def space_on(arch, **sizes):
    gpu = SimpleNamespace(arch=arch, sm_count=132, shared_memory=227 * 1024, is_gpu=True)
    return matmul.declaration.space_for(LARGE | sizes, gpu)


def test_every_shape_has_a_choice_of_configs_and_a_default_among_the_like():
    for batch, m, n, k in itertools.product([1, 200], *[[0, 100, 5000]] * 3):
        space = space_on("sm_90", batch=batch, M=m, N=n, K=k)
        default = matmul.declaration.default({"batch": batch, "M": m, "N": n, "K": k})
        assert 2 <= space.bound <= 400 and set(default) in [set(grid) - {"REPACK"} for grid in space.grids]


@pytest.mark.parametrize(("arch", "has_them"), [("sm_80", False), ("gfx942", False), ("sm_90", True)])
def test_descriptors_are_tried_only_where_the_gpu_has_them(arch, has_them):
    assert set(space_on(arch).axes["algorithm"]) == {
        "plain",
        "split_k",
        "library",
        *["persistent"] * has_them,
    }


def test_uneven_tiles_are_tried_where_they_save_a_wave():
    assert 288 in space_on("sm_90", M=1500, N=3000).axes["BLOCK_N"]
    assert 288 not in space_on("sm_90").axes["BLOCK_N"]


def test_the_tile_with_the_fewest_loads_is_tried_where_rows_straddle_sectors(device, compiled):
    def largest(**sizes):
        return [c for c in space_on("sm_90", **sizes) if (c.get("BLOCK_M"), c.get("BLOCK_N")) == (256, 192)]

    sizes = {"M": 1800, "N": 2600, "K": 1000}
    assert not largest(M=1792, N=2608, K=1008)
    config = dict(max(largest(**sizes), key=lambda c: (c["BLOCK_K"], c["num_stages"], not c["REPACK"])))
    [product] = compiled("matmul", sizes, "float16", config)
    assert product["grid"] == [112]
    assert_right(make((264, 72), device), make((72, 200), device), config)


@pytest.mark.parametrize("pieces", [2, 4])
@pytest.mark.parametrize("n", [72, 70], ids=["stored by descriptor", "by pointers"])
def test_the_tiles_of_a_last_wave_are_cut_into_pieces(device, monkeypatch, pieces, n):
    programs = gpu_of(torch.device(device)).multiprocessors
    tiles = programs + programs // pieces
    assert persistent._piece_width(tiles, programs, 128, 4096) == 128 // pieces
    monkeypatch.setattr(persistent, "_SHORTEST_PIECE", 0)
    a, b = make((tiles, 20, 40), device), make((tiles, n, 40), device).mT
    assert_right(a, b, CONFIGS["persistent"] | {"BLOCK_N": 128})


def test_pieces_fit_in_the_memory_of_the_largest_pipeline(compiled):
    [product] = compiled("matmul", {"M": 3072, "N": 3072, "K": 3072})
    assert product["shared"] <= 227 * 1024


TRANSPOSED_WEIGHT = """
import subprocess, torch, triton
import compile_kernels
from veritune.kernels import matmul

compile_kernels.compile_instead_of_launching()
x = torch.empty(3072, 3072, dtype=torch.bfloat16, device="meta")
tiles = {"BLOCK_M": 128, "BLOCK_N": 288, "BLOCK_K": 64, "num_warps": 8, "num_stages": 4}
matmul(x, x.T, config={"algorithm": "persistent", "PER_SM": 0, **tiles})
files = compile_kernels.binaries[0]["files"]
print(open(files["persistent_kernel.ptx"]).read())
print(subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", files["persistent_kernel.cubin"]]))
"""


@pytest.mark.slow
def test_an_uneven_tile_of_a_transposed_weight_waits_once_a_step_and_overlaps_its_products():
    done = forked("-c", TRANSPOSED_WEIGHT, env={"TRITON_INTERPRET": None}, cwd=ROOT / "tests" / "kernels")
    assert done.returncode == 0, done.stderr
    # Products are awaited once in the loop and once after it, unless ptxas waits after each.
    assert [done.stdout.count(wait) for wait in ("mbarrier.try_wait", "WARPGROUP.DEPBAR")] == [1, 2]


def test_results_go_in_strips_where_the_pipeline_needs_the_room(device):
    config = CONFIGS["persistent"] | {"BLOCK_N": 256, "BLOCK_K": 64, "num_stages": 5}
    assert_right(make((8, 8), device), make((8, 264), device), config)


@each_algorithm
def test_every_algorithm_compiles_with_wide_loads(compiled, config, target):
    product, *_ = compiled(
        "matmul", {"batch": 2, "M": 1000, "N": 1000, "K": 1000}, config=config, target=target
    )
    if target == "sm_90" and config["algorithm"] == "persistent":
        assert product["loads"] == ["cp.async.bulk.tensor"]
    elif target != "gfx942":
        assert "cp.async.cg" in product["loads"] and "ld.global" not in str(product["loads"])


def test_the_largest_default_fits_the_smallest_gpu(compiled):
    assert compiled("matmul", LARGE, target="gfx942")


def test_float32_without_tensor_cores_is_loaded_through_pointers(compiled):
    [product] = compiled("matmul", {"M": 64, "N": 64, "K": 64}, "float32", CONFIGS["persistent"])
    assert product["name"] == "product_kernel"


def test_float32_does_not_use_tf32_unasked(compiled):
    [product] = compiled("matmul", {"M": 16, "N": 16, "K": 16}, "float32")
    assert not product["tf32"]


@pytest.mark.gpu
@with_library
def test_every_algorithm_passes_the_checker(config):
    sizes = [{"M": 72, "N": 104, "K": 168}]
    vt.check(matmul, sizes, config, dtype="bfloat16")
    vt.check(matmul, sizes, config, dtype="float32", quick=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_cut_last_wave_passes_the_checker(dtype):
    sizes = {"M": 2300, "N": 2312, "K": 712}
    vt.check(matmul, [sizes], matmul.declaration.default(sizes | {"batch": 1}), dtype=dtype, quick=True)


@pytest.mark.gpu
def test_tf32_is_used_where_torch_allows_it_and_passes_the_checker(device):
    a = make((64, 64), device, torch.float32)
    exact = matmul(a, a)
    with cublas_switches(fp32_precision="tf32"):
        assert 1e-4 < (matmul(a, a) - exact).abs().max() < 0.2
        vt.check(matmul, [(a, a)], matmul.lookup(a, a).config, quick=True)


@pytest.mark.gpu
@with_library
def test_offsets_past_32_bits(device, config):
    a, b = torch.zeros(2**24 + 8, 128, dtype=torch.float16, device=device), make((128, 128), device)
    a[-8:] = make((8, 128), device)
    got = matmul(a, b, config=config | ({"SPLIT": 2} if "SPLIT" in config else {}))
    torch.testing.assert_close(got[-16:], a[-16:] @ b)


@pytest.mark.gpu
@each_reader
def test_a_captured_graph_multiplies_new_values(device, config):
    a, b, graph = make((72, 40), device), make((40, 104), device), torch.cuda.CUDAGraph()
    expected = matmul(a, b, config=config)
    with torch.cuda.graph(graph):
        got = matmul(a, b, config=config)
    a.neg_()
    graph.replay()
    assert torch.equal(got, -expected)
