"""Drawing the views in another process. Reading a large database would hold the server's GIL for seconds.

A request is a line of JSON. An answer is a line of JSON, then the bytes of each view.
"""

import contextlib
import gc
import json
import os
import select
import subprocess
import sys
import time
from typing import IO, Any, NamedTuple

from markupsafe import Markup

from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, VerituneError
from veritune.storage.values import digest
from veritune.tuner.service.page.views import Filter, Views, views

_IDLE_S = 120  # Then it gives its memory back.
_START = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import serve; serve()"


class Drawing(NamedTuple):
    """`seconds` is the processor time that it took."""

    views: Views
    version: str
    seconds: float


def draw(database: Database, chosen: Filter) -> Drawing:
    started = time.thread_time()
    drawn = views(database, chosen, live=True)
    return Drawing(drawn, digest("".join(drawn).encode()), time.thread_time() - started)


class Drawer:
    """For one thread at a time. The process ends by itself when it is idle, or when the server is gone."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._process: subprocess.Popen[bytes] | None = None

    def draw(self, chosen: Filter) -> Drawing:
        location = self._database.location
        if not (location is None or isinstance(location, str | os.PathLike)):
            return draw(self._database, chosen)  # No other process could open it.
        # Down the pipe, as a command line would show its password to every user.
        request = {"db": location and os.fspath(location), "kernel": chosen.kernel, "device": chosen.device}
        for _ in range(2):
            with contextlib.suppress(OSError, EOFError):
                return self._ask(request)
            self._end()
        raise DatabaseError("The process that draws the page has died. The server's log may say why.")

    def _ask(self, request: dict[str, Any]) -> Drawing:
        if self._process is None:
            command = [sys.executable, "-P", "-c", _START, json.dumps(list(map(str, sys.path)))]
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # Ctrl-C is for the server.
            )
        assert self._process.stdin and self._process.stdout
        _send(self._process.stdin, request)
        if not (line := self._process.stdout.readline()).endswith(b"\n"):
            raise EOFError
        if "error" in (answer := json.loads(line)):
            raise DatabaseError(answer["error"])
        parts = [self._process.stdout.read(size) for size in answer["sizes"]]
        if list(map(len, parts)) != answer["sizes"]:
            raise EOFError
        return Drawing(
            Views(*(Markup(part.decode()) for part in parts)), answer["version"], answer["seconds"]
        )

    def _end(self) -> None:
        if self._process is not None:
            with contextlib.suppress(OSError), self._process:
                self._process.kill()
            self._process = None


def _send(pipe: IO[bytes], header: dict[str, Any], *parts: bytes) -> None:
    pipe.writelines([json.dumps(header).encode(), b"\n", *parts])
    pipe.flush()


def serve() -> None:
    import veritune.tuner.service.page.survey  # noqa: F401  So that no drawing is charged for the imports.

    os.nice(10)
    gc.disable()  # It would walk all the records, again and again as they are read.
    database = None
    with contextlib.suppress(BrokenPipeError), open(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        while select.select([sys.stdin], [], [], _IDLE_S)[0] and (line := sys.stdin.readline()):
            request = json.loads(line)
            try:
                database = database or Database(request["db"])
                drawing = draw(database, Filter(request["kernel"], request["device"]))
            except VerituneError as error:
                _send(answers, {"error": str(error)})
                continue
            parts = [part.encode() for part in drawing.views]
            header = {"sizes": list(map(len, parts)), "version": drawing.version, "seconds": drawing.seconds}
            _send(answers, header, *parts)
            gc.collect()
