"""Requests to a `veritune serve`. On http.client: other clients take longer to import than `get` may run."""

import gzip
import http.client
import json
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlencode

from veritune.storage.errors import DatabaseError, Outage
from veritune.storage.records import FORMAT, newer_format
from veritune.storage.retry import RESTART
from veritune.storage.stores.http_address import Address
from veritune.storage.stores.http_pool import Connection, Pool

# On every answer. It tells the server's own from a proxy's or a stranger's.
FORMAT_HEADER = "veritune-format"
_CONNECT_S, _ANSWER_S = 5.0, 15.0
_PACKED_FROM = 16 << 10


class Refused(DatabaseError):
    """The server understood a request, and would not do it."""

    def __init__(self, message: str, status: int = 0, cause: str = "") -> None:
        super().__init__(message)
        self.status, self.cause = status, cause


class Client:
    """Safe across threads and forks. It follows no redirect, which could lead the token elsewhere."""

    def __init__(self, url: str, *, timeout: float) -> None:
        self.address, self.timeout = Address(url), timeout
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
