import time

import optuna
import pytest
import torch
from toys import SHAPE, contest, matrix, row_sum, rows_and_cols, tune

import veritune as vt
from veritune.tuner.jobs.finals import Race
from veritune.tuner.jobs.workload import Workload


def napping(space, nap=lambda config: 0, **declared):
    @vt.tunable(space=space, shape=rows_and_cols, inputs=matrix, reference=row_sum, **declared)
    def naps(x, *, config):
        time.sleep(nap(config))
        return x.sum(-1)

    return naps


def test_trials_start_with_the_default_are_legal_never_repeat_and_count_earlier_runs():
    kernel = napping(
        {"a": range(9), "b": range(9)}, default={"a": -1, "b": 0}, where=lambda c, shape: c["a"] < c["b"]
    )
    first, second = tune(kernel, trials=6), tune(kernel, trials=10)
    configs = [(trial.config["a"], trial.config["b"]) for trial in second.trials]
    assert configs[0] == (-1, 0) and len(set(configs)) == len(configs) == 10
    assert all(a < b for a, b in configs)
    assert [trial.time_us for trial in second.trials[:6]] == [trial.time_us for trial in first.trials]


def test_an_algorithm_with_nothing_to_tune_is_tried_right_after_the_default():
    tiled = [{"way": ["tiled"], "a": [a], "b": range(a)} for a in range(1, 30)]
    kernel = napping([*tiled, {"way": ["library"]}], default={"way": "tiled", "a": 9, "b": 0})
    assert [trial.config["way"] for trial in tune(kernel, trials=2).trials] == ["tiled", "library"]


@pytest.mark.parametrize(
    ("default_us", "library_us", "winner"),
    [
        (120, 110, {"tile": 2}),
        (120, 100.5, {"library": True}),
        (101, 100.5, {"tile": 1}),
        (104, 102, {"tile": 2}),
    ],
)
def test_a_tie_goes_to_the_default_and_then_to_an_algorithm_with_nothing_to_tune(
    default_us, library_us, winner, monkeypatch
):
    def race(workload, configs, *_):
        times = {1: default_us, 2: 100, None: library_us}
        return [[times[config.get("tile")] if config else 500] * 9 for config in configs]

    monkeypatch.setattr(Workload, "race", race)
    monkeypatch.setattr(Race, "finalists", lambda _, searched_us: list(searched_us))
    assert tune(napping([{"tile": [1, 2]}, {"library": [True]}])).winner == winner


@pytest.mark.slow
def test_a_limit_in_seconds_ends_a_search_that_could_go_on_for_hours():
    result = tune(
        napping({"a": range(1000), "b": range(100)}, lambda config: 0.01), seconds=4, exhaustive=True
    )
    assert result.winner is not None and result.entry.search is None


@pytest.mark.slow
@pytest.mark.parametrize("parameters", [6, 15])
def test_a_vast_space_is_tuned_without_being_listed(parameters):
    kernel = napping(
        {f"p{n}": range(10) for n in range(parameters)}, where=lambda config, shape: config["p0"] > 6
    )
    result = tune(kernel, trials=8)
    assert len(result.trials) == 8 and result.winner["p0"] > 6


def test_another_sampler_may_be_used_and_the_study_comes_back():
    result = tune(
        napping({"a": range(9), "b": ["x", "y"]}), trials=7, sampler=optuna.samplers.RandomSampler(0)
    )
    assert len(result.study.get_trials(states=[optuna.trial.TrialState.COMPLETE])) == 7
    assert set(result.study.best_params) == {"a", "b"}


@pytest.mark.slow
def test_a_new_shape_starts_from_the_best_of_another_and_measures_it_itself():
    kernel = napping({"a": range(40)}, lambda config: 0 if config["a"] == 27 else 0.002)
    tune(kernel, exhaustive=True)
    assert tune(kernel, {"rows": 64, "cols": 64}, trials=4).winner == {"a": 27}


@pytest.mark.slow
def test_a_second_shape_in_a_bucket_is_timed_against_the_winner_and_replaces_it(db):
    kernel = contest(row_sum)
    first, second = vt.tune(kernel, [SHAPE, {"rows": 10, "cols": 40}], device="cpu")
    assert second.entry.replaces == [first.entry.id]
    assert [entry.id for entry in db.entries()] == [second.entry.id]


@pytest.mark.slow
def test_a_winner_that_a_stored_one_outranks_says_so():
    kernel = contest(row_sum)
    tune(kernel)
    result = tune(kernel, {"rows": 10, "cols": 40}, trials=1)
    assert result.winner == {"way": "slow"} and "Calls still run way=fast" in result.notes[0]


