import itertools
import re
from pathlib import Path

import pytest
import torch
from serving import winner
from switches import cublas_switches
from torch.nn import functional

import veritune as vt
from veritune.kernels import conv2d
from veritune.kernels.conv2d_impl import library
from veritune.kernels.conv2d_impl.conv2d import ALGORITHMS

pytestmark = [
    pytest.mark.triton,
    pytest.mark.filterwarnings("ignore::veritune.MissWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:triton.runtime.interpreter"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]
TILES = {"BLOCK_K": 16, "BLOCK_PIXELS": 64, "BLOCK_C": 16, "num_warps": 4, "num_stages": 2}
CONFIGS = {
    "in place": {"algorithm": "implicit_gemm", "REPACK": False, **TILES},
    "repacked": {"algorithm": "implicit_gemm", "REPACK": True, **TILES},
    "direct": {"algorithm": "direct", "BLOCK_K": 8, "BLOCK_STRIPS": 64, "ROWS": 2, "num_warps": 4},
}
LIBRARY = {"algorithm": "library"}
LAYER = {"N": 2, "C": 16, "H": 12, "W": 12, "K": 16, "R": 2, "S": 2}
each_algorithm = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
with_library = pytest.mark.parametrize("config", [*CONFIGS.values(), LIBRARY], ids=[*CONFIGS, "library"])


def make(sizes, device, dtype=torch.float16):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(sum(sizes))).to(device, dtype)


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def assert_right(x, weight, bias=None, config=None, **options):
    got = conv2d(x, weight, bias, **options, config=config)
    exact = [None if tensor is None else tensor.cpu().double() for tensor in (x, weight, bias)]
    expected = functional.conv2d(*exact, **options).to(x)
    eps = torch.finfo(x.dtype).eps
    # The library may round a sum before it adds the bias.
    atol = 1e-4 + (eps * bias.abs().max().item() if config is LIBRARY and bias is not None else 0)
    torch.testing.assert_close(got, expected, rtol=eps, atol=atol, equal_nan=True)
    return got


@with_library
@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        pytest.param((2, 1, 4, 20), (1, 1, 3, 1), {}, id="3 x 1"),
        pytest.param(
            (2, 3, 9, 11),
            (19, 3, 3, 2),
            {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 3)},
            id="pairs",
        ),
        pytest.param((1, 6, 5, 6), (4, 3, 2, 2), {"padding": "same", "groups": 2}, id="same, even filter"),
        pytest.param(
            (2, 3, 7, 8), (6, 1, 3, 3), {"stride": 2, "padding": "valid", "groups": 3}, id="depthwise"
        ),
        pytest.param((1, 2, 5, 6), (2, 2, 3, 2), {"padding": "same", "dilation": 3}, id="same, one side"),
        pytest.param((3, 5, 4, 6), (3, 5, 1, 1), {}, id="1 x 1"),
        pytest.param((2, 1, 1), (1, 2, 1, 1), {"padding": 2}, id="unbatched, mostly padding"),
    ],
)
def test_options_match_torch(device, config, x, weight, options):
    assert_right(make(x, device), make(weight, device), make(weight[:1], device), config, **options)


