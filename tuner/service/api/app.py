"""Builds the web application from its routes and its middleware, and describes it in OpenAPI."""

import functools
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

import veritune
from veritune.storage.database import Database
from veritune.tuner.service.api import monitoring, routes, store_routes
from veritune.tuner.service.api.access import Access
from veritune.tuner.service.api.lookups import Lookups
from veritune.tuner.service.api.middleware import MAX_BYTES, RequestGuard
from veritune.tuner.service.api.monitoring import Metrics
from veritune.tuner.service.api.responses import EXPECTED_ERRORS, handle_error
from veritune.tuner.service.api.writer import Writer
from veritune.tuner.service.queue.client import queue_of

_LIMIT = f"{MAX_BYTES >> 20} MB ({MAX_BYTES} bytes)"
_ABOUT = (
    "Tuned kernel configs, and the queue that makes them. Writes need the token. Reads need a token, except "
    f"on loopback. A body may be gzipped, and may hold {_LIMIT}, counted unpacked."
)
_SECURITY_SCHEMES = {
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


def create_app(
    database: Database, token: str | None = None, *, read_token: str | None = None, is_loopback: bool = True
) -> FastAPI:
    """Builds the app. `is_loopback` says that only this machine can connect, so reads need no token."""
    access, metrics = Access(token, read_token, is_loopback=is_loopback), Metrics()
    store, queue = database.store, queue_of(database)
    lookups = Lookups(store)
    writer = Writer(store, lookups, metrics)
    app = FastAPI(
        docs_url=None,  # This page and the next would load scripts from other sites.
        redoc_url=None,
        redirect_slashes=False,  # A redirect would lose a proxy's prefix.
        generate_unique_id_function=lambda route: route.name,
    )
    # The busiest routes are tried first. They are added directly, because an included route is matched twice.
    app.router.routes[:0] = (
        routes.lookup_router(lookups, metrics).routes + store_routes.reading_router(store).routes
    )
    for router in (
        store_routes.router(store, writer),
        routes.record_router(database, writer),
        routes.job_router(queue),
        monitoring.router(store, queue, access, metrics),
        routes.page_router(database, queue),
    ):
        app.include_router(router)
    for kind in EXPECTED_ERRORS:
        app.add_exception_handler(kind, handle_error)
    app.add_middleware(RequestGuard, access=access, metrics=metrics)
    app.openapi = functools.cache(lambda: _openapi(app, is_loopback=is_loopback))  # type: ignore[method-assign]
    return app


def _openapi(app: FastAPI, *, is_loopback: bool) -> dict[str, Any]:
    """Returns FastAPI's document, with the tokens and the errors that the middleware adds to each route."""
    document = get_openapi(
        title="veritune",
        version=veritune.__version__,
        description=_ABOUT,
        routes=app.routes,
        servers=[{"url": "."}],  # Relative, so that it is also right behind a proxy's prefix.
    )
    document["components"]["securitySchemes"] = _SECURITY_SCHEMES
    for name in ("HTTPValidationError", "ValidationError"):
        document["components"]["schemas"].pop(name, None)
    reading: list[dict[str, list[str]]] = [{"token": []}, {"browser": []}, *([{}] if is_loopback else [])]
    for operations in document["paths"].values():
        for method, operation in operations.items():
            is_open = operation.setdefault("security", reading if method == "get" else reading[:1]) == []
            errors = {"default": _ERRORS["default"]} if is_open else _ERRORS
            operation["responses"].pop("422", None)
            for status, meaning in (errors | (_BODY_ERRORS if "requestBody" in operation else {})).items():
                operation["responses"].setdefault(status, {"description": meaning, "content": _PROBLEM})
    return document
