import ast
import itertools

import numpy
import pytest
import torch
from facts import entry, entry_for_tile, scope

import veritune as vt
from veritune.storage.bucket import Bucket
from veritune.storage.records import Revocation
from veritune.tuner.declare.applicability import applicability

H200 = "k", "NVIDIA H200", "bfloat16"


@pytest.fixture
def exported(db, tmp_path):
    def exported(*records, **options):
        db.add(records)
        db.export(tmp_path / "winners.py", format="python", **options)
        text, names = (tmp_path / "winners.py").read_text(), {}
        assert not any(isinstance(node, ast.Import | ast.ImportFrom) for node in ast.walk(ast.parse(text)))
        exec(text, names)
        return names["best"], text

    return exported


def kernel_with(where):
    @vt.tunable(space={"B": [1, 4, 6, 8]}, shape=lambda m, n: {"m": m, "n": n}, where=where)
    def k(m, n, x, *, config):
        return x

    return k


def winner(kernel, block, m, n, **fields):
    bucket, config, shape = Bucket(m=m, n=n), {"B": block}, {"m": 24, "n": 24}
    applies = applicability(kernel.declaration, config, bucket, shape)
    here = kernel.query(vt.Call(24, 24, torch.ones(1))).scope
    return entry(0, scope=here, bucket=bucket, config=config, shape=shape, applies=applies, **fields)


@pytest.mark.parametrize(
    "where",
    [
        None,
        lambda c, s: s["n"] % c["B"] == 0,
        lambda c, s: c["B"] == 1 or (s["m"] % c["B"] == 0 and 2 * c["B"] <= s["n"] <= 7 * c["B"]),
    ],
    ids=["anywhere", "divisible", "bounded"],
)
def test_the_module_agrees_with_the_lookup_at_every_size(exported, where):
    kernel = kernel_with(where)
    entries = [
        winner(kernel, 8, (17, 32), (17, 32), time_us=1),
        winner(kernel, 6, (17, 32), (17, 32), time_us=2),
        winner(kernel, 4, (24, 24), (9, None)),
        winner(kernel, 6, (20, 36), (2, 64)),
        wrong := winner(kernel, 1, (1, 64), (1, 64)),
    ]
    best, _ = exported(*entries, Revocation(scope=wrong.scope, config={"B": 1}, shape=wrong.shape, reason=""))
    served = set()
    for m, n in itertools.product((16, 17, 18, 24, 32, 33, 36, 37), (*range(1, 67), 2**40, 2**40 + 1)):
        found = kernel.lookup(m, n, torch.ones(1))
        config = best("k", wrong.device, torch.float32, m=m, n=n)
        assert config == (found.config if found.source == "exact" else None), (m, n)
        served.add(config and config["B"])
    assert served == {None, 4, 6, 8}


def test_where_no_rule_describes_where_only_the_checked_shapes_are_held(exported, caplog):
    kernel = kernel_with(lambda c, s: s["m"] * s["n"] <= 800)
    stored = winner(kernel, 4, (17, 32), (17, 32), checked=[{"m": 24, "n": 24}])
    best, _ = exported(stored)
    found = [best("k", stored.device, "float32", m=n, n=n) for n in (24, 32)]
    assert found == [{"B": 4}, None] and "no simple rule" in caplog.text


def test_an_early_entry_holds_for_what_its_checked_shapes_have_in_common(exported):
    best, _ = exported(entry(1, checked=[{"n": n} for n in (384, 320, 448)]))
    assert [n for n in range(600) if best(*H200, n=n)] == [320, 384, 448]


def test_anything_that_was_not_checked_is_none(exported):
    imported = entry(2, 1, 8, scope=scope(arch="imported"), evidence="imported")
    best, text = exported(entry(1, 1, 1, scope=scope(arguments={"x": "bfloat16 order=1,0"})), imported)
    best(*H200, n=1).clear()
    assert (
        best(*H200, n=numpy.int64(1)) == best(kernel="k", device=H200[1], dtype=H200[2], n=1) == {"BLOCK": 1}
    )
    for sizes in ({}, {"n": 2}, {"n": True}, {"n": 1.0}, {"n": "1"}, {"n": 1, "m": 1}):
        assert best(*H200, **sizes) is None
    assert best("k", "NVIDIA H20", "bfloat16", n=1) is best("k", H200[1], "float16", n=1) is None
    for line in ("code: c", "compiler: triton 3.6.0", "x: bfloat16 order=1,0"):
        assert f"#     {line}\n" in text


@pytest.mark.parametrize(
    ("other", "name"),
    [
        ({"code": "new"}, "code"),
        ({"compiler": "triton 3.9.0"}, "compiler"),
        ({"sm_count": 60}, "sm_count"),
        ({"arguments": {"x": "bfloat16 unaligned"}}, "x"),
        ({"conditions": {"env FAST": "1"}}, "env FAST"),
    ],
)
def test_scopes_that_it_cannot_tell_apart_are_refused_by_name(exported, tmp_path, other, name):
    with pytest.raises(vt.InputError, match=rf"best\('k', 'NVIDIA H200', 'bfloat16'\).* differ in {name} "):
        exported(entry(1), entry(2, 1, 8, scope=scope(**other)))
    assert not (tmp_path / "winners.py").exists()


def test_text_stays_text(exported):
    text = 'é\'"""{x}\\\r\nraise SystemExit\0\u2028'
    odd = scope(kernel=text, device=text, code=text, compiler=text, arguments={text: text})
    shape = {text: text, "kernel": 3}
    best, _ = exported(entry(1, scope=odd, shape=shape, bucket=Bucket.exact(shape), config={text: text}))
    assert best(text, text, "bfloat16", **shape) == {text: text}


@pytest.mark.slow
def test_a_tuned_winner_is_held_where_the_lookup_serves_it(exported):
    @vt.tunable(
        space={"B": [8]},
        where=lambda c, s: s["n"] % c["B"] == 0,
        shape=lambda x: {"n": len(x)},
        buckets="pow2",
        inputs=lambda n: (torch.randn(n),),
        reference=torch.neg,
    )
    def k(x, *, config):
        return -x

    [result] = vt.tune(k, [{"n": 48}], device="cpu")
    assert result.entry.applies == {"n": [40, 64, 8]} and result.entry.origin.definition
    best, _ = exported()
    assert [n for n in range(99) if best("k", result.device, "float32", n=n)] == [40, 48, 56, 64]


@pytest.mark.parametrize(("old", "new"), [("aa", "bb"), ("bb", "aa")])
def test_a_refusal_suggests_the_newest_code(exported, old, new):
    with pytest.raises(vt.InputError, match=f"--only 'code={new}'"):
        exported(entry(1, scope=scope(code=old)), entry(2, scope=scope(code=new), created="2026-02-01"))


def test_winners_for_two_assumed_values_are_refused_until_one_is_chosen(exported):
    with pytest.raises(vt.InputError, match=r"differ in \$TILE \(16 or 32\)"):
        exported(entry_for_tile(1, "16", time_us=5), entry_for_tile(2, "32"))
    best, _ = exported(only={"$TILE": "32"})
    assert best("k", "NVIDIA H200", "bfloat16", n=300) == {"BLOCK": 2}
