"""The connection through which RQ reaches a database's Redis.

RQ reads its key prefix from the environment, once, when it is imported. Ours comes from the database's URL,
and one process may open several databases. So RQ keeps its own names, and this connection renames every key
on the way out: `rq:job:ID` is stored as `veritune:rq:job:ID`.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import redis
from redis.client import Pipeline
from rq.defaults import RQ_KEY_PREFIX

from veritune.storage.stores.redis import RedisAddress

_TIMEOUT_S = 3.0
_RQ_PREFIX = f"{RQ_KEY_PREFIX}:"
# Other commands name one key, in their first argument. RQ's sets of queues and of workers hold keys.
_COMMANDS_WITH_MANY_KEYS = ("DEL", "EXISTS", "WATCH", "SADD", "SREM")


class RqConnection(redis.Redis):
    """A Redis client that keeps RQ's keys under a database's prefix."""

    def __init__(self, address: RedisAddress) -> None:
        super().__init__(connection_pool=address.client(_TIMEOUT_S).connection_pool)
        self._address, self._prefix = address, f"{address.prefix}:rq:"
        # Otherwise RQ asks for the version with INFO, which a narrow ACL refuses.
        setattr(self, "__rq_redis_server_version", (7, 0, 0))

    @contextlib.contextmanager
    def errors(self, verb: str) -> Iterator[None]:
        """Turns redis-py's errors into DatabaseErrors. `verb` is "read" or "written"."""
        try:
            yield
        except (redis.RedisError, OSError) as error:
            raise self._address.failure(error, verb) from None

    def each(self, command: str, keys: Iterable[str], *arguments: Any, **options: Any) -> list[Any]:
        """Runs a command on each key, in one round trip. A key of the wrong type gives None."""
        pipeline = self.pipeline(transaction=False)
        for key in keys:
            getattr(pipeline, command)(key, *arguments, **options)
        answers = pipeline.execute(raise_on_error=False)
        for answer in answers:
            if isinstance(answer, Exception) and "WRONGTYPE" not in str(answer):
                raise answer
        return [None if isinstance(answer, Exception) else answer for answer in answers]

    def execute_command(self, *args: Any, **options: Any) -> Any:
        answer = super().execute_command(*_renamed(args, self._prefix), **options)
        if args[0] != "SMEMBERS":
            return answer
        members = (member.decode(errors="replace") for member in answer)
        return {_with_prefix(member, self._prefix, _RQ_PREFIX) for member in members}

    def pipeline(self, transaction: bool = True, shard_hint: Any = None) -> Pipeline:
        pipeline = _RqPipeline(self.connection_pool, self.response_callbacks, transaction, shard_hint)
        pipeline.prefix = self._prefix
        return pipeline


class _RqPipeline(Pipeline):
    """A pipeline that renames keys as its RqConnection does."""

    prefix: str

    def execute_command(self, *args: Any, **options: Any) -> Any:
        return super().execute_command(*_renamed(args, self.prefix), **options)


def _renamed(command: tuple[Any, ...], prefix: str) -> tuple[Any, ...]:
    end = len(command) if command[0] in _COMMANDS_WITH_MANY_KEYS else 2
    return (command[0], *(_with_prefix(key, _RQ_PREFIX, prefix) for key in command[1:end]), *command[end:])


def _with_prefix(key: Any, old: str, new: str) -> Any:
    return new + key.removeprefix(old) if isinstance(key, str) and key.startswith(old) else key
