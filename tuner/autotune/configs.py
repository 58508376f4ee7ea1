"""Triton's configs and a call's key, as the plain values that a database holds."""

import enum
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from veritune.storage.values import Value, from_numpy, key_of
from veritune.tuner import compilers
from veritune.tuner.autotune.triton_autotuner import is_dtype
from veritune.tuner.declare.space import plain_value
from veritune.tuner.scope.fingerprint import Fingerprint

# Triton's Config objects, by the key of what is stored of each.
Table = dict[str, Any]


def stored_value(value: Any) -> Value:
    """What JSON cannot hold is stored as text, which is the same in every process."""
    value = compilers.constant(value)
    if isinstance(value, enum.Enum):
        return value.name
    value = from_numpy(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, int | float | str):
        return plain_value(value, "A value")
    if isinstance(value, tuple | list):
        return f"({','.join(str(stored_value(part)) for part in value)})"
    if is_dtype(value) or isinstance(value, torch.dtype):
        return str(value)
    if callable(value):
        return _code_name(value)
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)


@functools.lru_cache(maxsize=256)
def _code_name(function: Callable[..., Any]) -> str:
    """With a fingerprint: two lambdas are two configs, and a hook that changes was not the one checked."""
    package = getattr(function, "__module__", None) or ""
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    return f"{name}@{Fingerprint(function, package=package).digest[:8]}"


def stored_config(config: Any) -> dict[str, Value]:
    hook = {} if config.pre_hook is None else {"pre_hook": config.pre_hook}
    return {name: stored_value(value) for name, value in (config.all_kwargs() | hook).items()}


def table_of(configs: Iterable[Any]) -> Table:
    table: Table = {}
    for config in configs:
        table.setdefault(key_of(stored_config(config)), config)
    return table
