import json
import pickle
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import rq
from facts import entry
from fleets import fail, finish, played_worker
from programs import python, write
from rq.serializers import JSONSerializer
from servers import RedisServer, tls_server

import veritune as vt
from veritune.tuner.service.queue.client import queue_of
from veritune.tuner.service.queue.models import Lane, Order, Worker
from veritune.tuner.service.queue.rq_job import rq_queue


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def queue(server):
    return queue_of(vt.Database(server.url))


def order(n=1, **fields):
    return Order(**{"kernel": "k", "code": "aa", "shape": {"n": n}} | fields)


def worker(device="NVIDIA H200", codes=None, **fields):
    usual = {"name": device, "host": "h", "arch": "sm_90", "is_gpu": True, "state": "idle"}
    return Worker(**usual | {"device": device, "codes": codes or {"k": "aa"}} | fields)


def played(queue, **fields):
    return played_worker(queue, **dict(worker(**fields)))


def test_the_same_work_from_many_clients_at_once_is_one_job(server, queue):
    def submit(spelling):
        return queue_of(vt.Database(server.url)).submit([order(n, device=spelling) for n in range(30)])

    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(submit, ["H200", "h200", "NVIDIA H200", "nvidia_h200"]))
    assert len({tuple((job.id, job.created) for job in jobs) for jobs in answers}) == 1
    assert server.client().llen("veritune:rq:queue:h200/k/aa") == 30
    assert [job.shape["n"] for job in queue.jobs(limit=3)] == [0, 1, 2]


def test_a_job_is_one_of_rqs_in_json(server, queue):
    [job] = queue.submit([order()])
    theirs = rq_queue("any/k/aa", queue.connection).fetch_job(job.id)
    assert (theirs.serializer, theirs.get_status()) == (JSONSerializer, "queued")
    assert theirs.args == [order().to_json()]


def test_a_cancelled_job_leaves_its_lane_expires_and_can_be_submitted_again(server, queue):
    [job] = queue.submit([order()])
    assert queue.cancel(job.id[:5]).status == "cancelled"
    assert played(queue).take() is None
    assert 0 < server.client().ttl(f"veritune:rq:job:{job.id}") <= 7 * 86_400
    assert [each.status for each in [*queue.submit([order()]), *queue.jobs()]] == ["queued", "queued"]
    assert server.client().ttl(f"veritune:rq:job:{job.id}") == -1


def test_the_start_of_an_id_must_fit_one_job(queue):
    ids = [job.id[0] for job in queue.submit([order(n) for n in range(17)])]
    with pytest.raises(vt.InputError, match="Give more of the id"):
        queue.cancel(max(ids, key=ids.count))
    with pytest.raises(vt.InputError, match="no job"):
        queue.cancel("*")
    assert {job.status for job in queue.jobs()} == {"queued"}


def test_done_work_runs_again_only_to_retune_or_when_its_entry_is_no_longer_served(server, queue):
    won = entry(1)
    me = played(queue, codes={"k": won.scope.code}, compiler=f"cupy 14.2.0, {won.scope.compiler}")
    plain, afresh = order(code=None), order(code=None, retune=True)

    def finish_all():
        while me.take():
            me.end_job(finish)

    queue.submit([plain, afresh])
    finish_all()
    assert queue.submit([plain])[0].status == "queued"
    finish_all()
    queue.database.add([won])
    assert [job.status for job in queue.submit([plain, afresh])] == ["done", "queued"]
    played(queue, codes={"k": won.scope.code}, compiler="triton 99")
    assert queue.submit([plain])[0].status == "queued"


@pytest.mark.parametrize(
    ("kind", "takers"),
    [
        ("H200", ["NVIDIA H200"]),
        ("h200 nvl", ["NVIDIA H200 NVL"]),
        ("H20", ["NVIDIA H20"]),
        ("cuda:1", ["NVIDIA H200", "NVIDIA H200 NVL", "NVIDIA H20"]),
        ("cpu", ["EPYC"]),
        ("GH200", []),
    ],
)
def test_a_model_s_name_matches_whole(kind, takers):
    workers = [worker(f"NVIDIA {model}") for model in ("H200", "H200 NVL", "H20")]
    workers.append(worker("EPYC", is_gpu=False, arch="x86_64"))
    assert [each.device for each in workers if Lane.of(order(device=kind)).suits(each)] == takers


