"""Turns the rows of an engine's tables into entries, and winners into tables."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from veritune.storage import compilers, resolve
from veritune.storage.bucket import Bucket, is_size
from veritune.storage.errors import InputError
from veritune.storage.formats import traits
from veritune.storage.formats.imported import ImportedFile, Labels, Measurement, imported_entry
from veritune.storage.formats.tables import ENGINES, KINDS, USUAL_STYLE, VERSION_FOLDER, Table, TableName
from veritune.storage.records import Entry
from veritune.storage.values import Config, key_of
from veritune.storage.wording import counted, listing

log = logging.getLogger("veritune")

# The kernel's name for each kind of table, unless the user gives one.
_KERNELS = {"moe": "fused_moe", "gemm": "dense_gemm", "mamba": "selective_state_update", "lora": "csgmv"}
# Winners of one table may differ in these: the newest gives the row.
_VERSION_TRAITS = ("code", "compiler")


def read(table: Table, path: Path, labels: Labels, engine: str | None) -> ImportedFile:
    """An entry for each row, whose bucket has the values of M for which the engine would pick that row."""
    given = TableName("moe", labels.model.replace(",", " "), labels.given)
    name = TableName.parse(path) or (given if labels.model and any(map(given.file, ENGINES)) else None)
    if name is None:
        raise InputError(
            f"{path} looks like a table of vLLM's or SGLang's, whose name must give its sizes and its "
            "device, as in E=8,N=14336,device_name=NVIDIA_H200.json. "
            "Rename it, or give --sizes E=8,N=14336 and --device."
        )
    folder = VERSION_FOLDER.fullmatch(path.absolute().parent.name)
    engine = engine or _engine_of(table, name, path, is_in_version_folder=folder is not None)
    version = folder[1].replace("_", ".") if folder and name.is_versioned(engine) else table.triton_version
    sizes = {**labels.given, **name.sizes}
    dtype = sizes.pop("quant") if name.kind == "moe" and sizes.get("quant") == "float32" else None
    device = name.device.replace("_", " ")
    scope = labels.scope(engine, _KERNELS[name.kind], device, dtype, f"triton {version}" if version else "")
    style = {} if table.style == USUAL_STYLE else {"style": list(table.style)}
    entries, ranges = [], table.ranges
    for position, (key, config) in enumerate(table.rows.items()):
        shape = sizes | {"M": key}
        # Records sort their keys, so the order is kept here: an export must give the same table back.
        notes = {"position": position, "parameters": list(config), **style}
        bucket = Bucket.exact(shape) | {"M": ranges[key]}
        entries.append(imported_entry(scope, bucket, shape, Measurement(config, "ok"), **notes))
    return ImportedFile(str(path), entries)


def tables_of(live: Sequence[Entry], engine: str, target: Path) -> dict[Path, Table]:
    """The tables for a folder, or the one table for a file named *.json. `live` is sorted best first."""
    winners = [*_latest_rows(live), *(e for e in resolve.winners(live) if not is_row(e))]
    by_path, left_out = defaultdict(list), []
    for entry in winners:
        if name := _name_of(entry, engine):
            version = _version(entry.scope.compiler) or _version(compilers.installed("triton"))
            is_its_own = is_row(entry) and entry.scope.code == engine  # Such a table keeps its name.
            by_path[name.path(engine, version, exact_device=is_its_own)].append(entry)
        else:
            left_out.append(entry.kernel)
    if not by_path:
        raise InputError(
            f"There are no entries that fit a table for {engine}. They need the sizes M, E and N, "
            "or M, N, K, block_n and block_k."
        )
    if left_out:
        count, kernels = counted(len(left_out), "entry"), listing(sorted(set(left_out)))
        log.warning("No table for %s fits %s of %s, which were left out.", engine, count, kernels)
    is_one_file = target.suffix == ".json" and not target.is_dir()
    if is_one_file and len(by_path) > 1:
        raise InputError(f"There are {len(by_path)} tables, and {target} is one file. Name a folder.")
    return {target if is_one_file else target / p: _table(rows, p, engine) for p, rows in by_path.items()}


def warn_of_lost_rows(path: Path, text: str) -> None:
    """Says so if the file that a table's text is about to replace has rows that the new one lacks."""
    with suppress(InputError):
        if path.is_file() and (lost := Table.load(path).rows.keys() - Table.parse(text, path).rows.keys()):
            hint = "To keep such rows, import the file first."
            log.warning("%s loses its rows for M = %s. %s", path, listing(sorted(lost)), hint)


