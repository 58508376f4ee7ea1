"""The best config for a shape."""

import contextlib
import io
import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any
from urllib.parse import unquote_plus

from fastapi import APIRouter, Body, Depends, Path, Query, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse, StreamingResponse
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.formats import cells, database_file
from veritune.storage.misses import summed
from veritune.storage.selection import Selection
from veritune.storage.sharing.transfer import Counts, Transfer
from veritune.storage.stores.base import Store
from veritune.storage.stores.memory import MemoryStore
from veritune.storage.values import Value, digest, dtype_name, power, words
from veritune.tuner.service.api import schemas
from veritune.tuner.service.api.access import Access
from veritune.tuner.service.api.batching import Batcher
from veritune.tuner.service.api.lookups import Lookups
from veritune.tuner.service.api.metrics import CONTENT_TYPE, Metrics
from veritune.tuner.service.api.responses import answer, line, problem
from veritune.tuner.service.api.writer import Writer, blaming_the_body
from veritune.tuner.service.page import rendering, templating
from veritune.tuner.service.page.live import Live
from veritune.tuner.service.page.rendering import Filter, Views, fleet
from veritune.tuner.service.queue.client import MOST_ORDERS
from veritune.tuner.service.queue.models import ACTIVE, Job, Order, Queue, Status, Worker

_TEXT = {"type": "string"}
_VALUE = {"type": ["integer", "number", "boolean", "string"]}
# By hand, as FastAPI has no way to declare parameters whose names are the kernel's own.
_PARAMETERS = [
    {"name": "kernel", "in": "path", "required": True, "schema": _TEXT},
    {"name": "dtype", "in": "query", "schema": _TEXT, "description": "Such as bfloat16 or bf16."},
    {
        "name": "device",
        "in": "query",
        "schema": _TEXT,
        "description": "A model, such as H200; or cuda, or cpu.",
    },
    {
        "name": "shape",
        "in": "query",
        "style": "form",
        "explode": True,
        "schema": {"type": "object", "additionalProperties": _VALUE},
        "example": {"rows": 4096, "cols": 4096},
        "description": "A parameter for each size. Write shape.dtype for a size that is called dtype.",
    },
]


def lookup_router(lookups: Lookups, metrics: Metrics) -> APIRouter:
    routes = APIRouter(tags=["entries"], route_class=Direct)

    @routes.get(
        "/v1/best/{kernel:path}",
        operation_id="get_best",
        response_model=schemas.Best,
        responses={404: {"model": schemas.Problem, "description": "There is no entry for this shape."}},
        openapi_extra={"parameters": _PARAMETERS},
    )
    async def get_best(request: Request) -> Response:
        """The winning entry for a shape. Where several scopes match, it is the newest one's."""
        kernel = request.path_params["kernel"]
        shape, dtype, device = _question(request)
        winners = await lookups.winners(kernel, shape, dtype, device)
        if not winners:
            metrics.misses.inc()
            asked = " ".join(filter(None, [words(shape), dtype and f"in {dtype}", device and f"on {device}"]))
            return problem(404, f"{kernel} has no entry for {asked or 'no sizes'}.")
        metrics.hits.inc()
        entry = winners[0]
        headline = line({"id": entry.id, **entry.scope.headline(), "scopes": len(winners)})
        return answer(b"%s,%s\n" % (headline[:-2], entry.body.strip()[1:]))  # The record is JSON already.

    return routes


def _question(request: Request) -> tuple[dict[str, Value], str | None, str | None]:
    given: dict[str, str] = {}
    for name, text in query_of(request):
        if name in given:
            raise InputError(f'"{name}" is given twice. A lookup takes one value for each size.')
        given[name] = text
    dtype, device = given.pop("dtype", None), given.pop("device", None)
    shape = {name.removeprefix("shape."): _size(name, text) for name, text in given.items()}
    return shape, dtype_name(dtype) if dtype else None, device or None


def _size(name: str, text: str) -> Value:
    if len(text) < 20 and text.isdecimal():
        return int(text)
    value = power(text) or cells.parse(text, ".")
    if not text or (isinstance(value, float) and not math.isfinite(value)):
        raise InputError(f'"{name}={text}" is not a size. Write name=value, as in rows=4096.')
    return value


