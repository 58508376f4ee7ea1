"""Who may read and write, and how much."""

import base64
import gzip
import re
import socket

import pytest
from facts import best, entry, rows
from http_servers import READ_TOKEN, TOKEN, InThread, miss_rows, wire

from veritune.storage import partitions
from veritune.tuner.service.api import middleware

NEW = wire(partitions.rows(entry(64)))


def basic(password):
    return "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()


def operations(server):
    paths = server.get("/openapi.json", token=TOKEN).json["paths"]
    return [(method.upper(), re.sub(r"\{\w+\}", "0", path)) for path in paths for method in paths[path]]


@pytest.mark.slow
def test_on_loopback_reads_are_open_and_every_write_needs_the_token(db):
    with InThread(db) as server:
        writes = [each for each in operations(server) if each[0] != "GET"]
        assert len(writes) == 6
        for method, path in writes:
            for credentials in (
                "",
                "Bearer",
                "Bearer wrong",
                f"Bearer {TOKEN}x",
                "Bearer \xe9",
                basic(TOKEN),
            ):
                assert server.request(method, path, NEW, Authorization=credentials).status == 401
        assert rows(db) == server.get("/v1/entries").json == []
        assert server.post("/v1/store/rows", NEW).json == {"added": 2}
        assert best(db) == 64


@pytest.mark.slow
def test_elsewhere_every_read_but_health_needs_a_token(db):
    with InThread(db, is_loopback=False) as server:
        paths = {path for method, path in operations(server) if method == "GET"} | {
            "/",
            "/openapi.json",
            "/x",
        }
        assert [path for path in paths if server.get(path).status != 401] == ["/health"]
        assert server.get("/").headers["WWW-Authenticate"].startswith("Basic ")
        for credentials in (basic(TOKEN), basic(READ_TOKEN), f"bearer {READ_TOKEN}"):
            assert server.get("/v1/entries", Authorization=credentials).status == 200
        for credentials in (basic(""), basic("wrong"), "Basic !", "Basic \xe9", TOKEN):
            assert server.get("/v1/entries", Authorization=credentials).status == 401


def test_a_server_with_no_token_is_read_only_and_says_how_to_change_that(db):
    with InThread(db, None) as server:
        for token in (None, "None", "any"):
            refusal = server.post("/v1/store/rows", NEW, token)
            assert refusal.status == 403 and re.search("read-only.*VERITUNE_TOKEN", refusal.json["error"])
        assert server.post("/v1/misses", wire(miss_rows()), None).status == 403
    assert rows(db) == []


@pytest.mark.slow
def test_the_read_token_records_misses_and_nothing_else(db):
    with InThread(db) as server:
        for method, path in operations(server):
            if method != "GET" and path != "/v1/misses":
                assert server.request(method, path, NEW, READ_TOKEN).status == 403
        mixed = wire([*miss_rows(), *partitions.rows(entry(64))])
        disguised = wire([next(partitions.rows(entry(64)))._replace(partition=miss_rows()[0].partition)])
        assert [server.post("/v1/misses", body, READ_TOKEN).status for body in (mixed, disguised)] == [
            400,
            400,
        ]
        assert rows(db) == []
        assert server.post("/v1/misses", wire(miss_rows()), READ_TOKEN).json == {"added": 1}
        assert [(miss["shape"], miss["count"]) for miss in server.get("/v1/misses").json] == [({"n": 300}, 3)]


@pytest.mark.parametrize("token", [None, TOKEN])
def test_other_web_sites_and_proxies_get_nothing_for_being_on_loopback(db, token):
    with InThread(db, token) as server:
        for host in ("localhost:1", "LOCALHOST", "[::1]:8470", "127.0.0.1", "tuner.localhost"):
            assert server.get("/v1/entries", Host=host).status == 200
        hosts = ("site.example", "localhost.site.example", "127.0.0.1.site.example:80", "")
        for headers in (*({"Host": host} for host in hosts), {"X-Forwarded-For": "192.0.2.1"}):
            assert server.get("/v1/entries", **headers).status == (401 if token else 403)
            assert server.get("/v1/entries", token=TOKEN, **headers).status == (200 if token else 403)
        assert server.get("/v1/export", Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="image").status == 403
        assert server.get("/health", Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="document").status == 200
        assert server.post("/v1/store/rows", NEW, Origin="http://site.example").status == 403
        preflight = server.request("OPTIONS", "/v1/import", Origin="http://site.example")
        assert preflight.status == 403 and "Access-Control-Allow-Origin" not in preflight.headers
    assert rows(db) == []


def test_the_body_limit_holds_for_chunks_and_gzip(db, monkeypatch):
    monkeypatch.setattr(middleware, "MAX_BYTES", 1 << 20)
    fits = b'{"rows": []}'.ljust(1 << 20)
    with InThread(db) as server:
        for body, status in ((fits, 200), (fits + b" ", 413)):
            assert server.post("/v1/store/rows", body).status == status
            assert server.post("/v1/store/rows", iter([body[:9], body[9:]])).status == status
            assert (
                server.post("/v1/store/rows", gzip.compress(body), Content_Encoding="gzip").status == status
            )
        assert "1 MB" in server.post("/v1/import", gzip.compress(fits * 2)).json["error"]
        assert server.post("/v1/import", gzip.compress(gzip.compress(fits * 2))).status == 415
        assert server.post("/v1/import", b"{}", Content_Encoding="br").status == 415
        assert server.post("/v1/import", gzip.compress(fits)[:-9]).status == 400


def test_a_refusal_does_not_wait_for_the_body_or_for_the_end_of_a_long_head(db):
    def status(head):
        with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
            connection.sendall(f"POST /v1/import HTTP/1.1\r\nHost: localhost\r\n{head}".encode())
            return int(connection.recv(4096).split()[1])

    with InThread(db) as server:
        assert status("Content-Length: 100\r\n\r\n") == status("Transfer-Encoding: chunked\r\n\r\n") == 401
        assert (
            status(f"Authorization: Bearer {TOKEN}\r\nContent-Length: {middleware.MAX_BYTES + 1}\r\n\r\n")
            == 413
        )
        assert status("Cookie: " + "x" * (64 << 10)) == 400


@pytest.mark.parametrize("body", [None, b"", b"x" * 70_000], ids=["alone", "pipelined", "after a body"])
def test_the_limit_on_a_head_holds_to_the_byte(db, body):
    def answers(size):
        start = b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nCookie: "
        before = (
            b"" if body is None else b"GET /x HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
            connection.sendall(before + start.ljust(size - 4, b"x") + b"\r\n\r\n")
            return b"".join(iter(lambda: connection.recv(4096), b""))

    with InThread(db) as server:
        assert b"HTTP/1.1 200" in answers(64 << 10)
        assert answers((64 << 10) + 1).endswith(b"The request's head holds more than 64 kB.")
