import os
import shutil

import pytest
from facts import scope
from http_servers import TOKEN, InThread
from programs import python, veritune
from servers import RedisServer
from shown import Roster, job, missed, tried, won, worker

import veritune as vt
from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.records import Revocation
from veritune.storage.selection import Selection
from veritune.tuner.service.page import limits
from veritune.tuner.service.page.rendering import render, write_report

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["torch", "triton", "fastapi", "starlette", "uvicorn", "prometheus_client"]))
from veritune.tuner.cli.app import main
main()
"""


@pytest.fixture
def filled(db):
    other = scope(kernel="other", device="NVIDIA A100")
    wrong = tried({"BLOCK": 8}, status="wrong", reason="got -1, expected 419")
    db.add([won({"n": 300}, "n", reference_us=70), tried({"BLOCK": 64}, 10), wrong, won({}, scope=other)])
    return db


def report(database, path, **chosen):
    return write_report(database, str(path), Selection(**chosen)).read_text()


def test_the_commands_for_an_empty_queue_name_its_database(tmp_path):
    html = render(vt.Database(url := str(tmp_path / "named.db")), Roster(), live=True)
    assert f"veritune worker --db {url}<" in html and f"veritune submit KERNEL SIZES --db {url}<" in html


@pytest.mark.slow
def test_the_command_needs_neither_torch_nor_the_serve_extra(filled, tmp_path):
    done = python("-c", WITHOUT_EXTRAS, "report", "r.html", "--device", "h200", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    html = (tmp_path / "r.html").read_text()
    assert all(text in html for text in ("BLOCK=64", "2.00x", "7.00x", "got -1, expected 419"))
    assert "A100" not in html


def test_every_kind_of_database_gives_the_same_views_and_no_password(filled, tmp_path):
    def views(location):
        html = report(vt.Database(location), tmp_path / "r.html")
        assert "hunter2" not in html and TOKEN not in html
        return html[html.index("<main>") :]

    filled.export(tmp_path / "all.json", trials=True)
    with RedisServer(tmp_path, password="hunter2") as redis, InThread(filled) as server:
        filled.sync(redis.url)
        others = [views(each) for each in (tmp_path / "all.json", redis.url, server.url_with())]
    assert others == [views(None)] * 3


def test_a_password_in_an_errors_text_is_hidden_however_long_the_text(db):
    url = "redis://user:hunter2@host:6379"
    reasons = [f"{'x' * length} {url}" for length in (1, *range(limits.CHARACTERS - 32, limits.CHARACTERS))]
    db.add([tried({"n": n}, status="failed", reason=reason) for n, reason in enumerate(reasons)])
    html = render(db, None, live=False)
    assert "hunt" not in html and "redis://user:***@host" in html and "(cut short)" in html


def test_an_empty_default_database_gets_a_page_that_says_how_to_begin(tmp_path, monkeypatch):
    monkeypatch.delenv("VERITUNE_DB")
    assert "veritune tune" in report(vt.Database(), tmp_path / "r.html")
    assert os.listdir(tmp_path) == ["r.html"]


@pytest.mark.slow
def test_a_missing_database_is_an_error_and_nothing_is_written(tmp_path):
    done = veritune("report", "r.html", "--db", "typo.db", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (2, f"error: There is no file {tmp_path / 'typo.db'}.\n")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["absent/r.html", ".", "test.db/r.html", "x" * 300, "redis://:hunter2@host"])
def test_a_path_that_cannot_be_written_is_an_error(filled, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"Cannot write|is a URL") as raised:
        report(filled, name)
    assert "hunter2" not in str(raised.value) and os.listdir(tmp_path) == ["test.db"]


def test_a_database_is_never_overwritten_whatever_it_is_called(filled, tmp_path):
    filled.export(tmp_path / "a.json")
    filled.export(tmp_path / "a.json.gz")
    for name in ("test.db", "a.json", "a.json.gz"):
        shutil.copy(tmp_path / name, tmp_path / f"{name}.html")
    (tmp_path / "link.html").symlink_to("test.db")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in [*before, tmp_path / "new.db"]:
        with pytest.raises(InputError, match="is a database"):
            report(filled, path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_file_that_is_no_report_is_replaced_only_by_force_and_the_database_never(filled, tmp_path):
    (page := tmp_path / "index.html").write_text("<!doctype html><title>mine</title>")
    with pytest.raises(InputError, match=r"is not a report.*--force"):
        report(filled, page)
    assert "mine" in page.read_text()
    assert "H200" in write_report(filled, str(page), Selection(), force=True).read_text()
    with pytest.raises(InputError, match="the database itself"):
        write_report(filled, filled.store.name, Selection(), force=True)


def test_an_earlier_report_is_replaced_whole_or_not_at_all(filled, tmp_path):
    report(filled, tmp_path / "r.html", kernel="other")
    earlier = report(filled, tmp_path / "r.html")
    (tmp_path / "bad.db").write_text("not a database" * 100)
    with pytest.raises(DatabaseError):
        report(vt.Database(tmp_path / "bad.db"), tmp_path / "r.html")
    assert "H200" in earlier and (tmp_path / "r.html").read_text() == earlier
    assert sorted(os.listdir(tmp_path)) == ["bad.db", "r.html", "test.db"]


def test_a_queue_that_cannot_be_read_does_not_cost_the_report(filled):
    class Refusing(Roster):
        def workers(self):
            raise DatabaseError("No permission.")

    html = render(filled, Refusing(), live=False)
    assert "The queue cannot be read. No permission." in html and "BLOCK=64" in html


def test_what_is_past_the_limits_is_left_out_and_said_to_be(db, monkeypatch):
    for name in (
        "SECTIONS",
        "MAPS",
        "ENTRIES",
        "MISSES",
        "SEARCHES",
        "REJECTIONS",
        "REVOCATIONS",
        "JOBS",
        "WORKERS",
    ):
        monkeypatch.setattr(limits, name, 2)
    for kernel, n in ((kernel, n) for kernel in "abc" for n in range(1, 6)):
        where = scope(kernel=kernel, dtype=f"int{n}")
        revocation = Revocation(scope=where, config={}, shape={"n": n}, reason="wrong")
        db.add([won({"n": n}, scope=where), missed({"n": 9}, scope=where), revocation])
        db.add([tried({"n": each}, shape={"n": n}, scope=where, status="failed") for each in range(5)])
    queue = Roster()
    queue.all, queue.present = [job(name) for name in "abc"], [worker(name) for name in "abc"]
    html = render(db, queue, live=False)
    for what in ("maps", "entries", "shapes", "searches", "configs", "revocations"):
        assert html.count(f"Left out: 4 more {what}.") == 2, what
    assert all(
        f"Left out: {what}" in html for what in ("1 more pair", "1 more worker", "the rest of the list")
    )
    assert "<b>15</b>" in html  # The totals leave nothing out.


def test_no_more_trials_are_read_than_the_limit_allows(db, monkeypatch):
    monkeypatch.setattr(limits, "TRIALS", 10)
    db.add([tried({"n": each}, 5, {"n": n}) for n in range(1, 9) for each in range(5)])
    assert "Left out: 6 more searches." in render(db, None, live=False)


def test_a_kernels_jobs_are_found_behind_those_of_others(db):
    queue = Roster()
    queue.all = [*(job(str(n)) for n in range(limits.JOBS + 5)), job("the-last", "queued", kernel="mine")]
    assert "the-last" in render(db, queue, live=True, selection=Selection("mine"))


def test_a_search_gives_the_winners_time_beside_its_best_trials(db):
    db.add([won({"n": 300}, time_us=11.6), tried({"BLOCK": 64}, 14)])
    said = "best 14.0 µs · within 2% of it after 1 trial · the winner took 11.6 µs when timed again"
    assert said in render(db, None, live=False)
