"""Conditions: the plain values that a kernel reads, and that its fingerprint does not hold.

This module says which values are plain, and how one is stored as text. `reading` finds them.
"""

import ast
import contextlib
import copy
import enum
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from types import MappingProxyType
from typing import Any

import torch

from veritune.storage import settings
from veritune.storage.values import digest, from_numpy
from veritune.tuner import compilers
from veritune.tuner.declare.call import Arguments
from veritune.tuner.scope.sources import RANK_VARIABLES

TABLES = (dict, MappingProxyType)
CONTAINERS = (list, tuple, set, frozenset, deque, *TABLES)
UNSET, EMPTY = "unset", "empty"  # A scope leaves these out.
_NEVER_READ = "never read again"
_SCALARS = (int, float, complex, Fraction, Decimal, str, bytes, range, enum.Enum, PurePath)
_PATH = re.compile(r"(/[^/*\n;{}]+)(/[^\n;{}]*)?")
_HARMLESS = re.compile(r"-?\d{1,5}(\.\d+)?|true|false|on|off|yes|no|ieee|tf32(x3)?|", re.IGNORECASE)
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASS|PIN\b|CRED|AUTH", re.IGNORECASE)
# Variables that say which GPU a process has, or where it keeps its own files.
_DEVICES, _OWN_FILES = re.compile(r"\$\w+_VISIBLE_DEVICES"), re.compile(r"CACHE|LOG|TE?MP", re.IGNORECASE)
_NUMBERED_GPU = re.compile(r"cuda:\d+")
_ATTRIBUTE = re.compile(r"\w+(\[[^]]*\])*\.")
_LONGEST, _MOST_NAMES = 40, 48


@dataclass(frozen=True)
class Conditions:
    """The conditions of one call, each as text by its name, such as `settings.factor` or `$TILE`.

    Attributes:
        settings: Those of the process, which are the scope's `conditions`.
        attributes: Those of the arguments, which are among the scope's `arguments`.
        implied: Those that the scope nearly always implies, such as a class's constant as its source has it.
            An entry records them, so that they split no scopes.
    """

    settings: dict[str, str] = field(default_factory=dict)
    attributes: dict[str, str] = field(default_factory=dict)
    implied: dict[str, str] = field(default_factory=dict)

    def agree_with(self, other: "Conditions") -> bool:
        """An implied condition that only one of them has, such as a cached result, is no difference."""
        is_implied = all(other.implied.get(name, text) == text for name, text in self.implied.items())
        return self.settings == other.settings and is_implied


class CodeName(str):
    """The name of a function or a class. Unlike other strings, it is no secret."""


def as_text(name: str, value: Any, *, is_argument: bool = False) -> str | None:
    """A value as it is stored. None for where a log or a cache is kept, and for the process's rank.

    All who share a database can read it, so a string that may be a secret is stored as a digest.
    """
    value = _unwrapped(value)
    if name.startswith("$"):
        text = os.fsdecode(value or b"")
        if value is None or _DEVICES.fullmatch(name) or (_OWN_FILES.search(name) and _PATH.fullmatch(text)):
            return UNSET
        return f'"{text}"' if _HARMLESS.fullmatch(text) and not _SECRET.search(name) else _hidden(text)
    if isinstance(value, CodeName):
        return str(value)
    if is_path(value) or is_rank(name, value):
        return None
    if isinstance(value, str) and _NUMBERED_GPU.fullmatch(value):
        value = torch.device(value)
    if isinstance(value, CONTAINERS) and not value:
        return EMPTY
    text, has_strings = _spelt(value), any(type(part) in (str, bytes) for part in flattened(value))
    is_shown = not has_strings or (is_argument and not _SECRET.search(name))
    return text if is_shown and len(text) <= _LONGEST else _hidden(text)


def shortened(texts: dict[str, str]) -> dict[str, str]:
    """Every record holds its conditions, so those beyond the first few dozen become one digest."""
    if len(texts) <= _MOST_NAMES:
        return texts
    pairs = sorted(texts.items())
    first, rest = dict(pairs[:_MOST_NAMES]), pairs[_MOST_NAMES:]
    return first | {f"{rest[0][0]} or one after it": _hidden(ascii(rest))}


def variable_as_text(name: str) -> str:
    """The present value of an environment variable, such as `$TILE`."""
    return str(as_text(name, settings.raw_variable(os.fsencode(name[1:]))))


def of_dead_inputs(names: Iterable[str]) -> dict[str, str]:
    """The conditions under which a config may overwrite these arguments."""
    return {f"argument {name}": _NEVER_READ for name in names}


def dead_inputs_in(conditions: Mapping[str, str]) -> tuple[str, ...]:
    """The names that `of_dead_inputs` was given, sorted."""
    return tuple(sorted(n.removeprefix("argument ") for n, text in conditions.items() if text == _NEVER_READ))


