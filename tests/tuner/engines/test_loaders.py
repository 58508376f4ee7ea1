"""What we assume about the engines, held to their own loaders and to the tables that they ship."""

import importlib
import inspect
from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton
from layers import DENSE, EXPERTS, TILE, arguments_for

from veritune.storage.formats.tables import Table
from veritune.tuner.engines.layers import Layer, joined, split
from veritune.tuner.engines.plan import BATCH_SIZES, TablePlan
from veritune.tuner.engines.routing import BLOCKS
from veritune.tuner.scope.devices import Device

pytestmark = pytest.mark.triton
H100 = Device("NVIDIA H100 80GB HBM3", "sm_90", 132, 227 * 1024, is_gpu=True)
QWEN = Layer(E=128, N=384, K=2048, topk=8)
DEEPSEEK = Layer(E=256, N=256, K=7168, topk=8, quant="fp8_w8a8", block_n=128, block_k=128)


@pytest.fixture
def on_gpu(engine, launcher, monkeypatch):
    """Tells the engine's loaders the name of their GPU."""

    def name(model):
        for module in (launcher.moe, launcher.gemm, getattr(launcher, "loader", None)):
            monkeypatch.setattr(module or launcher.moe, "get_device_name", lambda: model, raising=False)
        for module in (launcher.moe, launcher.gemm):
            as_file = model.replace(" ", "_")
            monkeypatch.setattr(
                module, "get_device_name_as_file_name", lambda text=as_file: text, raising=False
            )

    name(H100.name)
    return name


def save(engine, layer, folder, rows, model=H100.name, down=False):
    path = folder / engine.table_name(layer, model, down=down).path(engine.name, triton.__version__)
    Table(rows).save(path)
    return path


@pytest.mark.parametrize("model", [H100.name, "NVIDIA H200 NVL"])
@pytest.mark.parametrize("layer", EXPERTS.values(), ids=EXPERTS)
def test_the_loader_finds_a_table_by_our_name(engine, launcher, on_gpu, layer, model, tmp_path, monkeypatch):
    on_gpu(model)
    save(engine, layer, tmp_path, {1: TILE | {"num_stages": 7}}, model)
    monkeypatch.setenv(engine.variable, str(tmp_path))
    assert launcher.present_row(layer)["num_stages"] == 7


def test_we_name_each_format_as_the_engine_does(engine, launcher):
    if engine.name == "vllm":
        name_of = importlib.import_module("vllm.model_executor.layers.fused_moe.config")._get_config_dtype_str
    else:
        name_of = launcher.loader.get_config_dtype_str
    for layer in EXPERTS.values():
        flags = {flag: True for flag in inspect.signature(name_of).parameters if flag == f"use_{layer.quant}"}
        assert engine.table_name(layer, "H100").sizes["quant"] == name_of(torch.bfloat16, **flags)


def test_a_row_is_picked_for_the_range_that_it_is_checked_on(engine, launcher, on_gpu, tmp_path, monkeypatch):
    save(engine, DEEPSEEK, tmp_path, {m: TILE | {"GROUP_SIZE_M": m} for m in BATCH_SIZES})
    down = TILE | {"USE_TMA": True}
    save(engine, DEEPSEEK, tmp_path, {m: down | {"GROUP_SIZE_M": -m} for m in BATCH_SIZES}, down=True)
    monkeypatch.setenv(engine.variable, str(tmp_path))
    ranges = TablePlan(engine, [], "bfloat16", None, 16_384).ranges(BATCH_SIZES)
    assert (ranges[0], ranges[-1]) == ((1, 1), (3585, 16_384))
    for key, ends in zip(BATCH_SIZES, ranges, strict=True):
        expected = joined(TILE | {"GROUP_SIZE_M": key}, down | {"GROUP_SIZE_M": -key})
        assert [launcher.present_row(replace(DEEPSEEK, M=tokens)) for tokens in ends] == [expected] * 2


def test_the_present_choice_is_the_shipped_row_or_else_the_default(engine, launcher, on_gpu):
    for layer, ask in (
        (QWEN, launcher.present_row),
        (replace(DEEPSEEK, E=0, N=7168, K=2048), launcher.present_dense_row),
    ):
        on_gpu("NVIDIA H200")
        name = engine.table_name(layer, "NVIDIA H200")
        shipped = Table.load(engine.find(name, engine.own_folder(layer.kind), triton.__version__))
        assert split(ask(replace(layer, M=64)))[0] == shipped.rows[64]
    assert launcher.present_row(replace(QWEN, M=64, E=127))["BLOCK_SIZE_M"] in BLOCKS


