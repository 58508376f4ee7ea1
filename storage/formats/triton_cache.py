"""Reads the `*.autotune.json` files that `triton.autotune` keeps under `cache_results=True`.

Such a file has the values of a `key` without their names, the tensors' dtypes, and each config's times in ms.
"""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from veritune.storage.errors import InputError
from veritune.storage.formats.imported import (
    ImportedFile,
    Labels,
    Measurement,
    checked_config,
    checked_time,
    distinct,
)
from veritune.storage.values import Value, dtype_name, is_number

SUFFIX = ".autotune.json"


def read(document: dict[str, Any], path: Path, labels: Labels) -> ImportedFile:
    """The records of one file."""
    key, timings = document.get("key"), document["configs_timings"]
    if not isinstance(key, list) or not isinstance(timings, list):
        raise InputError(f'{path}: "key" and "configs_timings" must be lists.')
    dtypes = [part.removeprefix("torch.") for part in key if _is_dtype(part)]
    values = [_plain(part) for part in key if not _is_dtype(part)]
    dtype = None
    with suppress(InputError):
        dtype = dtype_name(next((name for name in dtypes if "float" in name), dtypes[0] if dtypes else ""))
    found = [_measurement(pair, f"{path}, config {number}") for number, pair in enumerate(timings, 1)]
    scope = labels.scope("triton", path.name.partition(".")[0], dtype=dtype, dtypes=" ".join(dtypes))
    shape = labels.shape(values, str(path))
    return ImportedFile.measured(str(path), scope, shape, distinct(filter(None, found)))


def _is_dtype(part: Any) -> bool:
    return isinstance(part, str) and part.startswith("torch.")


def _plain(part: Any) -> Value:
    return part if part is None or isinstance(part, bool | str) or is_number(part) else json.dumps(part)


def _measurement(pair: Any, where: str) -> Measurement | None:
    match pair:
        case [{"kwargs": dict(kwargs), **options}, times]:
            pass
        case _:
            raise InputError(f"{where} must be a pair of a config, with its kwargs, and its times.")
    if options.pop("ir_override", None):
        return None  # Its time belongs to code in another file, which we do not have.
    given = {name: value for name, value in options.items() if value is not None}
    config = checked_config(kwargs | given, where)
    median = times[0] if isinstance(times, list) and times else times
    if median == math.inf:
        return Measurement(config, "failed")
    return Measurement(config, "ok", checked_time(median, where, "its time", 1e3))
