"""The file and the live page, in Chromium."""

import pytest
from facts import revocation, scope
from http_servers import TOKEN, InThread
from programs import wait_for
from servers import RedisServer
from shown import MARKUP, Roster, job, marked_up, missed, tried, won, worker

import veritune as vt
from veritune.storage.selection import Selection
from veritune.tuner.service.page import limits, live
from veritune.tuner.service.page.rendering import write_report
from veritune.tuner.service.queue.client import queue_of
from veritune.tuner.service.queue.models import Order

OTHER = scope(kernel="other", device="NVIDIA A100")


@pytest.fixture
def roster(monkeypatch):
    monkeypatch.setattr("veritune.tuner.service.api.server.queue_of", lambda _: queue)
    queue = Roster()
    return queue


@pytest.fixture
def open_report(tab, db, tmp_path):
    return lambda: tab.goto(write_report(db, str(tmp_path / "report.html"), Selection()).as_uri())


def refresh(tab):
    """What the page's timers do, without the wait."""
    tab.evaluate("Promise.all([refresh('queue'), refresh('views')])")


def assert_text(tab, texts):
    shown = tab.locator("main").text_content()
    assert [text for text in texts if text not in shown] == []
    assert tab.locator("img").count() == 0
    assert (tab.locator("script").count(), tab.locator("style").count()) == (1, 1)
    assert tab.title().startswith("veritune")


@pytest.mark.slow
def test_markup_stays_text_in_the_file_which_asks_for_nothing(tab, db, open_report, expect):
    texts, records = marked_up()
    db.add([*records, won({"n": 1})])
    open_report()
    assert_text(tab, texts)
    tab.select_option("#kernel", label=texts[0])
    expect(tab.locator("#kernels section:visible h2")).to_have_text(f"{texts[0]} on {texts[1]}")
    tab.locator(".map td.tuned:visible").click()
    expect(tab.locator("#readout")).to_contain_text(f"{texts[7]}={texts[8]}")
    assert tab.requests == [tab.url]


@pytest.mark.slow
def test_the_files_filters_choose_by_kernel_and_device(tab, db, open_report, expect):
    db.add([won({"n": 1}), won({"n": 1}, scope=OTHER), won({"n": 1}, scope=scope(device="NVIDIA A100"))])
    open_report()
    headings = tab.locator("#kernels section:visible h2")
    tab.select_option("#device", label="NVIDIA A100")
    expect(headings).to_have_text(["k on NVIDIA A100", "other on NVIDIA A100"])
    tab.select_option("#kernel", label="other")
    expect(headings).to_have_text(["other on NVIDIA A100"])
    tab.select_option("#device", label="NVIDIA H200")
    expect(tab.get_by_text("There is nothing for that kernel on that device.")).to_be_visible()


@pytest.mark.slow
def test_the_keyboard_leads_from_a_cell_to_its_entry_in_a_narrow_dark_window(tab, db, open_report, expect):
    sizes = [{"m": 2**m, "n": 2**n} for m in range(2, 14) for n in (2, 3)]
    db.add([won(shape, "mn", config={"BLOCK": shape["m"] + shape["n"]}) for shape in sizes])
    db.add([tried({"BLOCK": n}, 10 + n) for n in range(9)])
    tab.set_viewport_size({"width": 360, "height": 700})
    tab.emulate_media(color_scheme="dark")
    open_report()
    tab.locator("#overview tbody a").focus()
    for key in ("Tab", "ArrowRight", "ArrowDown", "ArrowDown"):
        tab.keyboard.press(key)
    expect(tab.locator("#readout")).to_contain_text("Tuned: m=5-8 n=5-8 · BLOCK=16")
    tab.keyboard.press("Enter")
    expect(tab.locator("tr:target")).to_be_in_viewport()
    expect(tab.locator("tr:target")).to_contain_text("BLOCK=16")
    assert tab.locator(".map [tabindex]").count() == 1
    assert tab.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.slow
