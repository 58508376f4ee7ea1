import re

import pytest
import redis
from fleets import finish, played_worker
from programs import ROOT, write
from servers import RedisServer

import veritune as vt
from veritune.tuner.service.queue.client import queue_of
from veritune.tuner.service.queue.models import Order


class Configured(RedisServer):
    """From the manual's redis.conf. Its command line replaces only the address and the folder."""

    def __init__(self, folder):
        super().__init__(folder, "--loglevel", "warning")
        [text] = re.findall(r"redis.conf -->\n```text\n(.*?)```", (ROOT / "docs/team.md").read_text(), re.S)
        self._command.insert(1, write(folder / "redis.conf", text.replace("/var/lib/redis", str(folder))))

    def client(self):
        return redis.Redis("127.0.0.1", self.port, password="ADMIN_PASSWORD")

    def queue(self, user, query=""):
        url = self.url.replace("//", f"//{user}:{user.upper()}_PASSWORD@")
        return queue_of(vt.Database(url + query))


def test_the_manual_s_redis_keeps_jobs_and_gives_each_user_what_it_needs(tmp_path):
    orders = [Order(kernel=kernel, shape={"n": n}) for n, kernel in enumerate("kkko")]
    with Configured(tmp_path) as server:
        tuner, viewer = server.queue("tuner"), server.queue("viewer")
        me = played_worker(tuner)
        tuner.database.add([])
        tuner.cancel(tuner.submit(orders)[0].id[:8])
        me.take()
        me.keep_job()
        me.end_job(finish)
        me.take()
        me.end_job(lambda job, transaction: job.retry_or_fail(transaction, "it died"))
        me.take()
        me.recover_abandoned()
        me.fail_unrunnable(at_once=True)
        me.clean_registries()
        played_worker(tuner, name="gone").register_death()
        assert server.client().acl_log() == []
        server.stop()
        server.start()
        assert sorted(job.status for job in viewer.jobs()) == ["cancelled", "done", "failed", "queued"]
        assert viewer.workers() == [me.info]
        assert server.client().acl_log() == []
        for refused in (viewer, server.queue("tuner", "?prefix=other")):
            with pytest.raises(vt.DatabaseError, match="read-only, or not for the keys"):
                refused.submit(orders)
        with pytest.raises(vt.DatabaseError, match="password"):
            queue_of(vt.Database(server.url)).jobs()
