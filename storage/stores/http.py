"""A store behind `veritune serve`. docs/http.md describes the routes."""

import gzip
import http.client
import json
import os
import re
import ssl
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from veritune.storage import settings
from veritune.storage.errors import DatabaseError, InputError, Outage
from veritune.storage.records import FORMAT, newer_format
from veritune.storage.retry import RESTART
from veritune.storage.stores.base import Key, Row, Tally
from veritune.storage.stores.local_copy import LocalCopy
from veritune.storage.wording import listing, redact

_NAMES_BYTES = 6000  # Proxies refuse a URL of more than 8 kB.
_PART_BYTES = 4 << 20  # It packs to less than the 1 MB that nginx takes by default.
_ROWS_A_SECOND = 1000  # The server is silent while it writes. This many rows earn it another second.


def to_wire(row: Row) -> tuple[str, str, str]:
    """One character for each byte, so that even a damaged record arrives as it is stored."""
    return row.partition, row.id, row.body.decode("latin-1")


def from_wire(row: Sequence[str]) -> Row:
    partition, id, body = row
    return Row(str(partition), str(id), body.encode("latin-1"))


# MERGED The URL of a `veritune serve`: its server, path and token. Nothing that this says holds the token.

TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


def checked_token(token: str, source: str) -> str:
    if not re.fullmatch("[!-~]{1,1024}", token):
        raise InputError(f"The token in {source} must be 1 to 1,024 ASCII characters, with no spaces.")
    return token


class HttpAddress:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            self.is_secure, self.host = parts.scheme == "https", parts.hostname or ""
            self.port = parts.port or (443 if self.is_secure else 80)
            self.host.encode("idna")
            self.path = quote(parts.path.rstrip("/"), safe="/%:+,=")
            # After a "/" in a token, its start would be taken for the host, and named in errors.
            if not re.fullmatch(r"[\w.:%-]+", self.host) or parts.fragment or "@" in parts.path + parts.query:
                raise ValueError
        except ValueError:
            raise InputError(
                f"{redact(url)} is not a server's URL such as https://:token@host:8470/path. "
                "In a token, percent-encode / ? # @ [ and ]."
            ) from None
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{self.path}"
        self.server = repr(["http", self.host, self.port, self.path])
        self.tls = dict(parse_qsl(parts.query.replace("+", "%2B"), keep_blank_values=True))
        given = self.tls.pop("token", None) or unquote(parts.password or parts.username or "")
        if not set(self.tls) <= set(TLS_OPTIONS if self.is_secure else ()):
            raise InputError(
                f"{self.name} has an unknown option after its ?. "
                f"There is token, and with https {listing(TLS_OPTIONS)}."
            )
        token = given or settings.token()
        self.token = token and checked_token(token, f"the URL {self.name}" if given else "VERITUNE_TOKEN")

    def without_token(self, text: str) -> str:
        """Whatever answers there may quote the request."""
        return re.sub(rf"(?<!\w){re.escape(self.token)}(?!\w)", "***", text) if self.token else text


# MERGED Connections to one server, kept open between requests.

Connection = http.client.HTTPConnection
_MOST_IDLE = 8


class Pool:
    """It has no lock, which a fork could leave held. A list's `pop` gives a connection to one thread."""

    def __init__(self, address: HttpAddress, connect_s: float) -> None:
        self._address, self._connect_s = address, connect_s
        self._tls: ssl.SSLContext | None = None
        self._idle: dict[int, list[Connection]] = {}  # By process: a child must not speak on its parent's.
        weakref.finalize(self, _close_all, self._idle).atexit = False

    def take(self) -> tuple[Connection, bool]:
        """An open connection, and whether it is new."""
        try:
            return self._idle[os.getpid()].pop(), False
        except LookupError:
            where = self._address.host, self._address.port
        connection = (
            http.client.HTTPSConnection(*where, timeout=self._connect_s, context=self._context())
            if self._address.is_secure
            else Connection(*where, timeout=self._connect_s)
        )
        connection.connect()
        return connection, True

    def give_back(self, connection: Connection) -> None:
        """Once its answer is read to the end."""
        idle = self._idle.setdefault(os.getpid(), [])
        if connection.sock is not None and len(idle) < _MOST_IDLE:
            idle.append(connection)
        else:
            connection.close()

    def _context(self) -> ssl.SSLContext:
        if self._tls is None:
            files = self._address.tls
            try:
                context = ssl.create_default_context(cafile=files.get("ssl_ca_certs"))
                if "ssl_certfile" in files:  # With a password, so that OpenSSL never prompts for one.
                    context.load_cert_chain(files["ssl_certfile"], files.get("ssl_keyfile"), password="")
            except (OSError, ValueError) as error:
                cause = f"names a certificate or a key that cannot be read: {error}"
                raise DatabaseError(f"The database {self._address.name} {cause}.") from None
            self._tls = context
        return self._tls


