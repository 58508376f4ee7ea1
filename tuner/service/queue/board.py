"""The queue's keys in Redis, and the transactions that move a job between them.

Jobs and queues are RQ's, under the database's prefix. The rest is ours: RQ's workers import and call what
a job names, and cannot tell a paused worker from its successor.
"""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import redis
import rq
import rq.job
from pydantic import ValidationError
from rq.serializers import JSONSerializer

from veritune.storage.stores.redis import RedisAddress
from veritune.tuner.service.queue import pids
from veritune.tuner.service.queue.models import Status, Worker
from veritune.tuner.service.queue.routing import Lane
from veritune.tuner.service.queue.stored import FUNCTION, RQ_STATUS, Stored, decode

KEPT_S = 7 * 24 * 3600
ENDED: tuple[Status, ...] = ("done", "failed", "cancelled")
_REGISTRIES = {"running": "wip", "done": "finished", "failed": "failed", "cancelled": "canceled"}
_ID = re.compile(r"[\w-]{1,200}", re.ASCII)
_WAIT_S = 3.0
T = TypeVar("T")


class Board:
    def __init__(self, address: RedisAddress) -> None:
        self._address, self.redis = address, address.client(_WAIT_S)
        root = self._root = f"{address.prefix}:rq"
        # RQ reads its own prefix once for a process, and a process may have several databases.
        self._job_class = type("Job", (rq.job.Job,), {"redis_job_namespace_prefix": f"{root}:job:"})
        names = {"redis_queue_namespace_prefix": f"{root}:queue:", "redis_queues_keys": f"{root}:queues"}
        self._queue_class = type("Queue", (rq.Queue,), names)

    def key(self, *parts: str) -> str:
        return ":".join([self._root, *parts])

    def registry(self, status: Status) -> str:
        return self.key(_REGISTRIES[status], "veritune")

    def queue(self, name: str) -> rq.Queue:
        queue: rq.Queue = self._queue_class(name, self.redis, -1, True, self._job_class, JSONSerializer)
        queue.redis_server_version = (6, 0, 0)  # Else RQ asks with INFO, which a narrow ACL refuses.
        return queue

    @contextlib.contextmanager
    def errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            raise self._address.failure(error, verb) from None

    def each(self, command: str, keys: Sequence[str], *arguments: Any) -> list[Any]:
        """One command's answer for each key, in one round trip. None for a key of another type."""
        pipeline = self.redis.pipeline(transaction=False)
        for key in keys:
            getattr(pipeline, command)(key, *arguments)
        answers = pipeline.execute(raise_on_error=False)
        for answer in answers:
            if isinstance(answer, Exception) and "WRONGTYPE" not in str(answer):
                raise answer
        return [None if isinstance(answer, Exception) else answer for answer in answers]

    def read(self, ids: Sequence[str]) -> list[Stored | None]:
        found = self.each("hgetall", [self.key("job", id) for id in ids])
        return [decode(id, fields) for id, fields in zip(ids, found, strict=True)]

    def lanes(self) -> list[str]:
        start = self.key("queue", "")
        keys = (key.decode(errors="replace") for key in self.redis.smembers(self.key("queues")))
        return sorted(key.removeprefix(start) for key in keys if key.startswith(start))

    def ids(self, status: Status, limit: int | None = None) -> list[str]:
        """With a limit, the first of each lane, or the last to end."""
        last = -1 if limit is None else limit - 1
        if status == "queued":
            lists = self.each("lrange", [self.key("queue", lane) for lane in self.lanes()], 0, last)
        else:
            lists = self.each("zrevrange", [self.registry(status)], 0, last)
        return [id for raw in lists for each in raw or () if (id := as_id(each))]

    def workers(self) -> list[Worker]:
        names = sorted(name.decode(errors="replace") for name in self.redis.smembers(self.key("fleet")))
        found = []
        for fields in self.each("hgetall", [self.key("fleet", name) for name in names]):
            if fields and not pids.is_known_dead(fields.get(b"process", b"").decode(errors="replace")):
                with contextlib.suppress(ValidationError):
                    found.append(Worker.model_validate_json(fields.get(b"worker", b"")))
        return found

    def change(self, ids: Sequence[str], decide: Callable[[Any, list[Stored | None]], T]) -> T:
        """`decide` gets a transaction and the jobs. It is asked again if one of them changes meanwhile."""
        while True:
            with contextlib.suppress(redis.WatchError), self.redis.pipeline() as transaction:
                transaction.watch(*(self.key("job", id) for id in ids))
                found = self.read(ids)
                transaction.multi()
                answer = decide(transaction, found)
                transaction.execute()
                return answer

    def write(self, transaction: Any, old: Stored | None, new: Stored) -> Stored:
        """Puts a job where its status says. One that has run before goes to the front of its lane."""
        key, is_new = self.key("job", new.id), old is None or old.state.created != new.state.created
        if old is not None and (is_new or old.status != new.status or old.order is None):
            self._unfile(transaction, old)
        if is_new or new.order is None:
            transaction.delete(key)
        if new.order is None:  # Only why it was refused is kept.
            transaction.hset(key, "refused", new.fault)
        else:
            queue = self.queue(Lane.of(new.order).name)
            if is_new:
                job = queue.create_job(
                    FUNCTION, (new.order.to_json(),), job_id=new.id, description=new.order.title
                )
                job.save(pipeline=transaction)
            if new.status == "queued":
                transaction.sadd(queue.redis_queues_keys, queue.key)
                queue.push_job_id(new.id, transaction, at_front=not is_new)
        state = {"meta": new.state.model_dump_json(), "worker_name": new.state.worker or ""}
        transaction.hset(key, mapping=state | {"status": RQ_STATUS[new.status].value})
        if new.status != "queued":
            transaction.zadd(self.registry(new.status), {new.id: time.time() + KEPT_S})
        if new.status in ENDED:
            transaction.expire(key, KEPT_S)
            transaction.zremrangebyscore(self.registry(new.status), 0, time.time())
        return new

    def remove(self, transaction: Any, old: Stored) -> None:
        self._unfile(transaction, old)
        transaction.delete(self.key("job", old.id))

    def _unfile(self, transaction: Any, old: Stored) -> None:
        if old.status != "queued":
            transaction.zrem(self.registry(old.status), old.id)
            transaction.delete(self.key("lease", old.id))
        elif old.order is not None:
            self.queue(Lane.of(old.order).name).remove(old.id, transaction)


def as_id(raw: bytes) -> str | None:
    """None for what RQ would not have taken for an id."""
    text = raw.decode(errors="replace")
    return text if _ID.fullmatch(text) else None
