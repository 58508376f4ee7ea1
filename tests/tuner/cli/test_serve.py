"""`veritune serve` as a process, and the other commands on its URL."""

import json
import socket
import sys
from pathlib import Path

import pytest
from facts import entry
from http_servers import TOKEN, InThread, Serve
from programs import python, veritune
from toys import contest, tune

import veritune as vt
from veritune.tuner.cli.serve import serve


@pytest.mark.slow
def test_it_serves_commands_prints_no_token_and_stops_cleanly(db, tmp_path):
    (file := tmp_path / "token").write_text(f"\ufeff{TOKEN}\r\n")
    (other := vt.Database(tmp_path / "other.db")).add([entry(64)])
    with Serve(db.store.name, "--token-file", file, token="the-file-wins") as server:
        added = veritune("import", other.store.name, env={"VERITUNE_DB": server.url, "VERITUNE_TOKEN": TOKEN})
        assert added.returncode == 0 and added.stdout.startswith(f"{server.url}: added 1 entry")
        got = python("-X", "importtime", "-m", "veritune", "get", "k", "n=300", "--json", "--db", server.url)
        assert json.loads(got.stdout)["config"] == {"BLOCK": 64}
        assert not {"torch", "fastapi", "redis"} & {line.split()[-1] for line in got.stderr.splitlines()}
        second = veritune("serve", "--port", server.port)
        assert (second.returncode, second.stderr.count("\n")) == (2, 1) and "is in use" in second.stderr
        server.get(f"/v1/best/k?token={TOKEN}")
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()
    assert (server.process.returncode, server.output) == (0, f"Serving {db.store.name} at {server.url}\n")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"host": "0.0.0.0"}, "needs a token"),
        ({"host": "::"}, "needs a token"),
        ({"host": ""}, "needs a token"),
        ({"host": "0.0.0.0", "token": " "}, "1 to 1,024 ASCII"),
        ({"token": "s3cret and more"}, "no spaces"),
        ({"token_file": Path("s3cret")}, "Cannot read --token-file"),
        ({"token": "s3cret", "token_file": Path("x")}, "not both"),
        ({"token": "s3cret", "read_token": "s3cret"}, "the same"),
        ({"db": "http://:s3cret@127.0.0.1:8470"}, "itself a server"),
        ({"db": "absent.json"}, "no such file"),
    ],
)
def test_a_bad_start_is_refused(options, cause, monkeypatch):
    bind = socket.create_server

    def on_loopback(address, **options):
        assert address[0] == "127.0.0.1"
        return bind(address, **options)

    monkeypatch.setattr(socket, "create_server", on_loopback)
    with pytest.raises(vt.VerituneError, match=cause) as raised:
        serve(port=0, **options)
    assert "s3cret" not in str(raised.value)


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    with pytest.raises(vt.InputError, match=r"needs fastapi.*\[serve\]"):
        serve(port=0)


@pytest.mark.slow
def test_a_job_stores_its_trials_and_its_winner_through_the_server(db):
    kernel = contest(lambda x: x.sum(-1))
    with InThread(db) as server:
        with pytest.raises(vt.DatabaseError, match="VERITUNE_TOKEN"):
            tune(kernel, db=server.url)
        assert tune(kernel, db=server.url_with()).winner == {"way": "fast"}
        assert server.get("/v1/best/kernel?rows=10&cols=60").json["config"] == {"way": "fast"}
    stored = list(db.store.scan())
    assert any(row.partition.startswith("trial/") for row in stored)
    assert not any(TOKEN.encode() in row.body for row in stored)
