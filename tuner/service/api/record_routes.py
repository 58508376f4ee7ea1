"""Entries and misses, and whole databases as files."""

import io
import itertools
from collections.abc import Iterator
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from veritune.storage.database import Database
from veritune.storage.formats import database_file
from veritune.storage.misses import summed
from veritune.storage.selection import Selection
from veritune.storage.sharing.delivery import Counts, Delivery
from veritune.storage.stores.memory import MemoryStore
from veritune.tuner.service.api import schemas
from veritune.tuner.service.api.answers import answer
from veritune.tuner.service.api.writing import Writer, blaming_the_body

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


def router(database: Database, writer: Writer) -> APIRouter:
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
        lines = database_file.lines(Delivery(MemoryStore("export")).take(database.store, chosen).rows)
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