@with_library
@pytest.mark.parametrize("groups", [1, 32])
def test_channels_last_gives_channels_last(device, config, groups):
    x, weight = (
        make((1, 32 if groups > 1 else 16, 4, 5), device),
        make((32, 16 // min(groups, 16), 2, 1), device),
    )
    got = assert_right(channels_last(x), channels_last(weight), None, config, padding=1, groups=groups)
    assert got.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(("channels", "size", "taps"), [(2, 3, 2), (1, 3, 2), (2, 3, 1), (2, 1, 1)])
def test_the_layout_of_the_result_is_torchs(device, monkeypatch, channels, size, taps):
    monkeypatch.setitem(ALGORITHMS, "direct", lambda *_: None)
    x, weight = make((2, channels, size, size), device), make((4, channels, taps, taps), device)
    for layouts in itertools.product([torch.contiguous_format, torch.channels_last], repeat=2):
        laid_out = [torch.empty_like(t, memory_format=f) for t, f in zip((x, weight), layouts, strict=True)]
        got, expected = conv2d(*laid_out, config=CONFIGS["direct"]), functional.conv2d(*laid_out)
        assert got.is_contiguous() == expected.is_contiguous(), layouts
        assert conv2d(*laid_out, config=LIBRARY).is_contiguous() == expected.is_contiguous(), layouts


@with_library
def test_views_are_read_through_their_strides(device, config):
    x = make((3, 5, 6, 7), device)[1:, 1::2, 1:, 1:].mT
    weight = make((4, 1, 3, 3), device)[1:, :, :, ::2].expand(-1, 2, -1, -1)
    assert_right(x, weight, make((6,), device)[::2], config)


def test_a_filter_too_large_to_write_out_is_looped_over(device):
    assert_right(make((1, 1, 52, 3), device), make((1, 1, 49, 2), device), None, CONFIGS["direct"])


@with_library
def test_float32_keeps_its_precision(device, config):
    assert_right(
        make((1, 3, 6, 7), device, torch.float32), make((5, 3, 2, 2), device, torch.float32), None, config
    )


@with_library
def test_sums_accumulate_in_float32(device, config):
    x = torch.ones(1, 40, 1, 1, dtype=torch.bfloat16, device=device)
    weight = x.clone()
    x[:, 0], x[:, -1] = 4096, -4096  # A 16-bit total that holds these drops every 1.
    got = conv2d(x, weight, config=config)
    assert got.dtype is torch.bfloat16 and got.item() == 38


@with_library
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_reaches_only_the_results_that_see_it(device, config):
    x, weight = make((2, 1, 4, 20), device), make((1, 1, 3, 1), device)
    x[0, 0, 3, 19], x[1, 0, 0, 0] = torch.nan, torch.inf
    assert_right(x, weight, make((1,), device), config)


@pytest.mark.parametrize(("x", "weight"), [((0, 3, 5, 5), (4, 3, 3, 3)), ((2, 0, 5, 5), (4, 0, 3, 3))])
def test_empty_input_gives_torchs_empty_result(device, x, weight):
    for config in (None, LIBRARY):
        assert_right(make(x, device), make(weight, device), config=config)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_the_library_is_deterministic_and_uses_tf32_only_if_matmuls_may(device, monkeypatch, precision):
    asked, convolve = {}, library._convolve
    monkeypatch.setattr(
        library, "_convolve", lambda *args, **flags: asked.update(flags) or convolve(*args, **flags)
    )
    with cublas_switches(fp32_precision=precision):
        x = make((1, 1, 2, 2), device, torch.float32)
        conv2d(x, x, config=LIBRARY)
        assert (asked["benchmark"], asked["deterministic"], asked["allow_tf32"]) == (
            False,
            True,
            precision == "tf32",
        )


@pytest.mark.parametrize("groups", [1, 4])
def test_default_matches_torch(device, groups):
    assert_right(
        make((1, 4, 4, 6), device),
        make((8 // min(groups, 2), 4 // groups, 2, 2), device),
        padding=1,
        groups=groups,
    )


def test_autocast_chooses_the_dtype_as_in_torch(device):
    x, weight = make((2, 1, 4, 20), device), make((1, 1, 3, 1), device, torch.float32)
    with torch.autocast(device, torch.float16):
        torch.testing.assert_close(conv2d(x, weight, config=CONFIGS["direct"]), functional.conv2d(x, weight))


def test_a_scope_names_autocast_and_tf32_only_where_they_change_the_call(device):
    def scopes():
        return [conv2d.query(vt.Call(each, each)).scope for each in (half, half.float())]

    half = make((2, 2, 3, 3), device)
    usual = scopes()
    with torch.autocast(device, torch.float16):
        assert [new == old for new, old in zip(scopes(), usual, strict=True)] == [True, False]
    with cublas_switches(fp32_precision="tf32"):
        assert [new == old for new, old in zip(scopes(), usual, strict=True)] == [True, False]


@pytest.mark.slow
def test_the_library_runs_under_torch_compile_where_it_is_the_winner(device, db):
    x = make((2, 2, 3, 3), device)
    db.add([winner(conv2d, LIBRARY, x, x)])
    assert conv2d.lookup(x, x).config == LIBRARY
    compiled = torch.compile(lambda x: conv2d(x, x), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), conv2d(x, x, config=LIBRARY))


@each_algorithm
def test_64_bit_arithmetic_gives_the_same_result(device, config, monkeypatch):
    for module in ("direct", "implicit_gemm", "packing"):
        monkeypatch.setattr(f"veritune.kernels.conv2d_impl.{module}.INT32_MAX", 0)
    assert_right(make((2, 4, 5, 6), device), make((4, 2, 2, 2), device), None, config, padding=1, groups=2)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, w: (x[0, 0], w), r"x must be \(N, C, H, W\)"),
        (lambda x, w: (x, w[0]), "weight must be"),
        (lambda x, w: (x, w, w[0, 0, 0]), r"bias must be \(6,\)"),
        (lambda x, w: (x[:, :3], w), "it needs 4 channels, and x has 3"),
        (lambda x, w: (x, w[:, :1], None, 1, 0, 1, 4), "equal share of the 6 filters"),
        (lambda x, w: (x, w, None, 1, 0, 1, 0), "groups=0 must be positive"),
        (lambda x, w: (x, w, None, 1, 0, 3), "the filter spans 7 x 7"),
        (lambda x, w: (x[..., :0], w, None, 1, 2), "only the batch or the channels"),
        (lambda x, w: (x, w, None, 0), "stride must be at least 1"),
        (lambda x, w: (x, w, None, 1.0), "stride must be an int"),
        (lambda x, w: (x, w, None, (1, 1, 1)), "an int or a pair"),
        (lambda x, w: (x, w, None, 1, -1), "padding must be at least 0"),
        (lambda x, w: (x, w, None, 1, "full"), "no padding 'full'"),
        (lambda x, w: (x, w, None, 2, "same"), "needs a stride of 1"),
        (lambda x, w: (x, w.float()), "but weight is torch.float32"),
    ],
)
def test_what_torch_refuses_is_refused_by_cause(device, spoil, message):
    arguments = spoil(make((2, 4, 5, 5), device), make((6, 4, 3, 3), device))
    with pytest.raises((RuntimeError, TypeError)):
        functional.conv2d(*arguments)
    for config in (None, CONFIGS["direct"]):
        with pytest.raises(vt.InputError, match=message):
            conv2d(*arguments, config=config)


