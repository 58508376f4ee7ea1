"""The routes for entries, misses, exports, jobs and the web page.

A route's name and docstring are published in the OpenAPI document, as its id and its description.
"""

import itertools
import math
from collections.abc import Awaitable, Iterator
from typing import Annotated, Any
from urllib.parse import unquote_plus

from fastapi import APIRouter, Body, Depends, Path, Query, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse, StreamingResponse
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool

from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.formats import cells, database_file
from veritune.storage.misses import summed
from veritune.storage.partitions import are_misses
from veritune.storage.selection import Selection
from veritune.storage.sharing.merging import Counts, Merge
from veritune.storage.stores.memory import MemoryStore
from veritune.storage.values import Value, dtype_name, power, words
from veritune.tuner.service.api import schemas
from veritune.tuner.service.api.lookups import Lookups
from veritune.tuner.service.api.monitoring import Metrics
from veritune.tuner.service.api.schemas import RefusedRequest, error_response, json_line, json_response
from veritune.tuner.service.api.writer import Writer
from veritune.tuner.service.page import rendering, templating
from veritune.tuner.service.page.filters import PageFilter
from veritune.tuner.service.page.live import LivePage, Rendering
from veritune.tuner.service.page.rendering import Views
from veritune.tuner.service.queue.client import MOST_ORDERS
from veritune.tuner.service.queue.models import Job, Order, Queue, Status, Worker


class RawRoute(APIRoute):
    """A route that gets the request itself, because FastAPI's parsing of parameters is slow.

    It is for what clients ask thousands of times a second. `openapi_extra` describes its parameters.
    """

    def get_route_handler(self) -> Any:
        return self.endpoint


def query_of(request: Request) -> Iterator[tuple[str, str]]:
    """Yields the names and values of a query string as `parse_qsl` does, but faster."""
    for pair in filter(None, request.scope["query_string"].decode(errors="replace").split("&")):
        name, _, text = pair.partition("=")
        yield (unquote_plus(name), unquote_plus(text)) if "%" in pair or "+" in pair else (name, text)


