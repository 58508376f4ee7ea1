"""Lets concurrent requests share one blocking read of the database."""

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
WAIT_S = 2.0  # The longest that a request waits for its batch.


class Batcher(Generic[K, T]):
    """Calls `work` once with the keys of all waiting requests, so each costs less as the load grows.

    A request never gets the result of a batch that began before it asked. The batches run on a thread of
    their own, because an outage fills the server's thread pool with blocked requests.
    """

    def __init__(self, work: Callable[[set[K]], T], database: str) -> None:
        self._work, self._database = work, database
        self._waiting = queue.SimpleQueue[tuple[Iterable[K], asyncio.Future[T]]]()
        self._thread = threading.Thread(target=self._serve, name="veritune-batches", daemon=True)

    async def run(self, keys: Iterable[K] = ()) -> T:
        """Returns the result of the next batch, which covers these keys and those of other requests."""
        if self._thread.ident is None:
            self._thread.start()
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.put((keys, future))
        try:
            async with asyncio.timeout(WAIT_S):
                return await future
        except TimeoutError:
            raise DatabaseError(
                f"The database {self._database} is too slow, locked, or not answering."
            ) from None

    def _serve(self) -> None:
        while True:
            batch = [self._waiting.get()]
            batch += [self._waiting.get() for _ in range(self._waiting.qsize())]
            if batch := [(keys, future) for keys, future in batch if not future.done()]:
                outcome: T | Exception
                try:
                    outcome = self._work({key for keys, _ in batch for key in keys})
                except Exception as error:
                    outcome = error
                futures = [future for _, future in batch]
                with contextlib.suppress(RuntimeError):  # The server has stopped.
                    futures[0].get_loop().call_soon_threadsafe(_resolve, futures, outcome)


def read_partitions(store: Store, names: Iterable[str]) -> defaultdict[str, list[Row]]:
    """Reads partitions in one round trip, and returns their rows by partition.

    They are sorted, which puts entries first and lifts before revocations, as `queries.DECIDING` demands.
    """
    rows = defaultdict[str, list[Row]](list)
    for row in store.read(sorted(names)):
        rows[row.partition].append(row)
    return rows


def _resolve(futures: list[asyncio.Future[T]], outcome: T | Exception) -> None:
    for future in futures:
        if future.done():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
