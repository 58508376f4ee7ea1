"""Choosing scopes by kernel and device. No record acts outside its scope, so no choice revives an entry."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from veritune.storage import settings
from veritune.storage.errors import InputError
from veritune.storage.records import EntryIndex, Scope
from veritune.storage.values import Shape
from veritune.storage.wording import listing


@dataclass(frozen=True)
class Selection:
    kernel: str | None = None
    device: str | None = None
    trials: bool = True

    def __post_init__(self) -> None:
        if "://" in f"{self.kernel} {self.device}":
            raise InputError("A URL is neither a kernel nor a device. Give a database with --db.")

    def __str__(self) -> str:
        """To append to a noun."""
        return f"{f' for {self.kernel}' if self.kernel else ''}{f' on {self.device}' if self.device else ''}"

    def admits(self, scope: Scope) -> bool:
        return self.kernel in (None, scope.kernel) and is_on(scope, self.device)


def model_name(device: object) -> str:
    """One spelling of a device's model. Other tools put underscores in, and people leave the maker out."""
    words = re.sub(r"[\s_]+", " ", str(device).lower()).strip()
    return words.removeprefix("nvidia ").removeprefix("amd ")


def is_on(scope: Scope, device: object) -> bool:
    """Whether a scope is on the device that a user named. A model's name matches whole: H20 is not H200."""
    if device is None:
        return True
    word = str(device).strip().lower()
    is_gpu = scope.sm_count > 0 or scope.is_imported
    if word.partition(":")[0] in ("cuda", "gpu"):
        return is_gpu
    if word == "cpu" and not is_gpu:
        return (scope.arch == "interpreter") == settings.interpreting()
    return model_name(word) == model_name(scope.device) or word == scope.arch.lower()


def other_devices(scopes: Iterable[Scope], device: object, opening: str = "It has entries") -> str:
    """A sentence to append when no scope is on a device. People say H100 for the "NVIDIA H100 80GB HBM3"."""
    named = [scope for scope in scopes if scope.device]
    if not named or any(is_on(scope, device) for scope in named):
        return ""
    return f" {opening} for {listing(sorted({scope.device for scope in named}))}."


def by_flags(indexes: Sequence[EntryIndex], given: Shape) -> tuple[list[EntryIndex], Shape]:
    """The indexes that have the bool and string arguments in `given`, and the sizes that are left."""
    sizes = {name for index in indexes for name in index.grain}
    flags = {name for index in indexes for name in index.scope.arguments if name in given} - sizes
    chosen = [
        i
        for i in indexes
        if all(i.scope.arguments.get(flag) == json.dumps(given[flag], default=str) for flag in flags)
    ]
    return chosen, {name: value for name, value in given.items() if name not in flags}


def unusual_arguments(scope: Scope, names: Sequence[str] | None = None) -> list[str]:
    """`name: words` for each argument, or each of `names`, that is not a plain tensor of its dtype."""
    texts = ((name, scope.arguments[name]) for name in (scope.arguments if names is None else names))
    described = ((name, text.removeprefix(f"{scope.dtype} ")) for name, text in texts)
    return [f"{name}: {text}" for name, text in described if text != scope.dtype]


def varying_arguments(scopes: Sequence[Scope]) -> list[str]:
    names = dict.fromkeys(name for scope in scopes for name in scope.arguments)
    return [name for name in names if len({scope.arguments.get(name) for scope in scopes}) > 1]


def differences(scopes: Sequence[Scope]) -> list[str]:
    """What sets scopes of one kernel apart, by name."""
    fields = {"device": "hardware", "compiler": "compiler", "code": "code", "dtype": "dtype"}
    found = [word for word, field in fields.items() if len({getattr(scope, field) for scope in scopes}) > 1]
    return found + ([] if "dtype" in found else varying_arguments(scopes))
