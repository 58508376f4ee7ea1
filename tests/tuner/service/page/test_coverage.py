"""The page and the command line say the same of what is stale, and of what to run next."""

import html
import json
import re
import shlex
import shutil

import pytest
from facts import entry, entry_for_tile, revocation, scope, trial
from programs import forked, veritune
from shown import missed

import veritune as vt
from veritune.storage import settings
from veritune.storage.records import Lift
from veritune.storage.selection import Selection
from veritune.tuner.cli.app import app
from veritune.tuner.lookup import staleness
from veritune.tuner.service.page.contents import read_contents
from veritune.tuner.service.page.rendering import render, write_report


@pytest.fixture
def command(capfd):
    def run(*words):
        app(list(words), standalone_mode=False)
        return capfd.readouterr()

    return run


def section_of(db):
    [section] = read_contents(db, Selection()).sections.shown
    return section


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
    named = advised(vt.Database(db.store.name))
    assert named == re.findall("^  (veritune .*)", command("list", "--db", db.store.name).err, re.M)
    assert named[-1] == f"veritune verify topk --db {db.store.name}"


def test_a_miss_has_the_command_that_tunes_its_kernel(db):
    addresses = {"a": "my ops.py:f", "b": "--db=x", "c": None, "topk": "veritune.kernels.topk:topk"}
    db.add(missed({"n": 1}, scope=scope(kernel=name), address=at) for name, at in addresses.items())
    db.add([missed({"n": 1}, scope=scope(kernel="z"), call={"grid": {"name": "Launch"}})])
    assert advised(db) == [
        *(f"veritune tune {at} --misses" for at in ("'my ops.py:f'", "FILE.py:NAME", "FILE.py:NAME", "topk")),
        "veritune run --tune -- COMMAND, with a command that launches z",
    ]


KERNEL = """
import torch, veritune as vt

@vt.tunable(
    space={"step": [4]},
    shape=lambda x: {"n": len(x)},
    buckets="exact",
    inputs=lambda n, dtype, device: (torch.randn(n, dtype=dtype, device=device),),
    reference=lambda x: x * 2,
    name="doubled",
)
def loop(x, *, config):
    return x + x
"""


@pytest.mark.slow
def test_the_commands_run_for_a_kernel_in_a_folder_below_the_project(db, tmp_path):
    (folder := tmp_path / "sub").mkdir()
    (folder / "kern.py").write_text(KERNEL)
    (folder / "app.py").write_text("from kern import *; vt.tune(loop, [{'n': 8}]); loop(torch.ones(3))")
    assert forked("sub/app.py", cwd=tmp_path).returncode == 0
    (folder / "kern.py").write_text(KERNEL.replace("x + x", "2 * x"))
    assert advised(db)[1] == f"veritune verify {folder}/kern.py:loop"  # The page is drawn in another folder.

    # Another machine has no note of the job's files, and knows that the code is old from a newer entry.
    shutil.rmtree(settings.sources_folder())
    [old] = db.entries()
    newer = {"scope": old.scope.replaced(code="newer"), "config": old.config}
    db.add([entry(1, 9, 9, "2999", {"module": "kern"}, **newer)])
    commands = advised(db)
    assert commands == ["veritune tune sub/kern.py:loop --misses", "veritune verify sub/kern.py:loop"]
    done = veritune(*shlex.split(commands[1])[1:], cwd=tmp_path)
    assert (done.returncode, "adopted" in done.stdout) == (0, True), done.stderr


def test_a_kernel_that_no_command_can_call_is_verified_in_python(db):
    db.add([entry(1, scope=OLD, origin={"address": None}), entry(2, 1, 1, "2026-02-02", scope=NEW)])
    assert advised(db) == ["vt.verify(k, calls=[its_arguments]), in Python"]


def test_report_takes_a_kernel_by_its_address_as_get_does(db, command, tmp_path):
    db.add([entry(64)])
    command("report", str(tmp_path / "r.html"), "--kernel", "ops.py:k")
    assert "BLOCK=64" in (tmp_path / "r.html").read_text()


OLD, NEW = (scope(code=code, compiler="") for code in ("old", "new"))


def test_the_page_counts_the_stale_entries_that_list_does(db, command):
    db.add([entry(1, scope=OLD), entry(1, 1, 1, scope=OLD), entry(2, created="2026-02-02", scope=NEW)])
    assert "k has 2 stale entries" in command("list").err
    assert section_of(db).totals.counts == {"stale": 2, "tuned": 1}
    page = render(db, None, live=False)
    assert (
        "1 entry: newer code was tuned" in page and "1 stale or imported entry had its bucket tuned" in page
    )


