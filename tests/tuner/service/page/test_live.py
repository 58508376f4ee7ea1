import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest
from http_servers import InThread, Serve
from programs import processes_with, wait_for
from shown import won

from veritune.tuner.service.page import live
from veritune.tuner.service.page.rendering import Views


def test_a_rendering_holds_up_nothing_else_and_readers_share_it(db, monkeypatch):
    started, go, drawn = Event(), Event(), []

    def slow(self, chosen):
        started.set()
        drawn.append(go.wait(60))
        return live.Rendering(Views(), "1", seconds=60)

    monkeypatch.setattr(live.RenderProcess, "render", slow)
    db.add([won({"n": 1})])
    with InThread(db) as server, ThreadPoolExecutor(50) as readers:
        pages = [readers.submit(server.get, "/") for _ in range(50)]  # More than the server has threads.
        started.wait(60)
        others = [server.get(path).status for path in ("/page/queue", "/v1/best/k?n=1", "/v1/entries")]
        go.set()
        assert {*others, *(page.result().status for page in pages)} == {200}
    assert drawn == [True]


@pytest.mark.slow
def test_the_rendering_process_is_replaced_when_killed_and_ends_with_the_server(db, tmp_path, monkeypatch):
    monkeypatch.setenv("MARKER", marker := str(tmp_path))
    db.add([won({"n": 1})])
    with Serve(db.store.name) as server:
        first = server.get("/page/views")
        assert "default-src 'none'" in first.headers["Content-Security-Policy"]
        [child] = set(processes_with(f"MARKER={marker}")) - {server.process.pid}
        assert "libtorch" not in Path(f"/proc/{child}/maps").read_text()
        os.kill(child, signal.SIGKILL)
        assert server.get("/page/views", If_None_Match=first.headers["ETag"]).status == 304
        db.add([won({"n": 2}, config={"BLOCK": 77})])
        assert b"BLOCK=77" in server.get("/page/views", If_None_Match=first.headers["ETag"]).body

        os.unlink(db.store.name)
        gone = server.get("/page/fleet")
        assert (gone.status, gone.body.decode()) == (503, f"The database {db.store.name} is gone.")
        server.process.kill()
        wait_for(lambda: not processes_with(f"MARKER={marker}"))
    assert "Traceback" not in server.output
