"""Blocking work that many requests wait for at once."""

import asyncio
import contextlib
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

from veritune.storage.errors import DatabaseError
from veritune.storage.stores.base import Row, Store

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
WAIT_S = 2.0


class Batcher(Generic[K, T]):
    """One thread does `work` for all who asked since its last turn began, so a rush makes each cheaper.

    Nobody gets the result of a turn that began before they asked, and nobody waits for long. The thread is
    its own, so that it takes no part in the queue of requests that an outage leaves waiting.
    """

    def __init__(self, work: Callable[[set[K]], T], database: str) -> None:
        self._work, self._database = work, database
        self._asked = queue.SimpleQueue[tuple[Iterable[K], asyncio.Future[T]]]()
        self._thread = threading.Thread(target=self._serve, name="veritune-batches", daemon=True)

    async def run(self, keys: Iterable[K] = ()) -> T:
        if self._thread.ident is None:
            self._thread.start()
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._asked.put((keys, future))
        try:
            async with asyncio.timeout(WAIT_S):
                return await future
        except TimeoutError:
            raise DatabaseError(
                f"The database {self._database} is too slow, locked, or not answering."
            ) from None

    def _serve(self) -> None:
        while True:
            batch = [self._asked.get()]
            batch += [self._asked.get() for _ in range(self._asked.qsize())]
            if batch := [(keys, future) for keys, future in batch if not future.done()]:
                outcome: T | Exception
                try:
                    outcome = self._work({key for keys, _ in batch for key in keys})
                except Exception as error:
                    outcome = error
                futures = [future for _, future in batch]
                with contextlib.suppress(RuntimeError):  # The server has stopped.
                    futures[0].get_loop().call_soon_threadsafe(_settle, futures, outcome)


def read_partitions(store: Store, names: Iterable[str]) -> defaultdict[str, list[Row]]:
    rows = defaultdict[str, list[Row]](list)
    for row in store.read(list(names)):
        rows[row.partition].append(row)
    return rows


def _settle(futures: list[asyncio.Future[T]], outcome: T | Exception) -> None:
    for future in futures:
        if future.done():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
