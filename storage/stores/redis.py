"""The shared store: a Redis server. Each partition is a hash, and a sorted set lists the partitions."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import redis
from redis.backoff import ExponentialBackoff
from redis.retry import Retry

from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.records import FORMAT, newer_format
from veritune.storage.stores.base import Row
from veritune.storage.stores.urls import redact

log = logging.getLogger("veritune")

_FORMAT_KEY, _PARTITIONS_KEY, _RECORDS = "veritune:format", "veritune:partitions", "veritune:records:"
_PAGE = 500


class RedisStore:
    def __init__(self, url: str, *, timeout: float) -> None:
        self._name, self._timeout, self._has_written = redact(url), timeout, False
        wait = min(timeout, 5.0)
        try:
            # Redis would take the start of such a password for the host, and name it in its errors.
            if any(mark in url.partition("://")[2].rpartition("@")[0] for mark in "/?#"):
                raise ValueError
            self._redis: Any = redis.Redis.from_url(url, socket_connect_timeout=wait, socket_timeout=wait)
            self._redis.set_retry(Retry(ExponentialBackoff(), 1, (redis.ConnectionError,)))
            pool = self._redis.connection_pool
            pool.connection_kwargs["decode_responses"] = False  # Records are bytes.
            pool.connection_class(**pool.connection_kwargs)  # refuses unknown options, without connecting
        except (ValueError, TypeError, redis.RedisError):
            raise InputError(
                f"{self._name} is not a Redis URL such as redis://user:password@host:6379/0. "
                "In a password, percent-encode / ? # [ and ]."
            ) from None

    @property
    def name(self) -> str:
        return self._name

    def add(self, rows: Sequence[Row]) -> int:
        with self._errors("written"):
            self._check(self._redis.get(_FORMAT_KEY))
            transaction = self._redis.pipeline(transaction=True)
            for row in rows:
                transaction.hsetnx(_RECORDS + row.partition, row.id, row.body)
            if rows:
                transaction.zadd(_PARTITIONS_KEY, {row.partition: 0 for row in rows})
            transaction.set(_FORMAT_KEY, FORMAT, nx=True)
            added = sum(transaction.execute()[: len(rows)])
            if not self._has_written:
                self._has_written = True
                self._warn_unless_durable()
                # Adding is idempotent, so a job that has begun can ride out a restart of the server.
                tries = int(min(self._timeout, 10.0))
                self._redis.set_retry(Retry(ExponentialBackoff(cap=1.0, base=0.25), tries))
            return int(added)

    def read(self, partitions: Sequence[str]) -> list[Row]:
        names = list(dict.fromkeys(partitions))
        with self._errors("read"):
            pipeline = self._redis.pipeline(transaction=False)
            pipeline.get(_FORMAT_KEY)
            for name in names:
                pipeline.hgetall(_RECORDS + name)
            version, *hashes = pipeline.execute()
        self._check(version)
        return [
            Row(name, id.decode(errors="replace"), body)
            for name, rows in zip(names, hashes, strict=True)
            for id, body in rows.items()
        ]

    def scan(self, prefix: str = "") -> Iterator[Row]:
        start, end = b"[" + prefix.encode(), b"(" + prefix.encode() + b"\xff"
        while True:
            with self._errors("read"):
                names = self._redis.zrangebylex(_PARTITIONS_KEY, start, end, start=0, num=_PAGE)
            yield from self.read([name.decode() for name in names])
            if len(names) < _PAGE:
                return
            start = b"(" + names[-1]

    def _check(self, version: bytes | None) -> None:
        if version is not None and version != str(FORMAT).encode():
            raise newer_format(f"The database {self._name}", version.decode(errors="replace"))

    def _warn_unless_durable(self) -> None:
        try:
            info = self._redis.info()
        except redis.ResponseError:
            return  # Managed servers and narrow ACLs may refuse INFO.
        needs = [] if info.get("aof_enabled", 1) else ['"appendonly yes"']
        if info.get("maxmemory_policy", "noeviction") != "noeviction":
            needs.append('"maxmemory-policy noeviction"')
        if needs:
            log.warning("%s can lose records. To be a database it needs %s.", self._name, " and ".join(needs))

    @contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError, UnicodeError) as error:
            if isinstance(error, redis.ConnectionError | redis.TimeoutError):
                verb = "reached"
            cause = " ".join(str(error).split()).rpartition("caused error: ")[2].rstrip(".")
            raise DatabaseError(f"The database {self._name} cannot be {verb}: {cause}.") from None
