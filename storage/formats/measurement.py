"""One row of a recording, whichever format it came in."""

import sys
from dataclasses import dataclass
from typing import Any

from veritune.storage.errors import InputError
from veritune.storage.values import Config, Status


@dataclass(frozen=True)
class Measurement:
    """One config's recorded outcome. Only an `ok` one has a time."""

    config: Config
    status: Status
    time_us: float | None = None
    compile_s: float | None = None


def shown(value: object) -> str:
    """A value from a file, short enough for a message."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def is_number(value: Any) -> bool:
    """Whether it is an int or a float that a finite float can hold."""
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def checked_time(value: Any, where: str, name: str, to_us: float = 1.0) -> float:
    if not is_number(value) or not 0 < value * to_us <= sys.float_info.max:
        found = "missing" if value is None else shown(value)
        raise InputError(f"{where}: {name} is {found}. A config that ran needs a time above zero.")
    return float(value * to_us)


def checked_config(values: Any, where: str) -> Config:
    if not isinstance(values, dict) or not values:
        raise InputError(f"{where} has no config: it needs a value for at least one parameter.")
    for name, value in values.items():
        if not (value is None or isinstance(value, bool | str) or is_number(value)):
            raise InputError(
                f"{where}: {shown(name)} is {shown(value)}. "
                "A parameter is a finite number, a bool, a string or null."
            )
    return values
