"""What a server keeps of the page, so that any number of readers cost it little."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

from markupsafe import Markup

from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, VerituneError
from veritune.tuner.service.page.drawer import Drawer, Drawing
from veritune.tuner.service.page.fleet import fleet, unreadable_fleet
from veritune.tuner.service.page.report import is_absent
from veritune.tuner.service.page.views import Filter
from veritune.tuner.service.queue.models import Queue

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
