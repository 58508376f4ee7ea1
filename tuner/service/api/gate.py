"""What every request passes through: the access rule, the body's limit, and the metrics."""

import contextlib
import logging
import time
import traceback

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from veritune.storage.records import FORMAT
from veritune.storage.stores.http_client import FORMAT_HEADER
from veritune.tuner.service.api import bodies
from veritune.tuner.service.api.access import READING, Access
from veritune.tuner.service.api.answers import problem
from veritune.tuner.service.api.metrics import Metrics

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
            whole = [{"type": "http.request", "body": await bodies.read(headers, receive)}]
        except HTTPException as error:
            await problem(error.status_code, error.detail)(scope, receive, send)
            return

        async def replaying() -> Message:
            return whole.pop() if whole else await receive()

        # Every body is JSON, though curl calls it a form. No real form gets this far without the token.
        scope["headers"] = [*(headers | {b"content-type": b"application/json"}).items()]
        await self._app(scope, replaying, send)
