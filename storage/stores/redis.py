"""The shared store: a Redis server. Each partition is a hash, and a sorted set lists the partitions."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis.backoff import ExponentialBackoff
from redis.retry import Retry

from veritune.storage.records import FORMAT, newer_format
from veritune.storage.retry import RESTART
from veritune.storage.stores.base import Key, Row, Tally, tally
from veritune.storage.stores.local_copy import LocalCopy
from veritune.storage.stores.redis_address import Address
from veritune.storage.stores.redis_tally import tally_on_server

log = logging.getLogger("veritune")

_PAGE = 500
# A server says nothing while it runs a transaction. This many rows earn it another second.
_ROWS_A_SECOND = 2000


class RedisStore:
    def __init__(self, url: str, *, timeout: float) -> None:
        self._address, self._timeout, self._has_written = Address(url), timeout, False
        self.name, self._redis = self._address.name, self._address.client(min(timeout, 5.0))
        self._format, self._partitions, self._records = (
            f"{self._address.prefix}:{key}" for key in ("format", "partitions", "records:")
        )

    @property
    def server(self) -> str:
        """The same for every user of this database. A store that has one gets a local copy."""
        return self._address.server

    def add(self, rows: Sequence[Row]) -> int:
        added = self._write([], rows)
        if (copy := LocalCopy(self.server)).is_usable():
            copy.learn(rows)
        return added

    def exchange(self, removed: Sequence[Key], added: Sequence[Row]) -> None:
        self._write(removed, added)
        for names in _pages(list(dict.fromkeys(partition for partition, _ in removed))):
            # The name of an empty partition does no harm, so it stays if a writer comes in between.
            with self._errors("written"), suppress(redis.WatchError), self._redis.pipeline() as transaction:
                transaction.watch(*(self._records + name for name in names))
                if empty := [name for name, size in self._each("hlen", names) if not size]:
                    transaction.multi()
                    transaction.zrem(self._partitions, *empty).execute()

    def read(self, partitions: Sequence[str]) -> list[Row]:
        found = self._each("hgetall", list(dict.fromkeys(partitions)))
        return [
            Row(name, id.decode(errors="replace"), body) for name, rows in found for id, body in rows.items()
        ]

    def scan(self, prefix: str = "") -> Iterator[Row]:
        for names in self._names(prefix):
            yield from self.read(names)

    def first(self, start: str) -> str | None:
        with self._errors("read"):
            names = self._redis.zrangebylex(self._partitions, b"[" + start.encode(), "+", start=0, num=1)
            return str(names[0].decode()) if names else None

    def keys(self, prefix: str) -> Iterator[Key]:
        for names in self._names(prefix):
            for name, ids in self._each("hkeys", names):
                yield from ((name, id.decode(errors="replace")) for id in ids)

    def tallies(self, prefix: str, depth: int) -> dict[str, Tally]:
        self.read([])
        # Redis 6 refuses, as does any server to a user who may not run scripts.
        with self._errors("read"), suppress(redis.ResponseError):
            return tally_on_server(self._redis, self._partitions, self._records, _span(prefix), depth)
        return tally(self.keys(prefix), depth)

    def _write(self, removed: Sequence[Key], rows: Sequence[Row]) -> int:
        self.read([])
        with self._errors("written"):
            extra_s = (len(rows) + len(removed)) // _ROWS_A_SECOND
            transaction = (self._address.client(5.0 + extra_s) if extra_s else self._redis).pipeline()
            for row in rows:
                transaction.hsetnx(self._records + row.partition, row.id, row.body)
            for partition, id in removed:
                transaction.hdel(self._records + partition, id)
            for names in _pages(list(dict.fromkeys(row.partition for row in rows))):
                transaction.zadd(self._partitions, dict.fromkeys(names, 0))
            transaction.set(self._format, FORMAT, nx=True)
            added = sum(transaction.execute()[: len(rows)])
            if not self._has_written and not (rows and rows[0].partition.startswith("miss/")):
                self._has_written = True
                self._warn_unless_durable()
                # Adding is idempotent, so a job that has begun can ride out a restart of the server.
                tries = int(min(self._timeout, RESTART.total_s) / RESTART.longest_s)
                self._redis.set_retry(Retry(ExponentialBackoff(RESTART.longest_s, RESTART.first_s), tries))
            return int(added)

    def _each(self, command: str, names: Sequence[str]) -> list[tuple[str, Any]]:
        """One command's answer for each partition, in one round trip."""
        with self._errors("read"):
            pipeline = self._redis.pipeline(transaction=False)
            pipeline.get(self._format)
            for name in names:
                getattr(pipeline, command)(self._records + name)
            version, *answers = pipeline.execute()
        self._check(version)
        return list(zip(names, answers, strict=True))

    def _names(self, prefix: str) -> Iterator[list[str]]:
        start, end = _span(prefix)
        while True:
            with self._errors("read"):
                names = self._redis.zrangebylex(self._partitions, start, end, start=0, num=_PAGE)
            yield [name.decode(errors="replace") for name in names]
            if len(names) < _PAGE:
                return
            start = b"(" + names[-1]

    def _check(self, version: bytes | None) -> None:
        if version is not None and version != str(FORMAT).encode():
            raise newer_format(f"The database {self.name}", version.decode(errors="replace"))

    def _warn_unless_durable(self) -> None:
        try:
            info = self._redis.info()
        except redis.ResponseError:
            return  # Managed servers and narrow ACLs may refuse INFO.
        needs = [] if info.get("aof_enabled", 1) else ['"appendonly yes"']
        if info.get("maxmemory_policy", "noeviction") != "noeviction":
            needs.append('"maxmemory-policy noeviction"')
        if needs:
            log.warning("%s can lose records. To be a database it needs %s.", self.name, " and ".join(needs))

    @contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError, UnicodeError) as error:
            raise self._address.failure(error, verb) from None


def _span(prefix: str) -> tuple[bytes, bytes]:
    return b"[" + prefix.encode(), b"(" + prefix.encode() + b"\xff"


def _pages(names: list[str]) -> Iterator[list[str]]:
    return (names[start : start + _PAGE] for start in range(0, len(names), _PAGE))
