from concurrent.futures import ThreadPoolExecutor

import pytest
from facts import entry, rows, trial
from servers import RedisServer

import veritune as vt
from veritune.tuner.service.fleet.patient import PatientStore


def test_a_job_waits_for_redis_and_writes_again_what_it_lost(tmp_path):
    with RedisServer(tmp_path, "--appendonly", "no") as server, ThreadPoolExecutor(1) as thread:
        store = PatientStore(vt.Database(server.url, timeout=0.9).store)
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
        PatientStore(vt.Database(server.url.replace("right", "wrong")).store).read([])
