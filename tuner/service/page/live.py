"""The page as a server shows it, at little cost to lookups however many people are reading it.

Readers share each rendering, and a slow one is cached for a while. The views are rendered in a child
process, because reading a large database would hold the server's GIL for seconds.
"""

import asyncio
import contextlib
import gc
import itertools
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple

from markupsafe import Markup

from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, VerituneError
from veritune.storage.records import now
from veritune.storage.stores.base import keys
from veritune.storage.stores.urls import is_missing_file
from veritune.storage.values import digest
from veritune.tuner.service.page import limits, rendering
from veritune.tuner.service.page.coverage import database_option
from veritune.tuner.service.page.filters import PageFilter
from veritune.tuner.service.queue.client import queue_of
from veritune.tuner.service.queue.models import Queue

_CACHED_FILTERS = 8
# A rendering that took longer than the first number is cached for the second number times as long. The
# queue's numbers are stricter, because it is rendered in the server's own process.
_SLOW_VIEWS_S, _VIEWS_CACHE_FACTOR = 0.5, 5
_SLOW_QUEUE_S, _QUEUE_CACHE_FACTOR = 0.01, 50
_IDLE_S = 120  # The child exits after this long without a request, which frees its memory.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"


class Rendering(NamedTuple):
    """Some parts of the page, a hash of them for the ETag, their processor time, and when they were begun."""

    parts: Sequence[Markup]
    version: str
    seconds: float
    created: str = ""


class LivePage:
    """Renders the parts of a server's page. Its methods raise `DatabaseError` while the database is gone."""

    def __init__(self, database: Database, queue: Queue | None) -> None:
        self._database, self._queue, self._child = database, queue, RenderProcess(database)
        self._has_existed = not is_missing_file(database.store)
        self._views, self._queues = _RenderCache(self._render_views), _RenderCache(self._render_queue)

    async def views(self, chosen: PageFilter) -> Rendering:
        return await self._views.get(chosen)

    def old_views(self, chosen: PageFilter) -> Rendering | None:
        """The last views, if they have expired and are slow to render. A page opens with those."""
        last = self._views.expired(chosen)
        return last if last and last.seconds > _SLOW_VIEWS_S else None

    async def queue(self, chosen: PageFilter) -> Rendering:
        return await self._queues.get(chosen)

    def prepare(self) -> None:
        """Renders a large database in the background, so that its first reader need not wait."""

        def render_if_large() -> None:
            with contextlib.suppress(VerituneError):
                if any(itertools.islice(keys(self._database.store, "entry/"), limits.UNFOLDED, None)):
                    self._views.renew(PageFilter(), time.monotonic())

        threading.Thread(target=render_if_large, name="veritune-page", daemon=True).start()

    def _render_views(self, chosen: PageFilter) -> tuple[Rendering, float]:
        self._check_database()
        views = self._child.render(chosen)
        return views, _VIEWS_CACHE_FACTOR * views.seconds if views.seconds > _SLOW_VIEWS_S else 0

    def _render_queue(self, chosen: PageFilter) -> tuple[Rendering, float]:
        self._check_database()
        options = database_option(self._database)
        try:
            queue = _timed(lambda: [rendering.render_queue(self._queue, chosen, live=True, options=options)])
        except VerituneError as error:
            self._check_database()  # If the whole database is down, report that instead.
            trouble = rendering.render_unreadable_queue(error)
            return _timed(lambda: [trouble]), 0
        return queue, min(_QUEUE_CACHE_FACTOR * queue.seconds, 2) if queue.seconds > _SLOW_QUEUE_S else 0

    def _check_database(self) -> None:
        self._database.store.read([])
        if not is_missing_file(self._database.store):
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
        self._lock = threading.Lock()

    async def get(self, chosen: PageFilter) -> Rendering:
        asked, cached = time.monotonic(), self._cache.get(chosen)
        if cached is None or cached.until < asked:
            cached = await asyncio.wrap_future(self._thread.submit(self.renew, chosen, asked))
        if isinstance(cached.outcome, VerituneError):
            raise DatabaseError(str(cached.outcome))
        return cached.outcome

    def expired(self, chosen: PageFilter) -> Rendering | None:
        cached = self._cache.get(chosen)
        if cached is None or cached.until >= time.monotonic() or isinstance(cached.outcome, VerituneError):
            return None
        return cached.outcome

    def renew(self, chosen: PageFilter, asked: float) -> _CachedRendering:
        with self._lock:
            if (cached := self._cache.get(chosen)) is None or cached.until < asked:
                started = time.monotonic()
                try:
                    outcome, lifetime = self._render(chosen)
                    cached = _CachedRendering(outcome, time.monotonic() + lifetime if lifetime else started)
                except VerituneError as error:
                    cached = _CachedRendering(error, time.monotonic())
                # The unfiltered page is the slowest, and everyone starts there, so it is dropped last.
                others = sorted(
                    (e for e in self._cache.items() if e[0] != chosen), key=lambda e: not e[0].is_filtered
                )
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
            return _render(self._database, None, chosen)  # Another process cannot open a store object.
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

    import veritune.tuner.service.page.searches  # noqa: F401  Now, so that no rendering's time includes it.

    os.nice(10)
    threadpool_limits(1)  # Leave the other cores to the server.
    gc.disable()  # The collector would walk all the records again and again while they are read.
    database = queue = None
    with contextlib.suppress(ConnectionError, EOFError), Connection(0) as pipe:
        while pipe.poll(_IDLE_S):
            location, chosen = pipe.recv()
            try:
                database = database or Database(location)
                queue = queue or queue_of(database)
                pipe.send(_render(database, queue, chosen))
            except VerituneError as error:
                pipe.send(str(error))
            gc.collect()


def _render(database: Database, queue: Queue | None, chosen: PageFilter) -> Rendering:
    return _timed(lambda: rendering.render_views(database, queue, chosen, live=True))


def _timed(render: Callable[[], Sequence[Markup]]) -> Rendering:
    created, started, parts = now(), time.thread_time(), render()
    return Rendering(parts, digest("".join(parts).encode()), time.thread_time() - started, created)
