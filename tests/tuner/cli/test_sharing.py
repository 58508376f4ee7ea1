import json
import re
import sys

import pytest
import torch
from facts import entry, revocation, scope, trial
from programs import load, python, write
from servers import RedisServer
from serving import winner
from toys import tune
from typer.testing import CliRunner

import veritune as vt
from veritune.storage.records import Miss
from veritune.tuner.cli.app import app
from veritune.tuner.lookup.hints import for_entries
from veritune.tuner.lookup.staleness import Staleness

# Several commands in one process, which fails if any of them imported torch.
COMMANDS = """
import shlex, sys
from veritune.tuner.cli.app import main

for line in sys.argv[1:]:
    sys.argv[1:] = shlex.split(line)
    try:
        main()
    except SystemExit as end:
        print(f"#{end.code or 0}", flush=True)
sys.exit("torch" in sys.modules)
"""
RENEWED = """
import torch, veritune as vt

@vt.tunable(
    space={"step": [1, 2]}, shape=lambda x: {"n": len(x)}, reference=lambda x: -x,
    inputs=lambda n, dtype, device: (torch.randn(n),),
)
def negate(x, *, config):
    return -x
"""


def run(*lines, **options):
    """The exit statuses, what each command printed, and all that they said on standard error."""
    done = python("-c", COMMANDS, *lines, **options)
    assert done.returncode == 0, done.stderr
    parts = re.split(r"(?m)^#(\d+)\n", done.stdout)
    return [int(status) for status in parts[1::2]], parts[:-1:2], done.stderr


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_a_database_is_shared_with_no_torch_and_no_password_shown(db, tmp_path):
    db.add([entry(1), entry(2, 1, 8), revocation(2, 5), trial(1, created="2020-01-01")])
    with RedisServer(tmp_path, password="hunter2") as server:
        url = server.url
        statuses, printed, said = run(
            "export a.json --json",
            f"import a.json --db {url} --dry-run",
            f"diff a.json {url}",
            f"sync test.db {url}",
            f"diff {url} a.json --json",
            f"import {url} a.json --db b.db --json",
            f"export {url} --kernel k",
            f"prune --db {url}",
            "get k n=300 --db a.json",
            "export a.csv --db a.json",
            f"import {url.replace('hunter2', 'hunter22')}",
            f"export a.json --kernel {url}",
            "import a.csv",
        )
    assert statuses == [0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 2, 2, 2], said
    assert "hunter2" not in "".join(printed) + said
    assert (json.loads(printed[0])["added"], json.loads(printed[4])) == (2, [])
    assert printed[1].endswith(
        ": would add 2 entries and 1 revocation; 0 winners replaced, 0 revoked; already had 0 entries.\n"
    )
    assert [line.split()[0] for line in printed[2].splitlines()] == ["change", "removed", "removed"]
    assert "added 2 entries, 1 revocation and 1 trial" in printed[3]
    assert json.loads(printed[5]).items() >= {"added": 2, "already_had": 2, "trials": 1}.items()
    assert "dropped 1 trial," in printed[7] and printed[8] == "BLOCK=1\n"


def test_list_goes_by_the_triton_that_is_installed_and_by_the_newest_code(db, tmp_path):
    write(tmp_path / "triton/__init__.py", "raise ImportError\n__version__ = '3.6.0'")
    db.add(
        [
            entry(1, 1, 1, scope=scope(compiler="triton 3.5.0", arch="interpreter", sm_count=0)),
            entry(2, 2, 2, scope=scope(code="older"), created="2025-01-01"),
            entry(3, 3, 3),
        ]
    )
    _, (listed, table), said = run("list --json", "list k")
    reasons = ["triton 3.6.0 is installed", "newer code was tuned", None]
    assert [(each["stale"], each["stale_reason"]) for each in json.loads(listed)] == [
        (bool(r), r) for r in reasons
    ]
    assert table.count("stale") == 2 and "veritune verify" in said


SOURCE = """
import torch, veritune as vt

SCALE = 1

def helper(x):
    return x * SCALE

@vt.tunable(space={"a": [1]}, inputs=lambda x_0: (torch.ones(x_0),), reference=lambda x: x, version=1)
def copy(x, *, config):
    return helper(x)
"""


