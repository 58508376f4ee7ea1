"""The templates, and the style and scripts that go inside the page."""

import base64
import functools
import hashlib
from importlib import resources
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from veritune.storage.selection import model_name
from veritune.storage.values import words
from veritune.storage.wording import listing
from veritune.tuner.service.page import text


def _printed(value: object) -> object:
    """Every value passes here on its way into the page, before it is escaped."""
    return text.plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_printed,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals["anchor"] = text.anchor
_templates.filters.update(
    {each.__name__: each for each in (text.brief, text.duration, text.joined, text.layout, text.many)},
    **{each.__name__: each for each in (text.minute, text.number, text.times, listing, words)},
    bucket=str,
    model=model_name,
    key=functools.partial(quote, safe="", errors="replace"),
)


def fill(template: str, **values: object) -> Markup:
    return Markup(_templates.get_template(template).render(values))


@functools.cache
def _assets(*names: str) -> Markup:
    folder = resources.files(__package__) / "assets"
    return Markup("".join((folder / name).read_text(encoding="utf-8") for name in names))


def style() -> Markup:
    return _assets("page.css")


def script(*, live: bool) -> Markup:
    return _assets("page.js", "live.js") if live else _assets("page.js")


def policy(*, live: bool) -> str:
    """A Content-Security-Policy that admits the page's own style and script, and nothing else."""

    def source(asset: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(asset.encode()).digest()).decode()}'"

    own = f"style-src {source(style())}; script-src {source(script(live=live))}; img-src data:"
    connect = "; connect-src 'self'" if live else ""
    return f"default-src 'none'; {own}{connect}; base-uri 'none'; form-action 'none'"
