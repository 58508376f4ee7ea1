"""Reads files, folders and other databases into a database: everything, or after an error nothing.

The one exception is a broken file in a folder. A cache has many writers, so it is named and skipped.
"""

import io
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from veritune.storage import partitions
from veritune.storage.errors import InputError, VerituneError
from veritune.storage.formats import database_file, files, kernel_tuner, table_rows, triton_cache
from veritune.storage.formats.imported import ImportedFile, Labels
from veritune.storage.formats.table_rows import is_row, subject
from veritune.storage.formats.tables import ENGINES, Table, TableName
from veritune.storage.queries import Queries, ScopeRecords
from veritune.storage.records import Entry, Fact, Replacement
from veritune.storage.selection import Selection
from veritune.storage.sharing.merging import Counts, Merge, contents
from veritune.storage.stores import sqlite
from veritune.storage.stores.base import Store
from veritune.storage.stores.json_file import JsonStore
from veritune.storage.stores.memory import MemoryStore
from veritune.storage.stores.urls import Location, existing_store
from veritune.storage.values import canonical

log = logging.getLogger("veritune")

FORMATS = ("json", "vllm", "sglang", "triton", "kernel-tuner", "t4")
_TUNABLE_OP = re.compile(r'\s*"?(?:Validator"?[,;]"?\w+_VERSION|\w+TunableOp_\w+"?[,;])')
_ESCAPED_SURROGATE, _SURROGATE = re.compile(r"(?i)\\ud[89a-f]"), re.compile("[\ud800-\udfff]")


@files.reported("read")
def import_all(
    database: Queries,
    sources: Sequence["Location | Queries"],
    selection: Selection,
    labels: Labels,
    format: str | None,
    dry_run: bool,
) -> Counts:
    """Reads and checks every source before it writes. `labels` fill in what other tools' files leave out."""
    format = files.format_named(format, FORMATS, "import")
    sources = [each for given in sources for each in (given if isinstance(given, list | tuple) else [given])]
    if not sources or "" in sources:  # An unset shell variable must not import the whole working folder.
        raise InputError("There is nothing to import. Name a file, a folder or a database.")
    merge, imported = Merge(database.store), list[ImportedFile]()
    trials = not isinstance(database.store, JsonStore)
    for source in sources:
        for found in _read(source, labels, format):
            if not isinstance(found, ImportedFile):
                merge.take(found, replace(selection, trials=trials))
            elif not found.scope.device or replace(selection, kernel=None).admits(found.scope):
                imported.append(found)
    if imported:
        merge.take(_records_of(imported, contents(database.store)), Selection(trials=trials))
    counts = merge.counts()
    if counts == Counts():
        log.warning("There are no entries%s to import.", selection)
    if not dry_run:
        merge.write()
    return counts


def _read(source: "Location | Queries", labels: Labels, format: str | None) -> Iterator[Store | ImportedFile]:
    """Our own databases and exports come as stores, and other tools' files as they were parsed."""
    if isinstance(source, Queries):
        yield source.store
    elif not isinstance(source, str | os.PathLike) or "://" in os.fspath(source):
        yield existing_store(source)
    elif (path := Path(os.path.expanduser(source))).is_dir():
        yield from _read_folder(path, labels, format)
    else:
        yield _read_file(path, labels, format)


def _read_folder(folder: Path, labels: Labels, format: str | None) -> list[Store | ImportedFile]:
    """Its files are chosen by name: a cache or a checkout has many other JSON files."""
    found, errors = [], []
    for path in sorted(path for path in folder.rglob("*.json*") if path.is_file()):
        if path.name.removesuffix(".gz").endswith(triton_cache.SUFFIX) or TableName.parse(path):
            try:
                with files.reported("read"):
                    found.append(_read_file(path, labels, format))
            except VerituneError as error:
                errors.append(error)
        elif path.name.startswith("E=") or "device_name=" in path.name:
            log.warning("%s was left out: it is not named as a table with a config for each M is.", path)
    for skipped in errors[0 if found else 1 :]:
        log.warning("%s The file was skipped.", skipped)
    if not found:
        raise errors[0] if errors else InputError(f"The folder {folder} has no table and no *.autotune.json.")
    return found


