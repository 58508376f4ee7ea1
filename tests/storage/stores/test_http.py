"""The HTTP client against a server that misbehaves. The tests of `veritune serve` have the real one."""

import socket
import socketserver
import threading
from contextlib import contextmanager

import pytest

import veritune as vt

HEAD = b"HTTP/1.1 200 OK\r\nveritune-format: 1\r\nContent-Length: 11\r\n\r\n"


@contextmanager
def store_answered_by(*answers):
    """On each connection the server gives these answers in turn, then hangs up. None is silence."""
    requests = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            for answer in answers:
                requests.append(self.request.recv(1 << 16))
                self.request.recv(1) if answer is None else self.request.sendall(answer)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield vt.Database(f"http://127.0.0.1:{server.server_address[1]}", timeout=1).store, requests
        finally:
            server.shutdown()


def test_a_kept_connection_that_the_server_drops_is_replaced():
    with store_answered_by(HEAD + b'{"rows":[]}', b"") as (store, requests):
        assert store.read(["a"]) == store.read(["b"]) == [] and len(requests) == 3


@pytest.mark.slow
def test_a_silent_server_is_waited_for_once():
    with store_answered_by(None) as (store, requests):
        with pytest.raises(vt.DatabaseError, match=r"cannot be reached: timed out\.$"):
            store.read(["a"])
        assert len(requests) == 1


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (b"", "cannot be reached: Remote end closed"),
        (b"-ERR unknown command\r\n", "is cut short, or is not HTTP"),
        (HEAD + b'{"ro', "is cut short, or is not JSON"),
    ],
)
def test_a_broken_answer_is_named(answer, cause):
    with store_answered_by(answer) as (store, _), pytest.raises(vt.DatabaseError, match=cause):
        store.read(["a"])


def test_a_closed_port_is_named_in_the_words_of_the_system():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(vt.DatabaseError, match=r"cannot be reached: \[Errno \d+\] Connection refused\.$"):
            vt.Database(f"http://127.0.0.1:{closed.getsockname()[1]}").store.read(["a"])


def test_https_to_a_plain_server_suggests_http():
    with store_answered_by(HEAD) as (store, _), pytest.raises(vt.DatabaseError, match="speaks no TLS"):
        vt.Database(store.name.replace("http:", "https:")).store.read(["a"])
