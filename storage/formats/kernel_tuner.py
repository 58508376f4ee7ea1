"""Reads Kernel Tuner's cache files, and results in the T4 format, which it and other tuners write."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from veritune.storage.bucket import is_size
from veritune.storage.errors import InputError
from veritune.storage.formats.files import load_json
from veritune.storage.formats.imported import (
    ImportedFile,
    Labels,
    Measurement,
    checked_config,
    checked_time,
    distinct,
)
from veritune.storage.values import Status, is_number
from veritune.storage.wording import shown

_T4_STATUS: dict[str, Status] = {
    "correct": "ok",
    "correctness": "wrong",
    "compile": "failed",
    "runtime": "failed",
    "timeout": "timeout",
    "constraints": "skipped",
}
_MICROSECONDS = {
    **dict.fromkeys(("s", "seconds"), 1e6),
    **dict.fromkeys(("ms", "milliseconds", "miliseconds"), 1e3),  # Published files have the misspelling.
    **dict.fromkeys(("us", "microseconds"), 1.0),
    **dict.fromkeys(("ns", "nanoseconds"), 1e-3),
}


def read(document: dict[str, Any], path: Path, labels: Labels, tool: str) -> ImportedFile:
    """The records of a file, for `import`. T4 does not name the kernel, the device or the size."""
    kernel, device, size = (document.get(key) for key in ("kernel_name", "device_name", "problem_size"))
    sizes = size if isinstance(size, list) else [size]
    shape = labels.shape(sizes if all(map(is_size, sizes)) else [], str(path))
    scope = labels.scope(tool, _text(kernel) or path.name.partition(".")[0], _text(device))
    return ImportedFile.measured(str(path), scope, shape, measurements(document, str(path)))


def measurements(document: Any, source: str) -> list[Measurement]:
    """Each config of a file in either format, once."""
    if isinstance(document, dict) and "cache" in document:
        return distinct(_cache_measurements(document, source))
    if isinstance(document, dict) and isinstance(document.get("results"), list):
        return distinct(_t4_measurements(document, source))
    raise InputError(
        f'{source} is not a recording: it has neither Kernel Tuner\'s "cache" nor T4\'s "results".'
    )


def load_document(text: str, source: str) -> Any:
    """Parses JSON, including a cache that Kernel Tuner has not finished writing."""
    # Kernel Tuner appends an entry and a comma at a time, and closes two braces only when it ends.
    mended = text.rstrip().removesuffix(",") + "}}" if '"tune_params_keys"' in text else None
    return load_json(text, source, mended=mended)


def _cache_measurements(document: dict[str, Any], source: str) -> Iterator[Measurement]:
    names = document.get("tune_params_keys")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{source}: tune_params_keys must be the list of the parameters' names.")
    for key, entry in _object(document["cache"], f"{source}: cache").items():
        where = f"{source}, entry {shown(key)}"
        if missing := [name for name in names if name not in _object(entry, where)]:
            raise InputError(f"{where} has no value for the parameter {shown(missing[0])}.")
        config = checked_config({name: entry[name] for name in names}, where)
        compile_s = _seconds(entry.get("compile_time"), 1e3)
        # Older versions write a failure's name as the value of the objective, which need not be the time.
        failure = entry.get("__error__") or entry.get(str(document.get("objective")), entry.get("time"))
        if isinstance(failure, str) and failure.endswith("Config"):
            yield Measurement(config, "skipped" if failure == "InvalidConfig" else "failed", None, compile_s)
        else:
            yield Measurement(config, "ok", checked_time(entry.get("time"), where, "time", 1e3), compile_s)


def _t4_measurements(document: dict[str, Any], source: str) -> Iterator[Measurement]:
    metadata = _object(document.get("metadata", {}), f"{source}: metadata")
    to_us = _unit(metadata.get("timeunit", "ms"), source)
    for number, result in enumerate(document["results"], 1):
        where = f"{source}, result {number}"
        config = checked_config(_object(result, where).get("configuration"), where)
        invalidity = result.get("invalidity")
        if not isinstance(invalidity, str) or invalidity not in _T4_STATUS:
            raise InputError(
                f"{where}: invalidity is {shown(invalidity)}. Use one of {', '.join(_T4_STATUS)}."
            )
        status = _T4_STATUS[invalidity]
        if status == "ok" and result.get("correctness") == 0:
            status = "wrong"
        times = _object(result.get("times", {}), f"{where}: times")
        # The schema says compilation_time, and Kernel Tuner writes compilation.
        compile_s = _seconds(times.get("compilation", times.get("compilation_time")), to_us)
        time_us = _t4_time(result, times.get("runtimes"), to_us, where) if status == "ok" else None
        yield Measurement(config, status, time_us, compile_s)


def _t4_time(result: dict[str, Any], runs: Any, to_us: float, where: str) -> float:
    listed = result.get("measurements")
    for measured in listed if isinstance(listed, list) else ():
        if _object(measured, f"{where}: a measurement").get("name") == "time":
            scale = _unit(measured["unit"], where) if measured.get("unit") else to_us
            return checked_time(measured.get("value"), where, "time", scale)
    if not isinstance(runs, list) or not runs:
        raise InputError(f'{where} has neither a measurement named "time" nor runtimes.')
    return sum(checked_time(run, where, "a runtime", to_us) / len(runs) for run in runs)


def _unit(name: Any, where: str) -> float:
    """The microseconds in a unit of time."""
    if not isinstance(name, str) or name.lower() not in _MICROSECONDS:
        raise InputError(f"{where}: the unit of time is {shown(name)}. Use s, ms, us or ns.")
    return _MICROSECONDS[name.lower()]


def _seconds(value: Any, to_us: float) -> float | None:
    return value * (to_us / 1e6) if is_number(value) and value >= 0 else None


def _object(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{where} must be an object, not {shown(value)}.")
    return value


def _text(value: object) -> str:
    return value.strip() if isinstance(value, str) else ""