def is_row(entry: Entry) -> bool:
    """Whether an entry was read from a table."""
    return entry.scope.is_imported and entry.scope.code in ENGINES


def subject(entry: Entry) -> str:
    """What an imported entry's file has results for: one shape, or for a table that shape at every M."""
    return key_of({**entry.shape, "M": None} if is_row(entry) else entry.shape)


def _engine_of(table: Table, name: TableName, path: Path, *, is_in_version_folder: bool) -> str:
    """The engine that a table is for. Both spell many names alike, and SGLang has far more `_down` tables."""
    spelling = [e for e in ENGINES if name.file(e, exact_device=True) == path.name.removesuffix(".gz")]
    is_sglangs = spelling == ["sglang"] or is_in_version_folder
    is_sglangs |= "sglang" in spelling and "down" in name.sizes
    return "sglang" if is_sglangs and not table.triton_version else "vllm"


def _latest_rows(live: Sequence[Entry]) -> list[Entry]:
    """The rows of each table's newest version. After a sync there may be two, which must not be mixed."""
    tables = defaultdict[tuple[str, str], list[Entry]](list)
    for row in sorted(filter(is_row, live), key=lambda row: (row.origin.created, row.id), reverse=True):
        kept = tables[row.scope.id, subject(row)]
        if not any(row.bucket.overlaps(other.bucket) for other in kept):
            kept.append(row)
    return [row for rows in tables.values() for row in rows]


def _name_of(entry: Entry, engine: str) -> TableName | None:
    """The table that an entry is a row of. None if the engine has no such table."""
    shape = entry.shape
    if not is_size(shape.get("M")) or not (entry.device or is_row(entry)):
        return None
    if "E" in shape:
        kinds = ["moe"]
    else:  # Every matrix product has an M, an N and a K, and few are the engine's quantised one.
        kinds = [kind for kind in KINDS if kind != "gemm" or shape.get("quant") or shape.get("block_n")]
    sizes = {**shape, "quant": shape.get("quant") or _quant(entry)}
    names = (TableName(kind, entry.device, sizes) for kind in kinds)
    return next((name for name in names if name.file(engine)), None)


def _quant(entry: Entry) -> str | None:
    """A table's dtype, from those of the tensors. Weights may be quantised where activations are not."""
    dtypes = [entry.dtype or "", *(text.partition(" ")[0] for text in entry.scope.arguments.values())]
    if any(dtype.startswith("float8") for dtype in dtypes):
        return "fp8_w8a8"
    if "int8" in dtypes:
        return "int8_w8a16" if entry.dtype in ("float16", "bfloat16") else "int8_w8a8"
    return "float32" if entry.dtype == "float32" else None


def _version(compiler: str | None) -> str | None:
    found = re.fullmatch(r"triton ([\w.+-]+)", compiler or "")
    return found[1] if found else None


