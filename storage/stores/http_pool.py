"""Connections to one server, kept open between requests."""

import http.client
import os
import ssl
import weakref

from veritune.storage.errors import DatabaseError
from veritune.storage.stores.http_address import Address

Connection = http.client.HTTPConnection
_MOST_IDLE = 8


class Pool:
    """It has no lock, which a fork could leave held. A list's `pop` gives a connection to one thread."""

    def __init__(self, address: Address, connect_s: float) -> None:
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
