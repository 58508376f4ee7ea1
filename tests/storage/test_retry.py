from concurrent.futures import ThreadPoolExecutor

import pytest
from facts import entry, rows, trial
from servers import RedisServer

import veritune as vt
from veritune.storage.errors import Outage
from veritune.storage.retry import RetryingStore, RetryPolicy


def failing(*errors):
    left = list(errors)

    def action():
        if left:
            raise left.pop(0)
        return "done"

    return action


def test_delays_grow_up_to_the_longest():
    policy = RetryPolicy(first_s=2, longest_s=10)
    assert [policy.delay(failures) for failures in (1, 2, 3, 4, 10**6)] == [2, 4, 8, 10, 10]


def test_an_outage_is_retried_and_reported_once():
    told, outages = [], [Outage("first"), Outage("second")]
    assert RetryPolicy(first_s=0.001).call(failing(*outages), told.append) == "done"
    assert told == outages[:1]


def test_retrying_ends_with_its_time_or_at_an_error_that_will_not_pass():
    with pytest.raises(Outage, match="first"):
        RetryPolicy(first_s=60, longest_s=60, total_s=59).call(failing(Outage("first")))
    with pytest.raises(vt.DatabaseError, match="damaged"):
        RetryPolicy(first_s=0.001).call(failing(Outage("first"), vt.DatabaseError("damaged")))


def test_each_outage_starts_with_the_shortest_delay():
    policy, pauses = RetryPolicy(first_s=1, longest_s=60), []
    for _ in range(2):
        policy.call(failing(*map(Outage, "abc")), pause=pauses.append)
    assert pauses == [1, 2, 4, 1, 2, 4]


def test_a_job_waits_for_redis_and_writes_again_what_it_lost(tmp_path):
    with RedisServer(tmp_path, "--appendonly", "no") as server, ThreadPoolExecutor(1) as thread:
        store = RetryingStore(vt.Database(server.url, timeout=0.9).store)
        vt.Database(store).add([trial(1)])
        written = rows(vt.Database(server.url))
        server.stop()
        adding = thread.submit(vt.Database(store).add, [entry(1)])
        with pytest.raises(TimeoutError):
            adding.result(0.3)
        server.start()
        adding.result(60)
        assert not set(written) & set(rows(vt.Database(server.url)))
        store.write_again()
        assert set(written) < set(rows(vt.Database(server.url)))


def test_a_wrong_password_is_not_waited_out(tmp_path):
    with RedisServer(tmp_path, password="right") as server, pytest.raises(vt.DatabaseError, match="password"):
        RetryingStore(vt.Database(server.url.replace("right", "wrong")).store).read([])