_TEXT = {"type": "string"}
_VALUE = {"type": ["integer", "number", "boolean", "string"]}
_DEVICE_HELP = "A model, such as H200; or cuda, or cpu."
# Written out, because FastAPI cannot declare parameters that are named after a kernel's sizes.
_LOOKUP_PARAMETERS = [
    {"name": "kernel", "in": "path", "required": True, "schema": _TEXT},
    {"name": "dtype", "in": "query", "schema": _TEXT, "description": "Such as bfloat16 or bf16."},
    {"name": "device", "in": "query", "schema": _TEXT, "description": _DEVICE_HELP},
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
    """Returns the route that looks up the best config for a shape."""
    routes = APIRouter(tags=["entries"], route_class=RawRoute)

    @routes.get(
        "/v1/best/{kernel:path}",
        operation_id="get_best",
        response_model=schemas.Best,
        responses={404: {"model": schemas.Problem, "description": "There is no entry for this shape."}},
        openapi_extra={"parameters": _LOOKUP_PARAMETERS},
    )
    async def get_best(request: Request) -> Response:
        """The winning entry for a shape. Where several scopes match, it is the newest one's."""
        kernel = request.path_params["kernel"]
        shape, dtype, device = _parse_lookup(request)
        winners = await lookups.winners(kernel, shape, dtype, device)
        if not winners:
            metrics.misses.inc()
            asked = " ".join(filter(None, [words(shape), dtype and f"in {dtype}", device and f"on {device}"]))
            return error_response(404, f"{kernel} has no entry for {asked or 'no sizes'}.")
        metrics.hits.inc()
        entry = winners[0]
        unstored: dict[str, object] = {} if entry.backward else {"backward": []}
        headline = json_line({"id": entry.id, **entry.scope.headline(), "scopes": len(winners), **unstored})
        # The stored record is JSON already, so the two objects are spliced together.
        return json_response(b"%s,%s\n" % (headline[:-2], entry.body.strip()[1:]))

    return routes


def _parse_lookup(request: Request) -> tuple[dict[str, Value], str | None, str | None]:
    """Returns the shape, the dtype and the device in a query string."""
    given: dict[str, str] = {}
    for name, text in query_of(request):
        if name in given:
            raise InputError(f'"{name}" is given twice. A lookup takes one value for each size.')
        given[name] = text
    dtype, device = given.pop("dtype", None), given.pop("device", None)
    shape = {name.removeprefix("shape."): _parse_size(name, text) for name, text in given.items()}
    return shape, dtype_name(dtype) if dtype else None, device or None


def _parse_size(name: str, text: str) -> Value:
    if len(text) < 20 and text.isdecimal():
        return int(text)
    value = power(text) or cells.parse(text, ".")
    if not text or (isinstance(value, float) and not math.isfinite(value)):
        raise InputError(f'"{name}={text}" is not a size. Write name=value, as in rows=4096.')
    return value


_EXPORT = {"application/json": {"schema": {"$ref": "#/components/schemas/DatabaseFile"}}}
_IMPORT_BODY = {"required": True, "content": _EXPORT}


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


_Selected = Annotated[Selection, Depends(_selection)]
_Window = Annotated[slice, Depends(_window)]


def record_router(database: Database, writer: Writer) -> APIRouter:
    """Returns the routes that list entries and misses, and that export and import whole databases."""
    routes = APIRouter(prefix="/v1")

    @routes.get("/entries", response_model=list[schemas.Entry], tags=["entries"])
    def list_entries(selection: _Selected, window: _Window) -> Response:
        """The winning entry of each scope and bucket, by kernel, device, dtype and shape."""
        entries = [entry for entry in database.entries(selection.kernel) if selection.admits(entry.scope)]
        return json_response([entry.to_json() for entry in entries[window]])

    @routes.get("/misses", response_model=list[schemas.Missed], tags=["misses"])
    def list_misses(
        selection: _Selected,
        window: _Window,
        everything: Annotated[bool, Query(alias="all", description="Also those tuned since.")] = False,
    ) -> Response:
        """The calls that found no entry, the most frequent first."""
        shown = [each for each in summed(database, selection) if everything or not each.is_tuned]
        return json_response([each.to_json() for each in shown[window]])

    @routes.post("/misses", tags=["misses"])
    def record_misses(body: schemas.Rows) -> schemas.Added:
        """Adds records of misses, as serving processes do. The read token may."""
        rows = body.stored()
        if not are_misses(rows):
            raise RefusedRequest(
                400, "This route takes records of misses, and no others. Nothing was stored."
            )
        return schemas.Added(added=writer.add(rows))

    @routes.get("/export", response_model=schemas.DatabaseFile, tags=["sharing"])
    def export_file(
        selection: _Selected, trials: Annotated[bool, Query(description="Also trials and misses.")] = False
    ) -> Response:
        """The file that `veritune export` writes."""
        chosen = Selection(selection.kernel, selection.device, trials)
        lines = database_file.lines(Merge(MemoryStore("export")).take(database.store, chosen).rows)
        headers = {"Content-Disposition": 'attachment; filename="veritune.json"'}
        return StreamingResponse(_in_chunks(lines), headers=headers, media_type="application/json")

    @routes.post("/import", tags=["sharing"], openapi_extra={"requestBody": _IMPORT_BODY})
    async def import_file(
        request: Request,
        selection: _Selected,
        dry_run: Annotated[bool, Query(description="Count what would change, and change nothing.")] = False,
    ) -> Counts:
        """Adds the records of an exported file, plain or gzipped: all of them, or after an error none."""
        return await run_in_threadpool(writer.import_, await request.body(), selection, dry_run)

    return routes


def _in_chunks(lines: Iterator[bytes]) -> Iterator[bytes]:
    """Joins lines, because each piece of a streamed response costs a trip to a worker thread."""
    while piece := b"".join(itertools.islice(lines, 500)):
        yield piece


_JobId = Annotated[str, Path(description="A job's id, or the start of it.")]
_Statuses = Annotated[list[Status], Query(default_factory=list, description="Only those in these states.")]
_NO_JOB: dict[int | str, Any] = {404: {"model": schemas.Problem, "description": "There is no such job."}}
_NO_QUEUE: dict[int | str, Any] = {409: {"model": schemas.Problem, "description": "The database is a file."}}


def job_router(queue: Queue | None) -> APIRouter:
    """Returns the routes for jobs and workers. A file has no queue, so it has neither."""
    routes = APIRouter(prefix="/v1", tags=["queue"])

    def find(id: str) -> tuple[Queue, Job]:
        if queue is None or (job := queue.job(id)) is None:
            raise RefusedRequest(404, f'There is no job "{id}". `veritune jobs` lists them.')
        return queue, job

    @routes.get("/jobs", response_model=list[Job])
    def list_jobs(
        status: _Statuses,
        limit: Annotated[int | None, Query(ge=0, lt=2**31, description="At most this many.")] = None,
    ) -> Response:
        """The running jobs, then the queued, oldest first, then the rest, the last to end first."""
        return json_response([job.to_json() for job in (queue.jobs(status or None, limit) if queue else ())])

    @routes.post("/jobs", response_model=list[Job], responses=_NO_QUEUE)
    def submit_jobs(orders: Annotated[list[Order], Body(max_length=MOST_ORDERS)]) -> Response:
        """A job for each order. Work that is queued, running or done already gives that job."""
        if queue is None:
            raise RefusedRequest(409, "The queue lives in Redis, and this server's database is a file.")
        return json_response([job.to_json() for job in queue.submit(orders)])

    @routes.get("/jobs/{id}", response_model=Job, responses=_NO_JOB)
    def get_job(id: _JobId) -> Response:
        """One job, with its progress or its result."""
        return json_response(find(id)[1].to_json())

    @routes.post("/jobs/{id}/cancel", response_model=Job, responses=_NO_JOB)
    def cancel_job(id: _JobId) -> Response:
        """A job that is over stays as it is."""
        found_in, job = find(id)
        return json_response(found_in.cancel(job.id).to_json())

    @routes.get("/workers", response_model=list[Worker])
    def list_workers() -> Response:
        """The workers that are alive, by name."""
        return json_response([worker.to_json() for worker in (queue.workers() if queue else ())])

    return routes


async def _page_filter(kernel: str = "", device: str = "") -> PageFilter:
    return PageFilter(kernel or None, device or None)


_Filtered = Annotated[PageFilter, Depends(_page_filter)]


def page_router(database: Database, queue: Queue | None) -> APIRouter:
    """Returns the routes of the live page, and of the two parts that its script fetches again and again."""
    routes, live = APIRouter(include_in_schema=False), LivePage(database, queue)
    live.prepare()
    headers = {
        "Content-Security-Policy": f"{templating.policy(live=True)}; frame-ancestors 'none'",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-store",
    }

    async def unless_unchanged(request: Request, pending: Awaitable[Rendering]) -> Response:
        try:
            parts, version, *_ = await pending
        except DatabaseError as error:
            trouble = {"Veritune-Trouble": "database"}  # So the page's script knows it from a proxy's error.
            return PlainTextResponse(templating.plain(str(error)), 503, headers | trouble)
        tagged = headers | {"ETag": f'"{version}"'}
        if version in request.headers.get("If-None-Match", ""):
            return Response(status_code=304, headers=tagged)
        return HTMLResponse("".join(parts), headers=tagged)

    @routes.get("/")
    async def page(chosen: _Filtered) -> Response:
        old, trouble = live.old_views(chosen), None  # If there are any, the script asks for new ones at once.
        try:
            views = Views(*(old or await live.views(chosen)).parts)
            [jobs] = (await live.queue(chosen)).parts
        except DatabaseError as error:
            views, jobs, trouble = Views(), rendering.render_queue(None, chosen, live=True), str(error)
        name, as_of = database.store.name, old.created if old else None
        html = rendering.render_document(name, views, jobs, live=True, trouble=trouble, as_of=as_of)
        return HTMLResponse(html, 503 if trouble else 200, headers)

    @routes.get("/page/views")
    async def views_again(request: Request, chosen: _Filtered) -> Response:
        return await unless_unchanged(request, live.views(chosen))

    @routes.get("/page/queue")
    @routes.get("/page/fleet")  # Its name in the first release.
    async def queue_again(request: Request, chosen: _Filtered) -> Response:
        return await unless_unchanged(request, live.queue(chosen))

    return routes
