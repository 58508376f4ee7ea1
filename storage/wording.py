"""Error messages, and pieces of them, that several layers share."""

import difflib
from collections.abc import Iterable, Sequence

from veritune.storage.errors import InputError


def listing(names: Iterable[object]) -> str:
    """`a, b and c`."""
    *others, last = [str(name) for name in names] or ["none"]
    return f"{', '.join(others)} and {last}" if others else last


def counted(count: int, noun: str) -> str:
    """`1 entry`, `2 entries`."""
    return f"{count} {noun if count == 1 else noun[:-1] + 'ies' if noun.endswith('y') else noun + 's'}"


def duration(time_us: float) -> str:
    if time_us < 1e3:
        return f"{time_us:.1f} us"
    return f"{time_us / 1e3:.2f} ms" if time_us < 1e6 else f"{time_us / 1e6:.2f} s"


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append when `word` looks like a misspelling, else nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f' Did you mean "{close[0]}"?' if close else ""


def refuse_unknown_sizes(kernel: str, given: Iterable[str], known: Sequence[str]) -> None:
    for size in given:
        if size not in known:
            raise InputError(f'{kernel} has no size "{size}". Its sizes are {listing(known)}.')