def _close_all(idle: dict[int, list[Connection]]) -> None:
    for connections in idle.values():
        for connection in connections:
            connection.close()


class HttpStore:
    def __init__(self, url: str, *, timeout: float) -> None:
        self.client, self._part_bytes = HttpClient(url, timeout=timeout), _PART_BYTES

    @property
    def name(self) -> str:
        return self.client.address.name

    @property
    def server(self) -> str:
        """The same for every user of this database. A store that has one gets a local copy."""
        return self.client.address.server

    def add(self, rows: Sequence[Row]) -> int:
        are_misses = bool(rows) and all(row.partition.startswith("miss/") for row in rows)
        if are_misses and not self.client.address.token:  # No server would take them.
            raise DatabaseError(
                f"The database {self.name} cannot be written. It needs a token in VERITUNE_TOKEN."
            )
        added = self._write(rows, are_misses)
        if not are_misses:
            # Adding is idempotent, so a job that has begun can ride out a restart of the server.
            self.client.rides_out_restarts = True
            if (copy := LocalCopy(self.server)).is_usable():
                copy.learn(rows)
        return added

    def read(self, partitions: Sequence[str]) -> list[Row]:
        names, rows = list(dict.fromkeys(partitions)), list[Row]()
        for page in _cut(names, [len(name) + len("&partition=") for name in names], _NAMES_BYTES):
            with self.client.expecting():
                found = [
                    *map(from_wire, self.client.ask("GET", "/v1/store/rows", {"partition": page})["rows"])
                ]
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

    def tallies(self, prefix: str, depth: int) -> dict[str, Tally]:
        query = {"prefix": prefix, "depth": depth}
        with self.client.expecting():
            found = self.client.ask("GET", "/v1/store/tallies", query, wait=self.client.timeout)
            return {group: Tally(int(each["rows"]), int(each["total"], 16)) for group, each in found.items()}

    def _stream(self, route: str, field: str, prefix: str) -> Iterator[Any]:
        page = {}
        for page in self.client.lines("GET", f"/v1/store/{route}", {"prefix": prefix}):
            if "error" in page:
                raise DatabaseError(f"The database {self.name} cannot be read. {page['error']}")
            yield from page[field]
        if page["more"]:  # What is missing might be a revocation.
            raise DatabaseError(f"The database {self.name} cannot be read: its answer was cut short.")

    def _write(self, rows: Sequence[Row], are_misses: bool) -> int:
        sizes, has_started_over = [len(row.partition) + len(row.body) for row in rows], False
        while True:
            parts = list(_cut(rows, sizes, self._part_bytes))
            try:
                if are_misses:  # Each is a count that holds by itself, so they need not land together.
                    return sum(self._post("/v1/misses", part, len(part)) for part in parts)
                return self._send(parts, len(rows))
            except Refused as refusal:
                if refusal.status == 413 and max(map(len, parts)) > 1:  # A proxy's limit may be lower.
                    self._part_bytes = min(self._part_bytes, sum(sizes)) // 2
                elif refusal.status == 410 and not has_started_over:  # A restart has lost the parts.
                    has_started_over = True
                else:
                    raise

    def _send(self, parts: list[Sequence[Row]], count: int) -> int:
        """The server keeps all parts but the last aside, and writes them with that one."""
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


def _cut(items: Sequence[Any], sizes: Sequence[int], most: int) -> Iterator[Sequence[Any]]:
    """At least one part, also of nothing."""
    start = total = 0
    for end, size in enumerate(sizes):
        if total + size > most and end > start:
            yield items[start:end]
            start, total = end, 0
        total += size
    yield items[start:]


# On every answer. It tells the server's own from a proxy's or a stranger's.
FORMAT_HEADER = "veritune-format"
_CONNECT_S, _ANSWER_S = 5.0, 15.0
_PACKED_FROM = 16 << 10


class Refused(DatabaseError):
    """The server understood a request, and would not do it."""

    def __init__(self, message: str, status: int = 0, cause: str = "") -> None:
        super().__init__(message)
        self.status, self.cause = status, cause


