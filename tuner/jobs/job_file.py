"""A job as a command line or a TOML file asks for it, and reading such a file.

This needs neither torch nor the kernels. `plan` then checks the job against them.
"""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from veritune.storage.database import Database
from veritune.storage.errors import InputError, located
from veritune.storage.formats.files import read_text
from veritune.storage.formats.shapes import ShapesFile
from veritune.storage.values import dtype_name
from veritune.storage.wording import listing, shown, suggestion
from veritune.tuner.jobs.narrowing import parse_narrowing
from veritune.tuner.jobs.options import Options

MAX_BYTES = 1 << 20
# tomllib takes quadratic time over the parts of a dotted key.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")
_EXCLUDES = {"trials": "exhaustive", "exhaustive": "trials"}
_JOB_KEYS = ("db", "device", "seconds")
# Each key's value, and the place that it came from.
_Settings = dict[str, tuple[Any, str | None]]

_ERRORS_SHOWN = 5
_SYNONYMS = {"name": "kernel", "database": "db", "workloads": "shapes", "budget": "trials"}
_WANTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "a string",
    "dict_type": "a table, such as { n = 64 }",
    "model_type": "a table",
    "list_type": "a list of tables, each under a line [[kernels]]",
}


@dataclass(frozen=True)
class Sweep:
    """Every combination of these values of the sizes, and of `dtype`. `place` is None on a command line."""

    place: str | None
    values: Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class KernelSpec:
    """One kernel's share of a job. `sizes` and `dtypes` fill in what each of its `shapes` leaves out."""

    address: str
    shapes: Sequence[Sweep | ShapesFile]
    sizes: Sweep
    dtypes: Sequence[str]
    options: Mapping[str, Any]  # Arguments of `vt.tune`. `seconds` is this part's own limit.
    place: str | None = None  # Where in a file the address was given.


@dataclass(frozen=True)
class JobSpec:
    """A whole job. `seconds` limits all its parts together."""

    parts: Sequence[KernelSpec]
    db: str | None = field(default=None, repr=False)
    device: str | None = None
    seconds: float | None = None
    device_place: str | None = None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _shape(value: Any) -> Any:
    if not (value and isinstance(value, str | dict)):
        found = "it is empty" if value in ("", {}) else f"it is {shown(value)}"
        raise InputError(f"{found}. Give a table of sizes, such as {{ n = 64 }}, or a file's path.")
    return value


_Text = Annotated[str, Field(min_length=1)]
_Dtypes = Annotated[list[Annotated[str, AfterValidator(dtype_name)]], Field(min_length=1)]
_Shapes = Annotated[list[Annotated[Any, AfterValidator(_shape)]], Field(min_length=1)]


