"""What the interpreter cannot show: that each kernel compiles for a GPU, and into what."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.triton

QK = {"B": 1, "L": 512, "S": 512, "H": 1, "D": 128, "k": 8}
QK_BLOCKS = {"BLOCK_L": 16, "BLOCK_S": 32, "num_warps": 4, "num_stages": 2}
SUM_BLOCKS = {"BLOCK_OUT": 32, "BLOCK_N": 128, "num_warps": 4, "num_stages": 1, "SPLIT": 4}


def qk_topk(algorithm, dtype="bfloat16", **sizes):
    return ["qk_topk", QK | sizes, dtype, {"algorithm": algorithm, **QK_BLOCKS}]


def reduce(strategy, outer, n, inner):
    sizes = {"outer": outer, "n": n, "inner": inner, "op": "sum"}
    return ["reduce", sizes, "bfloat16", {"strategy": strategy, **SUM_BLOCKS}]


CALLS = {
    "insertion": qk_topk("insertion"),
    "insertion, odd sizes": qk_topk("insertion", L=257, S=301),
    "insertion, float32": qk_topk("insertion", "float32", k=1),
    "bitonic": qk_topk("bitonic", k=3),
    "block": reduce("block", 16384, 4096, 1),
    "block, 64-bit": reduce("block", 2**17, 2**10, 64),
    "atomic": reduce("atomic", 1, 16384, 4096),
    "two_pass": reduce("two_pass", 64, 512, 20),
}


@pytest.fixture(scope="module")
def compiled():
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("compile_kernels.py")],
        input=json.dumps(list(CALLS.values())),
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return dict(zip(CALLS, map(json.loads, done.stdout.splitlines()), strict=True))


def test_every_algorithm_and_strategy_compiles_for_sm_90(compiled):
    for name, binaries in compiled.items():
        assert len(binaries) == (2 if name == "two_pass" else 1), name
        assert all(binary["shared"] <= 99 * 1024 for binary in binaries), name


def test_float32_scores_do_not_use_tf32(compiled):
    assert not compiled["insertion, float32"][0]["tf32"]


def test_one_binary_serves_a_bucket_of_queries_and_keys(compiled):
    assert compiled["insertion"][0]["hash"] == compiled["insertion, odd sizes"][0]["hash"]


def test_sums_load_as_widely_as_the_sizes_allow(compiled):
    for name in ("block", "block, 64-bit", "atomic"):
        assert compiled[name][0]["loads"] == ["ld.global.v4.b32"], name
    assert compiled["two_pass"][0]["loads"] == ["ld.global.v2.b32"]  # Rows of 20 start on 8 bytes.
