"""The live page, and what it fetches."""

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from veritune.storage.database import Database
from veritune.tuner.service.page.rendering import render


def router(database: Database, queue: object) -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    @routes.get("/")
    def page() -> HTMLResponse:
        return HTMLResponse(render(database, queue, live=True))

    return routes
