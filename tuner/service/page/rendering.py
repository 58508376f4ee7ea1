"""From a database to its page."""

from jinja2 import Environment, PackageLoader

from veritune.storage.database import Database

_templates = Environment(loader=PackageLoader(__package__), autoescape=True)


def render(database: Database, queue: object, *, live: bool) -> str:
    """The whole page, which needs no other file."""
    return _templates.get_template("page.html").render(name=database.store.name, entries=database.entries())
