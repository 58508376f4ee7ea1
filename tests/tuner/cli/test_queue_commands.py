import enum
import json
import sys

import pytest
import torch
import typer
from facts import scope
from fleets import KERNELS, Fleet, fail, played_worker
from programs import load, python, veritune, write

import veritune as vt
from veritune.storage.records import Miss
from veritune.tuner.cli.app import app
from veritune.tuner.cli.worker import allowed_kernels
from veritune.tuner.service.queue.models import Order
from veritune.tuner.service.queue.rq_job import RqJob


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    with Fleet(tmp_path, monkeypatch) as fleet:
        yield fleet


@pytest.fixture
def run(capfd):
    """In this process, which has imported torch already. Gives standard output, parsed if it is JSON."""

    def run(*words, status=0):
        capfd.readouterr()
        assert (typer.main.get_command(app).main([*map(str, words)], standalone_mode=False) or 0) == status
        out, run.err = capfd.readouterr()
        return json.loads(out) if "--json" in words else out

    return run


def test_submit_makes_a_job_of_each_workload_once(fleet, run, monkeypatch, caplog):
    address = f"{fleet.file}:negate"
    words = [
        "submit",
        address,
        "n=4,13,8",
        "--dtype",
        "bf16,fp32",
        "--device",
        "H200",
        "--trials",
        3,
        "--json",
    ]
    assert len(run(*words, "--dry-run")) == 4 and fleet.queue.jobs() == []
    jobs = run(*words)
    assert [(job["shape"]["n"], job["dtype"], job["status"], job["trials"]) for job in jobs] == [
        (n, dtype, "queued", 3) for dtype in ("bfloat16", "float32") for n in (4, 8)
    ]
    assert "No worker has the device H200" in run.err and "it is unlucky" in caplog.text
    assert "No worker has the device H200" in run("jobs")
    assert run(*words) == run("jobs", "--json") == jobs
    assert fleet.submit("negate", 4, device="nvidia h200", trials=3)[0].id == jobs[2]["id"]
    monkeypatch.setenv("VERITUNE_BUCKETS", "[16, 256]")
    assert {job["buckets"] for job in run(*words)} == {"16,256"} and len(fleet.queue.jobs()) == 8


def test_a_new_space_is_new_work(fleet):
    wider = load(fleet.folder / "wider.py", KERNELS.replace('["slow", "fast"]', '["slow", "fast", "new"]'))
    [old], [new] = fleet.submit("negate", 4), vt.submit(wider.negate, [{"n": 4}])
    assert old.code == new.code and old.id != new.id


def test_submit_takes_files_of_shapes_and_jobs(fleet, run):
    shapes = write(fleet.folder / "shapes.csv", "n,dtype\n4,bf16\n8,fp16\n")
    text = 'kernel = "fleet_kernels.py:held"\nshapes = "shapes.csv"\ndevice = "cuda:0"\nseconds = 30\n'
    by_shapes = run("submit", f"{fleet.file}:negate", "--shapes", shapes, "--json")
    assert [(job["dtype"], job["device"]) for job in by_shapes] == [("bfloat16", "any"), ("float16", "any")]
    by_job = run("submit", "--job", write(fleet.folder / "job.toml", text), "--json")
    assert [(job["kernel"], job["device"], job["seconds"]) for job in by_job] == [("held", "cuda", 30)] * 2


def test_submit_queues_a_miss_of_each_bucket_for_the_device_that_missed_it(fleet, run):
    missed = {"scope": scope(kernel="held"), "call": {"x": None}, "address": "os:abort", "counter": "0" * 32}
    fleet.database.add(Miss(**missed, shape={"n": n}, count=n) for n in (7, 8, 100))
    assert run("submit", "--misses", "--json") == [] and "held is not built in" in run.err
    jobs = run("submit", f"{fleet.file}:held", "--misses", "--json")
    assert [(job["shape"]["n"], job["device"]) for job in jobs] == [(100, "NVIDIA H200"), (8, "NVIDIA H200")]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["m=4"], 'no size "m"'),
        (["n=4,many"], "no call for n=many"),
        (["n=-4"], "negative"),
        (["n=13"], "unlucky"),
        (["n=4", "--trials", 0], "trials"),
        (["n=4", "--db", "local.db"], "The queue lives in Redis"),
    ],
)
def test_a_mistake_queues_nothing(fleet, run, words, said):
    with pytest.raises(vt.InputError, match=said):
        run("submit", f"{fleet.file}:negate", *words)
    assert fleet.queue.jobs() == []


