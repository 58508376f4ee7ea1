"""A database that is slow, down or damaged is waited for once, and never stops a call."""

import contextlib
import socket
import sqlite3
import threading
import time
import warnings

import pytest
import torch
from facts import revocation
from servers import RedisServer
from serving import ran, scaling, winner

import veritune as vt
from veritune.storage import settings
from veritune.storage.stores.local_copy import LocalCopy
from veritune.tuner.lookup.serving import flush_misses

X = torch.ones(16, 64)


@pytest.fixture(autouse=True)
def own_copies(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def server(tmp_path, monkeypatch):
    with RedisServer(tmp_path) as started:
        monkeypatch.setenv("VERITUNE_DB", started.url)
        yield started


class Slow:
    """Takes `seconds` over each answer, or computes for as long."""

    def __init__(self, store, seconds, wait=time.sleep):
        self.name, self.store, self.wait, self.reads = store.name, store, lambda: wait(seconds), 0

    def read(self, names):
        self.reads += 1
        self.wait()
        return self.store.read(names)

    def scan(self, prefix=""):
        return self.store.scan(prefix)


def served_with_one_warning(caplog, sizes=(16, 2, 400)):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        blocks = [ran(scaling(), torch.ones(rows, 64)) for rows in sizes]
    assert len(caplog.messages) == 1
    return blocks


@contextlib.contextmanager
def silent_server(db, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("VERITUNE_DB", f"redis://127.0.0.1:{listener.getsockname()[1]}?socket_timeout=300")
        yield


@contextlib.contextmanager
def locked_file(db, monkeypatch):
    with contextlib.closing(sqlite3.connect(db.store.name)) as other:
        other.execute("BEGIN EXCLUSIVE")
        yield


@contextlib.contextmanager
def damaged_record(db, monkeypatch):
    with contextlib.closing(sqlite3.connect(db.store.name)) as other, other:
        other.execute("UPDATE records SET body = replace(body, 'BLOCK', 'BLACK')")
    yield


@pytest.mark.parametrize("fault", [silent_server, locked_file, damaged_record])
def test_a_fault_gives_the_default_and_one_warning(db, monkeypatch, caplog, fault):
    db.add([winner(scaling(), 3, X)])
    with fault(db, monkeypatch):
        assert served_with_one_warning(caplog) == [1, 1, 1]
        assert scaling().lookup(X).reason.endswith("the database cannot be read")
        monkeypatch.setenv("VERITUNE_ON_MISS", "error")
        with pytest.raises(vt.DatabaseError):
            scaling()(X)


@pytest.mark.slow
def test_slow_answers_add_up_and_then_the_database_is_left_alone(db, caplog):
    db.add([winner(scaling(), 3, X)])
    vt.use(vt.Database(slow := Slow(db.store, 0.6)))
    assert served_with_one_warning(caplog) == [1, 1, 1]
    assert slow.reads < 3


@pytest.mark.slow
def test_a_store_that_is_busy_computing_is_waited_for(db):
    def compute(seconds):
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            pass

    db.add([winner(scaling(), 3, X)])
    vt.use(vt.Database(Slow(db.store, 0.3, compute)))
    assert ran(scaling(), X) == 3


@pytest.mark.slow
def test_threads_that_hog_the_interpreter_do_not_make_a_database_slow(db):
    def in_many_steps(_):
        for _ in range(30):
            time.sleep(0)  # As each call into SQLite does, it lets go of the GIL.

    def hog():
        while not done.is_set():
            pass

    db.add([winner(kernel := scaling(), 3, X)])
    vt.use(vt.Database(Slow(db.store, 0, in_many_steps)))
    assert kernel.code
    done, hogs = threading.Event(), [threading.Thread(target=hog) for _ in range(2)]
    for thread in hogs:
        thread.start()
    try:
        assert kernel.lookup(X).source == "exact"
    finally:
        done.set()


def test_with_redis_down_the_local_copy_serves_the_whole_scope(server, caplog):
    kernel = scaling()
    vt.Database().add([winner(kernel, 3, X), winner(kernel, 4, X[:2])])
    assert ran(kernel, X) == 3
    flush_misses()
    server.stop()
    vt.refresh()
    assert served_with_one_warning(caplog) == [3, 4, 1]
    assert "this machine's copy" in caplog.text

    [copy] = settings.copies_folder().iterdir()
    copy.write_bytes(copy.read_bytes()[:5000])
    vt.refresh()
    assert ran(kernel, X) == 1


@pytest.mark.filterwarnings("ignore::veritune.MissWarning")
@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_the_local_copy_cannot_bring_back_a_revoked_config(server, monkeypatch, tmp_path, where):
    kernel, team = scaling(), vt.Database()
    team.add([entry := winner(kernel, 3, X)])
    assert ran(kernel, X) == 3
    flush_misses()
    copy, place = LocalCopy(team.store.server), next(team.store.scan("entry-index/")).partition[12:]
    before = copy.fetch(team.store, place)
    with monkeypatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path / ("cache" if where == "here" else "other")))
        team.add([revocation(3, scope=entry.scope).model_copy(update={"shape": entry.shape})])
    if where == "elsewhere":
        vt.refresh()
        assert ran(kernel, X) == 1
    server.stop()
    copy.update(place, before)  # A slower process, with what it read before the revocation.
    vt.refresh()
    assert ran(kernel, X) == 1


def test_a_home_that_cannot_be_written_and_read_only_credentials_do_no_harm(server, monkeypatch, caplog):
    kernel = scaling()
    vt.Database().add([winner(kernel, 3, X)])
    server.client().execute_command("ACL", "SETUSER", "reader", "on", ">secret", "~*", "+@read", "+ping")
    monkeypatch.setenv("VERITUNE_DB", server.url.replace("//", "//reader:secret@"))
    monkeypatch.setenv("XDG_CACHE_HOME", f"{__file__}/is-no-folder")
    monkeypatch.setenv("VERITUNE_ON_MISS", "default")
    assert (ran(kernel, X), ran(kernel, X[:2])) == (3, 1)
    flush_misses()
    assert (ran(kernel, X[:9]), caplog.messages, vt.Database().miss_records()) == (3, [], [])


def test_the_local_copy_is_there_when_the_first_call_returns(server, monkeypatch):
    fetch = LocalCopy.fetch
    monkeypatch.setattr("veritune.tuner.lookup.database._COPYING_S", 30)
    monkeypatch.setattr(LocalCopy, "fetch", lambda _, *args: time.sleep(0.1) or fetch(*args))
    vt.Database().add([winner(kernel := scaling(), 3, X)])
    assert ran(kernel, X) == 3
    server.client().flushall()
    server.stop()
    vt.refresh()
    assert ran(kernel, X) == 3


def test_an_error_that_a_client_library_lets_through_does_not_reach_the_call(db, caplog):
    vt.use(vt.Database(Slow(db.store, 0, lambda answer: answer.get("proto"))))
    assert served_with_one_warning(caplog) == [1, 1, 1]
    assert "AttributeError" in caplog.text
