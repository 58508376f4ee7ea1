"""A job's `space` option, which narrows a kernel's space to some values of some parameters.

It holds only for the configs that have such a parameter. This module imports no torch.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from veritune.storage.errors import InputError
from veritune.storage.values import Config, Value, canonical, from_numpy, is_number
from veritune.storage.wording import listing, shown, suggestion

log = logging.getLogger("veritune")

Narrowing = dict[str, list[Value]]
_MOST_NAMED = 24  # Values in a message.


def parse_narrowing(given: object) -> Narrowing | None:
    """Checks what a user gave. Its values are sorted, so that one narrowing makes one job."""
    if not isinstance(given, Mapping | None) or not all(isinstance(name, str) for name in given or ()):
        example = '{"num_warps": [4, 8]}'
        raise InputError(f"space must be a dict of value lists, such as {example}, not {shown(given)}.")
    narrowing: Narrowing = {}
    for name, wanted in (given or {}).items():
        is_many = isinstance(wanted, list | tuple | range | set | frozenset)
        values = [from_numpy(value) for value in (wanted if is_many else [wanted])]
        if not values:
            raise InputError(f'"{name}" in space has no values. Give some, or leave it out for all.')
        for value in values:
            if not (value is None or isinstance(value, bool | str) or is_number(value)):
                raise InputError(
                    f'"{name}" in space has {shown(value)}. Use a finite number, a bool, a string or None.'
                )
        narrowing[name] = [value for _, value in sorted({canonical(v): v for v in values}.items())]
    return narrowing or None


def allows(narrowing: Narrowing, config: Config) -> bool:
    """Whether a config, or a part of one, lies inside."""
    return all(_is_among(config[name], values) for name, values in narrowing.items() if name in config)


def describe(narrowing: Mapping[str, Sequence[Value]]) -> str:
    """As on a command line: `num_warps=4,8 BLOCK=64`."""
    return " ".join(f"{name}={','.join(map(str, values))}" for name, values in narrowing.items())


def refuse_unknown(
    narrowing: Narrowing,
    kernel: str,
    grids: Iterable[Mapping[str, Sequence[Value]]],
    *,
    of_values: bool = True,
) -> None:
    """Raises for a parameter that none of a kernel's grids has, and for such a value.

    Without `of_values`, a value gets only a warning.
    """
    known: dict[str, dict[bytes, Value]] = {}
    for grid in grids:
        for name, values in grid.items():
            known.setdefault(name, {}).update((canonical(v), v) for v in values if name in narrowing)
    for name, wanted in narrowing.items():
        if name not in known:
            hint = suggestion(name, known) or f" Its parameters are {listing(known)}."
            raise InputError(f'{kernel}\'s space has no parameter "{name}".{hint}')
        values = list(known[name].values())
        if lacking := [value for value in wanted if not _is_among(value, values)]:
            named = [*map(repr, values[:_MOST_NAMED]), *["others"] * (len(values) > _MOST_NAMED)]
            lack = f"{kernel}'s space has no {name}={lacking[0]!r}"
            if of_values:
                raise InputError(f"{lack}, and a job can only narrow it. It has {listing(named)}.")
            log.warning("%s at this shape. It has %s.", lack, listing(named))


def _is_among(value: Any, values: Iterable[Value]) -> bool:
    """A user may write 1 for 1.0, but not for True."""
    return any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in values)