@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_sglang_keeps_its_own_tables_under_our_folder(engine, launcher, on_gpu, tmp_path, monkeypatch):
    other = replace(QWEN, M=64, N=192)
    before = launcher.present_row(other)
    save(engine, QWEN, tmp_path, {1: TILE})
    monkeypatch.setenv(engine.variable, str(tmp_path))
    assert launcher.present_row(other) != before
    engine.keep_own_tables(tmp_path)
    assert (launcher.present_row(other), launcher.present_row(replace(QWEN, M=64))) == (before, TILE)


def test_a_dense_table_is_installed_where_the_loader_reads_and_the_first_is_kept(
    engine, launcher, on_gpu, tmp_path, monkeypatch
):
    package = tmp_path / "package"
    folder = package / engine.folders["gemm"]
    source = engine.own_folder("gemm").parent / launcher.gemm.__name__.rpartition(".")[2]
    assert launcher.gemm.__file__ == f"{source}.py"
    monkeypatch.setattr(type(engine), "package", package)
    monkeypatch.setattr(launcher.gemm, "__file__", str(folder.with_name("module.py")))
    shipped = save(engine, DENSE, folder, {1: TILE})
    for stages in (6, 7):
        engine.install(save(engine, DENSE, tmp_path, {1: TILE | {"num_stages": stages}}))
        assert launcher.present_dense_row(DENSE)["num_stages"] == stages
    assert Table.load(shipped.with_suffix(".json.orig")).rows == {1: TILE}


def test_the_dense_default_is_the_one_that_the_engine_launches(engine, launcher, on_gpu, device):
    _, tokens, weights, *_ = arguments_for(engine.kernel("gemm"), DENSE, torch.float16, device)
    with mock.patch.object(launcher.gemm, launcher.kernels[-1].fn.__name__) as kernel:
        launcher.dense_product(
            tokens.values, weights.values, tokens.scales, weights.scales, DENSE.block_shape
        )
    launched = kernel.__getitem__.return_value.call_args.kwargs
    assert launcher.present_dense_row(DENSE) == {name: launched[name] for name in TILE}


@pytest.mark.parametrize(("tokens", "ep"), [(1, 1), (15, 1), (16, 1), (17, 1), (17, 4), (999, 1)])
def test_the_sorted_pairs_are_as_long_as_the_engines(engine, launcher, tokens, ep):
    layer = replace(QWEN, M=tokens, ep=ep)
    home = launcher.moe.__package__ if engine.name == "vllm" else launcher.loader.__package__
    module = importlib.import_module(f"{home}.moe_align_block_size")
    ids, experts = torch.zeros(tokens, 8, dtype=torch.int32), 128 * (ep if engine.name == "vllm" else 1)
    compiled = {"ops": mock.Mock(), "sgl_moe_align_block_size": mock.Mock(), "_is_cuda": False}
    with mock.patch.multiple(module, create=True, **compiled, _SGLANG_EXPERIMENTAL_LORA_OPTI=False):
        for block in BLOCKS:
            assert len(module.moe_align_block_size(ids, block, experts)[0]) == launcher.slot_count(
                layer, block
            )


@pytest.mark.parametrize("layer", [QWEN, replace(DEEPSEEK, N=384)], ids=["bf16", "block fp8"])
def test_the_space_has_the_tiles_of_a_shipped_table(engine, launcher, layer):
    layer = replace(layer, E=128, K=2048) if engine.name == "sglang" else layer
    path = engine.find(engine.table_name(layer, H100.name), engine.own_folder("moe"), "0")
    left_out = []
    for tokens, row in Table.load(path).rows.items():
        space = engine.kernel("moe").declaration.space_for(replace(layer, M=tokens).sizes, H100)
        launched = {"BLOCK_SIZE_K": min(row["BLOCK_SIZE_K"], layer.block_k or 256), "GROUP_SIZE_M": 1}
        left_out += [] if {name: row[name] for name in TILE} | launched in space else [(tokens, row)]
    assert left_out == []


@pytest.mark.parametrize("block", [0, None, 24])
def test_a_spoilt_row_is_its_own_space_so_that_its_check_can_reject_it(engine, block):
    row = TILE | {"BLOCK_SIZE_M": block}
    shape = replace(DEEPSEEK, M=4096).starting_from(row).sizes
    assert list(engine.kernel("moe").declaration.space_for(shape, H100)) == [row]


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (replace(QWEN, M=64), (1,)),
        (replace(QWEN, M=4096), (1, 16)),
        (replace(DEEPSEEK, E=0, M=4096), (1, 16, 32, 64)),
    ],
)
def test_tiles_are_grouped_only_as_far_as_they_share_weights(engine, layer, expected):
    space = engine.kernel(layer.kind).declaration.space_for(layer.sizes, H100)
    assert space.axes["GROUP_SIZE_M"] == expected
