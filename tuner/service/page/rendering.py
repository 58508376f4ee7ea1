"""The parts of the page that come from a database's records."""

import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from markupsafe import Markup

import veritune
from veritune.storage import settings
from veritune.storage.database import Database
from veritune.storage.errors import InputError, VerituneError
from veritune.storage.formats import files
from veritune.storage.records import now
from veritune.storage.selection import Selection, model_name
from veritune.storage.sharing.exporting import refuse_to_overwrite
from veritune.storage.stores import sqlite
from veritune.storage.wording import redact
from veritune.tuner.service.page import limits, templating
from veritune.tuner.service.page.limits import Some
from veritune.tuner.service.page.templating import fill
from veritune.tuner.service.queue.client import queue_of
from veritune.tuner.service.queue.models import ACTIVE, STATUSES, Queue

_EVERYTHING = "veritune export --trials writes every record."


class Filter(Selection):
    """A reader's choice among the names on a page, which may look like anything, a URL too."""

    def __post_init__(self) -> None:
        pass


class Views(NamedTuple):
    """Each is one element, whose id is the field's name."""

    filters: Markup = Markup('<div id="filters"></div>')
    overview: Markup = Markup('<section id="overview" hidden></section>')
    kernels: Markup = Markup('<div id="kernels"></div>')


def views(database: Database, selection: Selection, *, live: bool) -> Views:
    # Not at the top: a server has its views drawn by another process, and needs no numpy.
    from veritune.tuner.service.page import charts, heat_maps
    from veritune.tuner.service.page.contents import survey

    found = survey(database, selection)
    narrow = "Choose a kernel and a device" if live else "Report on one --kernel and --device"
    values = {
        "survey": found,
        "selection": selection,
        "narrow": _EVERYTHING if selection.kernel and selection.device else f"{narrow} to see more.",
        "gain_levels": [f"<{heat_maps.GAIN_STEPS[0]:g}x", *(f"≥{step:g}x" for step in heat_maps.GAIN_STEPS)],
        "plot": charts,
        "gain_bar": charts.gain_bar,
        "coverage": charts.coverage,
    }
    # A live page asks again when a filter changes, so it also offers what it does not hold.
    others = [index.scope for index in database.indexes()] if live and str(selection) else []
    kernels = {selection.kernel or "", *found.kernels, *(scope.kernel for scope in others)}
    spellings = [selection.device or "", *(scope.device for scope in others), *found.devices]
    devices = {model_name(name): name for name in spellings if name}
    filters = fill(
        "filters.html",
        live=live,
        kernels=sorted(kernels - {""}),
        kernel=selection.kernel,
        devices=sorted(devices.values() if live else found.devices),
        device=selection.device and devices[model_name(selection.device)],
    )
    return Views(filters, fill("overview.html", **values), fill("kernels.html", **values))


_LISTS = (
    ("active", "Running and queued", ACTIVE),
    ("ended", "Ended", tuple(status for status in STATUSES if status not in ACTIVE)),
)


def fleet(queue: Queue | None, kernel: str | None = None, *, live: bool) -> Markup:
    """One element, whose id is "fleet". It is hidden with no queue, and in a file if the queue is empty."""
    if queue is None:
        return fill("fleet.html", has_queue=False)
    workers, lists = queue.workers(), []
    for id, title, statuses in _LISTS:
        read = limits.JOBS if kernel is None else limits.JOBS_SEARCHED
        jobs = queue.jobs(statuses, read + 1)
        chosen = [job for job in jobs if kernel in (None, job.kernel)]
        lists.append((id, title, chosen[: limits.JOBS], len(chosen) > limits.JOBS or len(jobs) > read))
    return fill(
        "fleet.html",
        has_queue=live or any([workers, *(jobs for _, _, jobs, _ in lists)]),
        trouble=None,
        live=live,
        workers=Some.first(workers, limits.WORKERS),
        states=Counter(worker.state for worker in workers),
        lists=lists,
    )


def unreadable_fleet(error: Exception) -> Markup:
    """Credentials may open a database's records and not its queue."""
    return fill("fleet.html", has_queue=True, trouble=str(error))


def write_report(database: Database, file: str, selection: Selection) -> Path:
    """Writes the file whole, or leaves what was there."""
    if "://" in file:
        raise InputError(f'"{redact(file)}" is a URL. Name a file to write, and give the database with --db.')
    path = Path(os.path.expanduser(file))
    with files.reported("read"):
        # An absent file reads as empty, and a misspelt name would go unseen. The default one is made later.
        if is_absent(database) and (database.location or settings.database()):
            raise InputError(f"There is no file {database.store.name}.")
    refuse_to_overwrite(path, database.store.name, "report.html")
    with files.replacing(path) as written:
        written.write(render(database, queue_of(database), live=False, selection=selection).encode())
    return path


def is_absent(database: Database) -> bool:
    return isinstance(database.store, sqlite.SqliteStore) and not Path(database.store.name).exists()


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
