"""Opens the server's socket, and runs uvicorn on it."""

import errno
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from veritune.storage.errors import InputError

_HEAD_BYTES = 64 << 10
_KEEP_ALIVE_S = 75  # Longer than nginx keeps an idle connection, so nginx never writes to a closed one.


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


class _LimitedHttp(HttpToolsProtocol):
    """Limits a request's head and trailers, which uvicorn would keep in memory however long they grew."""

    _head_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's head holds more than {_HEAD_BYTES >> 10} kB.")

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)


def server_for(app: ASGIApp, **options: Any) -> uvicorn.Server:
    # There is no access log, because a client may put its token in a URL by mistake.
    quiet: dict[str, Any] = {"log_config": None, "access_log": False, "log_level": logging.ERROR}
    plain: dict[str, Any] = {"ws": "none", "lifespan": "off", "proxy_headers": False, "server_header": False}
    times: dict[str, Any] = {"timeout_keep_alive": _KEEP_ALIVE_S, "timeout_graceful_shutdown": 10}
    return uvicorn.Server(uvicorn.Config(app, http=_LimitedHttp, **quiet | plain | times | options))


def run(app: ASGIApp, listener: socket.socket) -> None:
    """Serves until SIGTERM or Ctrl-C. Requests that have begun are answered first."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Uvicorn raises it again, once it has stopped.
    # While another thread exports, a lookup waits for the GIL many times, and each time for this long.
    sys.setswitchinterval(0.0005)
    # Collect garbage rarely: each collection walks the cached records, and stalls every lookup.
    gc.freeze()
    gc.set_threshold(20_000)
    server_for(app).run([listener])
