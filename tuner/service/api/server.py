"""Builds the web application from its routes and its middleware, and runs it in uvicorn."""

import errno
import functools
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
from typing import Any

import uvicorn
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

import veritune
from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.tuner.service.api import monitoring, routes, store_routes
from veritune.tuner.service.api.lookups import Lookups
from veritune.tuner.service.api.middleware import MAX_BYTES, Access, RequestGuard
from veritune.tuner.service.api.monitoring import Metrics
from veritune.tuner.service.api.schemas import EXPECTED_ERRORS, handle_error
from veritune.tuner.service.api.writer import Writer
from veritune.tuner.service.queue.client import queue_of

_HEAD_BYTES = 64 << 10
_KEEP_ALIVE_S = 75  # Longer than nginx keeps an idle connection, so nginx never writes to a closed one.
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
        monitoring.router(store, queue, access.may_read, metrics),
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


def listen(host: str, port: int, *, has_token: bool) -> socket.socket:
    """Binds an address, preferring IPv4. Any address but loopback is refused without a token."""
    try:
        found = socket.getaddrinfo(host.strip("[]") or "0.0.0.0", port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f'--host "{host}" is not an address, or a name that this machine knows.') from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not has_token and not ipaddress.ip_address(address[0]).is_loopback:
        raise InputError(
            f"Other machines can reach {address[0]}, so serving there needs a token. "
            "Set VERITUNE_TOKEN, or give --token-file or --token."
        )
    try:
        return socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=address[0] == "::")
    except (OSError, ValueError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            raise InputError(f"Port {port} of {host} is in use. Choose another with --port.") from None
        cause = os.strerror(code) if code else error
        raise InputError(f"Cannot listen on port {port} of {host}: {cause}.") from None


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def run(app: ASGIApp, listener: socket.socket) -> None:
    """Serves until SIGTERM or Ctrl-C. Requests that have begun are answered first."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Uvicorn raises it again, once it has stopped.
    # While another thread exports, a lookup waits for the GIL many times, and each time for this long.
    sys.setswitchinterval(0.0005)
    # Collect garbage rarely: each collection walks the cached records, and stalls every lookup.
    gc.freeze()
    gc.set_threshold(20_000)
    server_for(app).run([listener])


def server_for(app: ASGIApp, **options: Any) -> uvicorn.Server:
    # There is no access log, because a client may put its token in a URL by mistake.
    quiet: dict[str, Any] = {"log_config": None, "access_log": False, "log_level": logging.ERROR}
    plain: dict[str, Any] = {"ws": "none", "lifespan": "off", "proxy_headers": False, "server_header": False}
    times: dict[str, Any] = {"timeout_keep_alive": _KEEP_ALIVE_S, "timeout_graceful_shutdown": 10}
    return uvicorn.Server(uvicorn.Config(app, http=_LimitedHttp, **quiet | plain | times | options))


class _LimitedHttp(HttpToolsProtocol):
    """Limits a request's head and trailers, which uvicorn would keep in memory however long they grew."""

    _head_bytes = _body_bytes = 0

    def data_received(self, data: bytes) -> None:
        """The parser gets no more at a time than a head may still take, so no longer one is completed."""
        while data and not self.transport.is_closing():
            room = _HEAD_BYTES - self._head_bytes
            self._piece, self._body_bytes, data = data[:room], 0, data[room:]
            self._head_bytes += len(self._piece)
            super().data_received(self._piece)
            if self._head_bytes >= _HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The request's head holds more than {_HEAD_BYTES >> 10} kB.")
        self._piece = b""

    def on_message_begin(self) -> None:
        if not self._head_bytes:  # It is pipelined, and begins after another's empty line and body.
            self._head_bytes = max(len(self._piece.rpartition(b"\r\n\r\n")[2]) - self._body_bytes, 0)
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = self._body_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes, self._body_bytes = 0, self._body_bytes + len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()