def test_an_edit_shows_as_stale_before_any_job_has_run_the_new_code(tmp_path):
    stored = tune(load(tmp_path / "edited.py", SOURCE).copy, {"x_0": 4}).entry
    for old, new, changed in [
        ("def helper(x):\n", '# Why.\ndef helper(x):\n    """What."""\n', None),
        ('"a": [1]', '"a": [1, 2]', None),
        ("x * SCALE", "SCALE * x", "helper"),
        ("SCALE = 1", "SCALE = 2", "SCALE"),
        ("version=1", "version=2", "copy"),
    ]:
        kernel = load(tmp_path / "edited.py", SOURCE.replace(old, new)).copy
        assert (kernel.code.digest != stored.scope.code) == bool(changed)
        assert Staleness([stored]).reason(stored) == (
            changed and f"{changed} in {tmp_path / 'edited.py'} has changed"
        )


@pytest.mark.slow
def test_verify_check_fails_a_gate_until_verify_has_run(tmp_path, monkeypatch, capfd):
    def command(line):
        return app(line.split(), standalone_mode=False) or 0, capfd.readouterr().out

    monkeypatch.setattr(sys, "path", [*sys.path])
    tune(load(tmp_path / "gated.py", SOURCE).copy, {"x_0": 4})
    write(tmp_path / "gated.py", SOURCE.replace("x * SCALE", "x * SCALE * 1"))
    del sys.modules["gated"]
    assert "stale" in command("list gated.py:copy")[1]
    status, printed = command("verify gated.py:copy --device cpu --check --json")
    assert (status, [each["status"] for each in json.loads(printed)]) == (1, ["stale"])
    status, printed = command("verify gated.py:copy --device cpu")
    assert (status, printed.splitlines()[-1]) == (0, "1 adopted.")
    assert command("verify gated.py:copy --device cpu --check")[0] == 0
    assert command("verify gated.py:copy --db empty.db --json") == (1, "[]\n")


@pytest.mark.slow
def test_a_filter_takes_a_kernels_address_and_is_not_given_twice(db):
    db.add([entry(1)])
    statuses, printed, said = run("export a.json --kernel ops.py:k", "prune --kernel k --kernel j")
    assert statuses == [0, 2] and "wrote 1 entry" in printed[0] and "--kernel is given more than once" in said


def test_an_export_takes_several_kernels_and_fails_for_one_that_has_no_entries(db):
    db.add([entry(1, scope=scope(kernel=name)) for name in ("one", "two", "three")])
    statuses, _, said = run(
        "export a.json --kernel one --kernel my.ops:two",
        "export b.json --kernel one,two",
        "export c.json --kernel one,tow",
    )
    assert statuses == [0, 0, 1] and 'tow has no entries. Did you mean "two"?' in said
    for file in ("a.json", "b.json"):
        assert [each.kernel for each in vt.Database(file).entries()] == ["one", "two"]


def test_entries_that_differ_in_a_flag_are_told_apart_and_chosen_by_it(db):
    flagged = {1: '"relu"', 2: '""'}
    db.add(
        [entry(block, scope=scope(arguments={"x": "bfloat16", "ACT": act})) for block, act in flagged.items()]
    )
    statuses, printed, said = run("list", "get k n=300 ACT=relu", "get k n=300 ACT=gelu", "get k n=300")
    assert statuses == [0, 0, 1, 0] and printed[1] == "BLOCK=1\n"
    assert 'bfloat16, ACT: "relu" ' in printed[0] and 'bfloat16, ACT: "" ' in printed[0]
    assert "2 scopes, which differ in ACT." in said


def test_the_command_for_each_stale_kernel_is_printed(db):
    origins = {
        "mine": {"module": "my.ops"},
        "topk": {"module": "veritune.kernels.selection.topk"},
        "auto": {"module": "my.ops", "autotuned": True},
        "odd": {"module": "$(true)"},
    }
    old = {"compiler": "torch 1.0", "sm_count": 0}
    db.add([entry(1, scope=scope(kernel=k, **old), origin=o) for k, o in origins.items()])
    statuses, _, said = run("list", "verify")
    assert statuses == [0, 2]
    for command in ("verify my.ops:mine", "verify topk", "run --tune", "verify KERNEL"):
        assert said.count(f"veritune {command}") == 2


