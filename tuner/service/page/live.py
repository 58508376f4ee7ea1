"""Drawing the views in another process. Reading a large database would hold the server's GIL for seconds.

A request is a line of JSON. An answer is a line of JSON, then the bytes of each view.
"""

import asyncio
import contextlib
import gc
import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, Generic, NamedTuple, TypeVar

from markupsafe import Markup

from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, VerituneError
from veritune.storage.values import digest
from veritune.tuner.service.page.rendering import Filter, Views, fleet, is_absent, unreadable_fleet, views
from veritune.tuner.service.queue.models import Queue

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
    import veritune.tuner.service.page.contents  # noqa: F401  So that no drawing is charged for the imports.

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


T = TypeVar("T")
_KEPT = 8
# Work that took more than a moment is used for some times as long, before it is done again.
_DRAWING_MOMENT_S, _DRAWING_REST = 0.5, 5
_FLEET_MOMENT_S, _FLEET_REST = 0.01, 50  # This is done in the server's own process.


class _Kept(NamedTuple, Generic[T]):
    outcome: T | VerituneError
    until: float


class _Shared(Generic[T]):
    """Work on a thread of its own, never the server's. Readers who wait together share one outcome.

    `work` also says for how many seconds its outcome will do.
    """

    def __init__(self, work: Callable[[Filter], tuple[T, float]]) -> None:
        self._work = work
        self._thread, self._kept = ThreadPoolExecutor(1, "veritune-page"), dict[Filter, _Kept[T]]()

    async def get(self, chosen: Filter) -> T:
        asked, kept = time.monotonic(), self._kept.get(chosen)
        if kept is None or kept.until < asked:
            kept = await asyncio.wrap_future(self._thread.submit(self._renew, chosen, asked))
        if isinstance(kept.outcome, VerituneError):
            raise DatabaseError(str(kept.outcome))
        return kept.outcome

    def _renew(self, chosen: Filter, asked: float) -> _Kept[T]:
        if (kept := self._kept.get(chosen)) is None or kept.until < asked:
            started = time.monotonic()
            try:
                outcome, lasts = self._work(chosen)
                kept = _Kept(outcome, time.monotonic() + lasts if lasts else started)
            except VerituneError as error:
                kept = _Kept(error, time.monotonic())
            others = [each for each in self._kept.items() if each[0] != chosen]
            self._kept = dict([*others[1 - _KEPT :], (chosen, kept)])
        return kept


class Live:
    """Its methods raise DatabaseError while the database is gone."""

    def __init__(self, database: Database, queue: Queue | None) -> None:
        self._database, self._queue, self._drawer = database, queue, Drawer(database)
        self._has_existed = not is_absent(database)
        self._drawings, self._fleets = _Shared(self._draw), _Shared(self._fleet)

    async def drawing(self, chosen: Filter) -> Drawing:
        return await self._drawings.get(chosen)

    async def fleet(self, chosen: Filter) -> Markup:
        return await self._fleets.get(Filter(chosen.kernel))

    def _draw(self, chosen: Filter) -> tuple[Drawing, float]:
        self._expect_database()
        drawing = self._drawer.draw(chosen)
        return drawing, _DRAWING_REST * drawing.seconds if drawing.seconds > _DRAWING_MOMENT_S else 0

    def _fleet(self, chosen: Filter) -> tuple[Markup, float]:
        self._expect_database()
        started = time.thread_time()
        try:
            jobs = fleet(self._queue, chosen.kernel, live=True)
        except VerituneError as error:
            self._expect_database()
            return unreadable_fleet(error), 0
        seconds = time.thread_time() - started
        return jobs, min(_FLEET_REST * seconds, 2) if seconds > _FLEET_MOMENT_S else 0

    def _expect_database(self) -> None:
        self._database.store.read([])
        if not is_absent(self._database):
            self._has_existed = True
        elif self._has_existed:  # It would read as empty.
            raise DatabaseError(f"The database {self._database.store.name} is gone.")
