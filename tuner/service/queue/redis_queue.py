"""The queue in Redis: submitting, listing and cancelling jobs, and the reads that workers also need.

RQ's own listings clean up as they read, and raise at the first malformed job. A read-only user must be able
to list, so this module reads RQ's keys itself.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import psutil
import redis
import rq
from pydantic import ValidationError
from redis.client import Pipeline
from rq.defaults import RQ_KEY_PREFIX
from rq.exceptions import InvalidJobOperation

from veritune.storage import resolve
from veritune.storage.compilers import parse
from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.retry import FAILOVER
from veritune.storage.stores.redis import RedisAddress, RedisStore
from veritune.storage.wording import listing
from veritune.tuner.service.queue.models import (
    ACTIVE,
    STATUSES,
    Job,
    Lane,
    Order,
    Status,
    Worker,
    obstacle,
)
from veritune.tuner.service.queue.rq_job import COMMON_QUEUE, RqJob, job_id, registry_key, rq_queue

JOBS_PER_TRANSACTION = 200
_TIMEOUT_S = 3.0
_RQ_PREFIX = f"{RQ_KEY_PREFIX}:"
T = TypeVar("T")


class RedisQueue:
    """The queue in a database's Redis. `Queue` describes its first five methods."""

    def __init__(self, database: Database) -> None:
        assert isinstance(database.store, RedisStore)
        self.database, self._address = database, database.store.address
        self.connection = _rq_connection(self._address)

    def submit(self, orders: Sequence[Order]) -> list[Job]:
        distinct, now = {order.work_id: order.order for order in orders}, datetime.now(UTC)
        # Their times are a microsecond apart, so that jobs in several lanes keep their order.
        new = [
            RqJob.of(order, id, self.connection, now + timedelta(microseconds=number))
            for number, (id, order) in enumerate(distinct.items())
        ]
        stored = list[RqJob]()
        with self.errors("written"):
            workers = self.live_workers()
        for start in range(0, len(new), JOBS_PER_TRANSACTION):
            batch = new[start : start + JOBS_PER_TRANSACTION]
            add = functools.partial(self._add, batch, workers)
            stored += self._change_on_primary([job.id for job in batch], add)
        with self.errors("read"):
            jobs = {job.id: job for job in self._with_notes(stored)}
        return [jobs[order.work_id] for order in orders]

    def jobs(self, status: Collection[Status] | None = None, limit: int | None = None) -> list[Job]:
        wanted = [each for each in STATUSES if status is None or each in status]
        if limit is not None and limit < 1:
            return []
        with self.errors("read"):
            found = self._with_notes([job for job in self.read(self._ids(wanted, limit)) if job])
        jobs = [job for job in found if job.status in wanted]
        active = [job for job in jobs if not job.is_over]
        active.sort(key=lambda job: (ACTIVE.index(job.status), job.created or ""))
        ended = sorted((job for job in jobs if job.is_over), key=lambda job: job.ended or "", reverse=True)
        return [*active, *ended][:limit]

    def job(self, id: str) -> Job | None:
        with self.errors("read"):
            job = self._find(id)
            return self._with_notes([job])[0] if job else None

    def cancel(self, id: str) -> Job:
        """A worker learns of it at its next heartbeat. RQ's stop command needs a channel, which the
        documented ACL denies."""

        def cancel_if_active(transaction: Pipeline, job: RqJob | None) -> RqJob | None:
            if job and job.order and job.status in ACTIVE:
                job.cancel_and_keep(transaction)
            return job

        with self.errors("written"):
            job = self._find(id)
        if (job := job and self._change_on_primary([job.id], cancel_if_active)) is None:
            raise InputError(f'There is no job "{id}". `veritune jobs` lists them.')
        return job.public()

    def workers(self) -> list[Worker]:
        with self.errors("read"):
            return self.live_workers()

    # The methods below are also for workers. They raise redis-py's errors, so call them within `errors`.

    def errors(self, verb: str) -> contextlib.AbstractContextManager[None]:
        """Turns redis-py's errors into DatabaseErrors. `verb` is "read" or "written"."""
        return self._address.errors(self.connection, verb)

    def each(self, command: str, keys: Iterable[str], *arguments: Any, **options: Any) -> list[Any]:
        """Runs a command on each key, in one round trip. A key of the wrong type gives None."""
        pipeline = self.connection.pipeline(transaction=False)
        for key in keys:
            getattr(pipeline, command)(key, *arguments, **options)
        answers = pipeline.execute(raise_on_error=False)
        for answer in answers:
            if isinstance(answer, Exception) and "WRONGTYPE" not in str(answer):
                raise answer
        return [None if isinstance(answer, Exception) else answer for answer in answers]

    def change(self, ids: Sequence[str], decide: Callable[..., T]) -> T:
        """Changes jobs atomically. `decide` gets a transaction, and then each job as it is stored, or None.
        It is called again if someone else changes one of the jobs first."""
        while True:
            # RQ's `cancel` reads the status once more, and raises InvalidJobOperation if it has just changed.
            with (
                contextlib.suppress(redis.WatchError, InvalidJobOperation),
                self.connection.pipeline() as transaction,
            ):
                transaction.watch(*map(RqJob.key_for, ids))
                transaction.multi()
                answer = decide(transaction, *self.read(ids))
                transaction.execute()
                return answer

    def read(self, ids: Sequence[str]) -> list[RqJob | None]:
        jobs: list[RqJob | None] = []
        for id, fields in zip(ids, self.each("hgetall", map(RqJob.key_for, ids)), strict=True):
            jobs.append(job := None if fields == {} else RqJob(id, self.connection))
            if job:
                job.restore(fields)
        return jobs

    def rq_queues(self) -> list[rq.Queue]:
        """The lanes that have had jobs in the last week, the common queue, and any other under our prefix."""
        prefix = rq.Queue.redis_queue_namespace_prefix
        keys = map(str, self.connection.smembers(rq.Queue.redis_queues_keys))
        names = {COMMON_QUEUE, *(key.removeprefix(prefix) for key in keys if key.startswith(prefix))}
        return [rq_queue(name, self.connection) for name in sorted(names)]

    def live_workers(self) -> list[Worker]:
        workers = []
        for fields in self.each("hgetall", sorted(rq.Worker.all_keys(self.connection))):
            if fields and not is_known_dead(fields.get(b"process", b"").decode(errors="replace")):
                with contextlib.suppress(ValidationError):
                    workers.append(Worker.model_validate_json(fields.get(b"worker", b"")))
        return workers

    def heartbeats(self, running: Sequence[RqJob]) -> list[bytes | None]:
        """For each running job, a value that changes with every heartbeat of its worker.

        It is None once the worker has been silent for its lease: Redis then expires the worker's hash.
        A job without an execution was started by the first release, whose workers are under `fleet`.
        """
        current, old = rq.Worker.redis_worker_namespace_prefix, f"{RQ_KEY_PREFIX}:fleet:"
        keys = [f"{current if job.execution else old}{job.worker_name}" for job in running]
        return self.each("hget", keys, "worker")

    def is_still_served(self, done: RqJob, workers: Sequence[Worker]) -> bool:
        """Whether the database still serves a done job's shape, for the workers' code and compiler."""
        order, scope = done.order, done.details.scope
        if scope is None or order is None or done.details.is_declared_otherwise:
            return False
        copies = {(w.codes[order.kernel], w.compiler) for w in workers if Lane.of(order).suits(w)}
        needed = parse(scope.compiler).items()  # A worker names the compilers of all its kernels.
        if copies and not any(
            code == scope.code and needed <= parse(has or "").items() for code, has in copies
        ):
            return False
        return any(map(resolve.served, self.database.holding(scope, done.details.tuned)))

    def _change_on_primary(self, ids: Sequence[str], decide: Callable[..., T]) -> T:
        def change() -> T:
            with self.errors("written"):
                return self.change(ids, decide)

        return FAILOVER.call(change)

    def _add(
        self, batch: list[RqJob], workers: list[Worker], transaction: Pipeline, *found: RqJob | None
    ) -> list[RqJob]:
        """Queues the jobs whose work is not queued, running or done already. RQ's `unique` would refuse work
        that has failed or must run again, and it needs scripts, which the documented ACL denies."""
        jobs = []
        for old, new in zip(found, batch, strict=True):
            if old and old.order and old.order.work_id == old.id:
                is_done = old.status == "done" and not old.order.retune
                if old.status in ACTIVE or (is_done and self.is_still_served(old, workers)):
                    jobs.append(old)
                    continue
            if old:
                old.erase(transaction)
            new.queue.enqueue_job(new, transaction)
            jobs.append(new)
        return jobs

    def _ids(self, statuses: Collection[Status], limit: int | None = None) -> list[str]:
        """With a limit, the first jobs of each lane, and the last to end."""
        queues, last = self.rq_queues(), -1 if limit is None else limit - 1
        raws: list[bytes] = []
        # The queues are read before the registries, so that a job that moves meanwhile is not missed.
        if "queued" in statuses:
            for ids in self.each("lrange", [queue.key for queue in queues], 0, last):
                raws += ids or ()
        for status in (status for status in STATUSES if status in statuses and status != "queued"):
            keys = [registry_key(status, queue.name) for queue in queues]
            lists = self.each("zrevrange", keys, 0, last, withscores=True)
            latest = sorted(((score, raw) for pairs in lists for raw, score in pairs or ()), reverse=True)
            raws += [raw for _, raw in latest[:limit]]
        return list(dict.fromkeys(map(job_id, raws)))

    def _find(self, start: str) -> RqJob | None:
        if job_id(start.encode(errors="replace")) != start:
            return None
        if exact := self.read([start])[0]:
            return exact
        ids = sorted(id for id in self._ids(STATUSES) if id.startswith(start))
        found = [job for job in self.read(ids) if job]
        if len(found) > 1:
            some = listing(job.id for job in found[:3])
            raise InputError(f'{len(found)} jobs start with "{start}", such as {some}. Give more of the id.')
        return found[0] if found else None

    def _with_notes(self, jobs: Sequence[RqJob]) -> list[Job]:
        """The jobs as users see them, each with the reason why it waits."""
        running = [job for job in jobs if job.status == "running"]
        notes: dict[str, str | None] = {
            job.id: "Its worker is gone. The next worker takes it over."
            for job, heartbeat in zip(running, self.heartbeats(running), strict=True)
            if heartbeat is None or is_known_dead(job.details.process)
        }
        queued = {job: job.order for job in jobs if job.status == "queued" and job.order}
        workers, obstacles = self.live_workers() if queued else [], dict[str, str | None]()
        for job, order in queued.items():
            if job.origin not in obstacles:  # The jobs of one lane all wait for the same reason.
                obstacles[job.origin] = obstacle(order, workers)
            notes[job.id] = obstacles[job.origin]
        return [job.public(notes.get(job.id)) for job in jobs]