@pytest.mark.parametrize(("module", "needs_verify"), [(None, False), ("my.ops", False), ("their.ops", True)])
def test_a_stale_entry_needs_no_command_once_its_own_project_has_a_successor(module, needs_verify):
    old, new = entry(1, origin={"module": module}), entry(2, origin={"module": "my.ops"})
    assert bool(for_entries([(old, "the code has changed"), (new, None)], None)) == needs_verify


def test_verify_renews_an_exported_file_only_when_told_to(db, tmp_path):
    kernel = load(tmp_path / "renewed.py", RENEWED).negate
    db.add([winner(kernel, {"step": 2}, torch.ones(4), code="older")])
    db.export("tuned.json")
    listed = CliRunner().invoke(app, ["list", "renewed.py:negate", "--db", "tuned.json"])
    assert listed.stderr.endswith(" --db tuned.json\n")
    words = ["verify", "renewed.py:negate", "--device", "cpu", "--db", "tuned.json"]
    with pytest.raises(vt.InputError, match="--rewrite"):
        CliRunner().invoke(app, words, catch_exceptions=False)
    assert CliRunner().invoke(app, [*words, "--rewrite"], catch_exceptions=False).exit_code == 0
    vt.use("tuned.json")
    assert kernel.lookup(torch.ones(4)).entry.origin.declared_in == "renewed"
    assert vt.Database("tuned.json").workloads("negate") == []


def test_a_built_in_kernel_does_not_adopt_the_entries_of_its_namesake(db, caplog):
    db.add([entry(1, scope=scope(kernel="matmul"), origin={"module": "my.ops"})])
    assert vt.verify(vt.kernels.matmul) == [] and "name my.ops:matmul" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("command", ["get k n=300", "list k", "misses", "export a.json"])
def test_a_device_that_matches_nothing_is_answered_with_those_that_there_are(db, command):
    h100 = scope(device="NVIDIA H100 80GB HBM3")
    missed = [Miss(scope=each, shape={"n": 1}, counter="0" * 32, count=1) for each in (scope(), h100)]
    db.add([entry(1), entry(2, scope=h100), *missed])
    *_, said = run(f"{command} --device H100")
    assert "for NVIDIA H100 80GB HBM3 and NVIDIA H200." in said
    statuses, _, said = run(f"{command} --device 'H100 80GB HBM3'", "get k n=1 --device H200")
    assert statuses == [0, 1] and "It has" not in said


def test_a_filter_that_matches_nothing_passes_for_no_success(db):
    db.add([entry(1, scope=scope(device="NVIDIA H100 80GB HBM3"))])
    db.export("a.json")
    statuses, _, said = run(
        "diff a.json a.json --device 'H100 80GB HBM3'",
        "diff a.json a.json --device H100",
        "diff a.json a.json --kernel other",
        "export b.json --kernel k --device H100",
        "export tables --format vllm --device H100",
        "get matmul batch=1 M=4096 N=4096 K=4096 --device H10",
    )
    assert statuses == [0, 2, 2, 1, 2, 1]
    assert "nothing was compared. They have entries for NVIDIA H100 80GB HBM3." in said
    assert "k has no entries on H100." in said and "fit a table" not in said
    assert "Its bundle has entries for NVIDIA" in said


@pytest.mark.parametrize(
    "words", [["list"], ["get", "k", "n=1"], ["misses"], ["prune"], ["export", "out.json"]]
)
def test_a_command_that_finds_nothing_says_if_the_file_is_missing(words, tmp_path, monkeypatch, caplog):
    def says_so():
        caplog.clear()
        printed = CliRunner().invoke(app, [*words, "--db", "tuned.db"]).output
        return "That file does not exist." in printed + caplog.text

    monkeypatch.chdir(tmp_path)
    assert says_so()
    vt.Database("tuned.db").add([entry(1, scope=scope(kernel="other"))])
    assert not says_so()
