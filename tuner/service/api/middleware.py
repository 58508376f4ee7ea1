"""What every request passes through before its route: the access rules, the body's limit and the metrics.

Writing needs the token. Reading needs the token or the read token, unless the request comes from this
machine to a server on loopback. The read token may also record misses.
"""

import base64
import contextlib
import gzip
import hashlib
import hmac
import io
import logging
import re
import time
import traceback
import zlib
from collections.abc import Mapping
from typing import Literal

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from veritune.storage.formats.files import GZIP
from veritune.storage.records import FORMAT
from veritune.storage.stores.http import FORMAT_HEADER
from veritune.tuner.service.api.monitoring import Metrics
from veritune.tuner.service.api.schemas import RefusedRequest, error_response
from veritune.tuner.service.page.rendering import render_refusal

log = logging.getLogger("veritune")

MAX_BYTES = 32 << 20  # of a request's body, unpacked
_COMMON_HEADERS = [(FORMAT_HEADER.encode(), b"%d" % FORMAT), (b"x-content-type-options", b"nosniff")]
_NO_STORE = (b"cache-control", b"no-store")  # A proxy's cache could go on serving a revoked entry.

Headers = Mapping[bytes, bytes]
Role = Literal["writer", "reader"]
_LOOPBACK = re.compile(rb"(?i)(([a-z0-9-]+\.)*localhost\.?|127(\.\d{1,3}){3}|\[::1\])(:\d+)?")
_PROXY_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip")
_NO_TOKEN = "Reading needs a token."
_HOW = 'Send it as "Authorization: Bearer TOKEN", or set VERITUNE_TOKEN for veritune itself.'
_READ_ONLY = (
    "This server has no token for writing, so it is read-only. "
    "Start it with VERITUNE_TOKEN, --token-file or --token."
)


class RequestGuard:
    """ASGI middleware that checks a request's access, reads its body, and counts its response."""

    def __init__(self, app: ASGIApp, access: "Access", metrics: Metrics) -> None:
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
            if scope["method"] != "GET":
                receive = _replay(await _read_body(headers, receive), receive)
                # Every body is JSON, though curl labels it a form. A browser's form lacks the token.
                scope["headers"] = [*(headers | {b"content-type": b"application/json"}).items()]
        except RefusedRequest as refused:
            await _refusal(refused, scope["method"], headers)(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def _refusal(refused: RefusedRequest, method: str, headers: Headers) -> Response:
    """A person who opens an address in a browser gets a page, and a program gets JSON."""
    if method != "GET" or not headers.get(b"accept", b"").startswith(b"text/html"):
        return error_response(refused.status_code, refused.detail, refused.headers)
    wants_token = refused.status_code == 401
    message = _NO_TOKEN if wants_token and b"authorization" not in headers else refused.detail
    return HTMLResponse(
        render_refusal(message, wants_token=wants_token), refused.status_code, refused.headers
    )


class Access:
    """A server's tokens, and the rules that a request's headers must meet before its body is read."""

    def __init__(self, token: str | None, read_token: str | None, *, is_loopback: bool) -> None:
        given: dict[Role, str | None] = {"reader": read_token, "writer": token}
        self._digests = {role: _digest(token.encode()) for role, token in given.items() if token}
        self._is_loopback = is_loopback

    def check(self, method: str, path: str, headers: Headers) -> None:
        """Raises `RefusedRequest` unless the request is allowed. The guard passes HEAD as GET."""
        if _is_from_another_site(method, headers):
            raise RefusedRequest(403, "Requests from other web sites are refused.")
        if method == "GET":
            self._check_read(path, headers)
        else:
            self._check_write(path, headers)

    def may_read(self, headers: Headers) -> bool:
        # Loopback alone proves nothing: a web site can point its own name at 127.0.0.1, and a proxy on this
        # machine forwards requests from anywhere.
        is_local = self._is_loopback and _LOOPBACK.fullmatch(headers.get(b"host", b"localhost"))
        if is_local and headers.keys().isdisjoint(_PROXY_HEADERS):
            return True
        return self._role(_credentials(headers, b"bearer") or _basic_password(headers)) is not None

    def _check_read(self, path: str, headers: Headers) -> None:
        if self.may_read(headers):
            return
        if not self._digests:
            raise RefusedRequest(
                403,
                "This server has no token, so it answers only as localhost or 127.0.0.1, and not through a "
                "proxy. Start it with VERITUNE_TOKEN, --token-file or --token.",
            )
        if path == "/health":
            return
        message = "The token is wrong." if b"authorization" in headers else f"{_NO_TOKEN} {_HOW}"
        raise RefusedRequest(401, message, {"WWW-Authenticate": 'Basic realm="veritune", charset="UTF-8"'})

    def _check_write(self, path: str, headers: Headers) -> None:
        # Basic authentication is not accepted here: a browser would add it to a form posted by another site.
        token = _credentials(headers, b"bearer")
        role, is_miss = self._role(token), path == "/v1/misses"
        if role == "writer" or (role == "reader" and is_miss):
            return
        if "writer" not in self._digests and not (is_miss and self._digests):
            raise RefusedRequest(403, _READ_ONLY)
        if role == "reader":
            raise RefusedRequest(
                403, "This is the read token. It may read, and record misses, and nothing else."
            )
        message = "The token is wrong." if token else f"Writing needs the token. {_HOW}"
        raise RefusedRequest(401, message, {"WWW-Authenticate": 'Bearer realm="veritune"'})

    def _role(self, token: bytes) -> Role | None:
        given = _digest(token)  # All digests have one length, so timing does not reveal a token's length.
        return next((role for role, each in self._digests.items() if hmac.compare_digest(given, each)), None)


def _digest(token: bytes) -> bytes:
    return hashlib.sha256(token).digest()


def _credentials(headers: Headers, scheme: bytes) -> bytes:
    given, _, credentials = headers.get(b"authorization", b"").partition(b" ")
    return credentials.strip() if given.lower() == scheme else b""


def _basic_password(headers: Headers) -> bytes:
    try:
        return base64.b64decode(_credentials(headers, b"basic")).partition(b":")[2]
    except ValueError:
        return b""


def _is_from_another_site(method: str, headers: Headers) -> bool:
    """Says whether a browser sent this for another site. Following a link from there does not count."""
    if (site := headers.get(b"sec-fetch-site")) is not None:
        is_link = method == "GET" and headers.get(b"sec-fetch-dest") == b"document"
        return site not in (b"same-origin", b"none") and not is_link
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2].lower() != headers.get(b"host", b"").lower()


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
