"""Who may do what. It is decided from a request's head, before any of its body is read."""

import base64
import hashlib
import hmac
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

Headers = Mapping[bytes, bytes]
Role = Literal["writer", "reader"]
READING = ("GET", "HEAD")

_LOOPBACK = re.compile(rb"(?i)(([a-z0-9-]+\.)*localhost\.?|127(\.\d{1,3}){3}|\[::1\])(:\d+)?")
_FORWARDING = (b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip")
_HOW = 'Send it as "Authorization: Bearer TOKEN", or set VERITUNE_TOKEN for veritune itself.'
_READ_ONLY = (
    "This server has no token for writing, so it is read-only. "
    "Start it with VERITUNE_TOKEN, --token-file or --token."
)


class Refusal(NamedTuple):
    status: int
    message: str
    headers: Mapping[str, str] | None = None


class Access:
    def __init__(self, token: str | None, read_token: str | None, *, is_loopback: bool) -> None:
        given: dict[Role, str | None] = {"reader": read_token, "writer": token}
        self._digests = {role: _digest(token.encode()) for role, token in given.items() if token}
        self._is_loopback = is_loopback

    def refusal(self, method: str, path: str, headers: Headers) -> Refusal | None:
        if _is_from_another_site(method, headers):
            return Refusal(403, "Requests from other web sites are refused.")
        if method not in READING:
            return self._refuse_write(path, headers)
        if self.may_read(headers):
            return None
        if not self._digests:
            return Refusal(
                403,
                "This server has no token, so it answers only as localhost or 127.0.0.1, and not through a "
                "proxy. Start it with VERITUNE_TOKEN, --token-file or --token.",
            )
        if path == "/health":
            return None
        message = "The token is wrong." if b"authorization" in headers else f"Reading needs a token. {_HOW}"
        return Refusal(401, message, {"WWW-Authenticate": 'Basic realm="veritune", charset="UTF-8"'})

    def may_read(self, headers: Headers) -> bool:
        # Any web site can point a name of its own at 127.0.0.1, and a proxy brings strangers to it.
        is_local = self._is_loopback and _LOOPBACK.fullmatch(headers.get(b"host", b"localhost"))
        if is_local and headers.keys().isdisjoint(_FORWARDING):
            return True
        return self._role(_bearer(headers) or _password(headers)) is not None

    def _refuse_write(self, path: str, headers: Headers) -> Refusal | None:
        # Never by Basic: a browser adds that to whatever another site's form makes it send.
        role, is_miss = self._role(token := _bearer(headers)), path == "/v1/misses"
        if role == "writer" or (role == "reader" and is_miss):
            return None
        if "writer" not in self._digests and not (is_miss and self._digests):
            return Refusal(403, _READ_ONLY)
        if role == "reader":
            return Refusal(403, "This is the read token. It may read, and record misses, and nothing else.")
        message = "The token is wrong." if token else f"Writing needs the token. {_HOW}"
        return Refusal(401, message, {"WWW-Authenticate": 'Bearer realm="veritune"'})

    def _role(self, token: bytes) -> Role | None:
        given = _digest(token)  # Digests are of one length, so the time does not give a token's away.
        matches = [role for role, digest in self._digests.items() if hmac.compare_digest(given, digest)]
        return matches[0] if matches else None


def _digest(token: bytes) -> bytes:
    return hashlib.sha256(token).digest()


def _credentials(headers: Headers, scheme: bytes) -> bytes:
    given, _, credentials = headers.get(b"authorization", b"").partition(b" ")
    return credentials.strip() if given.lower() == scheme else b""


def _bearer(headers: Headers) -> bytes:
    return _credentials(headers, b"bearer")


def _password(headers: Headers) -> bytes:
    try:
        return base64.b64decode(_credentials(headers, b"basic")).partition(b":")[2]
    except ValueError:
        return b""


def _is_from_another_site(method: str, headers: Headers) -> bool:
    """As a browser reports it. A link from elsewhere may be followed."""
    if (site := headers.get(b"sec-fetch-site")) is not None:
        is_link = method in READING and headers.get(b"sec-fetch-dest") == b"document"
        return site not in (b"same-origin", b"none") and not is_link
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2].lower() != headers.get(b"host", b"").lower()