def test_the_kernels_of_a_factory_are_stale_only_once_their_own_code_is_edited(db, command):
    made = [("a", "2"), ("b", "3"), ("edited", "2"), ("c", "4")]
    for month, (code, variant) in enumerate(made, 1):
        origin = {"module": "ops", "definition": "d", "variant": variant}
        db.add([entry(1, created=f"2026-0{month}-01", origin=origin, scope=scope(code=code, compiler=""))])
    listed = json.loads(command("list", "--json").out)
    assert [each["scope"]["code"] for each in listed if each["stale"]] == ["a"]
    assert all(f"code {code}" in render(db, None, live=False) for code, _ in made)


def test_the_failures_of_older_code_are_set_apart_from_the_current_ones(db):
    never_passed, being_written = (scope(code=code, compiler="") for code in ("first", "last"))
    months = {never_passed.id: 1, OLD.id: 2, NEW.id: 3, being_written.id: 4}
    for where in (never_passed, OLD, NEW, being_written):
        failed = trial(8, scope=where, status="wrong", created=f"2026-0{months[where.id]}-01")
        db.add([failed, revocation(8, scope=where)])
    db.add([entry(1, created="2026-02-02", scope=OLD), entry(1, created="2026-03-02", scope=NEW)])
    section = section_of(db)
    stale = [(search.workload.scope.code, bool(search.stale)) for search in section.searches.shown]
    assert dict(stale[:2]) == {"new": False, "last": False} and dict(stale[2:]) == {
        "old": True,
        "first": True,
    }
    assert section.rejected() == section.rejected(stale=True) == {"wrong": 2}
    assert render(db, None, live=False).count("2 with older code or compilers") == 2


def test_a_search_says_what_became_of_its_entry(db):
    first, revoked = entry(1, shape={"n": 300}), entry(2, 5, 8)
    db.add([first, entry(3, shape={"n": 400}, replaces=[first.id]), revoked, revocation(2, 6)])
    db.add(trial(1, n) for n in (300, 400, 5, 9))
    endings = {search.workload.shape["n"]: search.ending for search in section_of(db).searches.shown}
    assert endings == {300: "entry replaced", 400: None, 5: "entry revoked", 9: "no entry"}


def test_a_lifted_revocation_is_not_shown(db):
    db.add([entry(1), lifted := revocation(1), Lift.of(lifted), kept := revocation(2)])
    section = section_of(db)
    assert (list(section.revocations.shown), section.totals.counts) == ([kept], {"tuned": 1})


def test_entries_for_other_conditions_or_gradients_have_their_own_maps_and_times(db):
    training = entry(3, created="2026-02-02", backward=["x"], judge="j+gradients(x)")
    db.add([entry(1, judge="j"), entry(2, scope=scope(conditions={"$FAST": "1"})), training])
    db.add([trial(1, 257, time_us=30, judge=training.judge), trial(2, 257, time_us=10)])
    section = section_of(db)
    assert {each.title.removeprefix("bfloat16 · ") for each in section.maps.shown} == {
        *("$FAST: unset", "$FAST: 1", "$FAST: unset · with backward to x")
    }
    assert [(search.winner.entry, search.best_us) for search in section.searches.shown] == [(training, 30)]


def test_a_report_of_nothing_names_what_there_is(db, tmp_path, caplog):
    db.add([entry(64), trial(1, scope=scope(kernel="tried", device="NVIDIA H100 80GB HBM3"))])
    write_report(db, str(tmp_path / "r.html"), Selection(device="H100"))
    named = "kernels are k and tried. Its devices are NVIDIA H100 80GB HBM3 and NVIDIA H200."
    assert caplog.messages == [f"There is no entry, trial or miss on H100. The database's {named}"]
    assert named in (tmp_path / "r.html").read_text()


def test_a_tiny_ratio_keeps_its_digits(db, command):
    db.add([entry(64, time_us=10_000, default_us=31)])
    assert "0.0031x" in command("list").out and "0.0031x" in render(db, None, live=False)


def test_the_page_and_list_name_the_assumed_value_that_tells_two_winners_apart(db, command):
    db.add([entry_for_tile(1, "16"), entry_for_tile(2, "32")])
    titles = {each.title for each in section_of(db).maps.shown}
    assert titles == {"bfloat16 · $TILE: 16", "bfloat16 · $TILE: 32"}
    assert set(re.findall(r"bfloat16, (\S+ \d+)", command("list").out)) == {"$TILE: 16", "$TILE: 32"}
