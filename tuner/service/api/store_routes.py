"""A store's methods as routes, which let the server's URL be used as a database. `HttpStore` calls them."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.concurrency import run_in_threadpool

from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.queries import DECIDING
from veritune.storage.stores import base
from veritune.storage.stores.http import to_wire
from veritune.tuner.service.api import schemas
from veritune.tuner.service.api.batching import Batcher, read_partitions
from veritune.tuner.service.api.routes import RawRoute, query_of
from veritune.tuner.service.api.schemas import json_line, json_response
from veritune.tuner.service.api.writer import Writer

_PAGE = 500  # items on each line of a streamed response
_MOST_PARTITIONS = 1000
# A launch reads a few partitions of these kinds. Such reads are small, so they are batched together.
_LAUNCH_PARTITIONS, _LAUNCH_KINDS = 24, tuple(f"{kind}/" for kind in ("entry-index", *DECIDING))
_PARTITION_PARAMETER = {
    "name": "partition",
    "in": "query",
    "schema": {"type": "array", "items": {"type": "string"}, "maxItems": _MOST_PARTITIONS},
}
_Prefix = Annotated[str, Query(description="Only the partitions whose names start with this.")]


def reading_router(store: base.Store) -> APIRouter:
    """Returns the route through which serving processes read their entries."""
    routes = APIRouter(prefix="/v1/store", tags=["store"], route_class=RawRoute)
    reader = Batcher[str, dict[str, list[base.Row]]](functools.partial(read_partitions, store), store.name)

    @routes.get(
        "/rows",
        operation_id="read_rows",
        response_model=schemas.Rows,
        openapi_extra={"parameters": [_PARTITION_PARAMETER]},
    )
    async def read_rows(request: Request) -> Response:
        """The rows of these partitions."""
        names = list(dict.fromkeys(text for name, text in query_of(request) if name == "partition"))
        if len(names) > _MOST_PARTITIONS:
            raise InputError(
                f"A request may name {_MOST_PARTITIONS:,} partitions. Ask for the rest in another."
            )
        if len(names) <= _LAUNCH_PARTITIONS and all(name.startswith(_LAUNCH_KINDS) for name in names):
            found = await reader.run(names)
            rows = [row for name in names for row in found[name]]
        else:
            rows = await run_in_threadpool(store.read, names)
        return json_response({"rows": [*map(to_wire, rows)]})

    return routes


def router(store: base.Store, writer: Writer) -> APIRouter:
    """Returns the routes that write, scan and summarise a store."""
    routes = APIRouter(prefix="/v1/store", tags=["store"])

    @routes.post("/rows")
    def add_rows(body: schemas.LastRows) -> schemas.Added:
        """Adds the absent rows, all or none. With no rows, it proves that it could."""
        return schemas.Added(added=writer.add(body.stored(), body.upload, body.parts))

    @routes.put("/uploads/{upload}/{part}")
    def keep_part(
        upload: Annotated[str, Path(pattern="^[0-9a-f]{32}$", description="A random id of the client's.")],
        part: Annotated[int, Path(ge=0, lt=1 << 20)],
        body: schemas.Rows,
    ) -> schemas.Kept:
        """Checks one part of a write that is too large for one body, and keeps it aside until the last."""
        writer.keep(upload, part, body.stored())
        return schemas.Kept(part=part)

    @routes.get("/scan", **_streamed(schemas.RowsPage))
    def scan_rows(prefix: _Prefix = "") -> Response:
        """The rows under a prefix."""
        return _stream("rows", map(to_wire, store.scan(prefix)))

    @routes.get("/keys", **_streamed(schemas.KeysPage))
    def scan_keys(prefix: _Prefix = "") -> Response:
        """The partition and the id of each row under a prefix."""
        return _stream("keys", base.keys(store, prefix))

    @routes.get("/first")
    def first_partition(start: str = "") -> schemas.First:
        """The name of the first partition from `start` on."""
        if isinstance(store, base.Listing):
            return schemas.First(partition=store.first(start))
        names = (row.partition for row in store.scan() if row.partition >= start)
        return schemas.First(partition=min(names, default=None))

    @routes.get("/tallies", response_model=dict[str, schemas.Tally])
    def tally_rows(prefix: _Prefix = "", depth: Annotated[int, Query(ge=1, le=16)] = 1) -> Response:
        """The rows under a prefix, summed by the first `depth` segments of their partitions' names."""
        found = base.tallies(store, prefix, depth).items()
        return json_response({group: each._asdict() | {"total": f"{each.total:x}"} for group, each in found})

    return routes


class _JsonLines(JSONResponse):
    """Declares the media type of a streamed route to OpenAPI."""

    media_type = "application/x-ndjson"


def _streamed(page: type) -> dict[str, Any]:
    description = "A page on each line. The last has `more` false; or, if the database fails, is an `error`."
    return {"response_class": _JsonLines, "responses": {200: {"model": page, "description": description}}}


def _stream(field: str, items: Iterable[object]) -> Response:
    """Sends items as JSON Lines, a page of them on each line."""
    left = iter(items)

    def page() -> dict[str, Any]:
        found = list(itertools.islice(left, _PAGE))
        return {field: found, "more": len(found) == _PAGE}

    def lines(last: dict[str, Any]) -> Iterator[bytes]:
        yield json_line(last)
        try:
            while last["more"]:
                yield json_line(last := page())
        except DatabaseError as error:
            yield json_line({"error": str(error)})

    first = page()  # Read before the status is sent, so that an outage gets a 503.
    if first["more"]:
        return StreamingResponse(lines(first), media_type=_JsonLines.media_type)
    return Response(json_line(first), media_type=_JsonLines.media_type)
