"""The parts of the page that come from a database's records."""

from typing import NamedTuple

from markupsafe import Markup

from veritune.storage.database import Database
from veritune.storage.selection import Selection, model_name
from veritune.tuner.service.page.templating import fill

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
    from veritune.tuner.service.page.survey import survey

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
