"""The engines' own kernels and launchers, against our references."""

import json
from dataclasses import replace
from pathlib import Path

import light_engines
import pytest
import torch
from layers import DENSE, EXPERTS, TILE, arguments_for, check
from programs import python

import veritune as vt
from veritune.tuner.engines.layers import CONCENTRATED, EVEN, ROUTINGS, SKEWED, Layer, joined
from veritune.tuner.engines.products import expect_interface, importing
from veritune.tuner.engines.routing import BLOCKS, Routes

pytestmark = pytest.mark.triton
TMA = TILE | {"USE_TMA": True}


def tile_for(engine, layer):
    return TILE | ({"SPLIT_K": 1} if engine.name == "vllm" and layer.has_groups else {})


@pytest.mark.parametrize("layer", [*EXPERTS.values(), DENSE], ids=[*EXPERTS, "dense"])
def test_every_format_agrees_with_the_reference(engine, layer, device):
    check(engine.kernel(layer.kind), layer, tile_for(engine, layer), device)


@pytest.mark.parametrize("name", ["int4 with zeros", "int8 groups with zeros"])
def test_the_reference_rounds_grouped_weights_as_the_kernel_does(engine, name, device):
    kernel, layer = engine.kernel("moe"), EXPERTS[name]
    arguments = arguments_for(kernel, layer, torch.float16, device)
    exact, _ = kernel.declaration.reference(*arguments[1:3])
    got = kernel(*arguments, config=tile_for(engine, layer)).up.flatten(0, -2)
    assert (got == exact.half()).float().mean() > 0.95  # The others differ by the order of the sum.


@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
@pytest.mark.parametrize("name", ["16 bits", "block fp8", "experts on two GPUs"])
def test_sglang_sorts_between_the_products_for_tma(engine, name, device):
    got = check(engine.kernel("moe"), EXPERTS[name].starting_from(TMA), TMA | {"BLOCK_SIZE_N": 32}, device)
    assert len(got.up) > EXPERTS[name].pairs


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_vllm_follows_a_down_row_only_to_sort_for_tma(engine, launcher, device, monkeypatch):
    monkeypatch.setattr(light_engines.device, "capability", 90)
    monkeypatch.setattr(launcher.moe, "current_platform", light_engines.platform)
    layer = Layer(M=3, E=1, N=128, K=4096, topk=1, routing=1, quant="fp8_w8a8", block_n=128, block_k=128)
    up, down = (
        TILE | {"BLOCK_SIZE_N": n, "BLOCK_SIZE_K": 128} for n in (256, 2048 if device == "cpu" else 128)
    )
    kernel, pretend = engine.kernel("moe"), device == "cpu"
    # The interpreter's bfloat16 is good enough here, where it only rounds the output.
    got = check(kernel, layer, joined(up, down | {"USE_TMA": True}), device, torch.bfloat16, pretend=pretend)
    assert got.slots is not None
    unusable = joined(up, {"USE_TMA": False})
    assert check(kernel, replace(layer, K=128), unusable, device).slots is None


