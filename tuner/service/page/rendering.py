"""From a database to its page."""

from markupsafe import Markup

import veritune
from veritune.storage.database import Database
from veritune.storage.errors import VerituneError
from veritune.storage.records import now
from veritune.storage.selection import Selection
from veritune.tuner.service.page import templating
from veritune.tuner.service.page.fleet import fleet, unreadable_fleet
from veritune.tuner.service.page.views import Views, views
from veritune.tuner.service.queue.models import Queue


def render(database: Database, queue: Queue | None, *, live: bool, selection: Selection | None = None) -> str:
    """The whole page, which needs no other file."""
    selection = selection or Selection()
    drawn = views(database, selection, live=live)
    try:
        jobs = fleet(queue, selection.kernel, live=live)
    except VerituneError as error:
        jobs = unreadable_fleet(error)
    return page(database.store.name, drawn, jobs, live=live)


def page(name: str, drawn: Views, jobs: Markup, *, live: bool, trouble: str | None = None) -> str:
    whole = templating.fill(
        "page.html",
        name=name,
        views=drawn,
        fleet=jobs,
        live=live,
        trouble=trouble,
        now=now(),
        version=veritune.__version__,
        policy=templating.policy(live=live),
        style=templating.style(),
        script=templating.script(live=live),
    )
    return str(whole)
