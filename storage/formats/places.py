"""Errors that say where in a file their cause is."""

import contextlib
from collections.abc import Iterator

from veritune.storage.errors import InputError


@contextlib.contextmanager
def located(place: str | None) -> Iterator[None]:
    """Puts a place, such as `shapes.csv, line 3`, in front of any `InputError`."""
    try:
        yield
    except InputError as error:
        if not place:
            raise
        raise InputError(f"{place}: {error}") from error