def _table(entries: list[Entry], path: Path, engine: str) -> Table:
    """One imported table is taken whole, in its order and style. Checked entries then override its rows."""
    name = TableName.parse(path)
    assert name is not None
    _refuse_mixing(entries, name, path)
    imported = _one_import([entry for entry in entries if not resolve.served(entry)], path, engine)
    checked = _one_for_each_m([entry for entry in entries if resolve.served(entry)], path)
    rows = imported | checked
    positions = {key: getattr(row.origin, "position", None) for key, row in imported.items()}
    keeps_order = all(is_size(positions.get(key)) for key in rows)
    keys = sorted(rows, key=lambda key: (positions[key], key) if keeps_order else (key,))
    by_age = [*imported.values(), *sorted(checked.values(), key=lambda entry: entry.origin.created)]
    if name.kind == "gemm" or "backend" in name.sizes:  # Their loaders take every key for a number.
        by_age = [entry for entry in by_age if is_row(entry) and entry.scope.code == engine]
    versions = [None, *filter(None, (_version(entry.scope.compiler) for entry in by_age))]
    noted = [getattr(row.origin, "style", None) for row in imported.values()]
    styles = [(indent, end) for indent in (2, 4) for end in ("", "\n") if [indent, end] in noted]
    return Table(
        {key: _in_order(rows[key].config, imported.get(key)) for key in keys},
        versions[-1] if engine == "vllm" else None,
        next(iter(styles), USUAL_STYLE),
    )


def _refuse_mixing(entries: Sequence[Entry], name: TableName, path: Path) -> None:
    """Raises if the entries differ in anything that the table's name does not hold."""
    if len(kernels := {entry.kernel for entry in entries}) > 1:
        raise InputError(f"{listing(sorted(kernels))} would share {path}. Choose one with --kernel.")
    whole, partial = list[traits.Traits](), list[traits.Traits]()
    for entry in entries:
        ignored = ["M", *name.held, *_VERSION_TRAITS]
        ignored += [] if resolve.served(entry) else ["device", "arch", "sm_count"]
        found = {trait: text for trait, text in traits.of_entry(entry).items() if trait not in ignored}
        (whole if resolve.served(entry) else partial).append(found)
    traits.refuse_mixing(whole, what := f"{kernels.pop()}'s table {path}", partial)
    traits.refuse_mixed_values(entries, what)


def _one_import(entries: list[Entry], path: Path, engine: str) -> dict[Any, Entry]:
    """The rows of the newest import, by M. One of this engine's own tables is preferred."""
    entries = sorted(entries, key=lambda entry: (entry.scope.code == engine, entry.origin.created))
    rows = {entry.shape["M"]: entry for entry in entries if entry.scope.id == entries[-1].scope.id}
    if others := {e.scope.id: e.scope for e in entries if e.scope.id != entries[-1].scope.id}:
        names = listing(sorted(f"{scope.code} {scope.compiler}".strip() for scope in others.values()))
        log.warning("%s was imported more than once. The rows from %s were left out.", path, names)
    # A table's ranges leave no M out, so a gap is a row that has been revoked.
    ranges = sorted(row.bucket["M"] for row in rows.values() if is_row(row))
    if ranges and [*(low - 1 for low, _ in ranges), None] != [-1, *(high for _, high in ranges)]:
        log.warning("%s lacks the imported rows that were found wrong.", path)
    return rows


def _one_for_each_m(winners: list[Entry], path: Path) -> dict[Any, Entry]:
    """For each M, the winner of the scope that was tuned last. `winners` is sorted best first."""
    by_age = sorted(winners, key=lambda entry: entry.origin.created)
    tuned_at = {entry.scope.id: entry.origin.created for entry in by_age}
    rows: dict[Any, Entry] = {}
    for entry in sorted(winners, key=lambda entry: tuned_at[entry.scope.id], reverse=True):
        rows.setdefault(entry.shape["M"], entry)
    if lost := {e.shape["M"] for e in winners if e.config != rows[e.shape["M"]].config}:
        message = "%s has several winners for M = %s. Those of older code or wider buckets were left out."
        log.warning(message, path, listing(m for m in sorted(rows) if m in lost))
    if len({(row.scope.code, row.scope.compiler) for row in rows.values()}) > 1:
        log.warning("%s has rows for several versions of the code or the compiler. Run verify.", path)
    return rows


def _in_order(config: Config, imported: Entry | None) -> Config:
    """A config with its parameters in the order of the row that was imported for its M."""
    order = imported and getattr(imported.origin, "parameters", None)
    names = [name for name in order if isinstance(name, str)] if isinstance(order, list) else []
    return {name: config[name] for name in (*names, *config) if name in config}
