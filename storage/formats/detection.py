"""Tells a file's format from its contents, and hands it to that format's reader."""

import logging
import os
from pathlib import Path
from typing import Any

from veritune.storage.errors import InputError
from veritune.storage.formats import kernel_tuner, moe_tables, triton_cache
from veritune.storage.formats.files import MAX_BYTES, is_json, read_text
from veritune.storage.formats.imported import ImportedFile, Labels
from veritune.storage.formats.recording import Measurement, parse_csv

log = logging.getLogger("veritune")

FORMATS = ("vllm", "sglang", "triton", "kernel-tuner", "t4")


def read_recording(path: str | os.PathLike[str], *, max_bytes: int = MAX_BYTES) -> list[Measurement]:
    """Each config of our CSV, a Kernel Tuner cache or a T4 file, once, in the order of the file."""
    text, source = read_text(path, max_bytes, "a recording"), str(path)
    if is_json(text):
        rows = kernel_tuner.measurements(kernel_tuner.load_document(text, source), source)
    else:
        rows = parse_csv(text, source)
    if not rows:
        raise InputError(f"{path} holds no configs.")
    return rows


def read(document: Any, path: Path, labels: Labels, format: str | None) -> ImportedFile:
    """The records of another tool's parsed JSON file. `format`, if it is given, must fit the contents."""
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
    return kernel_tuner.read(document, path, labels, found)


def files_in(folder: Path) -> list[Path]:
    """The files to import from a folder, chosen by name: a cache or a checkout has many other JSON files."""
    found = []
    for path in sorted(path for path in folder.rglob("*.json*") if path.is_file()):
        if path.name.removesuffix(".gz").endswith(triton_cache.SUFFIX) or moe_tables.name_of(path):
            found.append(path)
        elif path.name.startswith("E="):
            log.warning("%s was left out: neither vLLM nor SGLang gives a table such a name.", path)
    return found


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
