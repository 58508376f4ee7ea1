"""Lists that sweep a workload, and the `space` option."""

import json
import sys
import time

import pytest
import torch
import typer
from fleets import Fleet
from programs import write
from toys import SHAPE, matrix, row_sum, rows_and_cols, tune

import veritune as vt
from veritune.tuner.cli.app import app
from veritune.tuner.jobs import finals
from veritune.tuner.jobs.given import swept
from veritune.tuner.jobs.priors import PriorFinder
from veritune.tuner.service.queue.models import Order

SPACE = [{"way": ["plain"], "ms": [8, 0, 4]}, {"way": ["split"], "ms": [12, 16], "parts": [2.0, 4.0]}]


def sleeper(space=SPACE, **declared):
    def sleeps(x, *, config):
        time.sleep(config["ms"] / 1000)
        return x.sum(-1)

    usual = {"space": space, "shape": rows_and_cols, "inputs": matrix, "reference": row_sum}
    return vt.tunable(**usual | declared)(sleeps)


def tried(outcome):
    return sorted((trial.config["ms"], trial.config.get("parts")) for trial in outcome.trials)


@pytest.fixture(autouse=True)
def short_races(monkeypatch):
    monkeypatch.setattr(finals, "_ON_A_CPU", finals._RaceRules(6, 1.6, 0.2, 0.03))


def test_lists_give_every_combination_once_and_leave_real_arguments_alone():
    x = torch.ones(2)
    given = [{"n": [1, 2, 1], "dtype": ("fp16", "fp32"), "op": "sum"}, [x], {"n": range(2), "of": x.shape}]
    *sizes, arguments, zero, one = swept(given)
    assert sizes == [{"n": n, "dtype": dtype, "op": "sum"} for n in (1, 2) for dtype in ("fp16", "fp32")]
    assert arguments is given[1] and [zero, one] == [{"n": n, "of": x.shape} for n in (0, 1)]
    assert [repr(each["n"]) for each in swept({"n": [1, True, 1.0]})] == ["1", "True", "1.0"]


@pytest.mark.parametrize(
    ("sizes", "space", "message"),
    [
        ({"rows": []}, None, 'The size "rows" is empty'),
        ({"rows": [[1, 2]]}, None, r'The size "rows" is \[1, 2\], a list'),
        ({"rows": range(200), "cols": range(200)}, None, "at most 10000 workloads, and this makes 40000"),
        ({}, ["ms"], "space must be a dict of value lists"),
        ({}, {"ms": []}, '"ms" in space has no values'),
        ({}, {"ms": [float("nan")]}, '"ms" in space has nan'),
        ({}, {"part": [2]}, 'no parameter "part". Did you mean "parts"'),
        ({}, {"BLOCK": [2]}, "Its parameters are way, ms and parts"),
        ({}, {"ms": [4, 5]}, "no ms=5, and a job can only narrow it. It has 8, 0, 4, 12 and 16"),
        ({}, {"ms": False}, "no ms=False"),
        ({}, {"ms": 4, "way": "split"}, "no config that applies there has ms=4 way=split"),
    ],
)
@pytest.mark.slow
def test_a_mistake_is_refused_by_name(sizes, space, message):
    for job in (vt.tune, vt.check):
        with pytest.raises(vt.VerituneError, match=message):
            job(sleeper(), [SHAPE | sizes], device="cpu", space=space)


@pytest.mark.slow
def test_check_sweeps_and_tries_only_the_narrowed_space():
    def checked(**space):
        reports = vt.check(sleeper(), {"rows": [1, 2], "cols": 4}, device="cpu", quick=True, space=space)
        assert [report.shape["rows"] for report in reports] == [1, 2]
        return tried(reports[1])

    assert checked(parts=4) == [(0, None), (4, None), (8, None), (12, 4), (16, 4)]  # One grid has no parts.
    assert checked(ms=[12, 4], parts=[2]) == [(4, None), (12, 2)]
    with pytest.raises(vt.InputError, match="not both"):
        vt.check(sleeper(), [SHAPE], {"way": "plain", "ms": 0}, device="cpu", space={"ms": 0})


