"""Who has a job, with workers that the test drives step by step: no process starts."""

import json
import subprocess
import sys
import time

import pytest
from fleets import fail, finish, played_worker
from programs import python, wait_for
from servers import RedisServer

import veritune as vt
from veritune.tuner.service.queue.client import queue_of
from veritune.tuner.service.queue.models import JobProgress, Order
from veritune.tuner.service.queue.redis_queue import is_known_dead, this_process
from veritune.tuner.service.queue.rq_job import ATTEMPTS, RqJob

ORDER = Order(kernel="k", code="aa", shape={"n": 1})


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def queue(server):
    return queue_of(vt.Database(server.url))


@pytest.fixture
def a(queue):
    return played_worker(queue, name="a")


@pytest.fixture
def b(queue):
    return played_worker(queue, name="b")


def fall_silent(worker):
    worker.connection.pexpire(worker.key, 1)
    wait_for(lambda: not worker.connection.exists(worker.key))


def recover(queue, by, id):
    by.lease_s = 0.05
    wait_for(lambda: by.recover_abandoned() is None or queue.job(id).status != "running")


def rq_info(server):
    words = ["info", "--url", server.url, "--serializer", "json", "--raw"]
    done = python("-m", "rq.cli", *words, env={"RQ_KEY_PREFIX": "veritune:rq"})
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_paused_worker_cannot_write_over_its_successor(queue, a, b):
    [job] = queue.submit([ORDER])
    held = a.take()
    fall_silent(a)
    recover(queue, b, job.id)
    b.take()
    assert not a.keep_job()
    for end in (finish, fail, RqJob.put_back, RqJob.erase):
        a.job = held
        assert not a.end_job(end)
    [job] = queue.jobs()
    assert (job.status, job.worker, job.attempts, job.error) == ("running", "b", 2, None)


@pytest.mark.parametrize("is_submitted_again", [False, True])
def test_a_worker_cannot_write_over_a_cancellation(queue, a, is_submitted_again):
    [job] = queue.submit([ORDER])
    a.take()
    assert queue.cancel(job.id).attempts == 1 and queue.connection.keys("rq:wip:*") == []
    if is_submitted_again:
        queue.submit([ORDER])
    assert not a.keep_job() and not a.end_job(finish)
    assert [job.status for job in queue.jobs()] == ["queued" if is_submitted_again else "cancelled"]


def test_a_job_that_outlives_its_workers_fails_in_the_end(queue, a, caplog):
    [job], reported = queue.submit([ORDER]), []
    b = played_worker(queue, lambda me, job: reported.append(job), name="b")
    for _ in range(ATTEMPTS):
        assert a.take()
        fall_silent(a)
        recover(queue, b, job.id)
    assert [each.id for each in reported] == [job.id] and caplog.text.count("The worker a is gone") == 2
    assert queue.job(job.id).status == "failed" and "started 3 times" in queue.job(job.id).error
    assert queue.submit([ORDER])[0].attempts == 0


def test_a_retried_job_goes_to_the_front(queue, a, b):
    first, _ = queue.submit([ORDER, ORDER.model_copy(update={"seed": 1})])
    a.take()
    fall_silent(a)
    recover(queue, b, first.id)
    job = queue.job(first.id)
    assert (job.status, job.attempts, job.worker, job.started) == ("queued", 1, None, None)
    assert b.take().id == first.id


def test_a_lease_that_ran_out_while_redis_was_away_can_still_be_renewed(queue, a, b):
    [job] = queue.submit([ORDER])
    a.take()
    fall_silent(a)
    assert "worker is gone" in queue.job(job.id).note
    b.recover_abandoned()
    assert queue.job(job.id).status == "running"
    a.announce()
    assert a.keep_job() and queue.job(job.id).note is None


def test_a_worker_whose_clock_is_behind_keeps_its_job(server, queue, a, b):
    [job] = queue.submit([ORDER])
    server.client().zadd("veritune:rq:wip:any/k/aa", {a.take().execution.composite_key: 1})
    b.lease_s = 0
    assert [list(b.recover_abandoned()) for _ in range(2)] == [[job.id]] * 2


@pytest.mark.parametrize("lost", ["the start", "the job"])
def test_a_worker_restores_what_redis_lost(server, queue, a, b, lost):
    queue.submit([ORDER])
    client = server.client()
    before = {key: client.dump(key) for key in client.scan_iter() if lost == "the start"}
    a.take()
    client.flushall()
    for key, value in before.items():
        client.restore(key, 0, value)
    assert a.keep_job()
    assert [(job.status, job.worker, job.attempts) for job in queue.jobs()] == [("running", "a", 1)]
    assert b.take() is None
    a.announce()
    assert a.info in queue.workers()


def test_a_job_whose_end_redis_lost_goes_back_without_using_an_attempt(queue, a):
    queue.submit([ORDER])
    a.take()
    a.recover_abandoned()
    assert [(job.status, job.attempts) for job in queue.jobs()] == [("queued", 0)]