def test_the_environment_widens_the_bucket_and_lookup_needs_no_rule(monkeypatch):
    monkeypatch.setenv("VERITUNE_BUCKETS", "min2")
    result = tune(kernel := contest(row_sum, buckets={"rows": "pow2"}))
    monkeypatch.delenv("VERITUNE_BUCKETS")
    assert max(shape["rows"] for shape in result.entry.checked) == 64
    assert [kernel.lookup(torch.ones(*shape)).source for shape in ((999, 64), (1, 64), (16, 63))] == [
        "exact",
        "default",
        "default",
    ]


@pytest.mark.slow
def test_finalists_that_turn_out_slow_give_way_to_the_next_best_and_not_to_the_default():
    runs = []

    def nap(config):
        runs.append(config["way"])
        if config["way"] == "lucky":  # Its trial takes 18 runs at most.
            return 0.06 * (runs.count("lucky") > 18)
        return {"default": 0.04, "steady": 0.002}[config["way"]]

    result = tune(napping({"way": ["default", "lucky", "steady"]}, nap))
    assert result.winner == {"way": "steady"}
    assert any(note.startswith("way=lucky took") for note in result.notes)


def test_sizes_of_a_sweep_that_make_no_sense_get_no_winner_and_stop_nothing():
    def inputs(rows, cols, dtype, device):
        if rows > cols:
            raise vt.NotApplicable("it is too tall")
        return matrix(rows, cols, dtype, device)

    tall, wide = vt.tune(contest(row_sum, inputs=inputs), [{"rows": 9, "cols": 2}, SHAPE], device="cpu")
    assert tall.winner is None and "too tall" in tall.notes[0]
    assert wide.winner is not None


@pytest.mark.parametrize(
    ("declared", "workload", "options", "message"),
    [
        ({}, {"rows": 1, "col": 2}, {}, 'kernel has no size "col". Its sizes are rows and cols.'),
        ({}, SHAPE | {"x": 1}, {}, '"x" is an argument of kernel that its `inputs` does not take'),
        ({}, {"rows": 1}, {}, "needs a value for cols"),
        ({}, {"rows": -1, "cols": 2}, {}, "no call for rows=-1 cols=2: RuntimeError"),
        ({}, torch.ones(2, 2), {}, r"write \[\(x,\)\]"),
        ({}, (1, 2, 3), {}, "too many positional"),
        ({"inputs": None}, SHAPE, {}, "declares no `inputs`"),
        (
            {"inputs": lambda rows, cols: (torch.ones(cols, rows),)},
            SHAPE,
            {},
            "rows=16 cols=64 gave rows=64 cols=16",
        ),
        ({"where": lambda config, shape: False}, SHAPE, {}, "space is empty at rows=16"),
        (
            {"where": lambda config, shape: config["BLOK"]},
            SHAPE,
            {},
            "where reads 'BLOK', but is given only way",
        ),
        ({}, SHAPE, {"dtype": "bfloat"}, 'Did you mean "bfloat16"'),
        ({}, SHAPE, {"device": "gpu"}, 'no device "gpu"'),
        ({}, SHAPE, {"device": "cuda:99"}, 'no device "cuda:99"'),
        ({}, SHAPE, {"trials": 0}, "trials must be a positive whole number"),
        ({}, SHAPE, {"cache": "hot"}, "cache must be"),
        ({}, SHAPE, {"progress": True}, "progress must be a function"),
    ],
)
def test_bad_input_is_named_before_any_tuning(db, declared, workload, options, message):
    with pytest.raises(vt.InputError, match=message):
        tune(contest(row_sum, **declared), workload, **options)
    assert db.workloads("kernel") == []


@pytest.mark.slow
def test_check_is_one_call_that_raises_with_the_evidence_and_stores_nothing(tmp_path):
    kernel = contest(lambda x: x.sum(-1) + len(x) % 2)
    with pytest.raises(
        AssertionError, match=r"1 of 2 configs rejected.\n  way=fast: output 0 differs .* rows=9"
    ):
        vt.check(kernel, [SHAPE], device="cpu")
    [report] = vt.check(kernel, [SHAPE], {"way": "slow"}, device="cpu")
    assert [(trial.status, trial.time_us) for trial in report.trials] == [("ok", None)]
    assert vt.check(kernel, [SHAPE], device="cpu", quick=True)[0].passed
    assert not (tmp_path / "test.db").exists()


def test_check_does_not_pass_what_it_could_not_check():
    with pytest.raises(AssertionError, match="could not be checked"):
        vt.check(contest(row_sum, lambda x: x.view(16, 64).sum(-1), slow=row_sum), [SHAPE], device="cpu")


@pytest.mark.slow
def test_a_limit_in_seconds_also_ends_a_reference_that_hangs():
    result = tune(contest(row_sum, lambda x: time.sleep(300), slow=row_sum), seconds=0.5, timeout=0.5)
    assert result.winner is None and "Time ran out" in result.notes[0]