@pytest.mark.slow
def test_a_narrowed_search_neither_ends_the_whole_one_nor_displaces_its_winner():
    kernel, ended = sleeper(), "This search had ended before. Pass --retune (retune=True) to measure afresh."
    slower = tune(kernel, space={"ms": [16], "parts": [2]})
    assert tried(slower) == [(8, None), (16, 2)] and slower.winner["ms"] == 8
    assert "No config with ms=16 parts=2 beat the default, so that is kept." in slower.notes
    narrowed = tune(kernel, space={"ms": [4]})
    assert tried(narrowed) == [(4, None), (8, None)] and narrowed.winner["ms"] == 4
    assert ended in tune(kernel, space={"ms": 4}).notes

    whole = tune(kernel)
    assert len(whole.trials) == 7 and whole.winner["ms"] == 0 and ended not in whole.notes
    for options in ({}, {"retune": True}, {"retune": True, "trials": 1}):
        tune(kernel, space={"ms": [4]}, **options)
        assert kernel.lookup(torch.randn(*SHAPE.values())).config["ms"] == 0
    assert (
        "No config with ms=4 beat the stored winner, so that is kept." in tune(kernel, space={"ms": 4}).notes
    )


@pytest.mark.slow
def test_a_sweep_leaves_out_the_shapes_whose_space_lacks_the_values(monkeypatch):
    def nearest(self, workload):
        priors.append([prior.shape["rows"] for prior in found(self, workload)])
        return []

    priors, found = [], PriorFinder.nearest
    monkeypatch.setattr(PriorFinder, "nearest", nearest)
    kernel = sleeper(lambda shape, device: {"ms": [20, shape["rows"]]})
    results = vt.tune(kernel, {"rows": [4, 1, 5, 2, 3], "cols": 4}, device="cpu", space={"ms": [1, 2, 3, 4]})
    assert [result.winner and result.winner["ms"] for result in results] == [4, 1, None, 2, 3]
    assert results[2].notes == ["sleeps declines rows=5 cols=4: no config that applies there has ms=1,2,3,4."]
    assert priors[:2] == [[], [4]] and priors[3] == [4, 2, 1]  # A job's own workloads are priors too.


def test_an_order_without_a_space_keeps_its_id():
    def order(**fields):
        return Order(kernel="k", shape={"n": 1}, **fields)

    assert (
        order().work_id == order(space={}).work_id == "44e7235649a4398c" and "space" not in order().to_json()
    )
    assert order(space={"a": [8, 4]}).work_id == order(space={"a": [4, 8, 4]}).work_id != order().work_id


@pytest.mark.slow
def test_commands_job_files_and_workers_narrow(tmp_path, monkeypatch, capfd):
    def run(*words):
        capfd.readouterr()
        assert not typer.main.get_command(app).main([*map(str, words), "--json"], standalone_mode=False)
        return json.loads(capfd.readouterr().out)

    def ways(outcomes):
        return [[trial["config"]["way"] for trial in each["trials"]] for each in outcomes]

    monkeypatch.setattr(sys, "path", sys.path[:])
    with Fleet(tmp_path, monkeypatch) as fleet:
        negate, cpu = f"{fleet.file}:negate", ("--device", "cpu")
        job = write(tmp_path / "job.toml", f'kernel = "{negate}"\nsizes.n = 4\nspace.way = ["slow"]')
        assert ways(run("tune", "--job", job, *cpu)) == [["slow"]]
        assert ways(run("check", "--job", job, "--space", "way=fast", "--quick", *cpu)) == [["fast"]]
        assert ways(run("tune", negate, "n=5", "--space", "way=slow", "--gpus", "cpu")) == [["slow"]]
        for command in (["tune", "--dry-run"], ["check", "--dry-run"], ["submit"], ["tune", "--gpus", "cpu"]):
            with pytest.raises(vt.InputError, match="no way='quick'"):
                run(*command, negate, "n=4", "--space", "way=slow,quick")
        with pytest.raises(vt.InputError, match='no parameter "ways"'):
            vt.submit(fleet.kernels.negate, {"n": 4}, space={"ways": "slow"})

        jobs = vt.submit(fleet.kernels.negate, {"n": [6, 13, 7]}, space={"way": "slow"})
        assert [(job.shape["n"], job.space) for job in jobs] == [(n, {"way": ["slow"]}) for n in (6, 7)]
        assert [job["id"] for job in run("submit", negate, "n=6,7", "--space", "way=slow")] == [
            j.id for j in jobs
        ]