def test_a_job_waits_for_the_worker_that_has_its_kernel_or_may_have(queue):
    [job] = queue.submit([ORDER])
    stranger = played_worker(queue, name="s", codes={"k": "bb"})
    assert stranger.take() is None
    for fields in ({"state": "starting", "codes": {}}, {}):
        other = played_worker(queue, name="b", **fields)
        stranger.fail_unrunnable(at_once=True)
    other.register_death()
    stranger.fail_unrunnable()  # The other may only be restarting.
    assert queue.job(job.id).status == "queued"
    stranger.fail_unrunnable(at_once=True)
    assert queue.job(job.id).status == "failed"


@pytest.mark.parametrize(("minutes", "status"), [(1, "queued"), (6, "failed")])
def test_a_worker_that_never_starts_is_not_waited_for(queue, minutes, status):
    [job] = queue.submit([ORDER])
    started = time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(time.time() - 60 * minutes))
    played_worker(queue, name="b", state="starting", codes={}, started=started)
    played_worker(queue, codes={"k": "bb"}).fail_unrunnable(at_once=True)
    assert queue.job(job.id).status == status


def test_jobs_are_taken_oldest_first_across_lanes(queue, a):
    jobs = queue.submit([ORDER.model_copy(update={"device": kind}) for kind in ("X", "any", "cpu")])
    assert [a.take().id for _ in jobs] == [job.id for job in jobs]


def test_one_worker_has_a_bucket_s_misses_and_gives_up_on_hopeless_ones(a, b):
    bucket = dict.fromkeys("abcde", ORDER)
    for id in "abc":
        assert a.take_miss(bucket).id == id and b.take_miss(bucket) is None
        a.end_job(fail)
    assert a.take_miss(bucket) is None


def test_dead_workers_expired_jobs_and_unused_lanes_are_forgotten(server, queue, a):
    client, [job] = server.client(), queue.submit([ORDER])
    queue.cancel(job.id)
    a.announce()
    fall_silent(a)
    a.clean_registries()
    assert [each.id for each in queue.jobs()] == [job.id] and not client.exists("veritune:rq:workers")
    client.delete(f"veritune:rq:job:{job.id}")  # As after a week.
    client.zadd("veritune:rq:canceled:any/k/aa", {job.id: 1})
    a.clean_registries()
    assert client.keys() == [b"veritune:rq:queues"] and client.scard("veritune:rq:queues") == 1


def test_a_process_of_this_machine_is_known_dead_at_once():
    program = (
        f"from {this_process.__module__} import this_process; print(this_process(), flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1, text=True) as process:
        name = process.stdout.readline().strip()
        assert not is_known_dead(name) and is_known_dead(f"{name}0")  # Another process had its pid.
        process.kill()
        wait_for(lambda: is_known_dead(name))  # As a zombie.
    assert is_known_dead(name) and not is_known_dead(f"elsewhere{name}") and not is_known_dead("")


def test_rq_has_the_result_of_a_job(queue, a):
    [job] = queue.submit([ORDER])
    a.take()
    a.end_job(finish)
    assert RqJob.fetch(job.id, queue.connection).return_value() == queue.job(job.id).result.to_json()


def test_rq_info_shows_the_workers_and_the_running_jobs(server, queue, a):
    queue.submit([ORDER.model_copy(update={"seed": seed}) for seed in range(5)])
    for end in (finish, fail):
        a.take()
        a.end_job(end)
    a.take()
    a.announce()
    played_worker(queue, name="other", codes={"other": "aa"})
    before, shown = queue.jobs(), rq_info(server)
    assert "queue any/k/aa 2, 1 executing, 1 finished, 1 failed" in shown
    assert "busy veritune, any/k/aa. jobs: 1 finished, 1 failed" in shown and "worker other (h " in shown
    assert queue.jobs() == before and a.keep_job()


@pytest.mark.slow
def test_rq_info_retries_an_abandoned_job_as_a_worker_would(server, queue, a):
    [job] = queue.submit([ORDER])
    for expected in [("queued", 1, None), ("queued", 2, None), ("failed", 3, "a")]:
        a.take().update(progress=JobProgress(stage="search", done=1, expected=2, rejected=0))
        a.keep_job()
        server.client().zadd("veritune:rq:wip:any/k/aa", {a.job.execution.composite_key: 1})
        rq_info(server)
        [job] = queue.jobs()
        assert (job.status, job.attempts, job.worker) == expected
    assert "started 3 times" in job.error


def test_a_job_of_the_first_release_is_taken_over_only_when_its_worker_is_gone(server, queue, b):
    client, [job] = server.client(), queue.submit([ORDER])
    meta = {"created": job.created, "started": job.created, "worker": "old", "claim": "c", "attempts": 2}
    key = f"veritune:rq:job:{job.id}"
    client.hdel(key, "retries_left")
    client.hset(key, mapping={"meta": json.dumps(meta), "status": "started", "worker_name": "old"})
    client.delete("veritune:rq:queue:any/k/aa")
    client.zadd("veritune:rq:wip:veritune", {job.id: time.time() + 600})
    client.hset("veritune:rq:fleet:old", "worker", "{}")
    b.lease_s = 0
    assert [list(b.recover_abandoned()) for _ in range(2)] == [[job.id]] * 2
    client.delete("veritune:rq:fleet:old")
    recover(queue, b, job.id)
    assert b.take().attempts == 3 and not client.exists("veritune:rq:wip:veritune")
    assert queue.job(job.id).created == job.created
