"""Pieces of error messages."""

import difflib
from collections.abc import Iterable


def listing(names: Iterable[object]) -> str:
    """`a, b and c`."""
    *others, last = [str(name) for name in names] or ["none"]
    return f"{', '.join(others)} and {last}" if others else last


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append when `word` looks like a misspelling, else nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f' Did you mean "{close[0]}"?' if close else ""
