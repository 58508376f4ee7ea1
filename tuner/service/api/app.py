"""The routes, put together behind the gate."""

import functools
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

import veritune
from veritune.storage.database import Database
from veritune.tuner.service.api import routes, store_routes
from veritune.tuner.service.api.access import Access
from veritune.tuner.service.api.lookups import Lookups
from veritune.tuner.service.api.metrics import Metrics
from veritune.tuner.service.api.middleware import MAX_BYTES, Gate
from veritune.tuner.service.api.responses import EXPLAINED, explain
from veritune.tuner.service.api.writer import Writer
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
        routes.lookup_router(lookups, metrics).routes + store_routes.reading_router(store).routes
    )
    for router in (
        store_routes.router(store, writer),
        routes.record_router(database, writer),
        routes.job_router(queue),
        routes.status_router(store, queue, access, metrics),
        routes.page_router(database, queue),
    ):
        app.include_router(router)
    for kind in EXPLAINED:
        app.add_exception_handler(kind, explain)
    app.add_middleware(Gate, access=access, metrics=metrics)
    app.openapi = functools.cache(lambda: describe(app, is_loopback=is_loopback))  # type: ignore[method-assign]
    return app


_LIMIT = f"{MAX_BYTES >> 20} MB ({MAX_BYTES} bytes)"
_ABOUT = (
    "Tuned kernel configs, and the queue that makes them. Writes need the token. Reads need a token, except "
    f"on loopback. A body may be gzipped, and may hold {_LIMIT}, counted unpacked."
)
_SCHEMES = {
    "token": {"type": "http", "scheme": "bearer", "description": "The token, or for reads the read token."},
    "browser": {
        "type": "http",
        "scheme": "basic",
        "description": "For reads: any user, and a token as password.",
    },
}
_ERRORS = {
    "400": "Bad input. Nothing was changed.",
    "401": "The token is missing or wrong.",
    "403": "This token, this server or this site may not do that.",
    "503": "The database is down.",
    "default": "Any other error.",
}
_BODY_ERRORS = {"413": f"The body holds more than {_LIMIT}.", "415": "The body is neither plain nor gzip."}
_PROBLEM = {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}}


def describe(app: FastAPI, *, is_loopback: bool) -> dict[str, Any]:
    # A relative server, so that it also holds behind a proxy's prefix.
    found = get_openapi(
        title="veritune",
        version=veritune.__version__,
        description=_ABOUT,
        routes=app.routes,
        servers=[{"url": "."}],
    )
    found["components"]["securitySchemes"] = _SCHEMES
    for name in ("HTTPValidationError", "ValidationError"):
        found["components"]["schemas"].pop(name, None)
    reading: list[dict[str, list[str]]] = [{"token": []}, {"browser": []}, *([{}] if is_loopback else [])]
    for operations in found["paths"].values():
        for method, operation in operations.items():
            is_open = operation.setdefault("security", reading if method == "get" else reading[:1]) == []
            errors = {"default": _ERRORS["default"]} if is_open else _ERRORS
            operation["responses"].pop("422", None)
            for status, meaning in (errors | (_BODY_ERRORS if "requestBody" in operation else {})).items():
                operation["responses"].setdefault(status, {"description": meaning, "content": _PROBLEM})
    return found
