"""Every writer goes on when its Redis becomes a replica, and the address leads to a new primary."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from facts import entry, trial
from fleets import Fleet
from http_servers import InThread
from programs import wait_for
from servers import Failover, RedisServer
from serving import scaling

import veritune as vt
from veritune.storage.errors import Outage
from veritune.storage.misses import summed
from veritune.storage.retry import RetryPolicy
from veritune.storage.selection import Selection
from veritune.tuner.lookup import misses, serving
from veritune.tuner.service.queue.client import queue_of
from veritune.tuner.service.queue.models import Order

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::veritune.MissWarning")]


def order(n):
    return Order(kernel="k", shape={"n": n})


def test_a_write_that_the_old_primary_refuses_goes_to_the_new_one(tmp_path):
    with RedisServer(tmp_path) as old, Failover(old, tmp_path / "new") as pair:
        db = vt.Database(pair.url)
        queue, canceller = queue_of(db), queue_of(db)
        with InThread(vt.Database(pair.url)) as server:
            remote, kernel = vt.Database(server.url_with()), scaling()
            vt.use(pair.url)
            kernel(torch.ones(2, 2))
            serving.flush_misses()
            assert db.entries() == remote.entries() == queue_of(remote).jobs() == []
            [first] = queue.submit([order(1)])
            assert canceller.job(first.id).status == "queued"

            pair.promote()
            pair.redirect()
            db.add([entry(1)])
            remote.add([entry(2, 513, 1024)])
            queue.submit([order(2)])
            queue_of(remote).submit([order(3)])
            canceller.cancel(first.id)
            kernel(torch.ones(2, 2))
            serving.flush_misses()

            old.stop()
            primary = vt.Database(pair.new.url)
            assert [each.config["BLOCK"] for each in primary.entries()] == [1, 2]
            jobs = {job.shape["n"]: job.status for job in queue_of(primary).jobs()}
            assert jobs == {1: "cancelled", 2: "queued", 3: "queued"}
            assert [each.count for each in summed(primary, Selection())] == [2]


def test_a_job_waits_for_the_address_to_follow_and_a_first_write_says_what_is_wrong(tmp_path):
    with RedisServer(tmp_path) as old, Failover(old, tmp_path / "new") as pair, ThreadPoolExecutor() as pool:
        begun = vt.Database(pair.url)
        begun.add([trial(1)])
        pair.promote()
        with pytest.raises(Outage, match=r"cannot be written: .*read only replica\. Name the primary"):
            vt.Database(pair.url).add([trial(2)])
        with pytest.raises(Outage, match="Name the primary"):
            queue_of(vt.Database(pair.url)).submit([order(1)])
        adding = pool.submit(begun.add, [entry(1)])
        with pytest.raises(TimeoutError):
            adding.result(0.3)
        pair.redirect()
        adding.result(60)
        assert vt.Database(pair.new.url).entries() == [entry(1)]

        pair.new.client().config_set("min-replicas-to-write", 2)  # As a primary that is cut off.
        with pytest.raises(Outage, match="NOREPLICAS"):
            vt.Database(pair.url).add([trial(2)])


def test_a_worker_ends_its_job_on_the_new_primary_and_takes_the_next(tmp_path, monkeypatch):
    with Fleet(tmp_path, monkeypatch) as fleet, Failover(fleet.server, tmp_path / "new") as pair:
        monkeypatch.setenv("VERITUNE_DB", pair.url)
        fleet.hold()
        worker, submission = fleet.worker(), fleet.submit("held", 8, 32)
        fleet.await_holding(8)
        pair.promote()
        fleet.release()
        wait_for(lambda: "Trying again" in worker.log.read_text())
        pair.redirect()
        assert [(job.status, job.attempts) for job in submission.wait(120)] == [("done", 1)] * 2
        assert len(vt.Database(pair.new.url).entries()) == 2


def test_a_miss_counter_waits_the_shortest_delay_again_after_a_success(tmp_path, monkeypatch):
    class Noted(RetryPolicy):
        def delay(self, failures):
            counted.append(failures)
            return 3600  # Only a flush writes.

    def write_here_alone(recorder, **how):
        """Earlier tests have left recorders whose servers are gone."""
        if recorder.database.name == vt.Database(server.url).store.name:
            write(recorder, **how)

    counted, kernel, write = [], scaling(), misses.MissRecorder._write
    with RedisServer(tmp_path) as server:
        monkeypatch.setattr(misses.MissRecorder, "_write", write_here_alone)
        monkeypatch.setattr(misses, "_RETRY", Noted())
        vt.use(server.url)
        for replicas in (1, 1, 0, 1):  # Redis refuses writes while it has too few.
            server.client().config_set("min-replicas-to-write", replicas)
            kernel(torch.ones(2, 2))
            serving.flush_misses()
            if not replicas:
                assert counted[:2] == [1, 2]
                counted.clear()
    assert counted[0] == 1


def test_waiting_ends_at_a_wrong_password_and_lasts_through_an_outage(tmp_path):
    with RedisServer(tmp_path, password="right") as server:
        queue = queue_of(vt.Database(server.url))
        submission = vt.Submission(queue, queue.submit([order(1)]))
        server.stop()
        with pytest.raises(TimeoutError, match="1 job had not ended"):
            submission.wait(0.6)
        server.start()
        admin = server.client()
        admin.config_set("requirepass", "changed")
        with pytest.raises(vt.DatabaseError, match="password"):
            submission.wait()
