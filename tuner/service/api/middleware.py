"""What every request passes through before its route: the access rules, the body's limit and the metrics."""

import contextlib
import gzip
import io
import logging
import time
import traceback
import zlib

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from veritune.storage.formats.files import GZIP
from veritune.storage.records import FORMAT
from veritune.storage.stores.http import FORMAT_HEADER
from veritune.tuner.service.api.access import READ_METHODS, Access, Headers
from veritune.tuner.service.api.monitoring import Metrics
from veritune.tuner.service.api.responses import RefusedRequest, error_response

log = logging.getLogger("veritune")

MAX_BYTES = 32 << 20  # of a request's body, unpacked
_COMMON_HEADERS = [(FORMAT_HEADER.encode(), b"%d" % FORMAT), (b"x-content-type-options", b"nosniff")]
_NO_STORE = (b"cache-control", b"no-store")  # A proxy's cache could go on serving a revoked entry.


class RequestGuard:
    """ASGI middleware that checks a request's access, reads its body, and counts its response."""

    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app, self._access, self._metrics = app, access, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        status, method, start = 0, scope["method"], time.perf_counter()
        if method == "HEAD":  # Uvicorn drops the response's body, as its own copy of the scope says HEAD.
            scope = {**scope, "method": "GET"}

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, headers = message["status"], [*message["headers"], *_COMMON_HEADERS]
                message["headers"] = headers if _NO_STORE[0] in dict(headers) else [*headers, _NO_STORE]
            await send(message)

        try:
            with contextlib.suppress(ClientDisconnect):
                await self._handle(scope, receive, send_with_headers)
        except Exception:
            if status:
                raise  # The status has been sent, so only a broken connection can tell the client.
            log.error("A request failed. %s", traceback.format_exc())
            response = error_response(500, "This is a bug in veritune. The server's log has more.")
            await response(scope, receive, send_with_headers)
        finally:
            if status:
                route = getattr(scope.get("route"), "path_format", "other")
                self._metrics.count_request(method, route, status, time.perf_counter() - start)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        try:
            self._access.check(scope["method"], scope["path"], headers)
            if scope["method"] not in READ_METHODS:
                receive = _replay(await _read_body(headers, receive), receive)
                # Every body is JSON, though curl labels it a form. A browser's form lacks the token.
                scope["headers"] = [*(headers | {b"content-type": b"application/json"}).items()]
        except RefusedRequest as refused:
            await error_response(refused.status_code, refused.detail, refused.headers)(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def _replay(body: bytes, receive: Receive) -> Receive:
    """Returns a `receive` whose first message is the body that has been read already."""
    pending = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return pending.pop() if pending else await receive()

    return receive_again


async def _read_body(headers: Headers, receive: Receive) -> bytes:
    """Reads a body within MAX_BYTES. It is unpacked if a header says gzip, or if it is a .gz file."""
    encoding = headers.get(b"content-encoding", b"identity").lower()
    if encoding not in (b"identity", b"gzip"):
        raise RefusedRequest(415, "A body must be plain, or gzip.")
    _check_size(int(headers.get(b"content-length", 0)))
    received, has_more = bytearray(), True
    while has_more:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        received += message.get("body", b"")
        _check_size(len(received))  # A chunked body has no Content-Length.
        has_more = message.get("more_body", False)
    body = bytes(received)
    if encoding == b"gzip" or body.startswith(GZIP):
        body = await run_in_threadpool(_unpack, body)
    if body.startswith(GZIP):
        raise RefusedRequest(415, "The body is gzipped twice. Send it gzipped once.")
    return body


def _unpack(body: bytes) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(body)) as packed:
            body = packed.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise RefusedRequest(400, f"The body is not gzip, or is damaged or cut short: {error}.") from None
    _check_size(len(body))
    return body


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise RefusedRequest(
            413,
            f"The body holds more than {MAX_BYTES >> 20} MB, counted unpacked, which is the limit. "
            "`veritune import FILE --db URL` sends a larger file in parts.",
        )
