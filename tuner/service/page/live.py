"""The page as a server shows it, at little cost to lookups however many people are reading it.

Readers share each rendering, and a slow one is cached for a while. The views are rendered in a child
process, because reading a large database would hold the server's GIL for seconds.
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
from veritune.storage.selection import Selection
from veritune.storage.values import digest
from veritune.tuner.service.page import rendering
from veritune.tuner.service.page.rendering import Views
from veritune.tuner.service.queue.models import Queue

T = TypeVar("T")
_CACHED_FILTERS = 8
# A rendering that took longer than the first number is cached for the second number times as long. The
# fleet's numbers are stricter, because it is rendered in the server's own process.
_SLOW_VIEWS_S, _VIEWS_CACHE_FACTOR = 0.5, 5
_SLOW_FLEET_S, _FLEET_CACHE_FACTOR = 0.01, 50
_IDLE_S = 120  # The child exits after this long without a request, which frees its memory.
_START = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import main; main()"


class PageFilter(Selection):
    """The kernel and the device that a reader chose. They are stored names, so even a URL is accepted."""

    def __post_init__(self) -> None:
        pass


class RenderedViews(NamedTuple):
    """The views, with a hash of them for the ETag, and the processor time that they took."""

    views: Views
    version: str
    seconds: float


class LivePage:
    """Renders the parts of a server's page. Its methods raise `DatabaseError` while the database is gone."""

    def __init__(self, database: Database, queue: Queue | None) -> None:
        self._database, self._queue, self._child = database, queue, RenderProcess(database)
        self._has_existed = not rendering.is_missing_file(database)
        self._views, self._fleets = _RenderCache(self._render_views), _RenderCache(self._render_fleet)

    async def views(self, chosen: PageFilter) -> RenderedViews:
        return await self._views.get(chosen)

    async def fleet(self, chosen: PageFilter) -> Markup:
        return await self._fleets.get(PageFilter(chosen.kernel))

    def _render_views(self, chosen: PageFilter) -> tuple[RenderedViews, float]:
        self._check_database()
        rendered = self._child.render(chosen)
        return rendered, _VIEWS_CACHE_FACTOR * rendered.seconds if rendered.seconds > _SLOW_VIEWS_S else 0

    def _render_fleet(self, chosen: PageFilter) -> tuple[Markup, float]:
        self._check_database()
        started = time.thread_time()
        try:
            fleet = rendering.render_fleet(self._queue, chosen.kernel, live=True)
        except VerituneError as error:
            self._check_database()  # If the whole database is down, report that instead.
            return rendering.render_unreadable_fleet(error), 0
        seconds = time.thread_time() - started
        return fleet, min(_FLEET_CACHE_FACTOR * seconds, 2) if seconds > _SLOW_FLEET_S else 0

    def _check_database(self) -> None:
        self._database.store.read([])
        if not rendering.is_missing_file(self._database):
            self._has_existed = True
        elif self._has_existed:  # A deleted file would read as empty.
            raise DatabaseError(f"The database {self._database.store.name} is gone.")


class _CachedRendering(NamedTuple, Generic[T]):
    """A rendering or its error, which serves every request that was made before the time `until`."""

    outcome: T | VerituneError
    until: float


class _RenderCache(Generic[T]):
    """Renders on a thread of its own, so that waiting readers share one rendering and hold no thread.

    `render` returns a rendering, and the seconds for which it may be cached.
    """

    def __init__(self, render: Callable[[PageFilter], tuple[T, float]]) -> None:
        self._render, self._thread = render, ThreadPoolExecutor(1, "veritune-page")
        self._cache: dict[PageFilter, _CachedRendering[T]] = {}

    async def get(self, chosen: PageFilter) -> T:
        asked, cached = time.monotonic(), self._cache.get(chosen)
        if cached is None or cached.until < asked:
            cached = await asyncio.wrap_future(self._thread.submit(self._renew, chosen, asked))
        if isinstance(cached.outcome, VerituneError):
            raise DatabaseError(str(cached.outcome))
        return cached.outcome

    def _renew(self, chosen: PageFilter, asked: float) -> _CachedRendering[T]:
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

    A request is a line of JSON. Its answer is a line of JSON, then the bytes of each view. The child exits
    when it is idle or the server is gone, and is started again when it is needed.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._process: subprocess.Popen[bytes] | None = None

    def render(self, chosen: PageFilter) -> RenderedViews:
        location = self._database.location
        if not (location is None or isinstance(location, str | os.PathLike)):
            return _render(self._database, chosen)  # Another process cannot open a store object.
        # The location goes through the pipe, because a command line would show its password to every user.
        request = {"db": location and os.fspath(location), "kernel": chosen.kernel, "device": chosen.device}
        for _ in range(2):
            with contextlib.suppress(OSError, EOFError):
                return self._ask(request)
            self._kill()
        raise DatabaseError("The process that draws the page has died. The server's log may say why.")

    def _ask(self, request: dict[str, Any]) -> RenderedViews:
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, json.dumps(list(map(str, sys.path)))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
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
        views = Views(*(Markup(part.decode()) for part in parts))
        return RenderedViews(views, answer["version"], answer["seconds"])

    def _kill(self) -> None:
        if self._process is not None:
            with contextlib.suppress(OSError), self._process:
                self._process.kill()
            self._process = None


def main() -> None:
    """Runs in the child process, and answers the requests of `RenderProcess`."""
    from threadpoolctl import threadpool_limits

    import veritune.tuner.service.page.contents  # noqa: F401  Now, so that no rendering's time includes it.

    os.nice(10)
    threadpool_limits(1)  # Leave the other cores to the server.
    gc.disable()  # The collector would walk all the records again and again while they are read.
    database = None
    with contextlib.suppress(BrokenPipeError), open(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # A stray print must not get into the answers.
        while select.select([sys.stdin], [], [], _IDLE_S)[0] and (line := sys.stdin.readline()):
            request = json.loads(line)
            try:
                database = database or Database(request["db"])
                views, version, seconds = _render(database, PageFilter(request["kernel"], request["device"]))
            except VerituneError as error:
                _send(answers, {"error": str(error)})
                continue
            parts = [view.encode() for view in views]
            _send(answers, {"sizes": list(map(len, parts)), "version": version, "seconds": seconds}, *parts)
            gc.collect()


def _render(database: Database, chosen: PageFilter) -> RenderedViews:
    started = time.thread_time()
    views = rendering.render_views(database, chosen, live=True)
    return RenderedViews(views, digest("".join(views).encode()), time.thread_time() - started)


def _send(pipe: IO[bytes], header: dict[str, Any], *parts: bytes) -> None:
    pipe.writelines([json.dumps(header).encode(), b"\n", *parts])
    pipe.flush()