def test_a_job_that_no_worker_can_run_says_why(queue):
    played(queue)
    orders = [order(), order(device="H20"), order(kernel="other"), order(code="bb")]
    fine, device, kernel, code = (job.note for job in queue.submit(orders))
    assert fine is None
    assert device == "No worker has the device H20. The workers have NVIDIA H200."
    assert '"other"' in kernel and "--allow" in kernel
    assert "fingerprint bb" in code and "has aa" in code


def test_a_triton_kernel_for_any_device_waits_for_a_gpu(queue):
    cpu = played(queue, device="EPYC", is_gpu=False, needs_gpu=["k"])
    assert queue.submit([order()])[0].note == "No worker has a GPU. The workers have EPYC."
    assert cpu.take() is None


def test_teams_with_their_own_prefixes_never_meet(server):
    ours, theirs = (queue_of(vt.Database(f"{server.url}?prefix={name}")) for name in ("a", "b"))
    [job] = ours.submit([order()])
    played(ours)
    assert (theirs.jobs(), theirs.job(job.id), theirs.workers()) == ([], None, [])
    assert played(theirs).take() is None
    their_keys, me = set(server.client().keys("b:*")), played(ours)
    assert me.take().id == job.id and me.keep_job() and me.end_job(finish)
    assert all(key.startswith(b"a:") for key in set(server.client().scan_iter()) - their_keys)


def test_the_queue_speaks_tls(tmp_path):
    with tls_server(tmp_path) as server:
        files = (
            f"ssl_ca_certs={server.certificate}&ssl_certfile={server.certificate}&ssl_keyfile={server.key}"
        )
        queue = queue_of(vt.Database(f"rediss://127.0.0.1:{server.tls_port}?{files}"))
        assert queue.submit([order()]) == queue.jobs()


def test_a_password_that_looks_like_a_key_of_rq_s_is_sent_as_it_is(tmp_path):
    with RedisServer(tmp_path, password="rq:secret") as server:
        assert queue_of(vt.Database(server.url)).jobs() == []


def test_a_wrong_password_is_said_and_not_shown(tmp_path):
    with RedisServer(tmp_path, password="right") as server, pytest.raises(vt.DatabaseError) as raised:
        queue_of(vt.Database(server.url.replace("right", "hunter2"))).jobs()
    assert "password" in str(raised.value) and "hunter2" not in str(raised.value)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_what_is_no_job_fails_unrun_and_the_rest_go_on(server, queue, tmp_path):
    client, sprung, lane = server.client(), tmp_path / "sprung", rq_queue("any/k/aa", queue.connection)
    lane.enqueue("builtins.open", str(sprung), "w", job_id="function")
    rq_queue("default", queue.connection).enqueue("builtins.open", str(sprung), "w", job_id="elsewhere")
    deep = {"x": json.loads("[" * 400 + "]" * 400)}
    spoilt = {
        "pickled": {"data": zlib.compress(pickle.dumps(Trap(sprung)))},
        "callback": {"success_callback_name": "builtins.open"},
        "Invalid JSON": {"meta": pickle.dumps(Trap(sprung))},
        "not RQ's JSON": {"data": zlib.compress(b"[" * 10**7)},
        "trials": {
            "data": json.dumps(["veritune_worker.tune", None, [order().to_json() | {"trials": -1}], {}])
        },
        "nested": {
            "data": json.dumps(["veritune_worker.tune", None, [order().to_json() | {"call": deep}], {}])
        },
        "status": {"status": b"\xff"},
        "isoformat": {"created_at": "soon"},
        "names a callback": {"webhooks": '[{"url": "unused", "job_status": "finished"}]'},
    }
    *jobs, good = queue.submit([order(n) for n in range(len(spoilt) + 1)])
    for job, fields in zip(jobs, spoilt.values(), strict=True):
        client.hset(f"veritune:rq:job:{job.id}", mapping=fields)
    client.set("veritune:rq:job:text", "text")
    client.lpush("veritune:rq:queue:any/k/aa", "text", "absent", b"\xff:no id")
    causes = dict(zip((job.id for job in jobs), spoilt, strict=True))
    causes |= {"function": "builtins.open", "elsewhere": "builtins.open", "text": "not a hash"}

    def faults():
        return {job.id for job in queue.jobs() if job.status == "failed" and causes[job.id] in job.error}

    assert faults() == set(causes)
    assert played(queue).take().id == good.id
    assert faults() == {job.id for job in queue.jobs(["failed"])} == set(causes)
    assert lane.count == 0 and not sprung.exists()
    assert queue.submit([order(0)])[0].status == "queued"


