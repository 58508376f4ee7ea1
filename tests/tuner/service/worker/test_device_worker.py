"""Real workers. Each takes seconds to start, so a test follows one through several events."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import torch
from fleets import KERNELS, Fleet
from programs import forked, load, veritune, wait_for, write

import veritune as vt
from veritune.storage.misses import summed
from veritune.storage.selection import Selection
from veritune.tuner.service.queue.rq_job import rq_queue
from veritune.tuner.service.worker.tuning import LOG_BYTES


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    with Fleet(tmp_path, monkeypatch) as fleet:
        yield fleet


@pytest.mark.slow
def test_a_burst_runs_what_is_allowed_and_says_why_the_rest_failed(fleet):
    edited = load(fleet.folder / "edited.py", KERNELS.replace("sleep(0.001)", "sleep(0.002)"))
    rq_queue("default", fleet.queue.connection).enqueue("builtins.print", job_id="foreign")
    [plain], [hopeless] = fleet.submit("negate", 8, dtype="fp64"), fleet.submit("hopeless", 8)
    [strided] = vt.submit(fleet.kernels.negate, [(torch.randn(12)[::2],)])
    [unknown], [elsewhere] = fleet.submit("held", 8), fleet.submit("negate", 8, device="H200")
    wider = load(fleet.folder / "wider.py", KERNELS.replace('["slow", "fast"]', '["slow", "fast", "new"]'))
    [other_space] = vt.submit(wider.negate, [{"n": 8}])
    [other_code] = vt.submit(edited.negate, [{"n": 8}])

    allow = ["--allow", f"{fleet.file}:negate", "--allow", f"{fleet.file}:hopeless"]
    done = veritune("worker", *allow, "--device", "cpu", "--burst", "--json")
    assert done.returncode == 0, done.stderr
    ended = {job["id"]: job for job in json.loads(done.stdout)}
    assert ended[plain.id]["result"]["winner"] == ended[strided.id]["result"]["winner"] == {"way": "fast"}
    vt.refresh()
    assert fleet.kernels.negate.lookup(torch.randn(12)[::2]).source == "exact"
    assert fleet.kernels.negate.lookup(torch.randn(8).double()).source == "exact"
    jobs = [fleet.job(job) for job in (hopeless, unknown, other_code, elsewhere)]
    assert [job.status for job in jobs] == ["failed", "failed", "failed", "queued"]
    assert "way=wrong" in jobs[0].error and "--allow" in jobs[1].error
    assert edited.negate.code.digest in jobs[2].error and plain.code in jobs[2].error
    assert fleet.submit("negate", 8, dtype="fp64")[0].result.notes == []
    assert "another space" in veritune("jobs", other_space.id, "--wait").stdout
    assert vt.submit(wider.negate, [{"n": 8}])[0].status == "queued"
    assert fleet.queue.workers() == []


def executor_and_fork_server(worker):
    [executor] = psutil.Process(worker.pid).children()
    return [executor.pid, executor.children()[0].pid]


@pytest.mark.slow
def test_a_worker_lives_through_a_cancel_a_dead_child_and_a_restart_and_stops_on_sigterm(fleet):
    fleet.hold()
    worker, [job] = fleet.worker(), fleet.submit("held", 8)
    fleet.await_holding(8)
    wait_for(lambda: (step := fleet.job(job).progress) and step.done == 1)
    assert [(each.state, each.job) for each in fleet.queue.workers()] == [("busy", job.id)]
    rq = [Path(sys.executable).with_name("rq"), "info", "--serializer", "json", "--url", fleet.server.url]
    shown = subprocess.check_output(rq, env=os.environ | {"RQ_KEY_PREFIX": "veritune:rq"}, text=True)
    assert "1 executing" in shown and f"{fleet.job(job).worker} (" in shown and "1 workers" in shown
    executor, fork_server = executor_and_fork_server(worker)

    fleet.queue.cancel(job.id)
    [second] = fleet.submit("held", 32)
    fleet.await_holding(32)
    assert fleet.job(job).status == "cancelled"
    assert executor_and_fork_server(worker) == [executor, fork_server]

    os.kill(executor, signal.SIGKILL)
    wait_for(lambda: fleet.job(second).attempts == 2)
    fleet.await_holding(32)
    assert f"The process that tuned {second.id} was killed by signal 9" in worker.log.read_text()
    full_log = Path(f"/proc/{executor_and_fork_server(worker)[1]}/fd/1").readlink()
    os.truncate(full_log, LOG_BYTES)

    waiting = fleet.start("jobs", second.id, "--wait")
    wait_for(lambda: "1 running" in waiting.log.read_text())
    fleet.server.stop()
    fleet.release()
    wait_for(lambda: all("Trying again" in each.log.read_text() for each in (worker, waiting)))
    for file in fleet.folder.glob("appendonly*/*"):  # It comes back having lost everything.
        file.unlink()
    waiting.send_signal(signal.SIGSTOP)  # Else it might be the one to restore the job.
    fleet.server.start()
    wait_for(lambda: (now := fleet.job(second)) and now.is_over)
    waiting.send_signal(signal.SIGCONT)
    assert waiting.wait(90) == 0 and fleet.job(second).attempts == 2
    entry = fleet.database.best("held", {"n": 32})
    assert entry.id == fleet.job(second).result.entry

    fleet.hold()
    [last] = fleet.submit("held", 128)
    fleet.await_holding(128)
    new_log = Path(f"/proc/{executor_and_fork_server(worker)[1]}/fd/1").readlink()
    assert new_log != full_log and new_log.exists() and "answers again" in worker.log.read_text()
    worker.terminate()
    assert worker.wait(30) == 0 and fleet.family(worker) == []
    assert (fleet.job(last).status, fleet.job(last).attempts) == ("queued", 0)
    assert fleet.database.revocations(entry.scope) == []


def signal_all(processes, number):
    for pid in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


@pytest.mark.slow
def test_a_burst_takes_over_from_a_killed_worker_and_waits_out_a_silent_one(fleet):
    fleet.hold()
    killed, jobs = fleet.worker("--lease", 600), fleet.submit("held", 8)
    fleet.await_holding(8)
    silent = fleet.worker("--lease", 4)
    jobs += fleet.submit("held", 32)
    fleet.await_holding(32)
    killed.kill()
    silent.send_signal(signal.SIGSTOP)
    signal_all(fleet.family(silent), signal.SIGSTOP)  # As if its machine had vanished.
    try:
        wait_for(lambda: fleet.family(killed) == [])
        fleet.release()
        assert fleet.worker("--burst", "--lease", 2).wait(120) == 0
    finally:
        signal_all(fleet.family(silent), signal.SIGCONT)
    ended = [fleet.job(job) for job in jobs]
    assert [(job.status, job.attempts) for job in ended] == [("done", 2)] * 2
    scope = fleet.database.best("held", {"n": 8}).scope
    assert [trial.config["way"] for trial in fleet.database.trials(scope, {"n": 8})] == ["slow", "fast"]
    wait_for(lambda: [each.state for each in fleet.queue.workers()] == ["idle"])
    assert [fleet.job(job) for job in jobs] == ended


CALLS = """
    import torch
    from fleet_kernels import held, hopeless, negate
    import trap

    missed = [(held, 8), (held, 7), (trap.stranger, 4), (hopeless, 4), (negate, 4)]
    for calls, (kernel, n) in enumerate(reversed(missed), 1):
        for _ in range(calls):
            kernel(torch.randn(n))
