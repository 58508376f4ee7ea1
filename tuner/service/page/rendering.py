"""Renders the page as HTML: the views of a database's records, its queue, and the document around them."""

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
from veritune.tuner.service.page.limits import Excerpt
from veritune.tuner.service.page.templating import fill
from veritune.tuner.service.queue.client import queue_of
from veritune.tuner.service.queue.models import ACTIVE, STATUSES, Queue

_EVERYTHING = "veritune export --trials writes every record."
_JOB_LISTS = (
    ("active", "Running and queued", ACTIVE),
    ("ended", "Ended", tuple(status for status in STATUSES if status not in ACTIVE)),
)


class Views(NamedTuple):
    """The parts of the page that come from records. Each is one element, whose id is the field's name."""

    filters: Markup = Markup('<div id="filters"></div>')
    overview: Markup = Markup('<section id="overview" hidden></section>')
    kernels: Markup = Markup('<div id="kernels"></div>')


def write_report(database: Database, file: str, selection: Selection, *, force: bool = False) -> Path:
    """Writes the page to a file. After an error the file is as it was before."""
    if "://" in file:
        raise InputError(f'"{redact(file)}" is a URL. Name a file to write, and give the database with --db.')
    path = Path(os.path.expanduser(file))
    with files.reported("read"):
        # A missing file reads as empty, which would hide a misspelt name. Only the default may be missing.
        if is_missing_file(database) and (database.location or settings.database()):
            raise InputError(f"There is no file {database.store.name}.")
    refuse_to_overwrite(path, database.store.name, "a report", _starts_a_report, force=force)
    with files.replacing(path) as written:
        written.write(render(database, queue_of(database), live=False, selection=selection).encode())
    return path


def _starts_a_report(text: str) -> bool:
    return (
        text.startswith("<!doctype html>")
        and "<title>veritune: " in text
        and "Content-Security-Policy" in text
    )


def render(database: Database, queue: Queue | None, *, live: bool, selection: Selection | None = None) -> str:
    """Returns the whole page, with its style and script inside it."""
    selection = selection or Selection()
    views = render_views(database, selection, live=live)
    try:
        fleet = render_fleet(queue, selection.kernel, live=live)
    except VerituneError as error:
        fleet = render_unreadable_fleet(error)
    return render_document(database.store.name, views, fleet, live=live)


def render_document(name: str, views: Views, fleet: Markup, *, live: bool, trouble: str | None = None) -> str:
    """Puts the parts together. `trouble` is an error to show at the top."""
    document = fill(
        "page.html",
        name=name,
        views=views,
        fleet=fleet,
        live=live,
        trouble=trouble,
        now=now(),
        version=veritune.__version__,
        policy=templating.policy(live=live),
        style=templating.style(),
        script=templating.script(live=live),
    )
    return str(document)


def render_views(database: Database, selection: Selection, *, live: bool) -> Views:
    # These import numpy. A server does without it, as another process renders its views.
    from veritune.tuner.service.page import charts, heat_maps
    from veritune.tuner.service.page.contents import read_contents

    contents = read_contents(database, selection)
    narrow = "Choose a kernel and a device" if live else "Report on one --kernel and --device"
    values = {
        "contents": contents,
        "selection": selection,
        "narrow": _EVERYTHING if selection.kernel and selection.device else f"{narrow} to see more.",
        "gain_levels": [f"<{heat_maps.GAIN_STEPS[0]:g}x", *(f"≥{step:g}x" for step in heat_maps.GAIN_STEPS)],
        "plot": charts,
    }
    # A live page is fetched again when a filter changes, so its filters also offer what it does not show.
    others = [index.scope for index in database.indexes()] if live and str(selection) else []
    kernels = {selection.kernel or "", *contents.kernels, *(scope.kernel for scope in others)}
    spellings = [selection.device or "", *(scope.device for scope in others), *contents.devices]
    devices = {model_name(name): name for name in spellings if name}
    filters = fill(
        "filters.html",
        live=live,
        kernels=sorted(kernels - {""}),
        kernel=selection.kernel,
        devices=sorted(devices.values() if live else contents.devices),
        device=selection.device and devices[model_name(selection.device)],
    )
    return Views(filters, fill("overview.html", **values), fill("kernels.html", **values))


def render_fleet(queue: Queue | None, kernel: str | None = None, *, live: bool) -> Markup:
    """Renders the workers and jobs. They are hidden if there is no queue, and in a report if it is empty."""
    if queue is None:
        return fill("fleet.html", has_queue=False)
    most, lists = limits.JOBS if kernel is None else limits.JOBS_SEARCHED, []
    workers = queue.workers()
    for id, title, statuses in _JOB_LISTS:
        jobs = queue.jobs(statuses, most + 1)
        chosen = [job for job in jobs if kernel in (None, job.kernel)]
        lists.append((id, title, chosen[: limits.JOBS], len(chosen) > limits.JOBS or len(jobs) > most))
    return fill(
        "fleet.html",
        has_queue=live or any([workers, *(jobs for _, _, jobs, _ in lists)]),
        trouble=None,
        live=live,
        workers=Excerpt.first(workers, limits.WORKERS),
        states=Counter(worker.state for worker in workers),
        lists=lists,
    )


def render_unreadable_fleet(error: VerituneError) -> Markup:
    """Renders an error in place of the fleet. A Redis user may be allowed the records and not the queue."""
    return fill("fleet.html", has_queue=True, trouble=str(error))


def is_missing_file(database: Database) -> bool:
    return isinstance(database.store, sqlite.SqliteStore) and not Path(database.store.name).exists()
