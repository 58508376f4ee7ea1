import random

import numpy as np
import pytest
import torch
from toys import matrix, rows_and_cols

import veritune as vt
from veritune.tuner.declare.buckets import Buckets, override_rule, override_text
from veritune.tuner.declare.space import Space


def declare(**declared):
    def scale(x, out=None, *, config):
        return x

    return vt.tunable(**{"space": {"BLOCK": [1, 2]}} | declared)(scale)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"space": {}}, "scale's space is empty"),
        ({"space": []}, "scale's space is empty"),
        ({"space": {"BLOCK": []}}, '"BLOCK" in scale\'s space has no values'),
        ({"space": {"BLOCK": 64}}, '"BLOCK" .* must be a list'),
        ({"space": {"mode": "fast"}}, '"mode" .* must be a list'),
        ({"space": {"BLOCK": [(1, 2)]}}, '"BLOCK" .* a tuple'),
        ({"space": {"scale": [float("nan")]}}, '"scale" .* finite'),
        ({"space": None}, "needs a space"),
        ({"default": [64]}, "scale's default must be a dict"),
        ({"buckets": "pow"}, 'Did you mean "pow2"'),
        ({"buckets": [256, 16]}, "must increase"),
        (
            {"shape": rows_and_cols, "buckets": {"col": "pow2"}},
            '"col", but no such size. Its sizes are rows and cols',
        ),
        ({"inputs": matrix, "buckets": {"col": "pow2"}}, '"col", but no such size'),
        ({"shape": lambda y: {}}, '`shape` takes "y", but the kernel has no such argument'),
        ({"shape": lambda x: {"n": 1}, "inputs": matrix}, '`inputs` takes "rows", but it has no such size'),
        ({"outputs": "output"}, 'outputs names "output".*Did you mean "out"'),
        ({"unscoped": "keepdim"}, 'unscoped names "keepdim"'),
        ({"outputs": ["out"], "mutates": ["out"]}, '"out" in more than one'),
        ({"fallback": ["closest"]}, 'fallback names "closest"'),
        ({"precision": "fp16"}, "precision"),
        ({"reference": 3}, "reference must be a function"),
        ({"where": lambda config: True}, r"where must be a function of \(config, shape\)"),
        ({"buckets": {"rows": "pow2"}}, '"rows", but no such size. With no `shape`'),
        ({"reference": lambda a, b, c: a}, "reference takes a, b and c"),
        ({"compare": torch.testing.assert_close}, r"compare must be a function of \(got, expected, args\)"),
        ({"name": ""}, "name must be text"),
    ],
)
def test_a_mistake_is_named_when_it_is_made(declared, message):
    with pytest.raises(vt.DeclarationError, match=message):
        declare(**declared)


def test_a_kernel_must_take_a_config():
    with pytest.raises(vt.DeclarationError, match='no parameter "config"'):
        vt.tunable(space={"a": [1]}, name="f")(lambda x: x)


def test_a_rule_for_a_size_that_only_a_call_reveals_is_named_at_that_call():
    with pytest.raises(vt.DeclarationError, match=r'"x_2", but no such size\. Its sizes are x_0 and x_1'):
        declare(buckets={"x_2": "pow2"})(torch.ones(2, 2))


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("exact", {0: (0, 0), 5: (5, 5)}),
        ("pow2", {0: (0, 0), 1: (1, 1), 2: (2, 2), 3: (3, 4), 8: (5, 8), 9: (9, 16), -1: (-1, -1)}),
        ("min2", {0: (0, 0), 1: (1, 1), 2: (2, None), 99: (2, None)}),
        ("zero_nonzero", {0: (0, 0), 1: (1, None), 99: (1, None)}),
        ([16, 256], {0: (0, 0), 1: (1, 16), 16: (1, 16), 17: (17, 256), 257: (257, None)}),
    ],
)
def test_bucket_rules(rule, expected):
    assert {size: Buckets.parse(rule, "k").of({"n": size})["n"] for size in expected} == expected


@pytest.mark.parametrize(
    ("text", "expected"), [("min2", (2, None)), ("16,256", (17, 256)), ("[16, 256]", (17, 256))]
)
def test_an_override_replaces_rules_and_leaves_exact_sizes(text, expected):
    bucket = Buckets.parse({"n": "pow2"}, "k").of({"n": 100, "k": 8, "op": "sum"}, override_rule(text))
    assert bucket == {"n": expected, "k": (8, 8), "op": "sum"}


def test_an_override_by_name_leaves_the_other_rules():
    text = override_text({"m": [16, 256], "k": "pow2"})
    buckets = Buckets.parse({"m": "pow2", "n": "pow2"}, "k")
    bucket = buckets.of({"m": 100, "n": 100, "k": 7}, override_rule(text))
    assert (text, bucket) == ("m=16,256;k=pow2", {"m": (17, 256), "n": (65, 128), "k": (7, 7)})


def test_a_space_is_the_union_of_its_grids_with_each_config_once():
    space = Space.parse(
        [{"a": [1, True, 1], "b": np.arange(1)}, {"b": [0], "a": [1, 2]}, {"c": [None]}], "it"
    )
    assert repr([dict(c) for c in space]) == repr(
        [{"a": 1, "b": 0}, {"a": True, "b": 0}, {"b": 0, "a": 2}, {"c": None}]
    )
    assert {"a": 1.0, "b": 0} not in space


def test_a_vast_space_is_sampled_without_being_listed():
    space = Space.parse([{f"p{n}": range(10) for n in range(15)}, {"tiny": [0]}], "it")
    sample = space.where(lambda config: config.get("p0", 0) == 0).sample(50, random.Random(0), 10_000)
    assert len(sample) == 50 and {"tiny": 0} in sample


def test_an_incomplete_config_is_told_all_that_it_lacks():
    @vt.tunable(space=[{"way": ["a"], "X": [1], "Y": [1]}, {"way": ["b"], "X": [1], "Z": [1]}])
    def kernel(x, *, config):
        return config["X"] + {}["its own"]

    with pytest.raises(vt.InputError, match="kernel's config lacks X and Z"):
        kernel(torch.ones(1), config={"way": "b"})
    with pytest.raises(KeyError, match="its own"):
        kernel(torch.ones(1), config={"X": 1})


@pytest.mark.triton
def test_the_habits_of_triton_autotune_are_told_the_way_out():
    import triton

    from veritune.kernels.common.ranks import pack

    with pytest.raises(vt.DeclarationError, match=r"pack is a Triton function.*vt\.autotune"):
        vt.tunable(space={"BLOCK": [64]})(pack)
    with pytest.raises(vt.DeclarationError, match=r"holds a triton\.Config.*vt\.autotune"):
        vt.tunable(space=[triton.Config({"BLOCK": 64})], name="k")(lambda x, *, config: x)