class HttpClient:
    """Safe across threads and forks. It follows no redirect, which could lead the token elsewhere."""

    def __init__(self, url: str, *, timeout: float) -> None:
        self.address, self.timeout = HttpAddress(url), timeout
        self.rides_out_restarts, self._pool = False, Pool(self.address, min(timeout, _CONNECT_S))

    def ask(self, method: str, path: str, query: Mapping[str, Any] | None = None, **options: Any) -> Any:
        """The answer's JSON."""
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
        """The JSON on each line of the answer, as it comes. Every request must be safe to send twice."""
        given = {name: value for name, value in (query or {}).items() if value is not None}
        encoded = urlencode(given, doseq=True, safe="/", errors="replace")
        target = f"{self.address.path}{path}{'?' * bool(given)}{encoded}"
        data = None if body is None else json.dumps(body, separators=(",", ":")).encode()
        connection, response = self._patiently(method, target, data, wait or min(self.timeout, _ANSWER_S))
        try:
            with self._errors():
                first = response.readline()
                yield json.loads(first)
                yield from map(json.loads, response)
                response.read()
        except BaseException:
            connection.close()
            raise
        self._pool.give_back(connection)

    @contextmanager
    def expecting(self) -> Iterator[None]:
        """Around code that takes an answer apart."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError):
            raise self._failure("gave an answer that this veritune does not understand") from None

    def _patiently(self, *request: Any) -> tuple[Connection, http.client.HTTPResponse]:
        total_s = min(self.timeout, RESTART.total_s) if self.rides_out_restarts else 0.0
        return replace(RESTART, total_s=total_s).call(self._errors()(lambda: self._start(*request)))

    def _start(
        self, method: str, target: str, data: bytes | None, wait: float
    ) -> tuple[Connection, http.client.HTTPResponse]:
        headers = {"Authorization": f"Bearer {self.address.token}"} if self.address.token else {}
        if data is not None:
            headers["Content-Type"] = "application/json"
            if len(data) >= _PACKED_FROM:
                data, headers["Content-Encoding"] = gzip.compress(data, 1), "gzip"
        while True:
            connection, is_new = self._pool.take()
            try:
                connection.sock.settimeout(wait)
                with suppress(BrokenPipeError, ConnectionResetError):  # A proxy may have said why it hung up.
                    connection.request(method, target, data, headers)
                self._check(response := connection.getresponse(), method)
                return connection, response
            except BaseException as error:
                connection.close()
                if is_new or not isinstance(error, ConnectionError | ssl.SSLError):
                    raise  # Else the server had closed it while it was idle.

    def _check(self, response: http.client.HTTPResponse, method: str) -> None:
        status, version = response.status, response.getheader(FORMAT_HEADER)
        if version not in (None, str(FORMAT)):
            raise newer_format(f"The database {self.address.name}", self.address.without_token(version)[:20])
        if version and status == 200:
            return
        if 300 <= status < 400:
            raise self._failure(f"redirects (HTTP {status}), which is never followed. Give the final URL")
        if version:
            cause = self.address.without_token(str(_error_in(response.read(1 << 16)) or f"HTTP {status}."))
        elif status in (401, 403, 413, 429) or status >= 500:
            cause = f"A proxy answered with HTTP {status}."
        else:
            raise self._failure(f"is not a `veritune serve` (HTTP {status}). Check its port and its path")
        if status == 401 and not self.address.token:
            cause = "It needs a token. Set VERITUNE_TOKEN."
        message = (
            f"The database {self.address.name} cannot be {'read' if method == 'GET' else 'written'}. {cause}"
        )
        may_pass = response.getheader("Retry-After") if version else status in (429, 502, 503, 504)
        raise Outage(message) if may_pass else Refused(message, status, cause)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            hint = "Name its authority's certificate, as in https://host?ssl_ca_certs=ca.pem"
            raise self._failure(f"cannot be trusted: {error.verify_message.rstrip('.')}. {hint}") from None
        except (OSError, http.client.HTTPException) as error:
            cause = str(error) if isinstance(error, OSError) else "its answer is cut short, or is not HTTP"
            hint = ". If the server speaks no TLS, write http://" if "WRONG_VERSION" in cause else ""
            raise Outage(f"The database {self.address.name} cannot be reached: {cause}{hint}.") from None
        except (ValueError, RecursionError):
            raise self._failure("gave an answer that is cut short, or is not JSON") from None

    def _failure(self, what: str) -> DatabaseError:
        return DatabaseError(f"The database {self.address.name} {what}.")


def _error_in(body: bytes) -> object:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return json.loads(body)["error"]
    return None
