"""The pieces of messages that all layers share: lists, counts, suggestions, and URLs without passwords."""

import difflib
import re
from collections.abc import Iterable, Sequence

from veritune.storage.errors import InputError


def listing(names: Iterable[object]) -> str:
    """`a, b and c`."""
    *others, last = [str(name) for name in names] or ["none"]
    return f"{', '.join(others)} and {last}" if others else last


def counted(count: int, noun: str) -> str:
    """`1 entry`, `2 entries`, `2 keys`."""
    plural = f"{noun[:-1]}ies" if noun.endswith("y") and noun[-2] not in "aeou" else f"{noun}s"
    return f"{count} {noun if count == 1 else plural}"


def duration(time_us: float) -> str:
    """`12.3 us`, `4.56 ms`, `7.89 s`."""
    if time_us < 1e3:
        return f"{time_us:.1f} us"
    return f"{time_us / 1e3:.2f} ms" if time_us < 1e6 else f"{time_us / 1e6:.2f} s"


def times(ratio: float) -> str:
    """`1.42x`, or `0.0031x` where two decimals would show nothing."""
    return f"{ratio:.2g}x" if ratio < 0.01 else f"{ratio:.2f}x"


def shown(value: object) -> str:
    """A value from a file, short enough for a message."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append when `word` looks like a misspelling, else nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f' Did you mean "{close[0]}"?' if close else ""


def refuse_unknown_sizes(kernel: str, given: Iterable[str], known: Sequence[str]) -> None:
    """Raises an `InputError` for the first name in `given` that is not one of the kernel's sizes."""
    for size in given:
        if size not in known:
            raise InputError(f'{kernel} has no size "{size}". Its sizes are {listing(known)}.')


def redact(url: str) -> str:
    """A URL with its passwords hidden, also where it is too malformed to parse."""
    url = re.sub(r"(?i)(password=|token=)[^&]*", r"\1***", url)
    if "@" in (parts := split_path(url))[1]:
        return redact(parts[0]) + parts[1] if "@" in parts[0] else url
    # This one is for a URL that lacks its @.
    url = re.sub(r"(?s)^([\w+.-]+://[\w.-]*:)(?!\d+(?:[/?]|$))[^@]+$", r"\1***", url)
    return re.sub(r"(?s)^([A-Za-z][\w+.-]*:/+)?(?:([\w.-]*):)?.*@", _without_password, url)


def split_path(url: str) -> tuple[str, str]:
    """What comes before a URL's path, and the rest. That is empty if its slash may be part of a password."""
    host = r"(?:localhost|[\w-]+(?:\.[\w-]+)+)(?::\d+)?"
    found = re.fullmatch(rf"(?is)((?:unix|file|sqlite)://(?:[^/]*@)?|https?://(?:[^/]*@)?{host})(/.*)", url)
    return (found[1], found[2]) if found else (url, "")


def redact_text(text: str) -> str:
    """A message with the passwords of all its URLs hidden. A user may type a URL in any argument's place."""
    return re.sub(r"[A-Za-z][\w+-]*://\S*[^\s.,:;\"')]", lambda url: redact(url[0]), text)


def _without_password(match: re.Match[str]) -> str:
    scheme, user = match.groups()
    return f"{scheme or ''}{'' if user is None else user + ':'}***@"
