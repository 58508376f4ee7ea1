"""What the interpreter cannot show: bfloat16, the tensor cores' rounding, TMA, and a whole job."""

from dataclasses import replace

import pytest
import torch
from layers import DENSE, EXPERTS, TILE, check

import veritune as vt
from veritune.tuner.engines.layers import joined, split

pytestmark = [pytest.mark.gpu, pytest.mark.triton]
LARGE_TILE = TILE | {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 128}


def enlarged(layer):
    blocks = {"block_n": layer.block_n and 128, "block_k": layer.block_k and 128}
    return replace(layer, M=333, N=256, K=7168, **blocks)


@pytest.mark.parametrize("layer", [*EXPERTS.values(), DENSE], ids=[*EXPERTS, "dense"])
def test_a_long_sum_in_bfloat16_is_within_the_tolerance(engine, layer):
    config = LARGE_TILE | ({"SPLIT_K": 1} if engine.name == "vllm" and layer.E else {})
    config |= {"BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32} if layer.has_groups else {}  # Or it compiles slowly.
    check(engine.kernel(layer.kind), enlarged(layer), config, "cuda", torch.bfloat16)


def test_the_second_product_reads_its_input_through_tma(engine):
    row = joined(LARGE_TILE, LARGE_TILE | {"USE_TMA": True})
    got = check(engine.kernel("moe"), enlarged(EXPERTS["block fp8"]), row, "cuda", torch.bfloat16)
    assert (got.slots is not None) == (
        engine.name == "sglang" or torch.cuda.get_device_capability() == (9, 0)
    )


def test_the_engines_loader_returns_the_rows_that_were_tuned(engine, launcher, tmp_path, monkeypatch):
    sizes = {"experts": 8, "top_k": 2, "hidden_size": 512, "intermediate_size": 256}
    sizes |= {"quant": "fp8", "block_shape": [128, 128], "gemms": [(512, 512)], "engine": engine.name}
    tables = vt.tables(out=tmp_path, batch_sizes=[16, 512], max_batch_size=1024, trials=8, **sizes)
    assert [table.path is not None for table in tables] == [True] * (3 if engine.name == "sglang" else 2)
    assert all(row.before_us and row.after_us for table in tables for row in table.rows)
    monkeypatch.setenv(engine.variable, str(tmp_path))
    for table in (table for table in tables if table.kind == "moe"):
        for row in table.rows:
            layer = replace(DENSE, **table.sizes, M=row.covers[1])
            assert split(launcher.present_row(layer))[table.is_down] == row.config
    assert all(table.passed for table in vt.tables(out=tmp_path, check=True, max_batch_size=1024, **sizes))
