"""The routes, put together behind the gate."""

import functools

from fastapi import FastAPI

from veritune.storage.database import Database
from veritune.tuner.service.api import (
    job_routes,
    lookup_routes,
    page_routes,
    record_routes,
    status_routes,
    store_routes,
)
from veritune.tuner.service.api.access import Access
from veritune.tuner.service.api.answers import EXPLAINED, explain
from veritune.tuner.service.api.description import describe
from veritune.tuner.service.api.gate import Gate
from veritune.tuner.service.api.lookups import Lookups
from veritune.tuner.service.api.metrics import Metrics
from veritune.tuner.service.api.writing import Writer
from veritune.tuner.service.queue.client import queue_of


def create_app(
    database: Database, token: str | None = None, *, read_token: str | None = None, is_loopback: bool = True
) -> FastAPI:
    """`is_loopback` says that only this machine can connect, so that reads need no token."""
    access, metrics = Access(token, read_token, is_loopback=is_loopback), Metrics()
    store, queue = database.store, queue_of(database)
    lookups = Lookups(store)
    writer = Writer(store, lookups, metrics)
    app = FastAPI(
        docs_url=None,  # Both of these pages load scripts from elsewhere.
        redoc_url=None,
        redirect_slashes=False,  # A redirect would lose a proxy's prefix.
        generate_unique_id_function=lambda route: route.name,
    )
    # Routes are tried in order, and one that is included is matched twice.
    app.router.routes[:0] = (
        lookup_routes.router(lookups, metrics).routes + store_routes.reading_router(store).routes
    )
    for routes in (
        store_routes.router(store, writer),
        record_routes.router(database, writer),
        job_routes.router(queue),
        status_routes.router(store, queue, access, metrics),
        page_routes.router(database, queue),
    ):
        app.include_router(routes)
    for kind in EXPLAINED:
        app.add_exception_handler(kind, explain)
    app.add_middleware(Gate, access=access, metrics=metrics)
    app.openapi = functools.cache(lambda: describe(app, is_loopback=is_loopback))  # type: ignore[method-assign]
    return app