def test_a_callback_of_an_abandoned_job_is_not_called(server, queue, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write(tmp_path / "callback.py", f"open({str(tmp_path / 'sprung')!r}, 'w')")
    [job], dead = queue.submit([order()]), played(queue)
    dead.take()
    server.client().hset(f"veritune:rq:job:{job.id}", "failure_callback_name", "callback.function")
    server.client().zadd("veritune:rq:wip:any/k/aa", {dead.job.execution.composite_key: 1, b"\xff:a:b": 1})
    played(queue, name="next").recover_abandoned()
    assert [each.status for each in queue.jobs()] == ["failed"] and "callback" in queue.job(job.id).error
    assert not (tmp_path / "sprung").exists() and not server.client().exists("veritune:rq:wip:any/k/aa")


def test_rq_s_options_in_a_job_s_hash_are_ignored(server, queue):
    [job], me = queue.submit([order()]), played(queue)
    options = {
        "repeats_left": 9,
        "retries_left": 9,
        "retry_intervals": "[600]",
        "result_ttl": -1,
        "group_id": "g",
    }
    options |= {"rate_limit_key": "k", "rate_limit_concurrency": 1, "dependency_ids": '["other"]', "ttl": 1}
    server.client().hset(f"veritune:rq:job:{job.id}", mapping=options)
    while me.take():
        me.end_job(lambda job, transaction: job.retry_or_fail(transaction, "it died"))
    assert [(each.status, each.attempts) for each in queue.jobs()] == [("failed", 3)]
    assert 6 * 86_400 < server.client().ttl(f"veritune:rq:job:{job.id}") <= 7 * 86_400


def test_the_last_jobs_to_end_are_listed_first_whatever_their_lanes(queue):
    jobs, me = (
        queue.submit([order(n, device=kind) for n in range(3) for kind in ("any", "cuda")]),
        played(queue),
    )
    while me.take():
        me.end_job(fail)
    assert [job.id for job in queue.jobs(limit=3)] == [job.id for job in jobs[:2:-1]]


def test_rq_s_own_tool_counts_the_queued_jobs(server, queue):
    queue.submit([order(1), order(2)])
    words = ["info", "--url", server.url, "--serializer", "json", "--only-queues", "--raw"]
    assert "any/k/aa 2," in python("-m", "rq.cli", *words, env={"RQ_KEY_PREFIX": "veritune:rq"}).stdout


def test_a_plain_rq_queue_on_the_same_server_is_left_alone(server, queue):
    theirs = rq.Queue(connection=server.client())
    theirs.enqueue("builtins.print")
    assert (queue.jobs(), played(queue).take(), theirs.count) == ([], None, 1)


@pytest.mark.parametrize(
    "fields",
    [{"kernel": ""}, {"dtype": "float33"}, {"trials": 0}, {"shape": {"n": [1]}}, {"device": "redis://a"}],
)
def test_an_order_that_makes_no_sense_is_refused(fields):
    with pytest.raises(vt.InputError, match=next(iter(fields))):
        Order.of(**{"kernel": "k", "shape": {}} | fields)