class _KernelTable(BaseModel):
    """A table under `[[kernels]]`. What it leaves out, it takes from the top of the file."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, str_strip_whitespace=True)

    kernel: _Text | None = None
    shapes: Annotated[_Shapes, BeforeValidator(_listed)] = []
    sizes: dict[str, Any] = {}
    dtype: Annotated[_Dtypes, BeforeValidator(_listed)] = []
    trials: int | None = None
    seconds: float | None = None
    timeout: float | None = None
    seed: int = 0
    cache: str = "cold"
    retune: bool = False
    exhaustive: bool = False
    space: Annotated[dict[str, Any], AfterValidator(parse_narrowing)] = {}

    @field_validator("trials", "seconds", "timeout", "seed", "cache")
    @classmethod
    def _check_as_an_option(cls, value: Any, info: ValidationInfo) -> Any:
        Options(**{str(info.field_name): value})
        return value


class _JobTable(_KernelTable):
    """The top of the file."""

    db: _Text | None = None
    device: _Text | None = None
    kernels: list[_KernelTable] = []


def read_job(
    path: str | os.PathLike[str], flags: Mapping[str, Any] | None = None, only: str | None = None
) -> JobSpec:
    """A job file, with every file of shapes that it names.

    Args:
        flags: Settings that replace the file's wherever it has them. Their paths are the caller's own.
        only: A kernel's name, to leave the others out.
    """
    flags, folder = flags or {}, Path(path).parent
    job = _validated(_document(path), str(path))
    top = _settings(job, f"{path}: ")
    whole = {name: top.pop(name)[0] for name in _JOB_KEYS if name in top}
    if "db" in whole and "db" not in flags:
        with located(f"{path}: db"):
            whole["db"] = _database(whole["db"], folder)
    whole |= {name: flags[name] for name in _JOB_KEYS if name in flags}
    given: _Settings = {name: (value, None) for name, value in flags.items() if name not in _JOB_KEYS}
    if "seconds" in flags:
        given["seconds"] = None, None  # It lifts each kernel's own limit.

    tables = [(f"{path}: kernels[{at}]", table) for at, table in enumerate(job.kernels)]
    layered = [(place, _overriding(_settings(table, f"{place}."), top)) for place, table in tables]
    chosen = _chosen(layered or [(str(path), top)], only, str(path))
    parts = [_part(_overriding(given, settings), place, folder) for place, settings in chosen]
    return JobSpec(parts, device_place=None if "device" in flags else f"{path}: device", **whole)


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


def _settings(section: _KernelTable, prefix: str) -> _Settings:
    names = section.model_fields_set - {"kernels"}
    return {name: (getattr(section, name), f"{prefix}{name}") for name in names}


def _overriding(upper: _Settings, lower: _Settings) -> _Settings:
    """A number of trials and an exhaustive search are one setting, so either replaces the other."""
    replaced = {other for name, other in _EXCLUDES.items() if name in upper and upper[name][0]}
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


def _part(settings: _Settings, place: str, folder: Path) -> KernelSpec:
    if not settings.keys() & {"shapes", "sizes"}:
        raise InputError(f'{place} has no shapes. Add shapes = [{{ n = 64 }}], or shapes = "shapes.csv".')
    address, address_place = settings.pop("kernel")
    if re.search(r"\.py(:\w*)?$", address) and "://" not in address:
        address = _relative_to(address, folder)
    shapes, shapes_place = settings.pop("shapes", ([], None))
    sources: list[Sweep | ShapesFile] = []
    for at, shape in enumerate(shapes):
        if isinstance(shape, str):
            with located(shapes_place):
                sources.append(ShapesFile(_relative_to(shape, folder)))
        else:
            sources.append(_sweep(shape, f"{shapes_place}[{at}]"))
    sizes, dtypes = _sweep(*settings.pop("sizes", ({}, None))), settings.pop("dtype", ([], None))[0]
    options = {name: value for name, (value, _) in settings.items() if value is not None}
    with located(place):
        Options(**options)
    return KernelSpec(address, sources, sizes, dtypes, options, address_place)


def _sweep(table: Mapping[str, Any], place: str | None) -> Sweep:
    return Sweep(place, {name: _listed(value) for name, value in table.items()})


def _relative_to(path: str, folder: Path) -> str:
    return str(folder / os.path.expanduser(path))


def _database(location: str, folder: Path) -> str:
    Database(location)  # This opens nothing. It refuses a host:port, which would be taken for a file below.
    if "://" not in location:
        return _relative_to(location, folder)
    scheme, _, rest = location.partition(":///")
    is_relative = scheme.lower() == "sqlite" and Database(location).store.name == str(Path(rest).absolute())
    return _relative_to(rest, folder) if is_relative else location


def _validated(document: Mapping[str, Any], source: str) -> _JobTable:
    try:
        return _JobTable.model_validate(document)
    except ValidationError as failure:
        errors = [f"{_field(error['loc'])}: {_cause(error)}" for error in failure.errors()[:_ERRORS_SHOWN]]
        if failure.error_count() > _ERRORS_SHOWN:
            errors.append(f"And {failure.error_count() - _ERRORS_SHOWN} more.")
        # Not chained: pydantic's own message repeats the input, and with it any password.
        raise InputError(f"{source}: {' '.join(errors)}") from None


def _field(path: tuple[int | str, ...]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


def _cause(error: Mapping[str, Any]) -> str:
    kind, path = error["type"], error["loc"]
    if kind == "value_error":
        return str(error["ctx"]["error"])
    if kind == "extra_forbidden":
        return _unknown(str(path[-1]), list((_KernelTable if len(path) > 1 else _JobTable).model_fields))
    if kind in ("too_short", "string_too_short"):
        return "it is empty."
    if path == ("kernel",) and isinstance(error["input"], list | dict):
        return "it must be one kernel's name. For several, put each under a line [[kernels]]."
    if kind in _WANTED:
        return f"it must be {_WANTED[kind]}, not {shown(error['input'])}."
    return f"{error['msg']}."


def _unknown(key: str, known: list[str]) -> str:
    word = _SYNONYMS.get(key.lower(), key.lower())
    if word in _JobTable.model_fields and word not in known:
        return f"{word} is set for the whole job. Move it above the first [[kernels]]."
    return f"there is no such key.{suggestion(word, known) or f' The keys are {listing(known)}.'}"
