"""Reads recorded timings in any format that we know, which the contents decide and the name does not."""

import logging
import os
from pathlib import Path
from typing import Any

from veritune.storage.bucket import is_size
from veritune.storage.errors import InputError
from veritune.storage.formats import moe_tables, triton_cache
from veritune.storage.formats.files import MAX_BYTES, is_json, read_text
from veritune.storage.formats.imported import ImportedFile, Labels
from veritune.storage.formats.kernel_tuner import measurements, parse_json
from veritune.storage.formats.recording import Measurement, parse_csv


def read_recording(path: str | os.PathLike[str], *, max_bytes: int = MAX_BYTES) -> list[Measurement]:
    """Each config of our CSV, a Kernel Tuner cache or a T4 file, once, in the order of the file."""
    text = read_text(path, max_bytes, "a recording")
    parse = parse_json if is_json(text) else parse_csv
    if not (rows := parse(text, str(path))):
        raise InputError(f"{path} holds no configs.")
    return rows


# MERGED Telling other tools' files apart, and reading Kernel Tuner's and T4's.

log = logging.getLogger("veritune")

FORMATS = ("vllm", "sglang", "triton", "kernel-tuner", "t4")


def files_in(folder: Path) -> list[Path]:
    """Those that their names give away: a cache or a checkout is full of other JSON files."""
    found = []
    for path in sorted(path for path in folder.rglob("*.json*") if path.is_file()):
        if path.name.removesuffix(".gz").endswith(triton_cache.SUFFIX) or moe_tables.name_of(path):
            found.append(path)
        elif path.name.startswith("E="):
            log.warning("%s was left out: neither vLLM nor SGLang gives a table such a name.", path)
    return found


def read(document: Any, path: Path, labels: Labels, format: str | None) -> ImportedFile:
    found = _format_of(document, path)
    if found is None:
        raise InputError(
            f"{path} is not a file that veritune reads: an export of its own, a mixture-of-experts table, "
            "Triton's autotune cache, a Kernel Tuner cache or T4 results."
        )
    if format not in (None, found) and {format, found} != {"vllm", "sglang"}:
        raise InputError(f"{path} is in the format {found}, not {format}.")
    if found in ("vllm", "sglang"):
        return moe_tables.read(document, path, labels, format or found)
    if found == "triton":
        return triton_cache.read(document, path, labels)
    # T4 has no place for any of these three.
    kernel, device, size = (document.get(key) for key in ("kernel_name", "device_name", "problem_size"))
    sizes = size if isinstance(size, list) else [size]
    shape = labels.shape(sizes if all(map(is_size, sizes)) else [], str(path))
    scope = labels.scope(found, _text(kernel) or path.name.partition(".")[0], _text(device))
    return ImportedFile.measured(str(path), scope, shape, measurements(document, str(path)))


def _text(value: object) -> str:
    return value.strip() if isinstance(value, str) else ""


def _format_of(document: Any, path: Path) -> str | None:
    if not isinstance(document, dict):
        return None
    if "configs_timings" in document:
        return "triton"
    if "cache" in document and "tune_params_keys" in document:
        return "kernel-tuner"
    if isinstance(document.get("results"), list):
        return "t4"
    if moe_tables.name_of(path) or any(key.isdigit() for key in document):
        return moe_tables.tool_of(document, path)
    return None
