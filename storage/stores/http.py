"""The store behind a `veritune serve`, and the client that talks to it. docs/http.md has the routes."""

import gzip
import json
import os
import re
import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

import urllib3
from urllib3.exceptions import HTTPError

from veritune.storage import settings
from veritune.storage.errors import DatabaseError, InputError, Outage
from veritune.storage.partitions import are_misses
from veritune.storage.records import FORMAT, newer_format
from veritune.storage.retry import RESTART, RetryPolicy
from veritune.storage.stores.base import Key, Row, RowTally
from veritune.storage.stores.local_copy import LocalCopy
from veritune.storage.wording import listing, redact

# The server puts this header on every answer, which tells its own answers from a proxy's.
FORMAT_HEADER = "veritune-format"
_CONNECT_S, _ANSWER_S = 5.0, 15.0
_MOST_IDLE = 64  # Connections that are kept open. urllib3 logs a warning when more threads than this ask.
_GZIP_FROM = 16 << 10  # Bytes of a request's body.
_NAMES_BYTES = 6000  # Proxies refuse a URL of more than 8 kB.
_PART_BYTES = 4 << 20  # Gzipped, that is less than the 1 MB that nginx takes by default.
_ROWS_A_SECOND = 1000  # The server is silent while it writes, so it gets a second more for this many rows.
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


class HttpStore:
    """A store over HTTP. A large write is sent in parts, and is still stored whole or not at all."""

    def __init__(self, url: str, *, timeout: float) -> None:
        self.client, self._part_bytes = HttpClient(url, timeout=timeout), _PART_BYTES
        self.name, self.server = self.client.address.name, self.client.address.server

    def add(self, rows: Sequence[Row]) -> int:
        has_only_misses = are_misses(rows)
        if has_only_misses and not self.client.address.token:  # No server would accept them.
            raise self.client.failure("cannot be written. It needs a token in VERITUNE_TOKEN")
        added = self._write(rows, has_only_misses)
        if not has_only_misses:
            # Adding a row twice does no harm, so a job that has begun can wait for the server to restart.
            self.client.retry = replace(RESTART, total_s=min(self.client.timeout, RESTART.total_s))
            if (copy := LocalCopy(self.server)).is_usable():
                copy.learn(rows)
        return added

    def read(self, partitions: Sequence[str]) -> list[Row]:
        names, rows = list(dict.fromkeys(partitions)), list[Row]()
        for page in _split(names, [len(name) + len("&partition=") for name in names], _NAMES_BYTES):
            with self.client.expecting():
                answer = self.client.ask("GET", "/v1/store/rows", {"partition": page})
                found = list(map(from_wire, answer["rows"]))
                if not {row.partition for row in found} <= set(page):
                    raise ValueError
            rows += found
        return rows

    def scan(self, prefix: str = "") -> Iterator[Row]:
        with self.client.expecting():
            yield from map(from_wire, self._stream("scan", "rows", prefix))

    def first(self, start: str) -> str | None:
        with self.client.expecting():
            name = self.client.ask("GET", "/v1/store/first", {"start": start})["partition"]
            return None if name is None else str(name)

    def keys(self, prefix: str) -> Iterator[Key]:
        with self.client.expecting():
            yield from ((partition, id) for partition, id in self._stream("keys", "keys", prefix))

    def tallies(self, prefix: str, depth: int) -> dict[str, RowTally]:
        query = {"prefix": prefix, "depth": depth}
        with self.client.expecting():
            found = self.client.ask("GET", "/v1/store/tallies", query, wait=self.client.timeout)
            return {  # An earlier veritune's server sends no checksum, so its rows are compared instead.
                name: RowTally(int(each["rows"]), int(each["total"], 16), int(each.get("checksum", 0)))
                for name, each in found.items()
            }

    def _stream(self, route: str, field: str, prefix: str) -> Iterator[Any]:
        page = {}
        for page in self.client.lines("GET", f"/v1/store/{route}", {"prefix": prefix}):
            if "error" in page:
                raise DatabaseError(f"The database {self.name} cannot be read. {page['error']}")
            yield from page[field]
        if page["more"]:  # A partial answer will not do: it might lack a revocation.
            raise self.client.failure("cannot be read: its answer was cut short")

    def _write(self, rows: Sequence[Row], has_only_misses: bool) -> int:
        sizes, has_started_over = [len(row.partition) + len(row.body) for row in rows], False
        while True:
            parts = list(_split(rows, sizes, self._part_bytes))
            try:
                if has_only_misses:  # Each count is valid by itself, so they need not be written together.
                    return sum(self._post("/v1/misses", part, len(part)) for part in parts)
                return self._upload(parts, len(rows))
            except Refused as refusal:
                if refusal.status == 413 and max(map(len, parts)) > 1:  # A proxy's limit may be lower.
                    self._part_bytes = min(self._part_bytes, sum(sizes)) // 2
                elif refusal.status == 410 and not has_started_over:  # A restart has lost the parts.
                    has_started_over = True
                else:
                    raise

    def _upload(self, parts: list[Sequence[Row]], count: int) -> int:
        """The server holds all parts but the last, and writes them when the last arrives."""
        upload, client = os.urandom(16).hex(), self.client
        for number, part in enumerate(parts[:-1]):
            path = f"/v1/store/uploads/{upload}/{number}"
            with client.expecting():
                client.ask("PUT", path, body={"rows": [*map(to_wire, part)]}, wait=client.timeout)
        earlier = {"upload": upload, "parts": len(parts) - 1} if len(parts) > 1 else {}
        return self._post("/v1/store/rows", parts[-1], count, **earlier)

    def _post(self, path: str, rows: Sequence[Row], count: int, **fields: object) -> int:
        body, wait = {"rows": [*map(to_wire, rows)], **fields}, self.client.timeout + count / _ROWS_A_SECOND
        with self.client.expecting():
            return int(self.client.ask("POST", path, body=body, wait=wait)["added"])


