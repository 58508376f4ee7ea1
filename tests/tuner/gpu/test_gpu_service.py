import json
from urllib.parse import urlencode

import pytest
import torch
from http_servers import Serve
from programs import veritune
from servers import RedisServer

import veritune as vt

SIZES = {"outer": 1, "n": 16, "inner": 4, "op": "sum"}


@pytest.mark.parametrize(
    "gpus", [pytest.param("all", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.triton)]
)
def test_a_submitted_job_is_tuned_by_a_worker_and_its_winner_fetched_over_http(gpus, tmp_path, monkeypatch):
    if gpus == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("VERITUNE_BUCKETS", "exact")  # Fewer shapes to compile for.
    model = torch.cuda.get_device_name().removeprefix("NVIDIA ") if gpus == "all" else "interpreter"
    with RedisServer(tmp_path) as redis, Serve(redis.url) as server:
        submission = vt.submit(vt.kernels.reduce, [SIZES], device=model, db=redis.url, trials=2)
        worked = veritune("worker", "--gpus", gpus, "--burst", "--db", redis.url)
        assert worked.returncode == 0, worked.stderr
        [job] = submission.wait(timeout=1)
        assert job.status == "done", job.error
        entry = server.get(f"/v1/best/reduce?{urlencode(SIZES | {'device': model})}").json
        assert (entry["id"], entry["config"]) == (job.result.entry, job.result.winner)

        sizes = ["outer=1", "n=16,32", "inner=4", "--trials", 2]
        tuned = veritune("tune", "reduce", *sizes, "--gpus", gpus, "--db", redis.url, "--json")
        assert tuned.returncode == 0, tuned.stderr
        again, other = json.loads(tuned.stdout)
        assert again["winner"] == entry["config"]
        assert (other["shape"]["n"], other["entry"]["device"]) == (32, entry["device"])
