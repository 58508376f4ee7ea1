"""No config can take a job down, and no work is lost."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
import uuid

import pytest
import torch
from programs import load, processes_with, veritune, wait_for, write
from servers import RedisServer
from toys import contest, note, row_sum, trial_of, tune

import veritune as vt

STATE = {}


def hang_with_a_child():
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    ctypes.PyDLL(None).sleep(60)  # Holding the GIL.


def fail_at_length():
    raise AssertionError("Scalars differ.\n\nExpected 2, got 1.")


# All but the hang must end at once, even in a new worker: a lazy import alone can outlast the timeout.
DISASTERS = {
    "segfault": (lambda: ctypes.string_at(0), "crashed", "SIGSEGV"),
    "abort": (os.abort, "crashed", "SIGABRT"),
    "hard exit": (lambda: os._exit(3), "crashed", "status 3"),
    "hang": (hang_with_a_child, "timeout", "within 3 s"),
    "exit": (sys.exit, "failed", "SystemExit"),
    "memory": (lambda: torch.empty(2**50), "failed", "allocate"),
    "assertion": (fail_at_length, "failed", "AssertionError"),
}


@pytest.mark.slow
def test_each_disaster_costs_one_trial_and_leaves_no_process(monkeypatch):
    def disastrous(x, *, config):
        if config["way"] in DISASTERS:
            DISASTERS[config["way"]][0]()
        if config["way"] == "declines":
            raise vt.NotApplicable("not today")
        return x.sum(-1)

    vt.prestart()
    monkeypatch.setenv("MARK", marker := uuid.uuid4().hex)
    kernel = vt.tunable(space={"way": [*DISASTERS, "declines", "fine"]}, reference=row_sum)(disastrous)
    result = tune(kernel, (torch.ones(2, 2),), timeout=3)

    assert result.winner == {"way": "fine"}
    assert (trial_of(result, "declines").status, trial_of(result, "declines").reason) == (
        "skipped",
        "not today",
    )
    for way, (_, status, evidence) in DISASTERS.items():
        trial = trial_of(result, way)
        assert trial.status == status, (way, trial.reason)
        assert evidence in trial.reason and "\n" not in trial.reason
    wait_for(lambda: not processes_with(marker), 5)


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["crashes", "raises", "is wrong"])
def test_a_config_is_not_blamed_for_what_an_earlier_one_did(harm):
    @vt.tunable(space={"way": ["victim"]}, default={"way": "culprit"}, reference=row_sum)
    def shared(x, *, config):
        if config["way"] == "culprit":
            STATE["spoilt"] = True
            time.sleep(0.002)
        elif STATE and harm == "is wrong":
            return x[0]
        elif STATE:
            os.abort() if harm == "crashes" else int("spoilt")
        return x.sum(-1)

    result = tune(shared, (torch.ones(2, 2),))
    assert (trial_of(result, "victim").status, result.winner) == ("ok", {"way": "victim"})


@pytest.mark.parametrize("during", ["run", "comparison"])
def test_a_process_that_is_killed_from_outside_revokes_nothing(db, during):
    def die_if(condition):
        if condition:
            os.kill(os.getpid(), signal.SIGKILL)

    def compare(got, expected, args):
        die_if(during == "comparison" and STATE.get("way") == "unlucky")

    @vt.tunable(space={"way": ["fine", "unlucky"]}, reference=row_sum, compare=compare)
    def killed(x, *, config):
        STATE["way"] = config["way"]
        die_if(during == "run" and config["way"] == "unlucky")
        return x.sum(-1)

    result = tune(killed, (torch.ones(2, 2),))
    assert (trial_of(result, "unlucky").status, result.winner) == ("crashed", {"way": "fine"})
    assert not db.revocations(result.entry.scope, [{"way": "unlucky"}])


@pytest.mark.slow
def test_a_finalist_that_crashes_on_another_shape_gives_way():
    result = tune(contest(lambda x: os.abort() if len(x) == 9 else x.sum(-1)))
    assert (trial_of(result, "fast").status, result.winner) == ("crashed", {"way": "slow"})
    assert "rows=9" in trial_of(result, "fast").reason


@pytest.mark.slow
def test_a_slow_reference_is_no_configs_timeout():
    def reference(x):
        time.sleep(2 * (not STATE))
        STATE["is warm"] = True
        return x.sum(-1)

    assert tune(contest(row_sum, reference, slow=row_sum), timeout=1).winner == {"way": "fast"}


def test_a_reference_that_raises_gives_no_entry_and_its_traceback(db):
    result = tune(contest(row_sum, lambda x: x.summ(-1), slow=row_sum))
    assert (result.winner, result.trials, db.entries()) == (None, [], [])
    assert "x.summ(-1)" in result.error and "AttributeError" in result.notes[0]


def test_when_every_config_fails_the_first_traceback_is_kept_also_for_the_next_run():
    kernel = contest(lambda x: 1 / 0, slow=lambda x: [][0])
    for _ in range(2):
        result = tune(kernel)
        assert result.winner is None and "IndexError" in result.error


def counting(log, values):
    @vt.tunable(space={"n": values}, reference=row_sum)
    def counted(x, *, config):
        note(log, config["n"])
        time.sleep(0.002 * config["n"])
        return x.sum(-1)

    return counted


def runs_of(log, tuning):
    log.write_text("")
    return tuning(), {int(n) for n in log.read_text().split()}


def test_configs_that_all_failed_run_again_once_the_cause_is_mended(tmp_path):
    table = str(tmp_path / "table")

    @vt.tunable(space={"a": [0, 1]}, reference=torch.neg)
    def needs_a_file(x, *, config):
        os.stat(table)
        return -x

    assert "a=0: FileNotFoundError" in tune(needs_a_file, (torch.ones(2),)).notes[0]
    note(table, "")
    assert tune(needs_a_file, (torch.ones(2),)).winner is not None


def test_when_every_config_is_wrong_the_reference_is_doubted_and_old_trials_are_called_old():
    kernel = contest(row_sum, reference=lambda x: x.amax(-1), slow=row_sum)
    [why] = tune(kernel).notes
    assert "way=slow: output 0 differs" in why and "may be in the reference" in why
    assert "An earlier run gave 2 of these trials" in tune(kernel).notes[1]


def test_an_installed_kernel_is_searched_again_when_a_helper_of_where_changes(tmp_path):
    source = """
        import torch, veritune as vt

        def most():
            return {}

        @vt.tunable(space={{"a": [0, 1]}}, where=lambda config, _: config["a"] <= most(), reference=torch.neg)
        def negate(x, *, config):
            return -x
    """
    for most in (0, 1):
        module = load(tmp_path / f"v{most}" / "site-packages" / "installed.py", source.format(most))
        assert len(tune(module.negate, (torch.ones(2),), trials=2).trials) == most + 1


@pytest.mark.slow
def test_old_trials_count_when_the_space_gains_and_loses_values(tmp_path):
    log, workload = tmp_path / "runs", (torch.ones(2, 2),)
    tune(counting(str(log), [1, 0, 5, 6]), workload)
    kernel = counting(str(log), [1, 5, 6, 7])

    result, ran = runs_of(log, lambda: tune(kernel, workload))
    assert ran == {1, 7}
    assert sorted(trial.config["n"] for trial in result.trials) == [1, 5, 6, 7]
    assert result.winner == kernel.lookup(*workload).config == {"n": 1}
    assert runs_of(log, lambda: tune(kernel, workload))[1] == {1}
    assert runs_of(log, lambda: tune(kernel, workload, retune=True))[1] == {1, 5, 6, 7}


SLOW_JOB = """
    import os, subprocess, sys, time, torch, veritune as vt

    @vt.tunable(space={"n": range(12)}, shape=lambda x: {"size": len(x)}, buckets="pow2",
                reference=lambda x: x * 2, inputs=lambda size, dtype, device: (torch.randn(size),))
    def slow(x, *, config):
        with open("runs", "a") as runs:
            runs.write(f"{config['n']}\\n")
        is_sixth = len(set(open("runs").read().split())) > 5
        if is_sixth and os.path.exists("stall") and not os.path.exists("stalled"):
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(90)"], start_new_session=True)
            open("stalled", "w").close()
            while os.path.exists("stall"):
                time.sleep(0.01)
        time.sleep(0.001)
        return x + x
