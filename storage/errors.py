"""The errors that users can do something about, as opposed to bugs."""

import contextlib
from collections.abc import Iterator


class VerituneError(Exception):
    """The base of every error that veritune raises on purpose."""


class InputError(VerituneError, ValueError):
    """An argument, a setting or a file cannot be used. The message names it."""


class DatabaseError(VerituneError):
    """A database that cannot be reached, read or written."""


class Outage(DatabaseError):
    """A server that is down or busy. Unlike a wrong password or a damaged record, this may pass by itself."""


class NotPrimary(Outage):
    """A Redis server that has become a replica, as in a failover. A new connection may reach the primary."""


class Full(DatabaseError):
    """A server that has no memory left for new records."""


class NewerFormat(DatabaseError):
    """A database, file or record of a format version that this veritune does not know."""


def unreadable(database: str, damage: DatabaseError) -> DatabaseError:
    """Adds the database's name to the error about one of its records."""
    return DatabaseError(f"The database {database} cannot be read. {damage}")


@contextlib.contextmanager
def located(place: str | None) -> Iterator[None]:
    """Puts a place, such as `shapes.csv, line 3`, in front of any `InputError`."""
    try:
        yield
    except InputError as error:
        if not place:
            raise
        raise InputError(f"{place}: {error}") from error
