"""scripts/make_bundle.py from its command line, with a small CPU kernel in the place of a built-in one."""

import time

import make_bundle
import pytest
import torch
from toys import matrix, row_sum, rows_and_cols

import veritune as vt
import workloads.models
import workloads.topk
from veritune import kernels
from veritune.storage.formats import database_file
from veritune.storage.partitions import rows
from veritune.storage.records import Origin
from workloads import Workload

pytestmark = [pytest.mark.slow, pytest.mark.triton]
OLD_COMPILER = "torch 1.0.0"


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Runs it on a bundle of winners, each (rows, way, how its scope differs). Gives the entries after."""
    file = tmp_path / "topk.json"

    @vt.tunable(
        space={"way": ["slowest", "slow", "wrong", "fast"]},
        shape=rows_and_cols,
        inputs=matrix,
        reference=row_sum,
        bundled=file,
    )
    def topk(x, *, config):
        time.sleep({"slowest": 0.004, "slow": 0.002}.get(config["way"], 0))
        return x.sum(-1) + (config["way"] == "wrong")

    def arguments(count):
        return (torch.randn(count, 8),)

    def winner(count, way, scope):
        query = topk.query(vt.Call(*arguments(count)))
        return vt.Entry(
            scope=query.scope.replaced(**scope),
            bucket=topk.declaration.buckets.of(query.shape),
            config={"way": way},
            shape=query.shape,
            evidence="reference",
            judge=topk.judge.digest,
            time_us=1.0,
            runs=64,
            origin=Origin(tool="earlier", host="bundled"),
        )

    def run(*words, winners=()):
        if winners:
            file.write_bytes(b"".join(database_file.lines(rows(*(winner(*each) for each in winners)))))
        make_bundle.main(["topk", "--out", str(tmp_path), *words])
        entries = vt.Database(file).entries()
        return {(e.shape["rows"], e.config["way"], history_of(e)) for e in entries}

    def history_of(entry):
        if entry.origin.tool == "earlier":
            return "kept"
        assert entry.scope == topk.query(vt.Call(*arguments(2))).scope and entry.runs == 64
        return "searched" if entry.search else "renewed"

    listed = [Workload(f"{count} rows", lambda n=count: arguments(n), row_sum) for count in (2, 3, 4)]
    monkeypatch.setattr(kernels, "topk", topk)
    monkeypatch.setattr(workloads.topk, "WORKLOADS", listed)
    monkeypatch.setattr(workloads.models, "GROUPS", [])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return run


def test_stale_winners_are_checked_and_renewed_and_only_one_that_fails_is_tuned(script):
    winners = [(2, "slow", {"compiler": OLD_COMPILER}), (3, "wrong", {"code": "older"})]
    elsewhere = (2, "fast", {"code": "older", "device": "another"})
    after = {(2, "slow", "kept"), (2, "slow", "renewed"), (3, "fast", "searched")}
    assert script("--no-new", winners=[*winners, elsewhere]) == {*after, (2, "fast", "kept")}
    assert script("--no-new", "--drop-stale") == after


def test_a_winner_for_another_compiler_stays_though_its_code_differs(script):
    winners = [(2, "slow", {"compiler": OLD_COMPILER, "code": "other"})]
    assert script("--no-new", "--drop-stale", winners=winners) == {
        (2, "slow", "kept"),
        (2, "slow", "renewed"),
    }


def test_retuning_takes_the_chosen_workloads_and_those_with_no_winner_are_tuned(script):
    after = script("--retune", "topk:1", winners=[(2, "slow", {}), (3, "slow", {})])
    assert after == {(2, "slow", "kept"), (3, "fast", "searched"), (4, "fast", "searched")}


@pytest.mark.parametrize(("tried", "shipped"), [("fast", "fast"), ("slowest", "slow")])
def test_retuning_one_value_keeps_the_winner_if_that_is_faster(script, tried, shipped):
    space = f'{{"way": "{tried}"}}'
    after = script("--retune", "topk:1", "--no-new", "--space", space, winners=[(3, "slow", {})])
    assert after == {(3, shipped, "searched")}


def test_with_no_time_no_winner_for_older_code_is_lost(script):
    assert script("--seconds", "0", winners=[(2, "slow", {"code": "older"})]) == {(2, "slow", "kept")}


@pytest.mark.parametrize(("text", "message"), [("topk:3", "2 4 rows"), ("top", "no built-in kernel 'top'")])
def test_a_misnamed_workload_is_refused_before_any_work(script, capsys, text, message):
    with pytest.raises(SystemExit):
        script("--retune", text)
    assert message in capsys.readouterr().err
