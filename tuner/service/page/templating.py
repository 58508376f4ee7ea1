"""Fills in the Jinja templates. It also has their filters, which format numbers and clean users' text."""

import base64
import functools
import hashlib
import re
from collections.abc import Iterable
from importlib import resources
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from veritune.storage import wording
from veritune.storage.selection import model_name
from veritune.storage.values import canonical, digest, words
from veritune.storage.wording import counted, listing, redact_text
from veritune.tuner.service.page import limits

# Control characters, halves of surrogate pairs, and marks that reverse the direction of the text.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def fill(template: str, **values: object) -> Markup:
    return Markup(_templates.get_template(template).render(values))


def style() -> Markup:
    return _assets("page.css")


def script(*, live: bool) -> Markup:
    return _assets("page.js", "live.js") if live else _assets("page.js")


def policy(*, live: bool) -> str:
    """Returns a Content-Security-Policy that allows the page's own style and script, and nothing else."""

    def source(asset: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(asset.encode()).digest()).decode()}'"

    own = f"style-src {source(style())}; script-src {source(script(live=live))}; img-src data:"
    connect = "; connect-src 'self'" if live else ""
    return f"default-src 'none'; {own}{connect}; base-uri 'none'; form-action 'none'"


def plain(text: str) -> str:
    """Cuts text to the limit, and removes passwords and unprintable characters."""
    is_long = len(text) > limits.CHARACTERS
    if is_long:
        text = text[: limits.CHARACTERS]
        if "://" in (last := "".join(text.split()[-1:])):  # The password of half a URL cannot be found.
            text = text.rstrip().removesuffix(last)
    if "://" in text:
        text = redact_text(text)
    if not text.isprintable():
        text = _UNPRINTABLE.sub("\ufffd", _COLOUR.sub("", text).replace("\r\n", "\n"))
    return f"{text}… (cut short)" if is_long else text


def anchor(*parts: object) -> str:
    """Returns an element's id, which stays the same from one rendering to the next."""
    return "a" + digest(canonical(parts))[:12]


def duration(time_us: float | None) -> str:
    return "" if time_us is None else wording.duration(time_us).replace("us", "µs")


def times(ratio: float | None) -> str:
    if ratio is None:
        return ""
    return wording.times(ratio) if ratio < 10 else f"{ratio:.{1 if ratio < 100 else 0}f}x"


def brief(count: int) -> str:
    """Abbreviates a count, as in `950`, `1.2k` or `34M`."""
    for unit, size in (("G", 10**9), ("M", 10**6), ("k", 10**3)):
        if count >= size:
            return f"{count // size}{unit}" if count >= 10 * size else f"{count * 10 // size / 10:g}{unit}"
    return str(count)


def number(count: int) -> str:
    return f"{count:,}"


def many(count: int, noun: str, plural: str | None = None) -> str:
    """Writes a count with its noun, as in `1 entry` or `12,000 entries`."""
    return f"{count:,} {plural if plural and count != 1 else counted(count, noun).partition(' ')[2]}"


def minute(moment: object) -> str:
    return str(moment or "")[:16].replace("T", " ")


def joined(parts: Iterable[object]) -> str:
    return " · ".join(str(part) for part in parts if part)


@functools.cache
def _assets(*names: str) -> Markup:
    folder = resources.files(__package__) / "assets"
    return Markup("".join((folder / name).read_text(encoding="utf-8") for name in names))


def _finalize(value: object) -> object:
    """Cleans every value that a template prints, before Jinja escapes it."""
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_finalize,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals["anchor"] = anchor
for _filter in (brief, duration, joined, listing, many, minute, number, times, words):
    _templates.filters[_filter.__name__] = _filter
_templates.filters.update(model=model_name, key=functools.partial(quote, safe="", errors="replace"))