@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_sglang_splits_a_thin_dense_product(engine, device, monkeypatch):
    monkeypatch.setattr(light_engines.device, "capability", 90)
    check(engine.kernel("gemm"), DENSE, TILE | {"SWAP_AB": True, "SPLIT_K": 2}, device)


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_step_that_spans_two_scales_is_wrong(engine, device):
    with pytest.raises(AssertionError, match="the product differs in 5 of 5 rows"):
        check(engine.kernel("gemm"), DENSE, TILE | {"BLOCK_SIZE_K": 128}, device)


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_row_that_the_engine_did_not_read_does_not_pass(engine, device, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(vt.NotApplicable, match="vLLM reads no table"):
        check(engine.kernel("gemm"), DENSE, TILE | {"BLOCK_SIZE_K": 128}, device)


@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_sglangs_experts_are_wrong_with_a_step_that_spans_two_scales(engine, device):
    with pytest.raises(AssertionError, match="the first product differs in 10 of 10 rows"):
        check(engine.kernel("moe"), EXPERTS["block fp8"], TILE | {"BLOCK_SIZE_K": 128}, device)


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
@pytest.mark.parametrize("product", [0, 1])
@pytest.mark.parametrize("error", [0.1, torch.nan])
def test_one_wrong_element_of_either_product_is_found(engine, device, product, error):
    kernel, layer = engine.kernel("moe"), EXPERTS["fp8"]
    arguments = arguments_for(kernel, layer, torch.bfloat16, device)
    exact = kernel.declaration.reference(*arguments[1:3])
    got = [part.bfloat16() for part in exact]
    kernel.declaration.compare((*got, None), exact, arguments)
    got[product][-1, -1] += error
    with pytest.raises(AssertionError, match=f"the {['first', 'second'][product]} product differs in 1 of"):
        kernel.declaration.compare((*got, None), exact, arguments)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize(("ep", "shared"), [(1, 0), (1, 1), (4, 0)])
def test_every_pair_is_in_one_block_of_its_expert(launcher, routing, ep, shared, device):
    layer = Layer(M=300, E=16 + shared, N=1, K=1, topk=4, ep=ep, shared=shared, routing=routing)
    torch.manual_seed(0)
    routes = Routes.random(layer, launcher.slot_count, launcher.lists_foreign, torch.device(device))
    ids = routes.ids.flatten().tolist()
    assert all(len(own := [e for e in token if e >= 0]) == len(set(own)) for token in routes.ids.tolist())
    for block in BLOCKS:
        slots, owners, [total] = (
            part.tolist() for part in routes.sorted_for(block, launcher.slot_count(layer, block))
        )
        listed = {pair: owners[at // block] for at, pair in enumerate(slots[:total]) if pair < len(ids)}
        assert listed == {pair: e for pair, e in enumerate(ids) if e >= 0 or launcher.lists_foreign}
        assert total <= len(slots)
    if (ep, shared) == (1, 0):
        loads = sorted(ids.count(expert) for expert in range(16))
        busiest = {EVEN: (75, 75), SKEWED: (250, 300), CONCENTRATED: (300, 300)}.get(routing, (85, 200))
        assert busiest[0] <= loads[-1] <= busiest[1]
        assert (loads[0] == 0) == (routing == CONCENTRATED)


def test_the_scope_has_the_engines_version_and_none_of_its_state(engine, launcher, device):
    kernel = engine.kernel("moe")
    scope = kernel.query(vt.Call(*arguments_for(kernel, EXPERTS["fp8"], torch.float16, device))).scope
    assert (scope.dtype, json.loads(scope.arguments["engine"])) == ("float16", launcher.version)
    assert launcher.version.startswith(engine.known_to_work)
    assert "fused_moe_kernel" in [function.__name__ for function in kernel.code.functions]
    assert kernel.code.builds_binaries
    assert not kernel.code.holds_state()
    assert len(scope.model_dump_json()) < 4000


def test_an_interface_that_has_changed_is_named_with_the_versions_that_work(engine, launcher):
    message = f"get_w8a8_block_fp8_configs has changed: missing .* known to work with {engine.known_to_work}"
    with pytest.raises(vt.InputError, match=message), importing(engine):
        expect_interface(launcher.gemm, get_w8a8_block_fp8_configs="N K")


@pytest.mark.slow
def test_the_compile_pool_builds_for_hopper_and_most_batch_sizes_share_binaries(
    engine, with_engine, tmp_path
):
    env = with_engine | {"TRITON_INTERPRET": None, "TRITON_CACHE_DIR": str(tmp_path)}
    done = python(Path(__file__).with_name("compile_products.py"), engine.name, env=env)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["variants"] <= 3
    assert found["built"] >= 3
    assert found["left"] == 0
