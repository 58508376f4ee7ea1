"""The live page, and the parts of it that it fetches again."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse

from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError
from veritune.storage.values import digest
from veritune.tuner.service.page import rendering, templating, text
from veritune.tuner.service.page.fleet import fleet
from veritune.tuner.service.page.live import Live
from veritune.tuner.service.page.views import Filter, Views
from veritune.tuner.service.queue.models import Queue


async def _filter(kernel: str = "", device: str = "") -> Filter:
    return Filter(kernel or None, device or None)


_Chosen = Annotated[Filter, Depends(_filter)]


def router(database: Database, queue: Queue | None) -> APIRouter:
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
        return PlainTextResponse(text.plain(str(error)), 503, headers | {"Veritune-Trouble": "database"})

    @routes.get("/")
    async def page(chosen: _Chosen) -> Response:
        try:
            views, jobs, trouble = (await live.drawing(chosen)).views, await live.fleet(chosen), None
        except DatabaseError as error:
            views, jobs, trouble = Views(), fleet(None, live=True), str(error)
        html = rendering.page(database.store.name, views, jobs, live=True, trouble=trouble)
        return HTMLResponse(html, 503 if trouble else 200, headers)

    @routes.get("/page/views")
    async def views_again(request: Request, chosen: _Chosen) -> Response:
        try:
            drawing = await live.drawing(chosen)
        except DatabaseError as error:
            return troubled(error)
        return changed(request, drawing.version, *drawing.views)

    @routes.get("/page/fleet")
    async def fleet_again(request: Request, chosen: _Chosen) -> Response:
        try:
            jobs = await live.fleet(chosen)
        except DatabaseError as error:
            return troubled(error)
        return changed(request, digest(jobs.encode()), jobs)

    return routes
