"""Which configs of reduce apply, what they compile into, and when they decline."""

import itertools

import pytest
import torch

import veritune as vt
from veritune.kernels import reduce
from veritune.storage.records import Origin

pytestmark = [
    pytest.mark.triton,
    pytest.mark.filterwarnings("ignore::veritune.MissWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:triton.runtime.interpreter"),
]
BLOCKS = {"BLOCK_OUT": 32, "BLOCK_N": 32, "SPLIT": 8, "num_warps": 4, "num_stages": 1}


def sizes(outer, n, inner, op="sum"):
    return {"outer": outer, "n": n, "inner": inner, "op": op}


def configs(shape):
    return list(reduce.declaration.space_for(shape, None))


def store_winner(db, x, config):
    question = reduce.query(vt.Call(x, 1))
    shape, bucket = dict(question.shape), reduce.declaration.buckets.of(question.shape, None)
    found = {"time_us": 1, "evidence": "reference", "origin": Origin(tool="test", host="here")}
    db.add([vt.Entry(scope=question.scope, bucket=bucket, config=config, shape=shape, **found)])


@pytest.fixture
def deterministic_mode():
    # The public function imports Inductor, which takes seconds.
    yield torch._C._set_deterministic_algorithms
    torch._C._set_deterministic_algorithms(False)


def test_atomics_decline_a_deterministic_call(device, deterministic_mode):
    x, atomic = torch.ones(2, 64, device=device), {"strategy": "atomic", **BLOCKS}
    with pytest.raises(vt.NotApplicable, match="not deterministic"):
        reduce(x, 1, deterministic=True, config=atomic)
    deterministic_mode(True)
    with pytest.raises(vt.NotApplicable, match="not deterministic"):
        reduce(x, 1, config=atomic)


def test_a_stored_atomic_winner_gives_way_only_to_deterministic_calls(db, device, deterministic_mode):
    x = torch.ones(1, 8192, device=device)
    store_winner(db, x, next(each for each in configs(sizes(1, 8192, 1)) if each["strategy"] == "atomic"))
    assert reduce.lookup(x, 1).config["strategy"] == "atomic"
    assert reduce.lookup(x, None, keepdim=True).source == "exact"
    assert reduce(x, 1, deterministic=True).item() == 8192
    assert reduce.lookup(x, 1, deterministic=True).config["strategy"] != "atomic"
    deterministic_mode(True)
    assert reduce.lookup(x, 1).config["strategy"] != "atomic"
    deterministic_mode(False)
    assert reduce.lookup(x, 1).config["strategy"] == "atomic"


def test_tuning_in_deterministic_mode_leaves_atomics_out(deterministic_mode):
    shape = sizes(8, 2**14, 1)
    assert {each["strategy"] for each in configs(shape)} == {"block", "atomic", "two_pass", "last_block"}
    deterministic_mode(True)
    assert {each["strategy"] for each in configs(shape)} == {"block", "two_pass", "last_block"}


def test_default_applies_to_every_shape_and_is_deterministic(deterministic_mode):
    deterministic_mode(True)
    for each in itertools.product([0, 1, 3, 20, 100, 1000, 5000, 2**16, 2**23, 2**32], repeat=3):
        shape = sizes(*each)
        assert reduce.declaration.applies(reduce.declaration.default(shape), shape), shape


def test_sizes_follow_memory_and_not_the_order_of_axes(device):
    x = torch.empty(2, 3, 5, 7, device=device)
    assert reduce.query(vt.Call(x.permute(3, 2, 0, 1), 1)).shape == sizes(6, 5, 7)
    assert reduce.query(vt.Call(x, (0, 2))).shape == sizes(3, 10, 7)
    for each in itertools.product([0, 1, 3], repeat=3):
        assert reduce.query(vt.Call(x.new_empty(each), 1)).shape == sizes(*each)


@pytest.mark.parametrize("n", [5, 2**16])
def test_products_that_are_tuned_on_neither_vanish_nor_overflow(device, n):
    x, dim, _ = reduce.declaration.inputs(8, n, 1, torch.float16, torch.device(device), "prod")
    products = x.double().prod(dim).abs()
    assert products.min() > 2**-10 and products.max() < 2**10 and products.unique().numel() > 1


@pytest.mark.parametrize(
    ("strategy", "shape"),
    [
        ("block", sizes(64, 4095, 1, "amin")),
        ("atomic", sizes(1, 4096, 20, "logsumexp")),
        ("two_pass", sizes(1, 8191, 8191)),
        ("last_block", sizes(2**17, 2**10, 64, "argmax")),
    ],
)
def test_compiles_with_wide_loads_whatever_the_rows(compiled, strategy, shape, target):
    binaries = compiled("reduce", shape, config={"strategy": strategy, **BLOCKS}, target=target)
    assert len(binaries) == (2 if strategy in ("atomic", "two_pass") else 1)
    assert target == "gfx942" or any(load.endswith("v4.b32") for load in binaries[0]["loads"])