def to_wire(row: Row) -> tuple[str, str, str]:
    """A row for JSON. Each byte is one character, so that even a damaged record arrives as it is stored."""
    return row.partition, row.id, row.body.decode("latin-1")


def from_wire(row: Sequence[str]) -> Row:
    """The inverse of `to_wire`."""
    partition, id, body = row
    return Row(str(partition), str(id), body.encode("latin-1"))


def _split(items: Sequence[Any], sizes: Sequence[int], most: int) -> Iterator[Sequence[Any]]:
    """Splits items into parts whose sizes add up to `most` or less. No items give one empty part."""
    start = total = 0
    for end, size in enumerate(sizes):
        if total + size > most and end > start:
            yield items[start:end]
            start, total = end, 0
        total += size
    yield items[start:]


class HttpAddress:
    """The parts of a server's URL. The token is in neither its `name` nor any of its errors."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            self.is_secure, self.host = parts.scheme == "https", parts.hostname or ""
            self.port = parts.port or (443 if self.is_secure else 80)
            self.ascii_host = self.host.encode("idna").decode()
            self.path = quote(parts.path.rstrip("/"), safe="/%:+,=")
            # After a "/" in a token, its start would be taken for the host, and named in errors.
            if not re.fullmatch(r"[\w.:%-]+", self.host) or parts.fragment or "@" in parts.path + parts.query:
                raise ValueError
        except ValueError:
            raise InputError(
                f"{redact(url)} is not a server's URL such as https://:token@host:8470/path. "
                "In a token, percent-encode / ? # @ [ and ]. In a path, write %40 for @."
            ) from None
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{self.path}"
        self.server = repr(["http", self.host, self.port, self.path])
        self.tls = dict(parse_qsl(parts.query.replace("+", "%2B"), keep_blank_values=True))
        given = self.tls.pop("token", None) or unquote(parts.password or parts.username or "")
        if not set(self.tls) <= set(_TLS_OPTIONS if self.is_secure else ()):
            raise InputError(
                f"{self.name} has an unknown option after its ?. "
                f"There is token, and with https {listing(_TLS_OPTIONS)}."
            )
        token = given or settings.token()
        self.token = token and checked_token(token, f"the URL {self.name}" if given else "VERITUNE_TOKEN")

    def without_token(self, text: str) -> str:
        """Hides the token in a text from the server, or from a proxy, which may quote the request."""
        return re.sub(rf"(?<!\w){re.escape(self.token)}(?!\w)", "***", text) if self.token else text


def checked_token(token: str, source: str) -> str:
    """Returns the token if it can stand in a header. `source` says where it came from."""
    if not re.fullmatch("[!-~]{1,1024}", token):
        raise InputError(f"The token in {source} must be 1 to 1,024 ASCII characters, with no spaces.")
    return token


class Refused(DatabaseError):
    """A request that the server understood and declined. `cause` is its reason, without our own words."""

    def __init__(self, message: str, status: int = 0, cause: str = "") -> None:
        super().__init__(message)
        self.status, self.cause = status, cause


class HttpClient:
    """Sends JSON requests to a `veritune serve`, for its store and for its queue.

    It is safe across threads and forks. It follows no redirect, which could lead the token elsewhere.
    """

    def __init__(self, url: str, *, timeout: float) -> None:
        self.address, self.timeout = HttpAddress(url), max(timeout, 0.001)  # urllib3 refuses 0.
        self.retry = RetryPolicy(total_s=0.0)
        # By process id, because a forked child must not use its parent's connections.
        self._pools: dict[int, urllib3.HTTPConnectionPool] = {}

    def ask(self, method: str, path: str, query: Mapping[str, Any] | None = None, **options: Any) -> Any:
        """The JSON of an answer that has one line. The options are those of `lines`."""
        [answer] = self.lines(method, path, query, **options)
        return answer

    def lines(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        *,
        body: object = None,
        wait: float | None = None,
    ) -> Iterator[Any]:
        """The JSON on each line of the answer, as it arrives. The server may be silent for `wait` seconds.

        Every request must be safe to send twice.
        """
        given = {name: value for name, value in (query or {}).items() if value is not None}
        encoded = urlencode(given, doseq=True, safe="/", errors="replace")
        target = f"{self.address.path}{path}{'?' * bool(given)}{encoded}"
        data = None if body is None else json.dumps(body, separators=(",", ":")).encode()
        wait = wait or min(self.timeout, _ANSWER_S)
        response = self.retry.call(lambda: self._send(method, target, data, wait))
        with self._errors(), closing(response):  # An answer that is read whole leaves its connection open.
            lines = iter(response)
            yield json.loads(next(lines, b""))
            yield from map(json.loads, lines)

    @contextmanager
    def expecting(self) -> Iterator[None]:
        """Wraps code that takes an answer apart, so that an answer of the wrong form is a `DatabaseError`."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError):
            raise self.failure("gave an answer that this veritune does not understand") from None

    def _send(self, method: str, target: str, data: bytes | None, wait: float) -> urllib3.BaseHTTPResponse:
        """Returns a successful answer whose body is not yet read."""
        headers = {"Authorization": f"Bearer {self.address.token}"} if self.address.token else {}
        connect_s = min(self.timeout, _CONNECT_S)
        if data is not None:
            headers["Content-Type"] = "application/json"
            if len(data) >= _GZIP_FROM:
                data, headers["Content-Encoding"] = gzip.compress(data, 1), "gzip"
                connect_s = wait  # urllib3 sends the body under this limit too.
        options: dict[str, Any] = {
            "timeout": urllib3.Timeout(connect=connect_s, read=wait),
            "redirect": False,
            "preload_content": False,
            "enforce_content_length": False,  # An answer that is cut short shows in its JSON.
        }
        with self._errors():
            try:
                response = self._pool().urlopen(method, target, data, headers, **options)
            except HTTPError as error:
                if not isinstance(_cause_of(error), ConnectionError | ssl.SSLError):
                    raise
                # The server may have closed an idle connection. The second try gets a new one.
                response = self._pool().urlopen(method, target, data, headers, **options)
            if (response.status, response.headers.get(FORMAT_HEADER)) != (200, str(FORMAT)):
                with closing(response):
                    raise self._error_for(response, method)
        return response

    def _pool(self) -> urllib3.HTTPConnectionPool:
        if (pid := os.getpid()) not in self._pools:
            host, port, is_secure = self.address.ascii_host, self.address.port, self.address.is_secure
            kind = urllib3.HTTPSConnectionPool if is_secure else urllib3.HTTPConnectionPool
            tls: dict[str, Any] = {"ssl_context": self._tls_context()} if is_secure else {}
            self._pools[pid] = kind(host, port, maxsize=_MOST_IDLE, retries=False, **tls)
        return self._pools[pid]

    def _tls_context(self) -> ssl.SSLContext:
        files = self.address.tls
        try:
            context = ssl.create_default_context(cafile=files.get("ssl_ca_certs"))
            if "ssl_certfile" in files:  # With a password, so that OpenSSL never prompts for one.
                context.load_cert_chain(files["ssl_certfile"], files.get("ssl_keyfile"), password="")
        except (OSError, ValueError) as error:
            raise self.failure(f"names a certificate or a key that cannot be read: {error}") from None
        return context

    def _error_for(self, response: urllib3.BaseHTTPResponse, method: str) -> DatabaseError:
        """Explains an answer that is no success, from the server itself, a proxy or some other program."""
        address, status, version = self.address, response.status, response.headers.get(FORMAT_HEADER)
        if version not in (None, str(FORMAT)):
            return newer_format(f"The database {address.name}", address.without_token(version)[:20])
        if 300 <= status < 400:
            return self.failure(f"redirects (HTTP {status}), which is never followed. Give the final URL")
        if version:
            cause = address.without_token(str(_error_in(response.read(1 << 16)) or f"HTTP {status}."))
        elif status in (401, 403, 413, 429) or status >= 500:
            cause = f"A proxy answered with HTTP {status}."
        else:
            return self.failure(f"is not a `veritune serve` (HTTP {status}). Check its port and its path")
        if status == 401 and not address.token:
            cause = "It needs a token. Set VERITUNE_TOKEN."
        message = f"The database {address.name} cannot be {'read' if method == 'GET' else 'written'}. {cause}"
        may_pass = response.headers.get("Retry-After") if version else status in (429, 502, 503, 504)
        return Outage(message) if may_pass else Refused(message, status, cause)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (HTTPError, OSError) as error:
            cause = _cause_of(error)
            if isinstance(cause, ssl.SSLCertVerificationError):
                why = cause.verify_message.rstrip(".")
                hint = "Name its authority's certificate, as in https://host?ssl_ca_certs=ca.pem"
                raise self.failure(f"cannot be trusted: {why}. {hint}") from None
            why = str(cause) if isinstance(cause, OSError) else "its answer is cut short, or is not HTTP"
            is_plain = getattr(cause, "reason", None) == "WRONG_VERSION_NUMBER"  # OpenSSL's code.
            hint = ". If the server speaks no TLS, write http://" if is_plain else ""
            raise Outage(f"The database {self.address.name} cannot be reached: {why}{hint}.") from None
        except (ValueError, RecursionError):
            raise self.failure("gave an answer that is cut short, or is not JSON", Outage) from None

    def failure(self, what: str, kind: type[DatabaseError] = DatabaseError) -> DatabaseError:
        return kind(f"The database {self.address.name} {what}.")


def _cause_of(error: BaseException) -> BaseException:
    """The socket's or OpenSSL's own error, inside urllib3's."""
    inner = [each for each in (*error.args, error.__cause__) if isinstance(each, BaseException)]
    return _cause_of(inner[0]) if inner and isinstance(error, HTTPError) else error


def _error_in(body: bytes) -> object:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return json.loads(body)["error"]
    return None
