"""A store's own methods. They are what makes the server's URL a database."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.concurrency import run_in_threadpool

from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.stores import base
from veritune.storage.stores.http import to_wire
from veritune.tuner.service.api import schemas
from veritune.tuner.service.api.batching import Batcher, read_partitions
from veritune.tuner.service.api.responses import answer, line
from veritune.tuner.service.api.routes import Direct, query_of
from veritune.tuner.service.api.writer import Writer

_PAGE, _LINES = 500, "application/x-ndjson"
_FEW, _OF_LAUNCHES = 16, ("entry-index/", "entry/", "revocation/", "replacement/")
_MOST = 1000
_NAMES = {
    "name": "partition",
    "in": "query",
    "schema": {"type": "array", "items": {"type": "string"}, "maxItems": _MOST},
}
Prefix = Annotated[str, Query(description="Only the partitions whose names start with this.")]


def reading_router(store: base.Store) -> APIRouter:
    """The route that launches read through."""
    routes = APIRouter(prefix="/v1/store", tags=["store"], route_class=Direct)
    reader = Batcher[str, dict[str, list[base.Row]]](functools.partial(read_partitions, store), store.name)

    @routes.get(
        "/rows", operation_id="read_rows", response_model=schemas.Rows, openapi_extra={"parameters": [_NAMES]}
    )
    async def read_rows(request: Request) -> Response:
        """The rows of these partitions."""
        names = list(dict.fromkeys(text for name, text in query_of(request) if name == "partition"))
        if len(names) > _MOST:
            raise InputError(f"A request may name {_MOST:,} partitions. Ask for the rest in another.")
        if len(names) <= _FEW and all(name.startswith(_OF_LAUNCHES) for name in names):
            found = await reader.run(names)  # A fleet that starts asks for these by the thousand.
            rows = [row for name in names for row in found[name]]
        else:
            rows = await run_in_threadpool(store.read, names)
        return answer({"rows": [*map(to_wire, rows)]})

    return routes


def router(store: base.Store, writer: Writer) -> APIRouter:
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

    @routes.get("/scan", **_in_lines(schemas.RowsPage))
    def scan_rows(prefix: Prefix = "") -> Response:
        """The rows under a prefix."""
        return _stream("rows", map(to_wire, store.scan(prefix)))

    @routes.get("/keys", **_in_lines(schemas.KeysPage))
    def scan_keys(prefix: Prefix = "") -> Response:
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
    def tally_rows(prefix: Prefix = "", depth: Annotated[int, Query(ge=1, le=16)] = 1) -> Response:
        """The rows under a prefix, summed by the first `depth` segments of their partitions' names."""
        found = base.tallies(store, prefix, depth).items()
        return answer({group: {"rows": rows, "total": f"{total:x}"} for group, (rows, total) in found})

    return routes


class _Lines(JSONResponse):
    media_type = _LINES


def _in_lines(page: type) -> dict[str, Any]:
    description = "A page on each line. The last has `more` false; or, if the database fails, is an `error`."
    return {"response_class": _Lines, "responses": {200: {"model": page, "description": description}}}


def _stream(field: str, items: Iterable[object]) -> Response:
    left = iter(items)

    def page() -> dict[str, Any]:
        found = list(itertools.islice(left, _PAGE))
        return {field: found, "more": len(found) == _PAGE}

    def lines(last: dict[str, Any]) -> Iterator[bytes]:
        yield line(last)
        try:
            while last["more"]:
                yield line(last := page())
        except DatabaseError as error:
            yield line({"error": str(error)})

    first = page()  # Before the status is sent, so that an outage is a 503.
    return (
        StreamingResponse(lines(first), media_type=_LINES)
        if first["more"]
        else Response(line(first), media_type=_LINES)
    )