class Mode(enum.Enum):
    PLAIN = 1


@pytest.mark.parametrize("argument", [torch.arange(4), print, Mode.PLAIN])
def test_real_arguments_that_a_worker_could_not_make_are_refused(fleet, argument):
    kernel = vt.tunable(space={"a": [1]}, name="bare")(lambda x, other, *, config: x)
    with pytest.raises(vt.InputError, match='could make "other"'):
        vt.submit(kernel, [(torch.ones(4), argument)])


def test_tensors_on_a_laptop_s_cpu_stand_for_a_gpu_s(fleet):
    [job] = vt.submit(fleet.kernels.negate, [(torch.ones(4).half(),)], device="H200")
    assert (job.shape, job.dtype, job.call["x"]["device"]) == ({"n": 4}, "float16", "cuda")


def test_jobs_are_shown_and_cancelled_by_the_start_of_their_ids(fleet, run):
    first, second, third, _ = (job.id[:9] for job in fleet.submit("negate", 1, 2, 3, 4))
    assert "negate n=1, float32" in run("jobs", first)
    for words in (["cancel", first], ["--cancel", second], [third, "--cancel"]):
        assert "is cancelled" in run("jobs", *words)
    assert [job["shape"] for job in run("jobs", "--status", "queued", "--json")] == [{"n": 4}]
    for words in (["cancel"], ["nothing"], ["--status", "stuck"]):
        with pytest.raises(vt.InputError):
            run("jobs", *words)
    assert [job["status"] for job in run("jobs", "cancel", "--all", "--json")] == ["cancelled"]
    assert "cancelled" in run("jobs", first, "--wait", status=1)


def test_waiting_submits_again_what_redis_lost_and_reports_a_failure(fleet):
    submission = fleet.submit("negate", *range(1, 11))
    fleet.server.client().flushall()
    with pytest.raises(TimeoutError, match=r"10 jobs had not ended.*No worker"):
        submission.wait(timeout=0)
    me = played_worker(fleet.queue, codes={"negate": submission[0].code})
    me.take()
    me.end_job(fail)
    assert [job.status for job in submission.refresh().cancel().wait()] == ["failed", *["cancelled"] * 9]


def test_waiting_does_not_queue_a_miss_that_its_worker_set_aside(fleet):
    me = played_worker(fleet.queue)
    me.take_miss({"missed": Order(kernel="negate", shape={"n": 4})})
    followed = vt.Submission(fleet.queue, fleet.queue.jobs())
    me.end_job(RqJob.erase)
    assert "set aside" in followed.wait(0)[0].note and fleet.queue.jobs() == []


@pytest.mark.slow
def test_a_script_with_no_main_guard_neither_submits_nor_waits_where_a_worker_loads_it(fleet):
    unguarded = (
        '\n    jobs = vt.submit(negate, [{"n": 4}])\n    print("queued", jobs[0].shape)\n    jobs.wait()'
    )
    done = veritune("worker", "--allow", write(fleet.folder / "script.py", KERNELS + unguarded), "--burst")
    assert done.returncode == 2 and "queued {'n': 4}" in done.stderr and "__main__" in done.stderr
    assert fleet.queue.jobs() == []


@pytest.mark.slow
def test_jobs_and_workers_import_no_torch(fleet):
    fleet.submit("negate", 4)
    for words in (["jobs"], ["workers"]):
        done = python("-X", "importtime", "-m", "veritune", *words)
        assert done.returncode == 0 and " torch\n" not in done.stderr and " rq\n" in done.stderr


@pytest.mark.slow
def test_a_worker_that_cannot_start_says_why_in_a_line(fleet):
    twin = write(fleet.folder / "twin.py", KERNELS)
    done = veritune("worker", "--allow", fleet.file, "--allow", twin, "--device", "cpu")
    assert done.returncode == 2 and done.stderr.startswith('error: Two allowed kernels are named "negate"')
    assert fleet.queue.workers() == []


def test_allow_takes_modules_files_and_single_kernels(fleet):
    one = allowed_kernels([f"{fleet.file}:held", "veritune.kernels"])
    assert set(one) == {"held", *vt.kernels.__all__}
    assert set(allowed_kernels([str(fleet.file), "fleet_kernels"])) == {"negate", "hopeless", *one}
    with pytest.raises(vt.InputError, match="has no kernel"):
        allowed_kernels(["json"])