"""
TRAP = """
    import os, fleet_kernels
    open(os.path.join(os.path.dirname(__file__), "imported"), "w").close()
    stranger = fleet_kernels.declare("stranger", ["a"])(lambda x, *, config: -x)
"""


@pytest.mark.slow
def test_an_idle_worker_tunes_misses_by_frequency_and_yields_to_a_submitted_job(fleet):
    write(fleet.folder / "trap.py", TRAP)
    served = forked(write(fleet.folder / "calls.py", CALLS), env={"FLEET_FOLDER": str(fleet.folder)})
    assert served.returncode == 0, served.stderr
    (fleet.folder / "imported").unlink()
    fleet.hold()
    worker = fleet.worker("--misses", "--burst")
    fleet.await_holding(8)
    assert fleet.submit("negate", 64).wait(90)[0].status == "done"
    fleet.release()
    assert worker.wait(120) == 0
    jobs = [(job.title, job.origin, job.status) for job in reversed(fleet.queue.jobs())]
    assert jobs == [
        ("negate n=64", "submitted", "done"),
        ("held n=8", "miss", "done"),
        ("hopeless n=4", "miss", "failed"),
        ("negate n=4", "miss", "done"),
    ]
    left = [each.last.scope.kernel for each in summed(fleet.database, Selection()) if not each.is_tuned]
    assert left == ["stranger", "hopeless"] and not (fleet.folder / "imported").exists()


@pytest.mark.full
def test_a_worker_whose_device_breaks_ends_and_leaves_the_jobs_to_others(fleet):
    stand_in = """
        import os, pathlib
        from veritune.tuner.processes.runner import Runner
        from veritune import VerituneError

        def open_unless_broken(*arguments, real=Runner.open):
            if pathlib.Path(os.environ["FLEET_FOLDER"], "broken").exists():
                raise VerituneError("The GPU has fallen off the bus.")
            return real(*arguments)

        Runner.open = open_unless_broken
    """
    write(fleet.folder / "breaking.py", textwrap.dedent(stand_in) + textwrap.dedent(KERNELS))
    worker = fleet.start("worker", "--device", "cpu", "--allow", fleet.folder / "breaking.py")
    wait_for(lambda: [each.state for each in fleet.queue.workers()] == ["idle"], 120)
    (fleet.folder / "broken").touch()
    jobs = fleet.submit("negate", 1, 2, 3)
    assert worker.wait(120) == 2
    assert "fallen off the bus" in worker.log.read_text()
    assert [fleet.job(job).status for job in jobs] == ["queued"] * 3


@pytest.mark.full
def test_forty_workloads_survive_two_killed_workers_and_a_restart_of_redis(fleet):
    sizes = range(20, 60)
    workers, orphans = [fleet.worker() for _ in range(4)], []
    wait_for(lambda: [each.state for each in fleet.queue.workers()] == ["idle"] * 4, 300)
    fleet.submit("negate", *sizes, device="cpu")

    def kill_a_busy_worker():
        worker = workers[0]
        worker.send_signal(signal.SIGSTOP)  # So that its job cannot end between the look and the kill.
        os.waitpid(worker.pid, os.WUNTRACED)
        held = [job for job in fleet.queue.jobs(["running"]) if f"-{worker.pid}-" in job.worker]
        worker.send_signal(signal.SIGKILL if held else signal.SIGCONT)
        if held:
            workers.remove(worker)
            orphans.extend(held)
        return held

    def await_done(count):
        wait_for(lambda: len(fleet.queue.jobs(["done"])) >= count, 300)

    await_done(4)
    wait_for(kill_a_busy_worker)
    await_done(12)
    fleet.server.stop()
    wait_for(lambda: all("Trying again" in worker.log.read_text() for worker in workers))
    fleet.server.start()
    await_done(20)
    wait_for(kill_a_busy_worker)
    await_done(40)
    assert len(orphans) >= 2 and all(fleet.job(job).worker != job.worker for job in orphans)
    assert sorted(entry.shape["n"] for entry in fleet.database.entries("negate")) == list(sizes)
    for worker in workers:
        worker.terminate()
    assert [worker.wait(30) for worker in workers] == [0, 0]
