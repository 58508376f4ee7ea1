"""A job as it was asked for, by a command line or a file, before any kernel is loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from veritune.storage.formats.shapes import ShapesFile


@dataclass(frozen=True)
class Sweep:
    """Every combination of these values of the sizes, and of `dtype`. `place` is None on a command line."""

    place: str | None
    values: Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Part:
    """One kernel's share of a job. `sizes` and `dtypes` fill in what each of its `shapes` leaves out."""

    address: str
    shapes: Sequence[Sweep | ShapesFile]
    sizes: Sweep
    dtypes: Sequence[str]
    options: Mapping[str, Any]  # Arguments of `vt.tune`. `seconds` is this part's own limit.
    place: str | None = None  # Of the address.


@dataclass(frozen=True)
class Request:
    parts: Sequence[Part]
    db: str | None = field(default=None, repr=False)
    device: str | None = None
    seconds: float | None = None
    device_place: str | None = None
