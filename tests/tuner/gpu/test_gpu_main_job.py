import json

import pytest
from programs import python, veritune
from servers import RedisServer

pytestmark = pytest.mark.gpu

SERVE = """
import json, torch, veritune as vt
from veritune.kernels import qk_topk

q, keys = torch.randn(2, 1, 512, 1, 128, dtype=torch.bfloat16, device="cuda")
for k in (8, 16):
    scores, indices = qk_topk(q, keys, k)
    assert scores.isfinite().all() and (indices >= 0).all()
    expected = torch.einsum("blhd,bshd->blhs", q.float(), keys.float()).topk(k).values
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=1e-4)
print(json.dumps([dict(qk_topk.lookup(q, keys, k).config) for k in (8, 16)]))
"""


def test_winners_tuned_into_redis_are_launched_by_another_process(tmp_path):
    with RedisServer(tmp_path) as server:
        sizes = ["B=1", "L=512", "S=512", "H=1", "D=128", "k=8,16"]
        tuned = veritune("tune", "qk_topk", *sizes, "--dtype", "bfloat16", "--db", server.url, "--json")
        assert tuned.returncode == 0, tuned.stderr
        served = python("-c", SERVE, env={"VERITUNE_DB": server.url, "VERITUNE_ON_MISS": "error"})
    assert served.returncode == 0, served.stderr
    results = json.loads(tuned.stdout)
    assert json.loads(served.stdout) == [result["winner"] for result in results]
    assert all(result["entry"]["bucket"]["S"] == [257, 512] for result in results)
    assert all(trial["status"] == "ok" for result in results for trial in result["trials"])
