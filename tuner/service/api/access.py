"""Decides who may read and who may write, from a request's headers and before any of its body is read.

Writing needs the token. Reading needs the token or the read token, unless the request comes from this
machine to a server on loopback. The read token may also record misses.
"""

import base64
import hashlib
import hmac
import re
from collections.abc import Mapping
from typing import Literal

from veritune.tuner.service.api.responses import RefusedRequest

Headers = Mapping[bytes, bytes]
Role = Literal["writer", "reader"]
READ_METHODS = ("GET", "HEAD")

_LOOPBACK = re.compile(rb"(?i)(([a-z0-9-]+\.)*localhost\.?|127(\.\d{1,3}){3}|\[::1\])(:\d+)?")
_PROXY_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip")
_HOW = 'Send it as "Authorization: Bearer TOKEN", or set VERITUNE_TOKEN for veritune itself.'
_READ_ONLY = (
    "This server has no token for writing, so it is read-only. "
    "Start it with VERITUNE_TOKEN, --token-file or --token."
)


class Access:
    """A server's tokens, and the rules that requests must meet."""

    def __init__(self, token: str | None, read_token: str | None, *, is_loopback: bool) -> None:
        given: dict[Role, str | None] = {"reader": read_token, "writer": token}
        self._digests = {role: _digest(token.encode()) for role, token in given.items() if token}
        self._is_loopback = is_loopback

    def check(self, method: str, path: str, headers: Headers) -> None:
        """Raises `RefusedRequest` unless the request is allowed."""
        if _is_from_another_site(method, headers):
            raise RefusedRequest(403, "Requests from other web sites are refused.")
        if method in READ_METHODS:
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
        message = "The token is wrong." if b"authorization" in headers else f"Reading needs a token. {_HOW}"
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
        matches = [role for role, digest in self._digests.items() if hmac.compare_digest(given, digest)]
        return matches[0] if matches else None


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
        is_link = method in READ_METHODS and headers.get(b"sec-fetch-dest") == b"document"
        return site not in (b"same-origin", b"none") and not is_link
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2].lower() != headers.get(b"host", b"").lower()
