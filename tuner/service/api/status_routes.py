"""Health and metrics. Both answer while the database is down."""

import contextlib
import logging
from collections import Counter

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from veritune.storage.errors import DatabaseError
from veritune.storage.stores.base import Store
from veritune.tuner.service.api import schemas
from veritune.tuner.service.api.access import Access
from veritune.tuner.service.api.answers import answer
from veritune.tuner.service.api.batching import Batcher
from veritune.tuner.service.api.metrics import CONTENT_TYPE, Metrics
from veritune.tuner.service.queue.models import ACTIVE, Queue

log = logging.getLogger("veritune")

_Census = tuple[Counter[str], Counter[str]]  # jobs by status, and workers by state


class _Probe:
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


def _count(queue: Queue | None) -> _Census:
    jobs, workers = Counter[str](), Counter[str]()
    if queue is not None:
        jobs.update(dict.fromkeys(ACTIVE, 0))
        jobs.update(job.status for job in queue.jobs(ACTIVE))
        workers.update(dict.fromkeys(("starting", "idle", "busy"), 0))
        workers.update(worker.state for worker in queue.workers())
    return jobs, workers


def router(store: Store, queue: Queue | None, access: Access, metrics: Metrics) -> APIRouter:
    routes, probe = APIRouter(tags=["status"]), _Probe(store)
    census = Batcher[str, _Census](lambda _: _count(queue), store.name)

    @routes.get(
        "/health",
        response_model=schemas.Health,
        responses={503: {"model": schemas.Health, "description": "The database is down."}},
        openapi_extra={"security": []},
    )
    async def get_health(request: Request) -> Response:
        """Whether the database answers now. It needs no token."""
        if (failure := await probe.failure()) is None:
            return answer({"status": "ok", "database": "up"})
        cause = failure if access.may_read(dict(request.scope["headers"])) else "The database is down."
        return answer({"status": "unavailable", "database": "down", "error": cause}, 503)

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        """Metrics, in Prometheus's text format."""
        is_up = await probe.failure() is None
        jobs, workers = Counter[str](), Counter[str]()
        if is_up:
            with contextlib.suppress(DatabaseError):  # A gap in a graph is truer than a zero.
                jobs, workers = await census.run()
        return Response(metrics.text(is_up, jobs, workers), media_type=CONTENT_TYPE)

    return routes
