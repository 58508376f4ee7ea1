"""Reading a job file. This needs neither torch nor the kernels: `plan` then holds the job against them."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from veritune.storage.database import Database
from veritune.storage.errors import InputError, located
from veritune.storage.formats.files import read_text
from veritune.storage.formats.shapes import ShapesFile
from veritune.storage.wording import listing, suggestion
from veritune.tuner.jobs.job_schema import Section, listed, validated
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.request import Part, Request, Sweep

MAX_BYTES = 1 << 20
# tomllib takes quadratic time over the parts of a dotted key.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")
_RIVALS = {"trials": "exhaustive", "exhaustive": "trials"}
_OF_THE_WHOLE = ("db", "device", "seconds")
# Each key's value, and the place that it came from.
_Settings = dict[str, tuple[Any, str | None]]


def read_job(
    path: str | os.PathLike[str], flags: Mapping[str, Any] | None = None, only: str | None = None
) -> Request:
    """A job file, with every file of shapes that it names.

    Args:
        flags: Settings that replace the file's wherever it has them. Their paths are the caller's own.
        only: A kernel's name, to leave the others out.
    """
    flags, folder = flags or {}, Path(path).parent
    job = validated(_document(path), str(path))
    top = _settings(job, f"{path}: ")
    whole = {name: top.pop(name)[0] for name in _OF_THE_WHOLE if name in top}
    if "db" in whole and "db" not in flags:
        with located(f"{path}: db"):
            whole["db"] = _database(whole["db"], folder)
    whole |= {name: flags[name] for name in _OF_THE_WHOLE if name in flags}
    given: _Settings = {name: (value, None) for name, value in flags.items() if name not in _OF_THE_WHOLE}
    if "seconds" in flags:
        given["seconds"] = None, None  # It lifts each kernel's own limit.

    tables = [(f"{path}: kernels[{at}]", table) for at, table in enumerate(job.kernels)]
    layered = [(place, _over(_settings(table, f"{place}."), top)) for place, table in tables]
    chosen = _chosen(layered or [(str(path), top)], only, str(path))
    parts = [_part(_over(given, settings), place, folder) for place, settings in chosen]
    return Request(parts, device_place=None if "device" in flags else f"{path}: device", **whole)


def _document(path: str | os.PathLike[str]) -> dict[str, Any]:
    text = read_text(path, MAX_BYTES, "a job file")
    try:
        if _LONG_KEY.search(text):
            raise RecursionError
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = " Is the file cut short?" if "end of document" in str(error) else ""
        hint = " For a file of shapes, use --shapes." if re.search(r"\.(csv|tsv|json)", str(path)) else hint
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be a job file.") from error
    except ValueError as error:
        raise InputError(f"{path} holds a number that is too long to read.") from error


def _settings(section: Section, prefix: str) -> _Settings:
    names = section.model_fields_set - {"kernels"}
    return {name: (getattr(section, name), f"{prefix}{name}") for name in names}


def _over(upper: _Settings, lower: _Settings) -> _Settings:
    """A number of trials and an exhaustive search are one setting, so either replaces the other."""
    replaced = {rival for name, rival in _RIVALS.items() if name in upper and upper[name][0]}
    return {name: setting for name, setting in lower.items() if name not in replaced} | upper


def _chosen(tables: list[tuple[str, _Settings]], only: str | None, path: str) -> list[tuple[str, _Settings]]:
    for place, settings in tables:
        if "kernel" not in settings:
            raise InputError(f'{place} names no kernel. Add a line such as kernel = "reduce".')
    addresses = [str(settings["kernel"][0]) for _, settings in tables]
    names = [address.rpartition(":")[2] for address in addresses]
    if only is not None and only not in (*addresses, *names):
        known = listing(dict.fromkeys(names))
        raise InputError(f'{path} has no kernel "{only}". Its kernels are {known}.{suggestion(only, names)}')
    return [table for table, *both in zip(tables, addresses, names, strict=True) if only in (None, *both)]


def _part(settings: _Settings, place: str, folder: Path) -> Part:
    if not settings.keys() & {"shapes", "sizes"}:
        raise InputError(f'{place} has no shapes. Add shapes = [{{ n = 64 }}], or shapes = "shapes.csv".')
    address, address_place = settings.pop("kernel")
    if re.search(r"\.py(:\w*)?$", address) and "://" not in address:
        address = _beside(address, folder)
    shapes, shapes_place = settings.pop("shapes", ([], None))
    sources: list[Sweep | ShapesFile] = []
    for at, shape in enumerate(shapes):
        if isinstance(shape, str):
            with located(shapes_place):
                sources.append(ShapesFile(_beside(shape, folder)))
        else:
            sources.append(_sweep(shape, f"{shapes_place}[{at}]"))
    sizes, dtypes = _sweep(*settings.pop("sizes", ({}, None))), settings.pop("dtype", ([], None))[0]
    options = {name: value for name, (value, _) in settings.items() if value is not None}
    with located(place):
        Options(**options)
    return Part(address, sources, sizes, dtypes, options, address_place)


def _sweep(table: Mapping[str, Any], place: str | None) -> Sweep:
    return Sweep(place, {name: listed(value) for name, value in table.items()})


def _beside(path: str, folder: Path) -> str:
    return str(folder / os.path.expanduser(path))


def _database(location: str, folder: Path) -> str:
    Database(location)  # It opens nothing, and refuses a host:port, which would pass for a file below.
    if "://" not in location:
        return _beside(location, folder)
    scheme, _, rest = location.partition(":///")
    is_relative = scheme.lower() == "sqlite" and Database(location).store.name == str(Path(rest).absolute())
    return _beside(rest, folder) if is_relative else location
