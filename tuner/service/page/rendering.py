"""Renders the page as HTML: the views of a database's records, its queue, and the document around them."""

import contextlib
import logging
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
from veritune.storage.stores.urls import is_missing_file
from veritune.storage.wording import redact
from veritune.tuner.service.page import charts, heat_maps, limits, templating
from veritune.tuner.service.page.contents import read_contents
from veritune.tuner.service.page.coverage import database_option, read_scopes
from veritune.tuner.service.page.filters import Choices, ShownJob
from veritune.tuner.service.page.limits import Excerpt
from veritune.tuner.service.page.templating import fill
from veritune.tuner.service.queue.client import queue_of
from veritune.tuner.service.queue.models import ACTIVE, ENDED, STATUSES, Queue

log = logging.getLogger("veritune")

_EVERYTHING = "veritune export all.json --trials writes every record."
_JOB_LISTS = (("active", "Running and queued", ACTIVE), ("ended", "Ended", ENDED))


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
        if is_missing_file(database.store) and (database.location or settings.database()):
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
    views = render_views(database, queue, selection, live=live)
    try:
        jobs = render_queue(queue, selection, live=live, options=database_option(database))
    except VerituneError as error:
        jobs = render_unreadable_queue(error)
    return render_document(database.store.name, views, jobs, live=live)


def render_document(
    name: str,
    views: Views,
    queue: Markup,
    *,
    live: bool,
    trouble: str | None = None,
    as_of: str | None = None,
) -> str:
    """Puts the parts together. `trouble` is an error to show, and `as_of` the time of views that are old."""
    parts = {"name": name, "views": views, "queue": queue, "trouble": trouble}
    return _document("page.html", live=live, as_of=as_of if live else now(), **parts)


def render_refusal(message: str, *, wants_token: bool) -> str:
    """Returns the page for a browser whose request was refused."""
    return _document("refusal.html", live=False, message=message, wants_token=wants_token)


def _document(template: str, *, live: bool, **values: object) -> str:
    assets = {"style": templating.style(), "script": templating.script(live=live)}
    policy = templating.policy(live=live)
    return str(fill(template, live=live, version=veritune.__version__, policy=policy, **assets, **values))


def render_views(database: Database, queue: Queue | None, selection: Selection, *, live: bool) -> Views:
    contents, jobs = read_contents(database, selection, may_fold=live), []
    with contextlib.suppress(VerituneError):  # The queue's own section says what is wrong.
        jobs = queue.jobs(STATUSES, 2 * limits.JOBS_SEARCHED) if queue else []
    shown = Choices.of(contents.scopes, [job for job in jobs if ShownJob.of(job, []).is_in(selection)])
    # A live page is fetched again when a filter changes, so its filters also offer what it does not show.
    needs_all = selection.is_filtered and (live or not contents.sections.total)
    known = Choices.of(read_scopes(database), jobs) if needs_all else shown
    if selection.is_filtered and not (live or contents.sections.total):
        log.warning("There is no entry, trial or miss%s. %s", selection, known)
    narrow = "Choose a kernel and a device" if live else "Report on one --kernel and --device"
    values = {
        "database": database,
        "contents": contents,
        "selection": selection,
        "known": known,
        "options": database_option(database),
        "narrow": _EVERYTHING if selection.kernel and selection.device else f"{narrow} to see more.",
        "gain_levels": [f"<{heat_maps.GAIN_STEPS[0]:g}x", *(f"≥{step:g}x" for step in heat_maps.GAIN_STEPS)],
        "plot": charts,
    }
    filters = _render_filters(known if live else shown, selection, live=live)
    return Views(filters, fill("overview.html", **values), fill("kernels.html", **values))


def _render_filters(choices: Choices, selection: Selection, *, live: bool) -> Markup:
    """A live page also offers what its address names, even if nothing matches that."""
    spellings = [selection.device or ""] * live + choices.devices
    devices = {model_name(name): name for name in spellings if name}
    return fill(
        "filters.html",
        live=live,
        kernels=sorted({selection.kernel or "", *choices.kernels} - {""}),
        kernel=selection.kernel,
        devices=sorted(devices.values()),
        device=selection.device and devices.get(model_name(selection.device)),
    )


def render_queue(queue: Queue | None, selection: Selection, *, live: bool, options: str = "") -> Markup:
    """Renders the workers and jobs. They are hidden if there is no queue, and in a report if it is empty.

    `options` are for the commands that it offers.
    """
    if queue is None:
        return fill("queue.html", has_queue=False)
    most, lists = limits.JOBS_SEARCHED if selection.is_filtered else limits.JOBS, []
    workers = queue.workers()
    for id, title, statuses in _JOB_LISTS:
        jobs = [ShownJob.of(job, workers) for job in queue.jobs(statuses, most + 1)]
        chosen = [each for each in jobs if each.is_in(selection)]
        is_cut = len(chosen) > limits.JOBS or len(jobs) > most
        lists.append((id, title, chosen[: limits.JOBS], len(jobs) - len(chosen), is_cut))
    return fill(
        "queue.html",
        has_queue=live or any([workers, *(jobs or others for _, _, jobs, others, _ in lists)]),
        trouble=None,
        live=live,
        selection=selection,
        workers=Excerpt.first(workers, limits.WORKERS),
        states=Counter(worker.state for worker in workers),
        lists=lists,
        options=options,
    )


def render_unreadable_queue(error: VerituneError) -> Markup:
    """Renders an error in place of the queue. A Redis user may be allowed the records and not the queue."""
    return fill("queue.html", has_queue=True, trouble=str(error))
