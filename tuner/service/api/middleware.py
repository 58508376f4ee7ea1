"""What every request passes through: the access rule, the body's limit, and the metrics."""

import contextlib
import gzip
import io
import logging
import time
import traceback
import zlib

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from veritune.storage.formats.files import GZIP
from veritune.storage.records import FORMAT
from veritune.storage.stores.http import FORMAT_HEADER
from veritune.tuner.service.api.access import READING, Access, Headers
from veritune.tuner.service.api.metrics import Metrics
from veritune.tuner.service.api.responses import problem

log = logging.getLogger("veritune")

_MARKS = [(FORMAT_HEADER.encode(), b"%d" % FORMAT), (b"x-content-type-options", b"nosniff")]
_NO_STORE = (b"cache-control", b"no-store")  # A proxy's cache could keep a revoked entry alive.


class Gate:
    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app, self._access, self._metrics = app, access, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        status, method, start = 0, scope["method"], time.perf_counter()
        if method == "HEAD":  # Uvicorn leaves the body out, going by its own copy.
            scope = {**scope, "method": "GET"}

        async def marking(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, headers = message["status"], [*message["headers"], *_MARKS]
                message["headers"] = headers if _NO_STORE[0] in dict(headers) else [*headers, _NO_STORE]
            await send(message)

        try:
            with contextlib.suppress(ClientDisconnect):
                await self._admit(scope, receive, marking)
        except Exception:
            if status:
                raise  # Only breaking the connection can say so now.
            log.error("A request failed. %s", traceback.format_exc())
            await problem(500, "This is a bug in veritune. The server's log has more.")(
                scope, receive, marking
            )
        finally:
            if status:
                route = getattr(scope.get("route"), "path_format", "other")
                self._metrics.count_request(method, route, status, time.perf_counter() - start)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        if refusal := self._access.refusal(scope["method"], scope["path"], headers):
            await problem(*refusal)(scope, receive, send)
            return
        if scope["method"] in READING:
            await self._app(scope, receive, send)
            return
        try:
            whole = [{"type": "http.request", "body": await _read_body(headers, receive)}]
        except HTTPException as error:
            await problem(error.status_code, error.detail)(scope, receive, send)
            return

        async def replaying() -> Message:
            return whole.pop() if whole else await receive()

        # Every body is JSON, though curl calls it a form. No real form gets this far without the token.
        scope["headers"] = [*(headers | {b"content-type": b"application/json"}).items()]
        await self._app(scope, replaying, send)


MAX_BYTES = 32 << 20


async def _read_body(headers: Headers, receive: Receive) -> bytes:
    """Unpacked, whether a header says that it is gzip or it is plainly a .gz file."""
    encoding = headers.get(b"content-encoding", b"identity").lower()
    if encoding not in (b"identity", b"gzip"):
        raise HTTPException(415, "A body must be plain, or gzip.")
    _limit(int(headers.get(b"content-length", 0)))
    received, is_more = bytearray(), True
    while is_more:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        received += message.get("body", b"")
        _limit(len(received))
        is_more = message.get("more_body", False)
    body = bytes(received)
    if encoding == b"gzip" or body.startswith(GZIP):
        body = await run_in_threadpool(_unpacked, body)
    if body.startswith(GZIP):
        raise HTTPException(415, "The body is gzipped twice. Send it gzipped once.")
    return body


def _unpacked(body: bytes) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(body)) as packed:
            body = packed.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise HTTPException(400, f"The body is not gzip, or is damaged or cut short: {error}.") from None
    _limit(len(body))
    return body


def _limit(size: int) -> None:
    if size > MAX_BYTES:
        raise HTTPException(
            413,
            f"The body holds more than {MAX_BYTES >> 20} MB, counted unpacked, which is the limit. "
            "`veritune import FILE --db URL` sends a larger file in parts.",
        )
