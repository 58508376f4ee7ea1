"""A job checks under the caller's conditions, records what it saw read, and makes conditions again."""

import sys

import pytest
import torch
from programs import load

import veritune as vt
from veritune.storage.misses import summed
from veritune.storage.selection import Selection
from veritune.tuner.jobs.misses import MissTuner
from veritune.tuner.jobs.options import Options
from veritune.tuner.lookup.serving import flush_misses

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::veritune.MissWarning")]
HEAD = """
    import os, pathlib, time, torch, veritune as vt
    SIZED = dict(space={"fast": [False, True]}, shape=lambda x: {"n": len(x)}, buckets="pow2")
"""


def test_a_job_sees_what_the_caller_set_and_what_reading_the_code_cannot(db, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MY_FACTOR", "1")
    settings = load(tmp_path / "jobs_settings.py", "FACTOR = 1")
    kernel = load(
        tmp_path / "jobs_recorded.py",
        HEAD
        + """
    import jobs_settings
    BIAS = torch.zeros(())

    def factor(prefix="my"):
        return jobs_settings.FACTOR * int(os.environ[f"{prefix.upper()}_" + "factor".upper()])

    @vt.tunable(**SIZED, inputs=lambda n: (torch.randn(n),), reference=lambda x: x * factor())
    def scale(x, *, config):
        pathlib.Path(__file__).read_text()
        config["fast"] or time.sleep(0.003)
        return x + x if config["fast"] else x * factor() + BIAS
    """,
    ).scale
    settings.FACTOR, x = 2, torch.randn(8)
    [result] = vt.tune(kernel, [{"n": 8}])
    assert result.winner == {"fast": True} and kernel.lookup(x).source == "exact"
    [note] = [note for note in result.notes if "`version`" in note]
    assert "the contents of BIAS and the file jobs_recorded.py" in note
    monkeypatch.setenv("MY_FACTOR", "2")
    assert torch.equal(kernel(x), x * 4)
    assert '$MY_FACTOR is "2", tuned as "1"' in kernel.lookup(x).reason
    monkeypatch.setenv("MY_FACTOR", "1")
    assert kernel.lookup(x).source == "exact"
    flush_misses()
    tuner = MissTuner(db, Options())
    tuner.tune(kernel, tuner.waiting(None))
    assert "other settings ($MY_FACTOR)" in tuner.left[0]
    monkeypatch.setenv("MY_FACTOR", "2")
    tuner.tune(kernel, tuner.waiting(None))
    assert kernel.lookup(x).source == "exact" and not tuner.waiting(None)
    assert {each.assumed_values["$MY_FACTOR"] for each in db.entries("scale")} == {'"1"', '"2"'}
    assert vt.warmup(kernel) == 1
    del sys.modules["jobs_settings"]


GROW = """
    class Options:
        def __init__(self, shift):
            self.shift = shift

    def inputs(n):
        return torch.randn(n), torch.empty(n), Options(0)

    @vt.tunable(**SIZED, inputs=inputs, outputs="out", reference=lambda x, o: x * x + x + o.shift, version=%d)
    def grow(x, out, o, *, config):
        assert torch.is_autocast_enabled("cpu") and torch.get_float32_matmul_precision() == "high"
        if config["fast"] and len(x) != 8:  # So only another shape of the bucket shows the fault.
            torch.mul(x, x, out=out).add_(x + o.shift)
        else:
            config["fast"] or time.sleep(0.003)
            out.copy_(x * x + x + o.shift)
"""


def test_misses_and_verify_make_overlaps_attributes_and_modes_again(db, tmp_path):
    def in_modes(function, made):
        x = torch.randn(8)
        torch.set_float32_matmul_precision("high")
        try:
            with torch.autocast("cpu"):
                return function(x, x, made.Options(3))
        finally:
            torch.set_float32_matmul_precision("highest")

    first, second = (load(tmp_path / "jobs_grow.py", HEAD + GROW % version) for version in (1, 2))
    in_modes(first.grow, first)
    flush_misses()
    tuner = MissTuner(db, Options())
    tuner.tune(first.grow, summed(db, Selection()))
    assert (tuner.left, [result.winner for result in tuner.results]) == ([], [{"fast": False}])
    assert in_modes(first.grow.lookup, first).source == "exact"
    assert [each.status for each in vt.verify(second.grow)] == ["adopted"]
    assert in_modes(second.grow.lookup, second).source == "exact"


def test_a_miss_under_other_settings_is_left_and_verify_renews_a_loosened_where(db, tmp_path, monkeypatch):
    source = """
    @vt.tunable(**SIZED, inputs=lambda n: (torch.randn(n),), reference=torch.neg, where=lambda c, s: %s)
    def negate(x, *, config):
        config["fast"] or time.sleep(0.003 * int(os.getenv("SLOWNESS", 1)))
        return -x
    """
    rules = "s['n'] % 2 == 0 or not c['fast']", "True"
    strict, loose = (load(tmp_path / "jobs_where.py", HEAD + source % rule).negate for rule in rules)
    with monkeypatch.context() as patched:
        patched.setenv("SLOWNESS", "2")
        strict(torch.ones(8))
    flush_misses()
    tuner = MissTuner(db, Options())
    tuner.tune(strict, summed(db, Selection()))
    assert "it was called with other settings ($SLOWNESS)" in tuner.left[0]
    vt.tune(strict, [{"n": 8}])
    assert [loose.lookup(torch.ones(n)).source for n in (6, 7)] == ["exact", "default"]
    assert [each.status for each in vt.verify(loose)] == ["adopted"]
    assert loose.lookup(torch.ones(7)).source == "exact" and len(db.live("negate")) == 1


def test_a_config_that_is_wrong_under_one_value_still_wins_under_another(db, tmp_path, monkeypatch):
    kernel = load(
        tmp_path / "jobs_revoked.py",
        HEAD
        + """
    def factor():
        return int(os.environ["my_factor".upper()])

    @vt.tunable(**SIZED, inputs=lambda n: (torch.randn(n),), reference=lambda x: x * factor())
    def scale(x, *, config):
        config["fast"] or time.sleep(0.003)
        return [x * factor(), x + x][config["fast"]]
    """,
    ).scale
    for value, is_fast in (("3", False), ("2", True), ("4", False)):
        monkeypatch.setenv("MY_FACTOR", value)
        assert vt.tune(kernel, [{"n": 2}])[0].winner == {"fast": is_fast}
    monkeypatch.setenv("MY_FACTOR", "2")
    assert kernel.lookup(torch.randn(2)).config == {"fast": True}
    assert [each.status for each in vt.verify(kernel, revoked=True)] == ["unchecked"]
