"""The routes /health and /metrics, which answer even while the database is down."""

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Mapping

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from veritune.storage.errors import DatabaseError
from veritune.storage.partitions import kind_of
from veritune.storage.records import FACTS
from veritune.storage.stores.base import Row, Store
from veritune.tuner.service.api import schemas
from veritune.tuner.service.api.batching import Batcher
from veritune.tuner.service.api.schemas import json_response
from veritune.tuner.service.queue.models import ACTIVE, Queue

log = logging.getLogger("veritune")

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_METHODS = ("GET", "HEAD", "POST", "PUT")
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 5, 30)
_QueueCounts = tuple[Mapping[str, int], Mapping[str, int]]  # jobs by status, and workers by state
_MayRead = Callable[[Mapping[bytes, bytes]], bool]  # whether a request with these headers may read


class Metrics:
    """Prometheus metrics. No label takes its value from a request or a record, so there are few series."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        counter = functools.partial(Counter, registry=self._registry)
        gauge = functools.partial(Gauge, registry=self._registry)
        histogram = functools.partial(Histogram, registry=self._registry, buckets=_SECONDS)
        requests = counter("veritune_http_requests", "Requests answered.", ["method", "route", "status"])
        took = histogram("veritune_http_request_duration_seconds", "The time to answer a request.", ["route"])
        # Cached, as `labels` takes longer than the counting.
        self._requests, self._took = functools.cache(requests.labels), functools.cache(took.labels)
        lookups = counter("veritune_lookups", "Best-config lookups.", ["result"])
        self.hits, self.misses = lookups.labels("hit"), lookups.labels("miss")
        self._records = counter("veritune_records_received", "Records that writes carried.", ["kind"])
        self._up = gauge("veritune_database_up", "Whether the database answers.")
        self._jobs = gauge("veritune_jobs", "Jobs in the queue.", ["status"])
        self._workers = gauge("veritune_workers", "Workers that are there.", ["state"])

    def count_request(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests(method if method in _METHODS else "other", route, status).inc()
        self._took(route).observe(seconds)

    def count_records(self, rows: Iterable[Row]) -> None:
        kinds = [kind_of(row.partition) for row in rows]
        for kind in FACTS:
            self._records.labels(kind).inc(kinds.count(kind))

    def text(self, is_up: bool, jobs: Mapping[str, int], workers: Mapping[str, int]) -> bytes:
        self._up.set(is_up)
        for gauge, counts in ((self._jobs, jobs), (self._workers, workers)):
            gauge.clear()
            for label, count in counts.items():
                gauge.labels(label).set(count)
        return generate_latest(self._registry)


def router(store: Store, queue: Queue | None, may_read: _MayRead, metrics: Metrics) -> APIRouter:
    routes, health = APIRouter(tags=["status"]), _HealthCheck(store)
    queue_counts = Batcher[str, _QueueCounts](lambda _: _count(queue), store.name)

    @routes.get(
        "/health",
        response_model=schemas.Health,
        responses={503: {"model": schemas.Health, "description": "The database is down."}},
        openapi_extra={"security": []},
    )
    async def get_health(request: Request) -> Response:
        """Whether the database answers now. It needs no token."""
        if (failure := await health.failure()) is None:
            return json_response({"status": "ok", "database": "up"})
        cause = failure if may_read(dict(request.scope["headers"])) else "The database is down."
        return json_response({"status": "unavailable", "database": "down", "error": cause}, 503)

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        """Metrics, in Prometheus's text format."""
        is_up = await health.failure() is None
        counts: _QueueCounts = {}, {}
        if is_up:
            with contextlib.suppress(DatabaseError):  # Leave a gap in the graph: a zero would be false.
                counts = await queue_counts.run()
        return Response(metrics.text(is_up, *counts), media_type=_CONTENT_TYPE)

    return routes


class _HealthCheck:
    """Asks whether the database answers, and logs once for each outage."""

    def __init__(self, store: Store) -> None:
        self._reader, self._was_up = Batcher[str, object](lambda _: store.read([]), store.name), True

    async def failure(self) -> str | None:
        try:
            await self._reader.run()
        except DatabaseError as error:
            if self._was_up:
                log.warning("%s", error)
            self._was_up = False
            return str(error)
        self._was_up = True
        return None


def _count(queue: Queue | None) -> _QueueCounts:
    if queue is None:
        return {}, {}
    jobs = collections.Counter[str](dict.fromkeys(ACTIVE, 0))
    jobs.update(job.status for job in queue.jobs(ACTIVE))
    workers = collections.Counter[str](starting=0, idle=0, busy=0)
    workers.update(worker.state for worker in queue.workers())
    return jobs, workers
