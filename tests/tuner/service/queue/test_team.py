import re

import pytest
import redis
from programs import ROOT, write
from servers import RedisServer

import veritune as vt
from veritune.tuner.service.queue.client import queue_of
from veritune.tuner.service.queue.models import Order, Worker
from veritune.tuner.service.worker.claims import Claims
from veritune.tuner.service.worker.rounds import Rounds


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
    me = Worker(name="w", host="h", state="idle", codes={"k": "aa"})
    with Configured(tmp_path) as server:
        tuner, viewer = server.queue("tuner"), server.queue("viewer")
        claims, rounds = Claims(tuner, 60), Rounds(tuner.board, 60)
        tuner.database.add([])
        tuner.cancel(tuner.submit(orders)[0].id[:8])
        claims.announce(me)
        held = claims.take(me)
        claims.update(held, held.becoming("done"))
        claims.take(me)
        rounds.rescue(me)
        rounds.refuse(me, at_once=True)
        rounds.tidy()
        assert server.client().acl_log() == []
        server.stop()
        server.start()
        assert sorted(job.status for job in viewer.jobs()) == ["cancelled", "done", "failed", "queued"]
        assert viewer.workers() == [me]
        for refused in (viewer, server.queue("tuner", "?prefix=other")):
            with pytest.raises(vt.DatabaseError, match="read-only, or not for the keys"):
                refused.submit(orders)
        with pytest.raises(vt.DatabaseError, match="password"):
            queue_of(vt.Database(server.url)).jobs()