def _rq_connection(address: RedisAddress) -> redis.Redis:
    """A client that stores RQ's keys under a database's prefix: `rq:job:ID` as `veritune:rq:job:ID`.

    RQ reads its own prefix from the environment when it is imported, but a process may open many databases.
    """
    client: redis.Redis = address.client(_TIMEOUT_S)
    pool, prefix = client.connection_pool, f"{address.prefix}:rq:"
    pack = pool.connection_class(**pool.connection_kwargs).pack_command

    def pack_renamed(command: str, *arguments: Any) -> Any:
        # Most commands start with their only key. RQ's sets of queues and of workers hold keys too.
        has_only_keys = command in ("DEL", "EXISTS", "WATCH", "SADD", "SREM")
        count = len(arguments) if has_only_keys else 0 if command == "AUTH" else 1
        keys = [_with_prefix(key, _RQ_PREFIX, prefix) for key in arguments[:count]]
        return pack(command, *keys, *arguments[count:])

    def rename_members(members: Iterable[bytes], **_: Any) -> set[str]:
        return {_with_prefix(member.decode(errors="replace"), prefix, _RQ_PREFIX) for member in members}

    pool.connection_kwargs["command_packer"] = SimpleNamespace(pack=pack_renamed)
    client.set_response_callback("SMEMBERS", rename_members)
    # Otherwise RQ asks for the version with INFO, which a narrow ACL refuses.
    setattr(client, "__rq_redis_server_version", (7, 0, 0))
    return client


