"""Who has a job, with workers played by the test: no process starts."""

import time

import pytest
from programs import wait_for
from servers import RedisServer

import veritune as vt
from veritune.tuner.service.queue.client import queue_of
from veritune.tuner.service.queue.models import Order, Worker
from veritune.tuner.service.worker.claims import ATTEMPTS, Claims
from veritune.tuner.service.worker.rounds import Rounds

ORDER = Order(kernel="k", code="aa", shape={"n": 1})


def worker(name, **fields):
    return Worker(
        **{"name": name, "host": "h", "device": "X", "codes": {"k": "aa"}, "state": "idle"} | fields
    )


A, B = worker("a"), worker("b")


@pytest.fixture
def queue(tmp_path):
    with RedisServer(tmp_path) as server:
        yield queue_of(vt.Database(server.url))


def outlive_the_lease(queue, id):
    rounds = Rounds(queue.board, 0.05)
    wait_for(lambda: rounds.rescue(B) is None or queue.job(id).status != "running")
    return rounds.failed


def test_a_paused_worker_cannot_write_over_its_successor(queue):
    [job] = queue.submit([ORDER])
    paused = Claims(queue, 0.05)
    held = paused.take(A)
    outlive_the_lease(queue, job.id)
    Claims(queue, 60).take(B)
    for new in (held, held.becoming("failed", error="stale"), held.becoming("queued"), None):
        assert not paused.update(held, new)
    [job] = queue.jobs()
    assert (job.status, job.worker, job.attempts, job.error) == ("running", "b", 2, None)


def test_a_job_that_outlives_its_workers_fails_in_the_end(queue, caplog):
    [job] = queue.submit([ORDER])
    for _ in range(ATTEMPTS):
        assert Claims(queue, 0.05).take(A)
        reported = outlive_the_lease(queue, job.id)
    assert [each.id for each in reported] == [job.id] and caplog.text.count("The worker a is gone") == 2
    assert queue.job(job.id).status == "failed" and "started 3 times" in queue.job(job.id).error
    assert queue.submit([ORDER])[0].attempts == 0


def test_a_lease_that_ran_out_while_redis_was_away_can_still_be_renewed(queue):
    [job] = queue.submit([ORDER])
    held = Claims(queue, 0.001).take(A)
    wait_for(lambda: queue.job(job.id).note)
    Rounds(queue.board, 600).rescue(B)
    assert queue.job(job.id).status == "running"
    assert Claims(queue, 60).update(held, held) and queue.job(job.id).note is None


@pytest.mark.parametrize("lost", ["the claim", "the job"])
def test_a_worker_restores_what_redis_lost(queue, lost):
    queue.submit([ORDER])
    claims, client = Claims(queue, 60), queue.board.redis
    before = {key: client.dump(key) for key in client.scan_iter() if lost == "the claim"}
    held = claims.take(A)
    client.flushall()
    for key, value in before.items():
        client.restore(key, 0, value)
    assert claims.update(held, held)
    assert [(job.status, job.worker, job.attempts) for job in queue.jobs()] == [("running", "a", 1)]
    assert claims.take(B) is None


def test_a_job_whose_end_redis_lost_goes_back_without_using_an_attempt(queue):
    queue.submit([ORDER])
    Claims(queue, 60).take(A)
    Rounds(queue.board, 60).rescue(A)
    assert [(job.status, job.attempts) for job in queue.jobs()] == [("queued", 0)]


def test_a_job_waits_for_the_worker_that_has_its_kernel_or_may_have(queue):
    [job] = queue.submit([ORDER])
    claims, rounds, stranger = Claims(queue, 60), Rounds(queue.board, 60), worker("s", codes={"k": "bb"})
    assert claims.take(stranger) is None
    for other in (worker("b", state="starting", codes={}), B):
        claims.announce(other)
        rounds.refuse(stranger, at_once=True)
    claims.leave(B)
    rounds.refuse(stranger)  # B may only be restarting.
    assert queue.job(job.id).status == "queued"
    rounds.refuse(stranger, at_once=True)
    assert queue.job(job.id).status == "failed"


@pytest.mark.parametrize(("heartbeat", "status"), [("00:01", "queued"), ("00:06", "failed")])
def test_a_worker_that_never_starts_is_not_waited_for(queue, heartbeat, status):
    [job] = queue.submit([ORDER])
    times = {"started": "2026-01-01T00:00+00:00", "heartbeat": f"2026-01-01T{heartbeat}+00:00"}
    Claims(queue, 60).announce(worker("b", state="starting", codes={}, **times))
    Rounds(queue.board, 60).refuse(worker("s", codes={"k": "bb"}), at_once=True)
    assert queue.job(job.id).status == status


def test_jobs_are_taken_oldest_first_across_lanes(queue):
    jobs = queue.submit([ORDER.model_copy(update={"device": kind}) for kind in ("X", "any", "cpu")])
    assert [Claims(queue, 60).take(A).id for _ in jobs] == [job.id for job in jobs]


def test_one_worker_has_a_bucket_s_misses_and_gives_up_on_hopeless_ones(queue):
    claims, bucket = Claims(queue, 60), dict.fromkeys("abcde", ORDER)
    for id in "abc":
        held = claims.take_miss(A, bucket)
        assert held.id == id and claims.take_miss(B, bucket) is None
        claims.update(held, held.becoming("failed"))
    assert claims.take_miss(A, bucket) is None


def test_the_names_of_dead_workers_and_empty_lanes_are_dropped(queue):
    [job] = queue.submit([ORDER])
    queue.cancel(job.id)
    Claims(queue, 0.001).announce(A)
    time.sleep(0.01)
    Rounds(queue.board, 60).tidy()
    assert sorted(key.split(b":")[2] for key in queue.board.redis.scan_iter()) == [b"canceled", b"job"]
