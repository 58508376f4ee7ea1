"""From a database to its queue."""

from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.stores.http import HttpStore
from veritune.storage.stores.redis import RedisStore
from veritune.tuner.service.queue.models import Queue


def queue_of(database: Database) -> Queue | None:
    """None for a SQLite or JSON file. It connects when it is first used."""
    if isinstance(database.store, RedisStore):
        from veritune.tuner.service.queue.redis_queue import RedisQueue

        return RedisQueue(database)
    if isinstance(database.store, HttpStore):
        from veritune.tuner.service.queue.remote import RemoteQueue

        return RemoteQueue(database.store.client)
    return None


def required_queue(database: Database) -> Queue:
    if (queue := queue_of(database)) is None:
        raise InputError(
            f"The queue lives in Redis, and the database {database.store.name} is a file. "
            "Name a server with --db or VERITUNE_DB, as in redis://host:6379. Without one, use tune."
        )
    return queue
