"""The page as a server shows it, at little cost to lookups however many people are reading it.

Readers share each rendering, and a slow one is cached for a while. The views are rendered in a child
process, because reading a large database would hold the server's GIL for seconds.
"""

import asyncio
import contextlib
import gc
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple

from markupsafe import Markup

from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, VerituneError
from veritune.storage.selection import Selection
from veritune.storage.values import digest
from veritune.tuner.service.page import rendering
from veritune.tuner.service.queue.models import Queue

_CACHED_FILTERS = 8
# A rendering that took longer than the first number is cached for the second number times as long. The
# fleet's numbers are stricter, because it is rendered in the server's own process.
_SLOW_VIEWS_S, _VIEWS_CACHE_FACTOR = 0.5, 5
_SLOW_FLEET_S, _FLEET_CACHE_FACTOR = 0.01, 50
_IDLE_S = 120  # The child exits after this long without a request, which frees its memory.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"


class PageFilter(Selection):
    """The kernel and the device that a reader chose. They are stored names, so even a URL is accepted."""

    def __post_init__(self) -> None:
        pass


class Rendering(NamedTuple):
    """Some parts of the page, with a hash of them for the ETag, and the processor time that they took."""

    parts: Sequence[Markup]
    version: str
    seconds: float


class LivePage:
    """Renders the parts of a server's page. Its methods raise `DatabaseError` while the database is gone."""

    def __init__(self, database: Database, queue: Queue | None) -> None:
        self._database, self._queue, self._child = database, queue, RenderProcess(database)
        self._has_existed = not rendering.is_missing_file(database)
        self._views, self._fleets = _RenderCache(self._render_views), _RenderCache(self._render_fleet)

    async def views(self, chosen: PageFilter) -> Rendering:
        return await self._views.get(chosen)

    async def fleet(self, chosen: PageFilter) -> Rendering:
        return await self._fleets.get(PageFilter(chosen.kernel))

    def _render_views(self, chosen: PageFilter) -> tuple[Rendering, float]:
        self._check_database()
        views = self._child.render(chosen)
        return views, _VIEWS_CACHE_FACTOR * views.seconds if views.seconds > _SLOW_VIEWS_S else 0

    def _render_fleet(self, chosen: PageFilter) -> tuple[Rendering, float]:
        self._check_database()
        try:
            fleet = _timed(lambda: [rendering.render_fleet(self._queue, chosen.kernel, live=True)])
        except VerituneError as error:
            self._check_database()  # If the whole database is down, report that instead.
            trouble = rendering.render_unreadable_fleet(error)
            return _timed(lambda: [trouble]), 0
        return fleet, min(_FLEET_CACHE_FACTOR * fleet.seconds, 2) if fleet.seconds > _SLOW_FLEET_S else 0

    def _check_database(self) -> None:
        self._database.store.read([])
        if not rendering.is_missing_file(self._database):
            self._has_existed = True
        elif self._has_existed:  # A deleted file would read as empty.
            raise DatabaseError(f"The database {self._database.store.name} is gone.")


class _CachedRendering(NamedTuple):
    """A rendering or its error, which serves every request that was made before the time `until`."""

    outcome: Rendering | VerituneError
    until: float


class _RenderCache:
    """Renders on a thread of its own, so that waiting readers share one rendering and hold no thread.

    `render` returns a rendering, and the seconds for which it may be cached.
    """

    def __init__(self, render: Callable[[PageFilter], tuple[Rendering, float]]) -> None:
        self._render, self._thread = render, ThreadPoolExecutor(1, "veritune-page")
        self._cache: dict[PageFilter, _CachedRendering] = {}

    async def get(self, chosen: PageFilter) -> Rendering:
        asked, cached = time.monotonic(), self._cache.get(chosen)
        if cached is None or cached.until < asked:
            cached = await asyncio.wrap_future(self._thread.submit(self._renew, chosen, asked))
        if isinstance(cached.outcome, VerituneError):
            raise DatabaseError(str(cached.outcome))
        return cached.outcome

    def _renew(self, chosen: PageFilter, asked: float) -> _CachedRendering:
        if (cached := self._cache.get(chosen)) is None or cached.until < asked:
            started = time.monotonic()
            try:
                outcome, lifetime = self._render(chosen)
                cached = _CachedRendering(outcome, time.monotonic() + lifetime if lifetime else started)
            except VerituneError as error:
                cached = _CachedRendering(error, time.monotonic())
            others = [each for each in self._cache.items() if each[0] != chosen]
            self._cache = dict([*others[1 - _CACHED_FILTERS :], (chosen, cached)])
        return cached


class RenderProcess:
    """The child process that renders the views. It is for one thread at a time.

    The child exits when it is idle or the server is gone, and is started again when it is needed.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def render(self, chosen: PageFilter) -> Rendering:
        location = self._database.location
        if not (location is None or isinstance(location, str | os.PathLike)):
            return _render(self._database, chosen)  # Another process cannot open a store object.
        # The location goes through the pipe, because a command line would show its password to every user.
        request = location and os.fspath(location), chosen
        for _ in range(2):
            with contextlib.suppress(OSError, EOFError):
                _, pipe = self._child = self._child or _start_child()
                pipe.send(request)
                answer: Rendering | str = pipe.recv()
                if isinstance(answer, str):
                    raise DatabaseError(answer)
                return answer
            self._kill()
        raise DatabaseError("The process that draws the page has died. The server's log may say why.")

    def _kill(self) -> None:
        if self._child is not None:
            (process, pipe), self._child = self._child, None
            with process, pipe:
                process.kill()


def _start_child() -> tuple[subprocess.Popen[bytes], Connection]:
    """Starts `main` with a two-way pipe as its input. It has its own group, as Ctrl-C is for the server."""
    ours, theirs = Pipe()
    command = [sys.executable, "-P", "-c", _START, *map(str, sys.path)]
    with theirs:
        return subprocess.Popen(command, stdin=theirs.fileno(), stdout=2, process_group=0), ours


def main() -> None:
    """Runs in the child process, and answers each request with a rendering or an error's message."""
    from threadpoolctl import threadpool_limits

    import veritune.tuner.service.page.contents  # noqa: F401  Now, so that no rendering's time includes it.

    os.nice(10)
    threadpool_limits(1)  # Leave the other cores to the server.
    gc.disable()  # The collector would walk all the records again and again while they are read.
    database = None
    with contextlib.suppress(ConnectionError, EOFError), Connection(0) as pipe:
        while pipe.poll(_IDLE_S):
            location, chosen = pipe.recv()
            try:
                database = database or Database(location)
                pipe.send(_render(database, chosen))
            except VerituneError as error:
                pipe.send(str(error))
            gc.collect()


def _render(database: Database, chosen: PageFilter) -> Rendering:
    return _timed(lambda: rendering.render_views(database, chosen, live=True))


def _timed(render: Callable[[], Sequence[Markup]]) -> Rendering:
    started, parts = time.thread_time(), render()
    return Rendering(parts, digest("".join(parts).encode()), time.thread_time() - started)
