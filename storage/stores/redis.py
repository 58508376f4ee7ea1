"""The store that a team shares: a Redis server."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl, urlencode

import redis
from redis.backoff import ExponentialBackoff
from redis.exceptions import MasterDownError
from redis.retry import Retry

from veritune.storage.errors import DatabaseError, Full, InputError, NotPrimary, Outage
from veritune.storage.partitions import are_misses
from veritune.storage.records import FORMAT, newer_format
from veritune.storage.retry import FAILOVER, RESTART
from veritune.storage.stores.base import Key, Row, RowTally, tally
from veritune.storage.stores.local_copy import LocalCopy
from veritune.storage.wording import listing, redact, split_path, suggestion

log = logging.getLogger("veritune")

_PAGE = 500
# The server is silent while it runs a transaction, so it gets a second more for this many rows.
_ROWS_A_SECOND = 2000
_PREFIX = re.compile(r"[\w.:{}/-]{1,200}")
_OUTAGES = (redis.ConnectionError, redis.TimeoutError, OSError)
# The codes of a server that was the primary. redis-py has no type for the last, nor in an aborted EXEC.
_DEMOTED = re.compile(r"\b(READONLY|MASTERDOWN|NOREPLICAS) ")
_USUAL_OPTIONS = ("prefix", "ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
# Partitions or rows for each run of the script, during which the server answers nobody else.
_TALLY_PAGE = 5000
# Lua's numbers are doubles, so an id is summed as four parts of 32 bits.
_TALLY_SCRIPT = """
local names = redis.call('ZRANGEBYLEX', KEYS[1], ARGV[1], ARGV[2], 'LIMIT', 0, ARGV[3])
local groups, last, seen = {}, {}, 0
for _, name in ipairs(names) do
  local group, rows = name:match(ARGV[5]) or name, redis.call('HGETALL', ARGV[4] .. name)
  if group ~= last[1] then last = {group, 0, 0, 0, 0, 0, 0}; groups[#groups + 1] = last end
  for n = 1, #rows, 2 do
    last[2] = last[2] + 1
    last[3] = last[3] + tonumber(redis.sha1hex(rows[n + 1]):sub(1, 8), 16)
    for i = 1, 4 do last[3 + i] = last[3 + i] + (tonumber(rows[n]:sub(8 * i - 7, 8 * i), 16) or 0) end
  end
  seen = seen + math.max(#rows / 2, 1)
  if seen >= tonumber(ARGV[3]) then return {name, groups} end
end
return {'', groups}
"""
# A full server refuses a transaction, even one that only removes. But a script that has written may go on.
_EXCHANGE_SCRIPT = """
local added = 3 + 2 * ARGV[2]
for i = 3, added - 1, 2 do redis.call('HDEL', ARGV[1] .. ARGV[i], ARGV[i + 1]) end
for i = added, #ARGV, 3 do
  redis.call('HSET', ARGV[1] .. ARGV[i], ARGV[i + 1], ARGV[i + 2])
  redis.call('ZADD', KEYS[1], 0, ARGV[i])
end
"""


class RedisStore:
    """Keeps each partition in a hash, and their names in a sorted set. A write is one transaction."""

    def __init__(self, url: str, *, timeout: float) -> None:
        self.address, self._timeout, self._has_written = RedisAddress(url), timeout, False
        self._redis, self._failover = self.address.client(min(timeout, 5.0)), FAILOVER
        self.name, self.server = self.address.name, self.address.server
        self._format, self._partitions, self._records = (
            f"{self.address.prefix}:{key}" for key in ("format", "partitions", "records:")
        )

    def add(self, rows: Sequence[Row]) -> int:
        added = self._write([], rows)
        if (copy := LocalCopy(self.server)).is_usable():
            copy.learn(rows)
        return added

    def exchange(self, removed: Sequence[Key], added: Sequence[Row]) -> None:
        try:
            self._write(removed, added)
        except Full:
            self._exchange_when_full(removed, added)
        for names in _pages(list(dict.fromkeys(partition for partition, _ in removed))):
            # The name of an empty partition does no harm, so it stays if a writer comes in between or
            # the server is still full.
            refused = suppress(redis.WatchError, redis.OutOfMemoryError)
            with self._errors("written"), refused, self._redis.pipeline() as transaction:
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

    def tallies(self, prefix: str, depth: int) -> dict[str, RowTally]:
        self.read([])  # Checks the format.
        # Redis 6 cannot run the script, and no server runs it for a user who may not run scripts.
        with self._errors("read"), suppress(redis.ResponseError):
            return self._tally_on_server(prefix, depth)
        return tally(self.scan(prefix), depth)

    def _tally_on_server(self, prefix: str, depth: int) -> dict[str, RowTally]:
        """Lets two databases find that they agree without sending their rows."""
        (start, end), pattern = _span(prefix), "^" + "/".join(["[^/]*"] * depth)
        found: dict[str, RowTally] = {}
        while True:
            last, groups = self._redis.eval_ro(
                _TALLY_SCRIPT, 1, self._partitions, start, end, _TALLY_PAGE, self._records, pattern
            )
            for name, rows, checksum, *parts in (group for group in groups if group[1]):
                before = found.get(name := name.decode(errors="replace"), RowTally())
                total = sum(part << shift for part, shift in zip(parts, (96, 64, 32, 0), strict=True))
                found[name] = RowTally(before.rows + rows, before.total + total, before.checksum + checksum)
            if not last:
                return found
            start = b"(" + last

    def _write(self, removed: Sequence[Key], rows: Sequence[Row]) -> int:
        added = self._failover.call(lambda: self._transact(removed, rows))
        if not self._has_written and not are_misses(rows):
            self._has_written = True
            with self._errors("written"):
                self._warn_unless_durable()
            # Adding a row twice does no harm, so a job that has begun can wait for a restart or a failover.
            self._failover = replace(FAILOVER, total_s=min(self._timeout, RESTART.total_s))
            tries = int(self._failover.total_s / RESTART.longest_s)
            self._redis.set_retry(Retry(ExponentialBackoff(RESTART.longest_s, RESTART.first_s), tries))
        return added

    def _transact(self, removed: Sequence[Key], rows: Sequence[Row]) -> int:
        self.read([])  # Checks the format.
        with self._errors("written"):
            extra_s = (len(rows) + len(removed)) // _ROWS_A_SECOND
            transaction = (self.address.client(5.0 + extra_s) if extra_s else self._redis).pipeline()
            for row in rows:
                put = transaction.hset if row.is_whole else transaction.hsetnx
                put(self._records + row.partition, row.id, row.body)
            for partition, id in removed:
                transaction.hdel(self._records + partition, id)
            for names in _pages(list(dict.fromkeys(row.partition for row in rows))):
                transaction.zadd(self._partitions, dict.fromkeys(names, 0))
            transaction.set(self._format, FORMAT, nx=True)
            return int(sum(transaction.execute()[: len(rows)]))

    def _exchange_when_full(self, removed: Sequence[Key], added: Sequence[Row]) -> None:
        """Only adding needs the script, which a team's users may not be allowed to run."""
        with self._errors("written"):
            client = self.address.client(5.0 + len(removed) // _ROWS_A_SECOND)
            if added:
                parts = (part for row in (*removed, *added) for part in row)
                client.eval(_EXCHANGE_SCRIPT, 1, self._partitions, self._records, len(removed), *parts)
                return
            pipeline = client.pipeline(transaction=False)
            for partition, id in removed:
                pipeline.hdel(self._records + partition, id)
            pipeline.execute()

    def _each(self, command: str, names: Sequence[str]) -> list[tuple[str, Any]]:
        """One command's answer for each partition, in one round trip."""
        with self._errors("read"):
            pipeline = self._redis.pipeline(transaction=False)
            pipeline.get(self._format)
            for name in names:
                getattr(pipeline, command)(self._records + name)
            version, *answers = pipeline.execute()
        if version is not None and version != str(FORMAT).encode():
            raise newer_format(f"The database {self.name}", version.decode(errors="replace"))
        return list(zip(names, answers, strict=True))

    def _names(self, prefix: str) -> Iterator[list[str]]:
        """The names of the partitions under a prefix, a page at a time."""
        start, end = _span(prefix)
        while True:
            with self._errors("read"):
                names = self._redis.zrangebylex(self._partitions, start, end, start=0, num=_PAGE)
            yield [name.decode(errors="replace") for name in names]
            if len(names) < _PAGE:
                return
            start = b"(" + names[-1]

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

    def _errors(self, verb: str) -> AbstractContextManager[None]:
        return self.address.errors(self._redis, verb)


def _span(prefix: str) -> tuple[bytes, bytes]:
    """The bounds for ZRANGEBYLEX of the names that start with a prefix."""
    return b"[" + prefix.encode(), b"(" + prefix.encode() + b"\xff"


def _pages(names: list[str]) -> Iterator[list[str]]:
    return (names[start : start + _PAGE] for start in range(0, len(names), _PAGE))


class RedisAddress:
    """A Redis URL: its server, credentials and key prefix. Its `name` and its errors hold no password."""

    def __init__(self, url: str) -> None:
        self.name = redact(url)
        self._secrets: list[str] = []
        # Redis would take the start of such a password for the host, and name it in its errors.
        if any(mark in split_path(url)[0].partition("://")[2].rpartition("@")[0] for mark in "/?#"):
            raise self._malformed()
        server, _, query = url.partition("?")
        number = server.partition("://")[2].partition("/")[2].strip("/")
        if number and not number.isdigit() and not server.lower().startswith("unix:"):
            # redis-py would silently use database 0.
            raise InputError(f"{self.name} must end in a database's number. For a name, write ?prefix=NAME.")
        self._options = dict(parse_qsl(query, keep_blank_values=True))
        self.prefix = self._options.pop("prefix", "veritune").removesuffix(":")
        if not _PREFIX.fullmatch(self.prefix):
            raise InputError(f"The prefix of {self.name} must be letters, digits and any of _ - . : / {{ }}.")
        self._url = f"{server}?{urlencode(self._options)}"

    def client(self, wait: float) -> Any:
        """A client that waits `wait` seconds for an answer. It connects when it is first used."""
        try:
            client: Any = redis.Redis.from_url(self._url, socket_connect_timeout=wait, socket_timeout=wait)
            client.set_retry(Retry(ExponentialBackoff(), 1, (redis.ConnectionError,)))
            options = client.connection_pool.connection_kwargs
            options["decode_responses"] = False  # Records are bytes.
            client.connection_pool.connection_class(**options)  # Refuses unknown ones, without connecting.
        except (ValueError, TypeError, redis.RedisError) as error:
            raise self._bad_option(str(error)) or self._malformed() from None
        where = [options.get(part) for part in ("host", "path", "port", "db")]
        self.server = repr([*where[:2], int(where[2] or 6379), int(where[3] or 0), self.prefix])
        self._secrets = [value for name, value in options.items() if "password" in name and value]
        return client

    @contextmanager
    def errors(self, client: redis.Redis, verb: str) -> Iterator[None]:
        """Turns redis-py's errors into ours: an `Outage` if it may pass. `verb` is "read" or "written"."""
        try:
            yield
        except (redis.RedisError, OSError, UnicodeError) as error:
            if isinstance(failure := self._failure(error, verb), NotPrimary):
                # All its connections lead to that server, and one that only reads would never find out.
                client.connection_pool.disconnect(inuse_connections=False)
                client.connection_pool.reset()
            raise failure from None

    def _failure(self, error: Exception, verb: str) -> DatabaseError:
        cause = str(error)
        for secret in self._secrets:  # A server that does not know a command quotes its arguments.
            cause = re.sub(rf"(?<![\w.]){re.escape(secret)}(?![\w.])", "***", cause)
        cause = " ".join(cause.split()).rpartition("caused error: ")[2].rstrip(".")
        hint = ""
        if isinstance(error, redis.AuthenticationError):
            verb, hint = "opened", " Give the user and the password as in redis://user:password@host:6379."
        elif isinstance(error, redis.exceptions.NoPermissionError):
            hint = f" These credentials are read-only, or not for the keys {self.prefix}:*."
        elif isinstance(error, redis.OutOfMemoryError):
            hint = " Run `veritune prune`, or raise its maxmemory."
        elif isinstance(error, redis.ConnectionError | redis.TimeoutError):
            was_writing, verb = verb == "written", "reached"
            if "CERTIFICATE_VERIFY_FAILED" in cause:
                hint = " Name its authority's certificate, as in rediss://host:6379?ssl_ca_certs=ca.pem."
            elif re.search("reset by peer|closed by server|Broken pipe", cause):
                if was_writing:
                    hint = " A server does that to an import larger than its client-query-buffer-limit."
                elif self.name.startswith("redis:"):
                    hint = " If the server speaks TLS, write rediss://."
        kind = DatabaseError
        if isinstance(error, redis.ReadOnlyError | MasterDownError) or _DEMOTED.search(cause):
            kind, hint = NotPrimary, " Name the primary, by an address that follows it in a failover."
        elif isinstance(error, redis.OutOfMemoryError):
            kind = Full
        elif isinstance(error, _OUTAGES) or cause.startswith("BUSY "):  # It is running a long script.
            kind = DatabaseError if isinstance(error, redis.AuthenticationError) else Outage
        return kind(f"The database {self.name} cannot be {verb}: {cause}.{hint}")

    def _bad_option(self, refusal: str) -> InputError | None:
        """Our error for an option of the URL that redis-py has refused, and quoted in its message."""
        quoted = (name for name in self._options if re.search(f"['`]{re.escape(name)}['`]", refusal))
        if (name := next(quoted, None)) is None:
            return None
        if "Invalid value" in refusal:
            return InputError(f'The option "{name}" of {self.name} has a value that it cannot take.')
        if name.startswith("ssl_") and not self.name.startswith("rediss:"):
            return InputError(f'The option "{name}" of {self.name} is for TLS. Write rediss://.')
        hint = suggestion(name, _USUAL_OPTIONS) or f" The usual ones are {listing(_USUAL_OPTIONS)}."
        return InputError(f'{self.name} has the unknown option "{name}".{hint}')

    def _malformed(self) -> InputError:
        return InputError(
            f"{self.name} is not a Redis URL such as redis://user:password@host:6379/0. "
            "In a password, percent-encode / ? # [ and ]."
        )
