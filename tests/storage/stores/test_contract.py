"""One contract, for every store."""

import logging
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import RedisServer, free_port

import veritune as vt
from veritune.storage.stores.base import Row, kinds
from veritune.storage.stores.urls import open_store
from veritune.storage.values import digest
from veritune.storage.wording import redact


@pytest.fixture(params=["sqlite", "redis"])
def url(request, tmp_path):
    if request.param == "sqlite":
        yield str(tmp_path / "a b?#%.db")
    else:
        with RedisServer(tmp_path, password="hunter2") as server:
            yield server.url


@pytest.fixture
def store(url):
    return open_store(url, timeout=30)


def test_rows_are_added_once_and_never_changed(store):
    assert store.add([Row("p", "1", b"first"), Row("q", "1", b"\xff\x00")]) == 2
    assert store.add([Row("p", "1", b"second"), Row("p", "2", b"new")]) == 1
    assert store.add([]) == 0
    assert sorted(store.read(["p", "p", "absent"])) == [Row("p", "1", b"first"), Row("p", "2", b"new")]
    assert store.read(["q"]) == [Row("q", "1", b"\xff\x00")]


def test_a_whole_row_takes_the_place_of_a_damaged_one_and_never_the_reverse(store):
    whole = Row("p", digest(b"whole"), b"whole")
    for row in (whole._replace(body=b"hole"), whole, whole._replace(body=b"hole")):
        store.add([row])
    assert store.read(["p"]) == [whole]


def test_a_new_store_is_empty(store):
    assert store.read(["p"]) == list(store.scan()) == []


def test_a_scan_takes_its_prefix_as_text_and_crosses_pages(store):
    rows = [Row(f"a/{n % 700}", str(n), b"") for n in range(4500)]
    store.add([*rows, Row("a*", "1", b""), Row("a%", "1", b""), Row("b", "1", b"")])
    assert sorted(store.scan("a/")) == sorted(rows)
    assert [row.partition for prefix in ("a*", "a%") for row in store.scan(prefix)] == ["a*", "a%"]
    assert len(list(store.scan())) == 4503


def test_kinds_are_found_also_where_one_name_starts_another(store):
    store.add([Row(name, "1", b"") for name in ("a/1", "a/2", "a-index/1", "a0/1", "ab/1", "z")])
    assert sorted(kinds(store)) == ["a", "a-index", "a0", "ab", "z"]


def test_writers_at_once_lose_nothing(url, store):
    def write(writer):
        own = open_store(url, timeout=30)
        return sum(own.add([Row("p", f"{writer}.{n}", b""), Row("p", f"all.{n}", b"")]) for n in range(10))

    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(write, range(8))) == len(store.read(["p"])) == 90


def test_a_newer_format_is_refused_and_left_alone(url, store):
    store.add([Row("p", "1", b"")])
    if url.startswith("redis"):
        store._redis.set("veritune:format", 2)
    else:
        sqlite3.connect(url).execute("PRAGMA user_version = 2").connection.close()
    for use in (
        lambda: store.add([Row("p", "2", b"")]),
        lambda: store.read(["p"]),
        lambda: list(store.scan()),
    ):
        with pytest.raises(vt.DatabaseError, match=r"format version 2.*Upgrade"):
            use()


def test_a_stores_name_holds_no_password(url):
    assert "hunter2" not in repr(vt.Database(url))


def test_reading_creates_no_file(tmp_path, monkeypatch):
    monkeypatch.delenv("VERITUNE_DB")
    assert vt.Database().entries() == vt.Database(tmp_path / "new.db").entries() == []
    assert list(tmp_path.iterdir()) == []
    vt.Database().add([])
    assert (tmp_path / "data/veritune/veritune.db").exists()


@pytest.mark.parametrize("contents", ["text", "sqlite"])
def test_another_programs_file_is_refused_and_left_alone(tmp_path, contents):
    path = tmp_path / "theirs.db"
    if contents == "text":
        path.write_text("my notes\n" * 200)
    else:
        sqlite3.connect(path).execute("CREATE TABLE mine (a)").connection.close()
    before = path.read_bytes()
    with pytest.raises(vt.DatabaseError, match=r"theirs\.db"):
        vt.Database(path).add([])
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "url",
    [
        "redis://:s3cret@127.0.0.1:{port}",
        "redis://me:s3cret@127.0.0.1:{port}/1",
        "redis://127.0.0.1:{port}?password=s3cret",
        "redis://:s3cret/more@127.0.0.1:{port}",
        "redis://:a@s3cret#x@127.0.0.1:{port}",
        "redis://:s3cret@127.0.0.1:port",
        "redis://:s3cret@127.0.0.1:{port}?colour=red",
        "reddis://me:s3cret@127.0.0.1:{port}",
        "redis:/:s3cret@127.0.0.1:{port}",
        "me:s3cret@127.0.0.1:{port}",
    ],
)
def test_errors_hold_no_password(url):
    with pytest.raises(vt.VerituneError) as raised:
        vt.Database(url.format(port=free_port())).add([])
    assert "s3cret" not in str(raised.value) and "127.0.0.1" in str(raised.value)
    assert raised.value.__cause__ is None


def test_a_url_without_a_password_is_shown_whole():
    assert redact("redis://cache:6379/2") == "redis://cache:6379/2"


@pytest.mark.parametrize(
    "url",
    ["sqlite:////home/me@corp/x.db", "unix://{}/run/me@corp/r.sock", "https://{}a.example:8470/me@corp"],
)
def test_an_at_sign_in_a_path_ends_no_password(url):
    assert redact(url.format("")) == url.format("")
    assert redact(url.format(":s3cret@")) == url.format(":***@")


def test_a_sockets_path_may_hold_an_at_sign():
    assert vt.Database("unix:///run/me@corp/r.sock").store.name == "unix:///run/me@corp/r.sock"


def test_a_redis_that_can_lose_records_gets_one_warning(tmp_path, caplog):
    with (
        RedisServer(tmp_path, "--maxmemory-policy", "allkeys-lru") as server,
        caplog.at_level(logging.WARNING),
    ):
        database = vt.Database(server.url)
        database.add([])
        database.add([])
    [warning] = caplog.messages
    assert "appendonly yes" in warning and "noeviction" in warning


def test_a_json_file_that_the_system_cannot_look_up_is_a_clear_error(tmp_path):
    with pytest.raises(vt.VerituneError, match="too long"):
        vt.Database(tmp_path / f"{'a' * 300}.json").entries()