def test_every_table_fits_a_phone(tab, db, roster):
    wrong = tried({"BLOCK": 8}, status="wrong", reason="got -1, expected 419")
    db.add([wrong, revocation(8), missed({"n": 3}), *(tried({"BLOCK": n}, 10 + n) for n in range(9, 19))])
    db.add(won({"m": 2**m, "n": 2**n}, "mn", reference_us=70) for m in range(2, 26) for n in (2, 3))
    roster.all, roster.present = [job("1", done=3), job("2", "failed", error="No.")], [worker("w")]
    tab.set_viewport_size({"width": 360, "height": 700})
    with InThread(db) as server:
        tab.goto(server.url)
        tab.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
        edges = tab.locator("td, th").evaluate_all("all => all.map(e => e.getBoundingClientRect().right)")
        scrolled = tab.locator(".scroll").evaluate_all("all => all.map(e => e.scrollWidth - e.clientWidth)")
        tab.goto("about:blank")
    assert max(edges) <= 360 and scrolled == [0] * 10


@pytest.mark.slow
def test_filters_cover_jobs_and_follow_back_and_forward_live_and_in_the_file(tab, tmp_path, expect):
    with RedisServer(tmp_path) as redis, InThread(database := vt.Database(redis.url)) as server:
        database.add(
            [won({"n": 1}), won({"n": 1}, scope=OTHER), tried({"n": 1}, scope=scope(kernel="tried"))]
        )
        orders = {"queued": "B200", "other": "any"}
        queue_of(database).submit([Order(kernel=k, shape={"n": 1}, device=on) for k, on in orders.items()])
        report = write_report(database, str(tmp_path / "report.html"), Selection())
        kernel, headings = tab.locator("#kernel"), tab.locator("#kernels section:visible h2")
        jobs, queue = tab.locator("#active tbody tr:visible b"), tab.locator("#queue")
        for url in (server.url, report.as_uri()):
            tab.goto(url)
            kernel.focus()
            kernel.select_option("k")
            expect(queue).to_contain_text("The filter hides 2 jobs")
            expect(headings).to_have_text(["k on NVIDIA H200"])
            expect(queue).not_to_contain_text("Nothing is waiting")
            expect(kernel.locator("option")).to_have_text(["All", "k", "other", "queued", "tried"])
            tab.locator("#overview tbody a:visible").click()
            kernel.focus()
            kernel.select_option("other")
            expect(headings).to_have_text(["other on NVIDIA A100"])
            tab.go_back()
            expect(headings).to_have_text(["k on NVIDIA H200"])
            expect(kernel).to_have_value("k")
            tab.go_forward()
            expect(kernel).to_have_value("other")
            kernel.select_option("")
            tab.select_option("#device", label="NVIDIA A100")
            expect(queue).to_contain_text("The filter hides 1 job")
            expect(jobs).to_have_text(["other"])


@pytest.mark.slow
def test_a_large_page_opens_as_last_drawn_and_links_to_what_it_folds(tab, db, monkeypatch, expect):
    monkeypatch.setattr(limits, "UNFOLDED", 1)
    monkeypatch.setattr(live, "_SLOW_VIEWS_S", 0)
    monkeypatch.setattr(live, "_VIEWS_CACHE_FACTOR", 0)
    drawn, render = [], live.RenderProcess.render
    monkeypatch.setattr(live.RenderProcess, "render", lambda *both: (render(*both), drawn.append(1))[0])
    db.add([won({"n": 1}), won({"n": 1}, scope=OTHER, config={"BLOCK": 77})])
    # A store object is drawn in this process, which has the lower limits.
    with InThread(vt.Database(db.store), is_loopback=False) as server:
        wait_for(lambda: drawn)  # Before anyone has asked.
        refused = server.get("/", Accept="text/html,*/*")
        assert (refused.status, refused.headers.get_content_type()) == (401, "text/html")
        assert b"give the server's token" in refused.body and "Basic" in refused.headers["WWW-Authenticate"]
        assert "error" in server.get("/").json

        db.add([won({"n": 2})])
        first = tab.goto(f"http://anyone:{TOKEN}@127.0.0.1:{server.port}/").text()
        assert "As of" in first and "<b>2</b>" in first and "BLOCK=77" not in first
        expect(tab.locator("#totals b").first).to_have_text("3")
        expect(tab.locator("#clock")).to_contain_text("Live")
        tab.locator("#overview").get_by_role("link", name="other").click()
        expect(tab.locator("#kernels")).to_contain_text("BLOCK=77")
        tab.go_back()
        expect(tab.locator("#kernel")).to_have_value("")
        tab.close()


