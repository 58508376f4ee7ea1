"""Numbers and users' text, as the page writes them."""

import re
from collections.abc import Iterable

from veritune.storage import wording
from veritune.storage.records import Scope
from veritune.storage.selection import unusual_arguments
from veritune.storage.stores.urls import redact_text
from veritune.storage.values import canonical, digest
from veritune.storage.wording import counted
from veritune.tuner.service.page import bounds

# Control characters, halves of surrogate pairs, and marks that would turn the text after them around.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def plain(text: str) -> str:
    """Printable, of a bounded length, and without passwords."""
    is_long = len(text) > bounds.CHARACTERS
    if is_long:
        text = text[: bounds.CHARACTERS]
        if "://" in (last := "".join(text.split()[-1:])):  # Half a URL is not told from its password.
            text = text.rstrip().removesuffix(last)
    if "://" in text:
        text = redact_text(text)
    if not text.isprintable():
        text = _UNPRINTABLE.sub("\ufffd", _COLOUR.sub("", text).replace("\r\n", "\n"))
    return f"{text}… (cut short)" if is_long else text


def anchor(*parts: object) -> str:
    """An element's id, which stays the same from one drawing to the next."""
    return "a" + digest(canonical(parts))[:12]


def duration(time_us: float | None) -> str:
    return "" if time_us is None else wording.duration(time_us).replace("us", "µs")


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}x"


def brief(count: int) -> str:
    """`950`, `1.2k`, `34M`."""
    for unit, size in (("G", 10**9), ("M", 10**6), ("k", 10**3)):
        if count >= size:
            return f"{count // size}{unit}" if count >= 10 * size else f"{count * 10 // size / 10:g}{unit}"
    return str(count)


def number(count: int) -> str:
    return f"{count:,}"


def many(count: int, noun: str, plural: str | None = None) -> str:
    """`1 entry`, `12,000 entries`."""
    return f"{count:,} {plural if plural and count != 1 else counted(count, noun).partition(' ')[2]}"


def minute(moment: object) -> str:
    return str(moment or "")[:16].replace("T", " ")


def joined(parts: Iterable[object]) -> str:
    return " · ".join(str(part) for part in parts if part)


def layout(scope: Scope) -> str:
    """The dtype, and the arguments that are not plain tensors of it."""
    return joined([scope.dtype, *unusual_arguments(scope)])
