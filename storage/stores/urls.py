"""Opens the store at a URL or a path. A store whose library is slow to import is imported when needed."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from veritune.storage import settings
from veritune.storage.errors import InputError
from veritune.storage.stores.base import Store
from veritune.storage.stores.sqlite import SqliteStore
from veritune.storage.wording import redact

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

Location: TypeAlias = "str | os.PathLike[str] | Traversable"
JSON_SUFFIXES = (".json", ".json.gz")
_MISTYPED_URL = r"(?i)(rediss?|https?):|rediss?/.*@|[^/]*:.*@|[\w.-]+:\d+(/\d*)?$"


def open_store(location: "Location | None", *, timeout: float = 60.0) -> Store:
    """The store at a location. Without one: at VERITUNE_DB, or else in the user's data folder."""
    if not (location is None or isinstance(location, str | os.PathLike)):
        return _json_store(location)
    text = settings.database() if location is None else os.fspath(location).strip()
    if text is None:
        return SqliteStore(settings.default_database(), timeout=timeout, make_folder=True)
    scheme, is_url, rest = text.partition("://")
    scheme = scheme.lower() if is_url else ""
    if scheme in ("redis", "rediss", "unix"):
        from veritune.storage.stores.redis import RedisStore

        return RedisStore(f"{scheme}://{rest}", timeout=timeout)
    if scheme in ("http", "https"):
        from veritune.storage.stores.http import HttpStore

        return HttpStore(f"{scheme}://{rest}", timeout=timeout)
    if scheme in ("sqlite", "file"):
        # As in SQLAlchemy, three slashes start a relative path, unless it is plainly an absolute one.
        is_absolute = scheme == "file" or (len(Path(rest).parts) > 2 and Path(rest).parent.is_dir())
        text = re.sub("^/+", "/", rest if is_absolute else rest.removeprefix("/"))
    elif is_url or not text or re.match(_MISTYPED_URL, text):
        raise InputError(
            f'"{redact(text)}" is not a database. Give a file\'s path, redis://host:6379 or http://host:8470.'
        )
    path = Path(os.path.expanduser(text))  # Path.expanduser raises for a user who does not exist.
    if text.lower().endswith(JSON_SUFFIXES):
        return _json_store(path.absolute())
    return SqliteStore(path, timeout=timeout)


def existing_store(location: Location) -> Store:
    """A store to read from. A missing SQLite file is an error, or a misspelt name would read as empty."""
    store = open_store(location)
    if is_missing_file(store):
        raise InputError(f"There is no file {store.name}.")
    return store


def is_missing_file(store: Store) -> bool:
    """Whether a store is a SQLite file that does not exist, and so reads as empty."""
    return isinstance(store, SqliteStore) and not Path(store.name).exists()


def missing_file_hint(store: Store) -> str:
    """A sentence to end a message that nothing was found, if that is because there is no file."""
    return " That file does not exist." if is_missing_file(store) else ""


def _json_store(file: "Traversable") -> Store:
    from veritune.storage.stores.json_file import JsonStore

    return JsonStore(file)