def _with_prefix(key: Any, old: str, new: str) -> Any:
    return new + key.removeprefix(old) if isinstance(key, str) and key.startswith(old) else key


# RQ notices a dead worker only by its silence. On the worker's own machine, its process shows it at once.


def this_process() -> str:
    """A name for this process that no other has, on any machine."""
    return f"{_pid_namespace()}/{os.getpid()}/{_start_time(psutil.Process())}"


def is_known_dead(name: str) -> bool:
    """Whether the process that `this_process` named so was on this machine, and has ended."""
    namespace, pid, start_time, *_ = [*name.split("/"), "", ""]
    if namespace != _pid_namespace() or not (pid.isascii() and pid.isdigit() and len(pid) < 9):
        return False
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(int(pid))
        return process.status() == psutil.STATUS_ZOMBIE or _start_time(process) != start_time
    try:
        os.kill(int(pid), 0)  # psutil cannot see another user's process where /proc hides it.
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _pid_namespace() -> str | None:
    """A pid means one process only within one boot and one namespace. Containers may share a host's name."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}-{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return None


def _start_time(process: psutil.Process) -> str:
    """In clock ticks since the boot, which setting the clock does not change."""
    return str(round((process.create_time() - psutil.boot_time()) * os.sysconf("SC_CLK_TCK")))
