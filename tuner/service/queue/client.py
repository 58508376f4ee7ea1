"""Opens a database's queue: in Redis itself, or through the HTTP routes of `veritune serve`."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import quote

from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.stores.http import HttpClient, HttpStore, Refused
from veritune.storage.stores.redis import RedisStore
from veritune.tuner.service.queue.models import Job, Order, Queue, Status, Worker

MOST_ORDERS = 1000  # In one HTTP request.


def queue_of(database: Database) -> Queue | None:
    """The database's queue, which connects when it is first used. A SQLite or JSON file has none."""
    if isinstance(database.store, RedisStore):
        from veritune.tuner.service.queue.redis_queue import RedisQueue  # RQ is slow to import.

        return RedisQueue(database)
    if isinstance(database.store, HttpStore):
        return HttpQueue(database.store.client)
    return None


def required_queue(database: Database) -> Queue:
    """Like `queue_of`, but a database without a queue is an InputError."""
    if (queue := queue_of(database)) is None:
        raise InputError(
            f"The queue lives in Redis, and the database {database.store.name} is a file. "
            "Name a server with --db or VERITUNE_DB, as in redis://host:6379. Without one, use tune."
        )
    return queue


class HttpQueue:
    """The queue behind a `veritune serve`. `Queue` describes its methods."""

    def __init__(self, client: HttpClient) -> None:
        self._client = client

    def submit(self, orders: Sequence[Order]) -> list[Job]:
        jobs: list[Job] = []
        for start in range(0, len(orders), MOST_ORDERS):
            body = [order.order.to_json() for order in orders[start : start + MOST_ORDERS]]
            with self._errors():
                answer = self._client.ask("POST", "/v1/jobs", body=body, wait=self._client.timeout)
                jobs += map(Job.model_validate, answer)
        return jobs

    def jobs(self, status: Collection[Status] | None = None, limit: int | None = None) -> list[Job]:
        if status is not None and not status:
            return []
        query = {"status": status and list(status), "limit": limit and min(max(limit, 0), 2**31 - 1)}
        with self._errors():
            return [Job.model_validate(job) for job in self._client.ask("GET", "/v1/jobs", query)]

    def job(self, id: str) -> Job | None:
        with self._errors():
            try:
                return Job.model_validate(self._client.ask("GET", _path(id)))
            except Refused as refusal:
                if refusal.status != 404:
                    raise
        return None

    def cancel(self, id: str) -> Job:
        with self._errors():
            return Job.model_validate(self._client.ask("POST", f"{_path(id)}/cancel"))

    def workers(self) -> list[Worker]:
        with self._errors():
            return [Worker.model_validate(worker) for worker in self._client.ask("GET", "/v1/workers")]

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            with self._client.expecting():
                yield
        except Refused as refusal:
            if refusal.status in (400, 404, 409):
                raise InputError(refusal.cause) from None
            raise


def _path(id: str) -> str:
    return f"/v1/jobs/{quote(id, safe='', errors='replace')}"
