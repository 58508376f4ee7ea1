import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from programs import wait_for
from toys import contest, row_sum, tune

from veritune.tuner.budget import Budget, Cancelled
from veritune.tuner.processes import gpu_lock
from veritune.tuner.processes.runner import Runner

HOLDER = """
import os, pathlib, sys
from veritune.tuner.budget import Budget
from veritune.tuner.processes import gpu_lock

os.umask(0o077)
gpu_lock.FOLDERS[:] = [pathlib.Path(sys.argv[1])]
with gpu_lock.holding_gpu("a", Budget(), print):
    if os.fork():
        print("held", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_lock, "FOLDERS", [tmp_path])


def is_free(uuid):
    try:
        with gpu_lock.holding_gpu(uuid, Budget(0), print):
            return True
    except Cancelled:
        return False


def test_a_gpu_is_held_across_processes_and_users_until_a_kill(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as holder:
        assert holder.stdout.readline() == b"held\n"
        assert (is_free("a"), is_free("b")) == (False, True)
        assert all(file.stat().st_mode & 0o004 for file in tmp_path.glob("veritune-gpu-a.*"))
        holder.kill()
        wait_for(lambda: is_free("a"))  # Though its fork lives on.


def test_a_waiting_job_goes_before_the_holders_next_job():
    turns, is_waiting = [], threading.Event()

    def job(name):
        with gpu_lock.holding_gpu("a", Budget(), is_waiting.set):
            turns.append(name)

    with ThreadPoolExecutor(1) as thread:
        with gpu_lock.holding_gpu("a", Budget(), print):
            thread.submit(job, "waiter")
            assert is_waiting.wait(60)
        job("holder")
    assert turns == ["waiter", "holder"]


@pytest.mark.slow
def test_tune_waits_for_the_gpu_and_runs_nothing_meanwhile(tmp_path, monkeypatch, caplog):
    ran, real = str(tmp_path / "ran"), Runner.open
    monkeypatch.setattr(Runner, "open", lambda *arguments: real(*arguments)._replace(uuid="a"))
    monkeypatch.setattr(gpu_lock, "_TELL_AFTER_S", 0.1)
    kernel = contest(lambda x: open(ran, "w").close() or row_sum(x))
    with ThreadPoolExecutor(1) as thread:
        with gpu_lock.holding_gpu("a", Budget(), print):
            result = thread.submit(tune, kernel)
            wait_for(lambda: "Another veritune job" in caplog.text)
            time.sleep(0.2)
            assert not os.path.exists(ran)
        assert result.result(120).winner == {"way": "fast"}
    assert is_free("a")
