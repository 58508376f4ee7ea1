"""The page and the command line say the same of what is stale, and of what to run next."""

import html
import json
import re

import pytest
from facts import entry, scope
from shown import missed

from veritune.tuner.cli.app import app
from veritune.tuner.lookup import staleness
from veritune.tuner.service.page.rendering import render


@pytest.fixture
def command(capfd):
    def run(*words):
        app(list(words), standalone_mode=False)
        return capfd.readouterr()

    return run


def advised(db):
    found = re.findall("run <code>(.*?)</code>", render(db, None, live=False))
    return [html.unescape(each) for each in found]


@pytest.mark.parametrize(
    ("fields", "has_gpu", "is_stale"),
    [
        ({"compiler": "triton 0.1"}, False, False),
        ({"compiler": "triton 0.1"}, True, True),
        ({"compiler": "torch 0.1", "sm_count": 0}, False, True),
    ],
)
def test_the_triton_of_a_machine_with_no_gpu_makes_no_gpu_entry_stale(
    db, command, monkeypatch, tmp_path, fields, has_gpu, is_stale
):
    monkeypatch.setattr(staleness, "_GPU_DRIVERS", [tmp_path if has_gpu else tmp_path / "absent"])
    db.add([entry(64, scope=scope(**fields))])
    [listed] = json.loads(command("list", "--json").out)
    got = json.loads(command("get", "k", "n=300", "--json").out)
    assert listed["stale"] == got["stale"] == bool(advised(db)) == is_stale


def test_a_stale_entry_has_the_command_that_list_gives(db, command):
    def stale(kernel, **origin):
        old, new = (scope(kernel=kernel, code=code, compiler="") for code in "ab")
        return [entry(1, scope=old, origin=origin), entry(2, 1, 1, "2026-02-02", origin, scope=new)]

    db.add([*stale("a", module="my ops.py"), *stale("b", autotuned=True), *stale("c", module="$(x)")])
    db.add(stale("topk", module="veritune.kernels.topk"))
    assert advised(db) == re.findall("^  (veritune .*)", command("list").err, re.M)
    assert advised(db)[::3] == ["veritune verify 'my ops.py:a'", "veritune verify topk"]


def test_a_miss_has_the_command_that_tunes_its_kernel(db):
    addresses = {"a": "my ops.py:f", "b": "--db=x", "c": None, "topk": "veritune.kernels.topk:topk"}
    db.add(missed({"n": 1}, scope=scope(kernel=name), address=at) for name, at in addresses.items())
    db.add([missed({"n": 1}, scope=scope(kernel="z"), call={"grid": {"name": "Launch"}})])
    assert advised(db) == [
        *(f"veritune tune {at} --misses" for at in ("'my ops.py:f'", "FILE.py:NAME", "FILE.py:NAME", "topk")),
        "veritune run --tune -- COMMAND, with a command that launches z",
    ]


def test_report_takes_a_kernel_by_its_address_as_get_does(db, command, tmp_path):
    db.add([entry(64)])
    command("report", str(tmp_path / "r.html"), "--kernel", "ops.py:k")
    assert "BLOCK=64" in (tmp_path / "r.html").read_text()
