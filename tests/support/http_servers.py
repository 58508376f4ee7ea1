"""`veritune serve` for a test: as a process, or in a thread where a start's second would add up."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

from facts import SCOPE
from programs import wait_for

from veritune.storage import partitions
from veritune.storage.records import Miss
from veritune.storage.stores.http import to_wire

TOKEN, READ_TOKEN = "s3cret-for-writing", "s3cret-for-reading"


def wire(rows):
    return {"rows": [*map(to_wire, rows)]}


def miss_rows(n=300):
    return list(partitions.rows(Miss(scope=SCOPE, shape={"n": n}, counter="0" * 32, count=3, created="2026")))


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class _Served:
    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def url_with(self, token=TOKEN):
        return f"http://:{token}@127.0.0.1:{self.port}"

    def request(self, method, path, body=None, token=None, **headers):
        """A dict or a list is sent as JSON, and an iterator in chunks."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request(
                method, path, json.dumps(body) if isinstance(body, dict | list) else body, headers
            )
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())
        finally:
            connection.close()

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, body=None, token=TOKEN, **headers):
        return self.request("POST", path, body, token, **headers)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class Serve(_Served):
    """`with Serve(db_url) as server:` gives `server.url`. `token=None` makes it read-only."""

    def __init__(self, db, *options, token=TOKEN, port=0):
        self._options, self._token, self.port = ["--db", db, *options], token, port

    def start(self):
        command = [sys.executable, "-m", "veritune", "serve", "--port", self.port, *self._options]
        environment = os.environ | {"VERITUNE_TOKEN": self._token or ""}
        with tempfile.NamedTemporaryFile(delete=False) as log:
            self._log = Path(log.name)
            self.process = subprocess.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log)
        wait_for(lambda: " at http://" in self._log.read_text() or self.process.poll() is not None)
        said = re.search(r" at http://\S+:(\d+)", self._log.read_text())
        assert said, self._log.read_text()
        self.port = int(said[1])
        return self

    def stop(self):
        """Afterwards `output` is all that it printed."""
        self.process.terminate()
        self.process.wait()
        if self._log.exists():
            self.output = self._log.read_text()
            self._log.unlink()


class InThread(_Served):
    """Always on loopback. `is_loopback=False` gives it the rules of any other address."""

    def __init__(self, database, token=TOKEN, *, around=lambda app: app, tls=None, **options):
        from veritune.tuner.service.api.server import create_app

        self.port, self._tls = 0, tls or {}
        self._make = lambda: around(
            create_app(database, token, **{"read_token": token and READ_TOKEN} | options)
        )

    def start(self):
        from veritune.tuner.service.api import server

        listener = server.listen("127.0.0.1", self.port, has_token=False)
        self.port, self._server = listener.getsockname()[1], server.server_for(self._make(), **self._tls)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        wait_for(lambda: self._server.started)
        return self

    def stop(self):
        self._server.config.timeout_graceful_shutdown = 0.5  # TLS would wait for idle clients to hang up.
        self._server.should_exit = True
        self._thread.join()
