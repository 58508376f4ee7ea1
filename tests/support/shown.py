"""Records for the page to show."""

import itertools
import uuid

from facts import SCOPE, scope

from veritune.storage.bucket import Bucket, pow2_range
from veritune.storage.records import Entry, Miss, Origin, Revocation, StoredTrial
from veritune.tuner.service.queue.models import Job, JobProgress, Worker

MARKUP = """</script><img src=x onerror="document.title='run'">'"&amp;{{7*7}} a://b <!--</style></td>"""
_ticks = itertools.count()


def won(shape, bucketed=(), scope=SCOPE, created="2026-01-01", **fields):
    bucket = Bucket.exact(shape) | {name: pow2_range(shape[name]) for name in bucketed}
    usual = {"time_us": 10, "default_us": 20, "evidence": "reference", "config": {"BLOCK": 64}}
    origin = Origin(tool="test", host="here", created=created)
    return Entry(**usual | {"bucket": bucket} | fields, scope=scope, shape=shape, origin=origin)


def missed(shape, count=1, scope=SCOPE, **fields):
    return Miss(**{"counter": uuid.uuid4().hex} | fields, scope=scope, shape=shape, count=count)


def tried(config, time_us=None, shape=None, scope=SCOPE, **fields):
    usual = {"status": "ok", "judge": "j", "created": f"2026-01-01T00:00:00.{next(_ticks):06}"}
    return StoredTrial(
        **usual | fields, scope=scope, shape=shape or {"n": 300}, config=config, time_us=time_us
    )


def marked_up():
    """Markup in every place where a user's text can be. Each is numbered, so that each can be looked for."""
    texts = [f"{MARKUP}{n:02}" for n in range(13)]
    kernel, device, dtype, compiler, layout, size, value, name, choice, reason, revoked, note, other = texts
    where = scope(kernel=kernel, device=device, dtype=dtype, compiler=compiler, arguments={"x": layout})
    shape, config = {size: value}, {name: choice}
    return texts, [
        won(shape, scope=where, config=config, notes=[note]),
        missed({size: other}, scope=where),
        *(tried(config | {"n": n}, 10 + n, shape, where) for n in range(9)),
        tried({name: other}, 30, shape, where),
        tried(config | {"n": -1}, None, shape, where, status="wrong", reason=reason),
        Revocation(scope=where, config={name: other}, shape=shape, reason=revoked),
    ]


class Roster:
    """A queue whose jobs and workers a test sets."""

    def __init__(self):
        self.all, self.present = [], []

    def jobs(self, status=None, limit=None):
        return [job for job in self.all if job.status in status][:limit]

    def workers(self):
        return self.present


def job(id, status="running", done=None, **fields):
    progress = done and JobProgress(stage="search", done=done, expected=40, rejected=1, best_us=12.5)
    return Job(**{"kernel": "k", "shape": {"n": 1}} | fields, id=id, status=status, progress=progress)


def worker(name, **fields):
    return Worker(**{"host": "host", "device": "NVIDIA H200", "state": "busy"} | fields, name=name)
