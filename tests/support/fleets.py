"""Real workers on a real Redis, with kernels that a test can hold in the middle of a job."""

import contextlib
import functools
import os
import signal
import subprocess
import sys

from facts import entry
from programs import load, processes_with, wait_for
from servers import RedisServer

import veritune as vt
from veritune.tuner.service.queue.client import queue_of
from veritune.tuner.service.queue.models import Outcome, Worker
from veritune.tuner.service.worker.rq_worker import RqWorker

KERNELS = """
    import os, pathlib, time, torch, veritune as vt

    def declare(name, ways, **more):
        return vt.tunable(
            name=name,
            space={"way": ways},
            shape=lambda x: {"n": len(x)},
            inputs=vector,
            reference=lambda x: -x,
            **more,
        )

    def vector(n, dtype, device):
        if n == 13:
            raise vt.NotApplicable("it is unlucky")
        return (torch.randn(n, dtype=dtype, device=device),)

    @declare("negate", ["slow", "fast"])
    def negate(x, *, config):
        if config["way"] == "slow":
            time.sleep(0.001)
        return -x

    @declare("held", ["slow", "fast"], buckets="pow2")
    def held(x, *, config):
        # Its second config says that it runs, and waits for as long as the file "hold" is there.
        folder = pathlib.Path(os.environ["FLEET_FOLDER"])
        if config["way"] == "slow":
            time.sleep(0.001)
        while config["way"] == "fast" and (folder / "hold").exists():
            (folder / f"holding-{len(x)}").touch()
            time.sleep(0.01)
        return -x

    @declare("hopeless", ["wrong"])
    def hopeless(x, *, config):
        return x
"""


def played_worker(queue, report=lambda me, job: None, **fields):
    """A registered worker with no loop and no executor, whose steps the test takes."""
    usual = {"name": "w", "host": "h", "device": "X", "codes": {"k": "aa"}, "state": "idle"}
    worker = RqWorker(queue, Worker(**usual | fields), 600, report)
    worker.announce()
    return worker


def finish(job, transaction):
    """For a played worker's `end_job`. The winner is `entry(1)`, which is not stored."""
    won = entry(1)
    job.finish(transaction, Outcome(winner=won.config), won.scope, won.shape)


def fail(job, transaction):
    job.fail(transaction, "why")


class Fleet:
    """`with Fleet(tmp_path, monkeypatch) as fleet:` also makes its Redis the database."""

    def __init__(self, folder, monkeypatch, *options):
        self.folder, self.server, self._started = folder, RedisServer(folder, *options), []
        self.file = folder / "fleet_kernels.py"
        self.kernels = load(self.file, KERNELS)
        self.database = vt.Database(self.server.url)
        self.queue = queue_of(self.database)
        monkeypatch.setenv("VERITUNE_DB", self.server.url)

    def __enter__(self):
        self.server.start()
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()
            print(process.log.read_text())
        self.server.stop()

    def start(self, *words):
        """A command in the background. What it prints is in its `log`."""
        log = self.folder / f"process-{len(self._started)}.log"
        command = [sys.executable, "-m", "veritune", *map(str, words)]
        environment = os.environ | {"FLEET_FOLDER": str(self.folder), "FLEET_PROCESS": str(log)}
        # A suite that was started in the background ignores SIGINT, and the command would inherit that.
        hear_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        with log.open("w") as file:
            process = subprocess.Popen(
                command, env=environment, stdout=file, stderr=file, preexec_fn=hear_ctrl_c
            )
        process.log = log
        self._started.append(process)
        return process

    def worker(self, *options):
        return self.start("worker", "--device", "cpu", "--allow", self.file, *options)

    def submit(self, kernel, *sizes, **options):
        return vt.submit(getattr(self.kernels, kernel), [{"n": n} for n in sizes], **options)

    def job(self, job):
        return self.queue.job(job.id)

    def hold(self):
        (self.folder / "hold").touch()

    def release(self):
        (self.folder / "hold").unlink()

    def await_holding(self, n):
        mark = self.folder / f"holding-{n}"
        with contextlib.suppress(FileNotFoundError):
            mark.unlink()
        wait_for(mark.exists)

    def family(self, process):
        """A command's process, and all that it started."""
        return processes_with(f"FLEET_PROCESS={process.log}")
