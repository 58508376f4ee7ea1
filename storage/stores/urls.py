"""From what a user calls a database to its store."""

import os
import re
from pathlib import Path

from veritune.storage import settings
from veritune.storage.errors import InputError
from veritune.storage.stores.base import Store


def redact(url: str) -> str:
    """A URL with its passwords hidden, also where it is too malformed to parse."""
    url = re.sub(r"(?i)(password=)[^&]*", r"\1***", url)
    url = re.sub(r"(?s)^([\w+.-]+://[\w.-]*:)(?!\d+(?:[/?]|$))[^@]+$", r"\1***", url)  # Its @ is missing.
    return re.sub(r"(?s)^([A-Za-z][\w+.-]*:/+)?(?:([\w.-]*):)?.*@", _hide, url)


def redact_text(text: str) -> str:
    """A message with the passwords of its URLs hidden, whatever the user typed them in place of."""
    return re.sub(r"[A-Za-z][\w+-]*://\S*[^\s.,:;\"')]", lambda url: redact(url[0]), text)


def _hide(match: re.Match[str]) -> str:
    scheme, user = match.groups()
    return f"{scheme or ''}{'' if user is None else user + ':'}***@"


def open_store(location: str | os.PathLike[str] | None, *, timeout: float) -> Store:
    """The store at a Redis URL or a file's path; else at VERITUNE_DB, else in the user's data folder."""
    from veritune.storage.stores.sqlite import SqliteStore

    text = settings.database() if location is None else os.fspath(location).strip()
    if text is None:
        return SqliteStore(settings.default_database(), timeout=timeout, make_folder=True)
    scheme, is_url, rest = text.partition("://")
    if is_url and scheme.lower() in ("redis", "rediss", "unix"):
        from veritune.storage.stores.redis import RedisStore

        return RedisStore(f"{scheme.lower()}://{rest}", timeout=timeout)
    if is_url and scheme.lower() in ("sqlite", "file"):
        # As in SQLAlchemy, three slashes start a relative path, unless it is plainly an absolute one.
        is_absolute = scheme.lower() == "file" or (len(Path(rest).parts) > 2 and Path(rest).parent.is_dir())
        text = re.sub("^/+", "/", rest if is_absolute else rest.removeprefix("/"))
    elif is_url or not text or re.match(r"(?i)rediss?:|[^/]*:.*@|[\w.-]+:\d+(/\d*)?$", text):
        raise InputError(f'"{redact(text)}" is not a database. Give a file\'s path, or redis://host:port.')
    if text.lower().endswith(".json"):
        raise InputError(f"{text} is named like a JSON file. A database file is SQLite: name it *.db.")
    return SqliteStore(Path(text).expanduser(), timeout=timeout)