"""
COMMAND = ["tune", "job.py:slow", "size=16", "--device", "cpu", "--json"]


def stalled_job(folder, *words, **environment):
    write(folder / "job.py", SLOW_JOB)
    (folder / "stall").touch()
    job = subprocess.Popen(
        [sys.executable, "-m", "veritune", *COMMAND, *words],
        cwd=folder, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True,
        start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )  # fmt: skip
    wait_for((folder / "stalled").exists)
    return job


@pytest.mark.slow
@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name
)
def test_after_a_signal_no_process_is_left_and_the_same_command_goes_on(tmp_path, db, number):
    job = stalled_job(tmp_path, MARK=(marker := uuid.uuid4().hex))
    os.killpg(job.pid, number)
    output, _ = job.communicate(timeout=60)
    wait_for(lambda: not processes_with(marker), 10)

    [index] = db.workloads("slow")
    before = {trial.id for trial in db.trials(index.scope, index.shape)}
    assert len(before) == 5
    if number == signal.SIGINT:
        assert job.returncode == 130
        assert db.best("slow", {"size": 9}).config == json.loads(output)[0]["winner"]
    again = veritune(*COMMAND, cwd=tmp_path)
    assert again.returncode == 0, again.stderr
    assert len(json.loads(again.stdout)[0]["trials"]) == len(db.trials(index.scope, index.shape)) == 12


@pytest.mark.slow
def test_a_job_rides_out_a_restart_of_redis(tmp_path):
    with RedisServer(tmp_path) as server:
        job = stalled_job(tmp_path, "--db", server.url)
        server.stop()
        (tmp_path / "stall").unlink()
        time.sleep(0.5)
        server.start()
        _, errors = job.communicate(timeout=60)
        assert job.returncode == 0, errors
        assert len(vt.Database(server.url).entries()) == 1


@pytest.mark.slow
def test_a_full_database_stops_the_job_clearly_and_stays_whole(tmp_path):
    with RedisServer(tmp_path) as server:
        job = stalled_job(tmp_path, "--db", server.url)
        server.client().config_set("maxmemory", 1)
        (tmp_path / "stall").unlink()
        _, errors = job.communicate(timeout=60)
        assert job.returncode == 2 and "Traceback" not in errors
        assert "cannot be written" in errors.splitlines()[-1] and "maxmemory" in errors
        [index] = vt.Database(server.url).workloads("slow")
        assert len(vt.Database(server.url).trials(index.scope, index.shape)) == 5


@pytest.mark.slow
def test_a_full_disk_stops_the_job_clearly_and_the_file_stays_whole(tmp_path, db):
    import resource

    job = stalled_job(tmp_path)
    size = os.path.getsize(db.store.name)
    resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (size, size))
    (tmp_path / "stall").unlink()
    _, errors = job.communicate(timeout=60)
    assert job.returncode == 2 and "cannot be written" in errors.splitlines()[-1]
    [index] = db.workloads("slow")
    assert len(db.trials(index.scope, index.shape)) >= 5