@pytest.mark.slow
def test_markup_stays_text_live_both_at_first_and_when_it_arrives_later(tab, db, roster, expect):
    with InThread(db) as server:
        tab.goto(server.url)
        expect(tab.get_by_text("Nothing is tuned yet")).to_be_visible()
        texts, records = marked_up()
        db.add([*records, won({"n": 1})])
        more = [f"{MARKUP}{letter}" for letter in "abcd"]
        roster.all = [job("1", "failed", error=more[0]), job("2", "queued", kernel=more[1], note=more[2])]
        roster.present = [worker(more[3])]
        refresh(tab)
        assert_text(tab, texts + more)
        tab.select_option("#kernel", label=texts[0])
        expect(tab.locator("#kernels section h2")).to_have_text([f"{texts[0]} on {texts[1]}"])
        tab.reload()
        assert_text(tab, [*texts, more[3]])
        assert tab.locator("#kernel option").all_text_contents() == ["All", texts[0], "k"]
        assert all(url.startswith(f"{server.url}/") for url in tab.requests)
        tab.close()


@pytest.mark.slow
def test_the_live_page_updates_by_itself_and_keeps_the_readers_place(tab, db, roster, expect):
    db.add([won({"n": 2**n}, "n") for n in range(2, 30)])
    roster.all = [job("first", done=3)]
    with InThread(db, is_loopback=False) as server:
        tab.goto(f"http://anyone:{TOKEN}@127.0.0.1:{server.port}/")
        tab.get_by_text("Entries and gains").click()
        tab.locator(".map td.tuned").nth(3).click()
        row = tab.locator("details[id$=entries] tbody tr").nth(10)
        row.evaluate("row => { row.scrollIntoView(); getSelection().selectAllChildren(row) }")
        place = "[document.activeElement.title, String(getSelection())]"
        before, top = tab.evaluate(place), row.bounding_box()["y"]

        roster.all = [job("second", done=1), job("first", done=17)]
        expect(tab.locator("#queue")).to_contain_text("17 of 40")
        db.add([won({"n": 1}, scope=scope(kernel="ahead")), missed({"n": 5000}, 7, scope(code="new"))])
        refresh(tab)
        assert tab.locator("#kernels h2").all_text_contents() == ["ahead on NVIDIA H200", "k on NVIDIA H200"]
        assert tab.locator(".map td.missed").text_content().startswith("! 7")
        row = tab.locator("details[id$=entries]").last.locator("tbody tr").nth(10)
        assert all(before) and tab.evaluate(place) == before
        assert row.bounding_box()["y"] == pytest.approx(top, abs=2)
        tab.close()


@pytest.mark.slow
def test_the_live_page_says_when_redis_or_the_server_is_gone_and_recovers(tab, tmp_path, expect):
    with RedisServer(tmp_path, "--appendonly", "yes", "--appendfsync", "always", password="hunter2") as redis:
        database, trouble = vt.Database(redis.url, timeout=1), tab.get_by_role("alert")
        database.add([won({"n": 1})])
        queue_of(database).submit([Order(kernel="waiting", shape={"n": 1}, device="B200")])
        with InThread(database) as server:
            tab.goto(server.url)
            expect(tab.locator("#queue")).to_contain_text("No worker")
            redis.stop()
            refresh(tab)
            expect(trouble).to_contain_text("cannot be reached")
            expect(tab.locator("#queue")).to_contain_text("waiting")
            assert "hunter2" not in tab.content()
            assert tab.reload().status == 503
            expect(trouble).to_contain_text("cannot be reached")
            redis.start()
            refresh(tab)
            expect(trouble).to_be_hidden()
            expect(tab.locator(".map td.tuned")).to_be_visible()
            assert "hunter2" not in tab.content()
        refresh(tab)
        expect(trouble).to_contain_text("The server does not answer")
        expect(tab.locator(".map td.tuned")).to_be_visible()
    tab.close()
    tab.errors[:] = [error for error in tab.errors if not error.startswith("Failed to load resource")]
