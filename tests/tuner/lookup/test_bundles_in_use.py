"""A bundle under torch.compile, in jobs, and on the command line."""

import json

import pytest
import torch
from bundling import ship
from facts import entry, scope
from programs import load
from serving import ran, scaling, winner
from toys import SHAPE, contest, row_sum, tune
from typer.testing import CliRunner

import veritune as vt
from veritune.tuner.cli.app import app

pytestmark = pytest.mark.filterwarnings("ignore::veritune.MissWarning")
X = torch.ones(16, 64)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "bundle.json"


def command(*words):
    return CliRunner().invoke(app, words)


def test_reasons_say_what_the_bundle_had_to_do_with_it(file):
    kernel = scaling(bundled=file)
    assert "its bundle is ignored" in kernel.lookup(X).reason
    ship(file, winner(kernel, 3, X), winner(kernel, 2, X[:4], compiler="torch 1.0"))
    vt.refresh()
    assert kernel.lookup(X).reason.endswith("and bundled with the kernel")
    assert "is for torch 1.0 (`veritune verify KERNEL --bundled`" in kernel.lookup(X[:4]).reason
    assert "bundle" not in kernel.lookup(X[:2]).reason.replace(str(file.parent), "")


@pytest.mark.slow
def test_a_compiled_graph_serves_a_bundled_entry_in_its_bucket_alone(file):
    kernel = scaling(bundled=file)
    ship(file, winner(kernel, 3, X))
    function = torch.compile(lambda x: kernel(x), backend="eager", fullgraph=True, dynamic=True)
    try:
        assert [ran(function, torch.ones(rows, 64)) for rows in (5, 12, 16, 17)] == [1, 3, 3, 1]
    finally:
        torch.compiler.reset()


def test_warmup_and_lookups_by_size_find_bundled_entries(file):
    kernel, bare = scaling(bundled=file), scaling(bundled=file, inputs=None)
    ship(file, winner(kernel, 3, X))
    assert vt.warmup(kernel, device="cpu") == 1
    assert bare.lookup_sizes(SHAPE, device="cpu").config == {"BLOCK": 3}


@pytest.mark.slow
@pytest.mark.parametrize("job", ["tune", "verify"])
def test_a_job_that_finds_a_bundled_config_wrong_ends_its_entry(file, job):
    kernel = contest(lambda x: row_sum(x) + 1, bundled=file)
    before = ship(file, winner(kernel, {"way": "fast"}, X, bucket={"rows": [1, 16]})).read_bytes()
    assert kernel.lookup(X[:2]).source == "exact"
    if job == "tune":
        tune(kernel)
    else:
        assert [found.status for found in vt.verify(kernel, bundled=True, device="cpu")] == ["revoked"]
    assert kernel.lookup(X[:2]).config == {"way": "slow"}
    assert "its bundled entry was revoked" in kernel.lookup(X[:2]).reason
    assert file.read_bytes() == before


def test_a_short_search_tries_the_bundled_winner_before_it_hides_it(file):
    kernel = scaling(
        space={"BLOCK": list(range(1, 500))}, reference=lambda x: x, bundled=file, compare=lambda *_: None
    )
    ship(file, winner(kernel, 321, X))
    assert [trial.config["BLOCK"] for trial in tune(kernel, (X,), trials=2).trials] == [1, 321]


def test_verify_adopts_a_bundle_from_another_compiler_into_the_users_database(db, file):
    kernel = contest(row_sum, bundled=file)
    ship(file, winner(kernel, {"way": "fast"}, X, compiler="torch 1.0"))
    assert kernel.lookup(X).source == "default"
    assert [found.status for found in vt.verify(kernel, bundled=True, device="cpu")] == ["adopted"]
    assert [kernel.lookup(X).entry] == db.entries()


def test_list_shows_a_bundle_only_when_asked_and_explain_names_it(file, tmp_path):
    source = f"from serving import scaling\nscaled = scaling(bundled={str(file)!r})"
    kernel, address = load(tmp_path / "shipper.py", source).scaled, f"{tmp_path}/shipper.py:scaled"
    ship(file, winner(kernel, 3, X))
    assert json.loads(command("list", address, "--json").stdout) == []
    [listed] = json.loads(command("list", address, "--bundled", "--json").stdout)
    assert (listed["config"], listed["stale"]) == ({"BLOCK": 3}, False)
    explained = command("explain", address, "rows=16", "cols=64", "--device", "cpu")
    assert explained.exit_code == 0 and "bundled with the kernel" in explained.stdout


def test_get_mentions_a_built_in_kernels_bundled_entry_and_does_not_print_it(file, monkeypatch):
    ship(file, entry(64, scope=scope(kernel="topk")))
    monkeypatch.setattr("veritune.tuner.cli.entries._built_in_bundles", lambda: {"topk": file})
    found = command("get", "topk", "n=300", "--dtype", "bf16")
    assert (found.exit_code, found.stdout) == (1, "")
    assert "`veritune list topk --bundled`" in " ".join(found.stderr.split())
    assert "--bundled" not in command("get", "topk", "n=3000").stderr
    assert len(json.loads(command("list", "--bundled", "--json").stdout)) == 1