def is_attribute(name: str) -> bool:
    """Whether a name in a scope's `arguments` is that of an attribute, such as `options.window`."""
    return _ATTRIBUTE.match(name) is not None


def with_attributes(arguments: Arguments, described: Mapping[str, str]) -> Arguments:
    """Gives copies of the objects among arguments the attributes that a scope spells out."""
    arguments = dict(arguments)
    for name, text in described.items():
        argument, *path = name.split(".")
        if path and argument in arguments and all(s.isidentifier() and s[:2] != "__" for s in path):
            with contextlib.suppress(ValueError, SyntaxError, AttributeError, TypeError):  # Then it stays.
                arguments[argument] = _with_attribute(
                    arguments[argument], path, ast.literal_eval(text[:_LONGEST])
                )
    return arguments


def _with_attribute(owner: Any, path: list[str], value: object) -> Any:
    held, name = getattr(owner, path[0]), path[0]
    if path[1:]:
        value = _with_attribute(held, path[1:], value)
    elif not is_plain(held) or _spelt(held) == _spelt(value):
        return owner
    elif isinstance(held, tuple) and isinstance(value, list):
        value = tuple(value)
    if isinstance(owner, tuple):
        return owner._replace(**{name: value})  # type: ignore[attr-defined]
    other = copy.copy(owner)
    if isinstance(value, torch.nn.Module) and name in getattr(owner, "_modules", ()):
        name, value = "_modules", owner._modules | {name: value}
    object.__setattr__(other, name, value)
    return other


def value_in_context(variable: ContextVar[Any]) -> Any:
    """None if it is not set, and has no default. `get(None)` would pass over a default."""
    try:
        return variable.get()
    except LookupError:
        return None


def is_scalar(value: object) -> bool:
    value = _unwrapped(value)
    return value is None or isinstance(value, (*_SCALARS, torch.dtype, torch.device))


def is_plain(value: object) -> bool:
    """Whether a value is made of scalars alone, of which none may be a path."""
    return all(is_scalar(part) and not may_be_path(part) for part in flattened(value))


def may_be_path(value: object) -> bool:
    """Whether a fingerprint leaves a value out, as it does with every string that starts with a slash."""
    value = _unwrapped(value)
    return isinstance(value, PurePath) or (isinstance(value, str) and os.path.isabs(value))


def is_path(value: object) -> bool:
    """Whether a value says where a file is. A comment in C starts with a slash too."""
    match = _PATH.fullmatch(value) if isinstance(value, str) else None
    return isinstance(value, PurePath) or (match is not None and os.path.isdir(match[1]))


def flattened(value: Any, depth: int = 8) -> Iterator[Any]:
    """All that is inside nested containers, keys included."""
    if depth and isinstance(value, CONTAINERS):
        for part in list(value.items() if isinstance(value, TABLES) else value):
            yield from flattened(part, depth - 1)
    else:
        yield value


def copied(value: Any) -> Any:
    """An equal copy of a plain value, in Python's own containers."""
    if isinstance(value, TABLES):
        return {key: copied(part) for key, part in value.items()}
    kind: Any = next((kind for kind in CONTAINERS if isinstance(value, kind)), None)
    return value if kind is None else kind(map(copied, value))


def _unwrapped(value: object) -> Any:
    return from_numpy(compilers.constant(value))


def _hidden(text: str) -> str:
    return f"#{digest(text.encode(errors='surrogateescape'))[:12]}"


def _spelt(value: Any) -> str:
    value = _unwrapped(value)
    if isinstance(value, TABLES):
        return f"{{{', '.join(f'{_spelt(key)}: {_spelt(part)}' for key, part in value.items())}}}"
    if isinstance(value, CONTAINERS):
        parts = [*map(_spelt, value)]
        return f"[{', '.join(sorted(parts) if isinstance(value, set | frozenset) else parts)}]"
    if isinstance(value, enum.Enum):
        return f"{value.name}={_spelt(value.value)}" if is_plain(value.value) else str(value.name)
    return value.type if isinstance(value, torch.device) else ascii(value)


def is_rank(name: str, value: object) -> bool:
    """Whether a value is the process's rank or id. A bare `rank` may be a LoRA's, so its value must agree."""
    word = re.split(r"\W+", name.rstrip("']"))[-1].upper().lstrip("_")
    if type(value) is not int or not RANK_VARIABLES.fullmatch(word):
        return word == "PID" and value == os.getpid()
    ranks = settings.variables_like(RANK_VARIABLES)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        ranks.append(str(torch.distributed.get_rank()))
    return word != "RANK" or str(value) in (ranks or ["0"])