def test_parameters_are_taken_only_where_no_gradient_is_wanted(device):
    layer, x = torch.nn.Conv2d(1, 1, (3, 1)).to(device, torch.float16), make((2, 1, 4, 20), device)
    with pytest.raises(vt.InputError, match="no gradients"):
        conv2d(x, layer.weight.detach(), layer.bias)
    with torch.no_grad():
        assert_right(x, layer.weight, layer.bias, CONFIGS["direct"], stride=layer.stride)


@pytest.mark.parametrize(
    "more",
    [{}, {"stride": "2x1", "padding": 1, "bias": True}, {"padding": "same", "groups": 4, "layout": "nhwc"}],
)
def test_sizes_give_arguments_of_that_shape(device, more):
    made = conv2d.declaration.inputs(**LAYER, **more, dtype=torch.float16, device=device)
    shape = conv2d.declaration.shape_of(conv2d.declaration.signature.bind(vt.Call(*made)))
    assert shape.items() >= (LAYER | more).items()


def test_every_layer_has_its_default_and_a_choice_of_others():
    layers = [(1, 1, 1), (3, 64, 1), (4, 4, 1), (96, 96, 96), (128, 128, 32), (256, 512, 1)]
    for (c, k, groups), size, r, layout in itertools.product(layers, [1, 56], [1, 3], ["nchw", "nhwc"]):
        shape = {"N": size, "C": c, "H": size, "W": size, "K": k, "R": r, "S": r, "groups": groups}
        shape |= {"stride": 1, "layout": layout}
        assert conv2d.declaration.applies(conv2d.declaration.default(shape), shape), shape
        assert len(list(itertools.islice(conv2d.declaration.space_for(shape, None), 3))) == 3, shape


@each_algorithm
def test_every_algorithm_compiles(compiled, config, target):
    *packs, product = compiled("conv2d", LAYER | {"padding": 1}, config=config, target=target)
    assert len(packs) == config.get("REPACK", False)
    if packs and target != "gfx942":
        assert "cp.async.cg" in product["loads"] and "ld.global" not in str(product["loads"])


def test_no_gathered_element_is_taken_to_follow_its_neighbour(compiled):
    """With this stride none does. Triton 3.9 would believe a hint that says so, and load at `address + 2`."""
    [product] = compiled("conv2d", LAYER | {"stride": 2, "padding": 2}, config=CONFIGS["in place"])
    offsets = re.findall(
        r"ld\.global\.b16 .* \+ (\d+) \]", Path(product["files"]["gemm_kernel.ptx"]).read_text()
    )
    assert set(offsets) == {"0"}


def test_channels_last_operands_are_not_repacked(compiled):
    [product] = compiled("conv2d", LAYER | {"padding": 1, "layout": "nhwc"}, config=CONFIGS["repacked"])
    assert "cp.async.cg" in product["loads"] and "ld.global" not in str(product["loads"])


@pytest.mark.gpu
@with_library
def test_every_algorithm_passes_the_checker(config):
    sizes = [LAYER | {"C": 4, "K": 8, "padding": 1, "bias": True}]
    vt.check(conv2d, sizes, config, dtype="bfloat16")
    vt.check(conv2d, sizes, config, dtype="float32", quick=True)


@pytest.mark.gpu
@each_algorithm
def test_offsets_past_32_bits(device, config):
    x = torch.zeros(2**15 + 1, 4, 128, 128, dtype=torch.float16, device=device)
    x[-1], weight = make((4, 128, 128), device), make((4, 2, 2, 2), device)
    got = conv2d(x, weight, padding=1, groups=2, config=config)
    torch.testing.assert_close(
        got[-2:], functional.conv2d(x[-2:], weight, padding=1, groups=2), rtol=2e-3, atol=2e-3
    )


@pytest.mark.gpu
@pytest.mark.parametrize("config", [CONFIGS["repacked"], LIBRARY], ids=["repacked", "library"])
def test_a_captured_graph_reads_new_values(device, config):
    x, weight, graph = make((2, 1, 4, 20), device), make((1, 1, 3, 1), device), torch.cuda.CUDAGraph()
    expected = conv2d(x, weight, config=config)
    with torch.cuda.graph(graph):
        got = conv2d(x, weight, config=config)
    x.neg_()
    graph.replay()
    assert torch.equal(got, -expected)
