import json
from pathlib import Path
from statistics import fmean

import pytest
import typer
from typer.testing import CliRunner

from veritune.storage.errors import InputError
from veritune.storage.formats.imported import Measurement
from veritune.storage.formats.recording import write_recording
from veritune.storage.values import key_of
from veritune.tuner.cli import tuning as command
from veritune.tuner.search.replay import Recording, replay

LANDSCAPES = Path(__file__).parents[3] / "benchmarks" / "landscapes"
TOPK = sorted(map(str, LANDSCAPES.glob("qktopk_*.csv")))


@pytest.fixture(scope="module")
def matmuls():
    return [Recording(path) for path in sorted(LANDSCAPES.glob("matmul_*.csv"))]


def tried(run):
    return [key_of(trial.config) for trial in run.tried]


def invoke(*arguments):
    app = typer.Typer()
    app.command()(command.replay)
    return CliRunner().invoke(app, list(arguments))


@pytest.mark.slow
def test_32_trials_come_near_the_best_matmul(matmuls):
    runs = [run for seed in range(3) for run in replay(matmuls, trials=32, seed=seed)]
    assert fmean(run.fraction for run in runs) > 0.96  # Random search reaches 0.83.


@pytest.mark.slow
def test_transfer_does_better_with_the_same_few_trials(matmuls):
    alone, together = (
        fmean(run.fraction for seed in range(6) for run in replay(matmuls, trials=6, seed=seed, transfer=on))
        for on in (False, True)
    )
    assert together > alone + 0.02


def test_the_search_sees_only_the_rows_that_it_asks_for(tmp_path):
    recordings = [Recording(path) for path in TOPK[:2]]
    runs = replay(recordings, trials=16, transfer=True)
    for number, (recording, run) in enumerate(zip(recordings, runs, strict=True)):
        rows = [
            trial if key in tried(run) else Measurement(trial.config, "ok", 0.001)
            for key, trial in reversed(recording.trials.items())
        ]
        write_recording(tmp_path / f"{number}.csv", rows)
    again = replay([Recording(tmp_path / f"{number}.csv") for number in range(2)], trials=16, transfer=True)
    assert list(map(tried, again)) == list(map(tried, runs))


def test_a_few_rows_out_of_a_vast_grid_are_all_found(tmp_path):
    rows = [Measurement({f"p{axis}": n for axis in range(10)}, "ok", n + 1.0) for n in range(40)]
    write_recording(tmp_path / "r.csv", [*rows, Measurement({"other": None}, "crashed")])
    [run] = replay([Recording(tmp_path / "r.csv")], trials=100)
    assert (len(set(tried(run))), run.fraction) == (41, 1.0)


def test_a_recording_of_failures_alone_is_refused(tmp_path):
    write_recording(tmp_path / "r.csv", [Measurement({"a": 1}, "failed")])
    with pytest.raises(InputError, match="has no config that ran"):
        Recording(tmp_path / "r.csv")


def test_the_command_prints_a_record_for_each_file_and_seed():
    records = json.loads(invoke(*TOPK[:2], "--trials", "6", "--seeds", "2", "--transfer", "--json").stdout)
    assert [(r["file"], r["seed"]) for r in records] == [(file, seed) for file in TOPK[:2] for seed in (0, 1)]
    for record in records:
        recording = Recording(record["file"])
        times = [recording.trials[key_of(config)].time_us for config in record["tried"]]
        assert (len(times), record["fraction"]) == (6, recording.best_us / min(times))


def test_the_command_prints_a_table_for_people():
    assert invoke(TOPK[0], "--trials", "999", "--batch", "300").stdout.split()[-5:] == [
        *("1.000", "1.000", "216", "216"),
        TOPK[0],
    ]


@pytest.mark.parametrize("option", ["--trials", "--seeds", "--batch"])
def test_the_command_refuses_a_count_of_zero(option):
    assert invoke(TOPK[0], option, "0").exit_code == 2