def _read_file(path: Path, labels: Labels, format: str | None) -> Store | ImportedFile:
    if not path.exists():
        return existing_store(path)  # It may be in a zip file.
    start = files.start_of(path)
    if format is None and start.startswith(sqlite.MAGIC):
        return sqlite.SqliteStore(path, timeout=60)
    if format == "json" or (format is None and database_file.starts_one(start)):
        return JsonStore(path.absolute()).load()
    text = files.decode(files.read_bytes(path))
    if not text.strip():
        raise InputError(f"{path} is empty.")
    if _TUNABLE_OP.match(text):
        raise InputError(
            f"{path} holds the results of PyTorch's TunableOp, which are not supported: they name solutions "
            "of cuBLAS or hipBLAS, and no kernel's configs. PyTorch reads it from PYTORCH_TUNABLEOP_FILENAME."
        )
    if not files.is_json(text):
        raise InputError(f"{path} is neither JSON nor a SQLite database. A CSV file cannot be imported.")
    document = kernel_tuner.load_document(text, str(path))
    if format is None and database_file.is_one(document):
        return MemoryStore(str(path), database_file.read(io.BytesIO(text.encode()), str(path)))
    if _ESCAPED_SURROGATE.search(text) and _SURROGATE.search(json.dumps(document, ensure_ascii=False)):
        raise InputError(f"{path} holds half of a surrogate pair, which is not text.")
    return _read_document(document, text, path, labels, format)


def _read_document(document: Any, text: str, path: Path, labels: Labels, format: str | None) -> ImportedFile:
    """The records of another tool's parsed JSON file. `format`, if it is given, must fit the contents."""
    found = _format_of(document, path)
    if found is None:
        raise InputError(
            f"{path} is not a file that veritune reads: an export of its own, a table of vLLM's or SGLang's, "
            "Triton's autotune cache, a Kernel Tuner cache or T4 results."
        )
    if format not in (None, found) and not {format, found} <= {*ENGINES}:
        raise InputError(f"{path} is in the format {found}, not {format}.")
    if found in ENGINES:
        return table_rows.read(Table.parse(text, path), path, labels, format)
    if found == "triton":
        return triton_cache.read(document, path, labels)
    return kernel_tuner.read(document, path, labels, found)


def _format_of(document: Any, path: Path) -> str | None:
    if not isinstance(document, dict):
        return None
    if "configs_timings" in document:
        return "triton"
    if "cache" in document and "tune_params_keys" in document:
        return "kernel-tuner"
    if isinstance(document.get("results"), list):
        return "t4"
    if TableName.parse(path) or any(key.isdigit() for key in document):
        return "vllm"  # Or SGLang's, which is the same but for its name.
    return None


def _records_of(files: Sequence[ImportedFile], store: Store) -> MemoryStore:
    """The records to add for other tools' files.

    Such a file has no history, so what it says replaces what an earlier import of it said. An entry that has
    not changed keeps its earlier record, so that importing a file twice adds nothing.
    """
    by_scope, facts = defaultdict(list), list[Fact]()
    for file in files:
        by_scope[partitions.place(file.scope)].append(file)
        facts += file.trials
    for place, of_scope in by_scope.items():
        _refuse_rival_tables(of_scope)
        stored = ScopeRecords.of(store, place)
        replaced = {replacement.entry for replacement in stored.replacements}
        subjects = {subject(entry) for file in of_scope for entry in file.entries}
        earlier = [e for e in stored.entries if e.id not in replaced and subject(e) in subjects]
        entries = {_content(entry): entry for file in of_scope for entry in file.entries}
        for entry in earlier:
            if (content := _content(entry)) in entries:
                entries[content] = entry
            else:
                facts.append(Replacement(scope=entry.scope, entry=entry.id))
        facts += entries.values()
    return MemoryStore("the files", partitions.rows(*facts))


def _content(entry: Entry) -> bytes:
    """An entry's bytes, without the time at which it was imported, or how its file was indented."""
    return canonical(entry.model_dump(mode="json", exclude={"origin": {"created", "style"}}))


def _refuse_rival_tables(files: Sequence[ImportedFile]) -> None:
    """Raises for two different versions of one table."""
    seen: dict[str, ImportedFile] = {}
    for file in (file for file in files if is_row(file.entries[0])):
        first = seen.setdefault(subject(file.entries[0]), file)
        if first is not file and list(map(_content, first.entries)) != list(map(_content, file.entries)):
            raise InputError(f"{first.source} and {file.source} are two versions of one table. Import one.")