class Direct(APIRoute):
    """Hands the request to its function as it is. Its parameters are described in `openapi_extra`."""

    def get_route_handler(self) -> Any:
        return self.endpoint


def query_of(request: Request) -> Iterator[tuple[str, str]]:
    """As `parse_qsl` gives it, in less time."""
    for pair in filter(None, request.scope["query_string"].decode(errors="replace").split("&")):
        name, _, text = pair.partition("=")
        yield (unquote_plus(name), unquote_plus(text)) if "%" in pair or "+" in pair else (name, text)


_FILE = {"application/json": {"schema": {"$ref": "#/components/schemas/DatabaseFile"}}}


async def _selection(
    kernel: Annotated[str | None, Query(description="Only this kernel's.")] = None,
    device: Annotated[str | None, Query(description="Only this device's: a model, cuda or cpu.")] = None,
) -> Selection:
    return Selection(kernel or None, device or None)


async def _window(
    limit: Annotated[int | None, Query(ge=0, description="At most this many.")] = None,
    offset: Annotated[int, Query(ge=0, description="After this many.")] = 0,
) -> slice:
    return slice(offset, None if limit is None else offset + limit)


Chosen = Annotated[Selection, Depends(_selection)]
Window = Annotated[slice, Depends(_window)]


def record_router(database: Database, writer: Writer) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    @routes.get("/entries", response_model=list[schemas.Entry], tags=["entries"])
    def list_entries(selection: Chosen, window: Window) -> Response:
        """The winning entry of each scope and bucket, by kernel, device, dtype and shape."""
        entries = [entry for entry in database.entries(selection.kernel) if selection.admits(entry.scope)]
        return answer([entry.to_json() for entry in entries[window]])

    @routes.get("/misses", response_model=list[schemas.Missed], tags=["misses"])
    def list_misses(
        selection: Chosen,
        window: Window,
        everything: Annotated[bool, Query(alias="all", description="Also those tuned since.")] = False,
    ) -> Response:
        """The calls that found no entry, the most frequent first."""
        shown = [each for each in summed(database, selection) if everything or not each.is_tuned]
        return answer([each.to_json() for each in shown[window]])

    @routes.post("/misses", tags=["misses"])
    def record_misses(body: schemas.Rows) -> schemas.Added:
        """Adds records of misses, as serving processes do. The read token may."""
        rows = body.stored()
        if not rows or not all(row.partition.startswith("miss/") for row in rows):
            raise HTTPException(400, "This route takes records of misses, and no others. Nothing was stored.")
        return schemas.Added(added=writer.add(rows))

    @routes.get("/export", response_model=schemas.DatabaseFile, tags=["sharing"])
    def export_file(
        selection: Chosen, trials: Annotated[bool, Query(description="Also trials and misses.")] = False
    ) -> Response:
        """The file that `veritune export` writes."""
        chosen = Selection(selection.kernel, selection.device, trials)
        lines = database_file.lines(Transfer(MemoryStore("export")).take(database.store, chosen).rows)
        headers = {"Content-Disposition": 'attachment; filename="veritune.json"'}
        return StreamingResponse(_joined(lines), headers=headers, media_type="application/json")

    @routes.post(
        "/import", tags=["sharing"], openapi_extra={"requestBody": {"required": True, "content": _FILE}}
    )
    async def import_file(
        request: Request,
        selection: Chosen,
        dry_run: Annotated[bool, Query(description="Count what would change, and change nothing.")] = False,
    ) -> Counts:
        """Adds the records of an exported file, plain or gzipped: all of them, or after an error none."""

        def store(body: bytes) -> Counts:
            with blaming_the_body():
                rows = database_file.read(io.BytesIO(body), "The body")
            return writer.import_(rows, selection, dry_run)

        return await run_in_threadpool(store, await request.body())

    return routes


def _joined(lines: Iterator[bytes]) -> Iterator[bytes]:
    """Each piece of a stream costs a turn in a thread."""
    while piece := b"".join(itertools.islice(lines, 500)):
        yield piece


Id = Annotated[str, Path(description="A job's id, or the start of it.")]
_NO_JOB: dict[int | str, Any] = {404: {"model": schemas.Problem, "description": "There is no such job."}}
_NO_QUEUE: dict[int | str, Any] = {409: {"model": schemas.Problem, "description": "The database is a file."}}


