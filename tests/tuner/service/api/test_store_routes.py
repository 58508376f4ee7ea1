"""The server's URL as a database."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from facts import best, entry, revocation, rows, trial
from http_servers import READ_TOKEN, TOKEN, InThread, wire
from servers import RedisServer, tls_server
from serving import ran, scaling, winner
from starlette.responses import Response

import veritune as vt
from veritune.storage import partitions
from veritune.storage.stores import http
from veritune.tuner.lookup.serving import flush_misses
from veritune.tuner.service.api import middleware, store_routes
from veritune.tuner.service.queue.client import queue_of
from veritune.tuner.service.queue.models import Order

X = torch.ones(16, 64)
MANY = [entry(64, n, n) for n in range(1, 121)]


class Proxy:
    """Stands before the app, and notes what passes. `reply(scope)` may give a Response of its own."""

    def __init__(self, prefix="", reply=lambda scope: None):
        self.prefix, self.reply, self.requests, self.bytes_sent = prefix, reply, [], 0

    def __call__(self, app):
        async def proxy(scope, receive, send):
            async def counting(message):
                self.bytes_sent += len(message.get("body", b""))
                await send(message)

            self.requests.append(scope)
            own = self.reply(scope) if scope["path"].startswith(self.prefix) else Response(status_code=404)
            await (own or app)(scope | {"path": scope["path"].removeprefix(self.prefix)}, receive, counting)

        return proxy


def test_launches_get_winners_record_misses_and_outlive_the_server(db, monkeypatch, caplog):
    db.add([winner(scaling(), 3, X)])
    monkeypatch.setenv("VERITUNE_ON_MISS", "default")
    monkeypatch.setenv("VERITUNE_TOKEN", READ_TOKEN)
    with InThread(db, is_loopback=False) as server:
        vt.Database(server.url).entries()  # A route's first request is slow, and a launch is not patient.
        vt.Database(server.url).store.read([])
        monkeypatch.setenv("VERITUNE_DB", server.url)
        assert [ran(scaling(), x) for x in (X, torch.ones(2, 64))] == [3, 1]
        flush_misses()
    assert [miss.shape["rows"] for miss in db.miss_records()] == [2] and not caplog.messages
    vt.refresh()
    assert ran(scaling(), X) == 3
    [warning] = caplog.messages
    assert "this machine's copy" in warning and READ_TOKEN not in warning


def test_a_machine_with_no_token_neither_sends_nor_mentions_its_misses(db, monkeypatch, caplog):
    monkeypatch.setenv("VERITUNE_ON_MISS", "default")
    with InThread(db, around=(proxy := Proxy())) as server:
        monkeypatch.setenv("VERITUNE_DB", server.url)
        assert ran(scaling(), X) == 1
        flush_misses()
    assert {request["method"] for request in proxy.requests} == {"GET"} and not caplog.messages


@pytest.mark.slow
def test_a_silent_server_costs_one_warning(monkeypatch, caplog):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("VERITUNE_DB", f"http://127.0.0.1:{listener.getsockname()[1]}")
        assert [ran(scaling(), torch.ones(n, 64)) for n in (2, 16)] == [1, 1]
    assert len(caplog.messages) == 1


def test_sync_moves_everything_once_and_then_almost_nothing(db, tmp_path, monkeypatch):
    monkeypatch.setattr(store_routes, "_PAGE", 40)
    db.add([*MANY, trial(1)])
    (local := vt.Database(tmp_path / "local.db")).add([MANY[0], revocation(64, 7), entry(8)])
    with InThread(db, around=(proxy := Proxy())) as server:
        received, sent = local.sync(server.url_with())
        assert (received.added, sent.added, sent.revoked) == (119, 1, 1) and rows(local) == rows(db)
        proxy.bytes_sent = 0
        assert local.sync(server.url)[0].added == 0 and proxy.bytes_sent < 2000
        assert vt.Database(server.url).store.read([row.partition for row in rows(db)]) == rows(db)


def test_a_write_over_the_body_limit_goes_in_parts_and_lands_whole_or_not_at_all(db, monkeypatch):
    monkeypatch.setattr(middleware, "MAX_BYTES", 20_000)
    good = list(partitions.rows(*MANY))
    with InThread(db) as server:
        remote = vt.Database(server.url_with())
        with pytest.raises(vt.DatabaseError, match="do not match its id"):
            remote.store.add([*good, good[0]._replace(body=b"{}")])
        assert server.request("PUT", f"/v1/store/uploads/{'a' * 32}/1", wire(good[:1]), TOKEN).status == 200
        assert server.post("/v1/store/rows", wire(good[1:2]) | {"upload": "a" * 32, "parts": 2}).status == 410
        assert rows(db) == []
        assert remote.store.add(good) == len(good) and rows(db) == sorted(good)


@pytest.mark.slow
def test_a_job_that_has_written_rides_out_a_restart_in_the_middle_of_an_upload(db, monkeypatch):
    monkeypatch.setattr(http, "_PART_BYTES", 20_000)
    with InThread(db) as server:
        remote = vt.Database(server.url_with())
        remote.add([])
        post, restarts = remote.store._post, []

        def post_after_a_restart(*args, **fields):
            if not restarts:
                server.stop()
                restarts.append(threads.submit(server.start))
            return post(*args, **fields)

        with ThreadPoolExecutor(1) as threads:
            monkeypatch.setattr(remote.store, "_post", post_after_a_restart)
            remote.add(MANY)
    assert len(db.entries()) == len(MANY)


def test_a_scan_that_fails_midway_is_an_error_and_not_a_shorter_answer(db, monkeypatch):
    def scan(prefix):
        yield from partitions.rows(*MANY[:5])
        raise vt.DatabaseError("The disk is gone.")

    monkeypatch.setattr(store_routes, "_PAGE", 2)
    monkeypatch.setattr(db.store, "scan", scan)
    with InThread(db) as server, pytest.raises(vt.DatabaseError, match="disk is gone"):
        list(vt.Database(server.url).store.scan())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_connection_is_kept_and_shared_by_neither_threads_nor_a_child(db):
    db.add([entry(n, n, n) for n in range(1, 9)])
    with InThread(db, around=(proxy := Proxy())) as server:
        remote = vt.Database(server.url)
        assert best(remote, 1) == 1
        if (child := os.fork()) == 0:
            try:
                os._exit(best(remote, 2))
            finally:
                os._exit(99)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2 and best(remote, 3) == 3
        ports = [request["client"][1] for request in proxy.requests]
        assert len(set(ports)) == 2 and ports[0] == ports[-1]
        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(lambda n: best(remote, n), range(1, 9))) == list(range(1, 9))


@pytest.mark.slow
def test_https_behind_a_prefix(db, tmp_path):
    files = tls_server(tmp_path)
    tls = {"ssl_certfile": files.certificate, "ssl_keyfile": files.key}
    with InThread(db, around=Proxy("/gpu/tuner"), tls=tls, is_loopback=False) as server:
        base, trust = f"https://127.0.0.1:{server.port}", f"?ssl_ca_certs={files.certificate}&token={TOKEN}"
        (remote := vt.Database(f"{base}/gpu/tuner/{trust}")).add([entry(64)])
        assert best(remote) == 64 and remote.store.name == f"{base}/gpu/tuner"
        for url, cause in [
            (f"{base}/gpu/tuner", "cannot be trusted.*ssl_ca_certs"),
            (base + trust, "not a `veritune serve`"),
            (f"{base}/gpu/tuner{trust}x", "token is wrong"),
            (f"{base}/gpu/tuner{trust.partition('&')[0]}", "Set VERITUNE_TOKEN"),
            (f"{base}?ssl_ca_certs={tmp_path}/absent.pem", "certificate or a key that cannot be read"),
        ]:
            with pytest.raises(vt.DatabaseError, match=cause):
                best(vt.Database(url))


def test_strange_answers_are_clear_errors_and_a_redirect_is_not_followed(db):
    ours = {"veritune-format": "1"}
    with InThread(db, around=(proxy := Proxy())) as server:
        for reply, cause in [
            (Response(status_code=307, headers={"Location": f"/elsewhere?{TOKEN}"}), "redirects"),
            (Response(f"<html>{TOKEN}"), "not a `veritune serve`"),
            (Response(status_code=502), "proxy answered with HTTP 502"),
            (Response(f'{{"error": "I got {TOKEN}."}}', 400, ours), r"I got \*\*\*"),
            (Response('{"rows": [', headers=ours), "cut short"),
            (Response('{"rows": [], "more": true}', headers=ours), "cut short"),
            (Response('{"rows": [1]}', headers=ours), "does not understand"),
            (Response(headers={"veritune-format": "2"}), "format version 2"),
        ]:
            proxy.reply, proxy.requests = lambda scope, reply=reply: reply, []
            with pytest.raises(vt.DatabaseError, match=cause) as raised:
                best(vt.Database(server.url_with()))
            assert TOKEN not in str(raised.value) and len(proxy.requests) == 1


def test_errors_hold_no_token():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        here = f"127.0.0.1:{closed.getsockname()[1]}"
        for url in [
            *(
                f"http://{secret}@{here}"
                for secret in ("s3cret", ":s3cret", "me:s3cret", "a@s3cret", "s3cret%0A")
            ),
            *(f"http://{secret}@{here}" for secret in ("s3cret/x", ":s3cret#x", "s3cret?x", "[s3cret")),
            *(f"http://{here}{rest}" for rest in ("?token=s3cret", "x?token=s3cret", "?key=s3cret")),
            *(f"{start}s3cret@{here}" for start in ("http:/", "htp://", "HTTPS://")),
        ]:
            with pytest.raises(vt.VerituneError) as raised:
                vt.Database(url).add([])
            assert "s3cret" not in str(raised.value) and "127.0.0.1" in str(raised.value)


def test_the_queue_works_through_the_server(tmp_path):
    orders = [Order(kernel="/not/imported.py:k", shape={"n": n}, device="H200", seconds=5.0) for n in (1, 2)]
    with RedisServer(tmp_path) as redis, InThread(vt.Database(redis.url)) as server:
        queue, direct = queue_of(vt.Database(server.url_with())), queue_of(vt.Database(redis.url))
        first, second = queue.submit(orders)
        assert queue.jobs() == direct.jobs() == queue.submit(orders) == [first, second] and first.note
        assert queue.job(first.id[:12]) == first and queue.job("0" * 16) is queue.job("../x") is None
        assert queue.cancel(first.id).status == "cancelled" and queue.workers() == queue.jobs([]) == []
        assert queue.jobs(["queued", "running"]) == queue.jobs(limit=1) == [second]
        assert b'veritune_jobs{status="queued"} 1.0' in server.get("/metrics").body
        with pytest.raises(vt.InputError, match="no job"):
            queue.cancel("0" * 16)
        with pytest.raises(vt.DatabaseError, match="read token"):
            queue_of(vt.Database(server.url_with(READ_TOKEN))).cancel(second.id)
        refusal = server.post("/v1/jobs", [orders[0].to_json(), {"kernel": "k", "shape": {}, "trials": 0}])
        assert refusal.status == 400 and refusal.json["error"].startswith("1.trials in the body")


def test_a_server_on_a_file_has_no_jobs_and_takes_none(db):
    with InThread(db) as server:
        queue = queue_of(vt.Database(server.url_with()))
        assert queue.jobs() == queue.workers() == []
        with pytest.raises(vt.InputError, match="queue lives in Redis"):
            queue.submit([Order(kernel="k", shape={})])
