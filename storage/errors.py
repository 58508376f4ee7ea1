"""The errors that are the user's to mend, as opposed to bugs."""

import contextlib
from collections.abc import Iterator


class VerituneError(Exception):
    """The base of every error that veritune raises on purpose."""


class InputError(VerituneError, ValueError):
    """An argument, a setting or a file that cannot be used. The message names it."""


class DatabaseError(VerituneError):
    """A database that cannot be reached, read or written."""


class Outage(DatabaseError):
    """A server that is down or busy. Unlike a wrong password or a damaged record, this may pass by itself."""


class NewerFormat(DatabaseError):
    """A database, file or record of a format version that this veritune does not know."""


def unreadable(database: str, damage: DatabaseError) -> DatabaseError:
    """Names the database in which a record was found damaged."""
    return DatabaseError(f"The database {database} cannot be read. {damage}")


# MERGED Errors that say where in a file their cause is.


@contextlib.contextmanager
def located(place: str | None) -> Iterator[None]:
    """Puts a place, such as `shapes.csv, line 3`, in front of any `InputError`."""
    try:
        yield
    except InputError as error:
        if not place:
            raise
        raise InputError(f"{place}: {error}") from error