def job_router(queue: Queue | None) -> APIRouter:
    """Without a queue there are no jobs and no workers."""
    routes = APIRouter(prefix="/v1", tags=["queue"])

    def find(id: str) -> tuple[Queue, Job]:
        if queue is None or (job := queue.job(id)) is None:
            raise HTTPException(404, f'There is no job "{id}". `veritune jobs` lists them.')
        return queue, job

    @routes.get("/jobs", response_model=list[Job])
    def list_jobs(
        status: Annotated[
            list[Status], Query(default_factory=list, description="Only those in these states.")
        ],
        limit: Annotated[int | None, Query(ge=0, lt=2**31, description="At most this many.")] = None,
    ) -> Response:
        """The running jobs, then the queued, oldest first, then the rest, the last to end first."""
        return answer([job.to_json() for job in (queue.jobs(status or None, limit) if queue else ())])

    @routes.post("/jobs", response_model=list[Job], responses=_NO_QUEUE)
    def submit_jobs(orders: Annotated[list[Order], Body(max_length=MOST_ORDERS)]) -> Response:
        """A job for each order. Work that is queued, running or done already gives that job."""
        if queue is None:
            raise HTTPException(409, "The queue lives in Redis, and this server's database is a file.")
        return answer([job.to_json() for job in queue.submit(orders)])

    @routes.get("/jobs/{id}", response_model=Job, responses=_NO_JOB)
    def get_job(id: Id) -> Response:
        """One job, with its progress or its result."""
        return answer(find(id)[1].to_json())

    @routes.post("/jobs/{id}/cancel", response_model=Job, responses=_NO_JOB)
    def cancel_job(id: Id) -> Response:
        """A job that is over stays as it is."""
        found_in, job = find(id)
        return answer(found_in.cancel(job.id).to_json())

    @routes.get("/workers", response_model=list[Worker])
    def list_workers() -> Response:
        """The workers that are alive, by name."""
        return answer([worker.to_json() for worker in (queue.workers() if queue else ())])

    return routes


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


def status_router(store: Store, queue: Queue | None, access: Access, metrics: Metrics) -> APIRouter:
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


async def _filter(kernel: str = "", device: str = "") -> Filter:
    return Filter(kernel or None, device or None)


_PageFilter = Annotated[Filter, Depends(_filter)]


def page_router(database: Database, queue: Queue | None) -> APIRouter:
    routes, live = APIRouter(include_in_schema=False), Live(database, queue)
    headers = {
        "Content-Security-Policy": f"{templating.policy(live=True)}; frame-ancestors 'none'",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-store",
    }

    def changed(request: Request, version: str, *parts: str) -> Response:
        tagged = headers | {"ETag": f'"{version}"'}
        if version in request.headers.get("If-None-Match", ""):
            return Response(status_code=304, headers=tagged)
        return HTMLResponse("".join(parts), headers=tagged)

    def troubled(error: DatabaseError) -> Response:
        # The header tells this from a proxy's own error page.
        return PlainTextResponse(
            templating.plain(str(error)), 503, headers | {"Veritune-Trouble": "database"}
        )

    @routes.get("/")
    async def page(chosen: _PageFilter) -> Response:
        try:
            views, jobs, trouble = (await live.drawing(chosen)).views, await live.fleet(chosen), None
        except DatabaseError as error:
            views, jobs, trouble = Views(), fleet(None, live=True), str(error)
        html = rendering.page(database.store.name, views, jobs, live=True, trouble=trouble)
        return HTMLResponse(html, 503 if trouble else 200, headers)

    @routes.get("/page/views")
    async def views_again(request: Request, chosen: _PageFilter) -> Response:
        try:
            drawing = await live.drawing(chosen)
        except DatabaseError as error:
            return troubled(error)
        return changed(request, drawing.version, *drawing.views)

    @routes.get("/page/fleet")
    async def fleet_again(request: Request, chosen: _PageFilter) -> Response:
        try:
            jobs = await live.fleet(chosen)
        except DatabaseError as error:
            return troubled(error)
        return changed(request, digest(jobs.encode()), jobs)

    return routes
