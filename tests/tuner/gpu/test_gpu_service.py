import json
from urllib.parse import urlencode

import pytest
import torch
from fleets import Fleet
from http_servers import Serve
from programs import veritune

import veritune as vt


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [pytest.param("all", marks=pytest.mark.gpu), "cpu"])
def test_a_submitted_job_is_tuned_by_a_worker_and_its_winner_fetched_over_http(gpus, tmp_path, monkeypatch):
    monkeypatch.setenv("VERITUNE_BUCKETS", "exact")  # Fewer shapes to compile for.
    with Fleet(tmp_path, monkeypatch) as fleet, Serve(fleet.server.url) as server:
        kernel, sizes, model = fleet.kernels.negate, {"n": 16}, "cpu"
        if gpus == "all":
            kernel, sizes = vt.kernels.reduce, {"outer": 1, "n": 16, "inner": 4, "op": "sum"}
            model = torch.cuda.get_device_name().removeprefix("NVIDIA ")
        submission = vt.submit(kernel, [sizes], device=model, trials=2)
        worked = veritune("worker", "--gpus", gpus, "--burst", "--allow", fleet.file)
        assert worked.returncode == 0, worked.stderr
        [job] = submission.wait(timeout=1)
        assert job.status == "done", job.error
        entry = server.get(f"/v1/best/{kernel.name}?{urlencode(sizes | {'device': job.result.device})}").json
        assert (entry["id"], entry["config"]) == (job.result.entry, job.result.winner)


@pytest.mark.gpu
def test_tune_spreads_workloads_over_the_gpus(monkeypatch):
    monkeypatch.setenv("VERITUNE_BUCKETS", "exact")
    tuned = veritune(
        "tune", "reduce", "outer=1", "n=16,32", "inner=4", "--trials", 2, "--gpus", "all", "--json"
    )
    assert tuned.returncode == 0, tuned.stderr
    found = [(result["shape"]["n"], result["entry"]["device"]) for result in json.loads(tuned.stdout)]
    assert found == [(n, torch.cuda.get_device_name()) for n in (16, 32)]
