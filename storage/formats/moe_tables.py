"""Reads and writes the mixture-of-experts tables of vLLM and SGLang.

A table has a config for each of some numbers of tokens, M, and the engine uses the row nearest to a batch.
The file's name gives the other sizes, the device and the dtype.
"""

import itertools
import json
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from veritune.storage import compilers, resolve
from veritune.storage.bucket import Bucket, is_size
from veritune.storage.errors import InputError
from veritune.storage.formats.files import replacing
from veritune.storage.formats.imported import (
    ImportedFile,
    Labels,
    Measurement,
    checked_config,
    imported_entry,
)
from veritune.storage.records import Entry
from veritune.storage.values import Value, key_of
from veritune.storage.wording import listing, shown

log = logging.getLogger("veritune")

_NAME = re.compile(
    r"E=(?P<E>\d{1,9}),N=(?P<N>\d{1,9}),device_name=(?P<device>[^,/]+?)(?:,dtype=(?P<quant>\w+?))?"
    r"(?:,block_shape=\[(?P<block_n>\d{1,9}),(?P<space> ?)(?P<block_k>\d{1,9})\])?"
    r"(?P<per_channel_quant>,per_channel_quant=True)?(?P<down>_down)?\.json"
)
_FOLDER = re.compile(r"triton_(\d[\w+-]*)")
_VERSION_KEY = "triton_version"


def read(table: dict[str, Any], path: Path, labels: Labels, tool: str) -> ImportedFile:
    """An entry for each row, whose bucket has the values of M for which the engine would pick that row."""
    given, device = labels.given, labels.model.replace(",", " ")
    labelled = f"E={given.get('E')},N={given.get('N')},device_name={device}.json"
    name = name_of(path) or _NAME.fullmatch(labelled)
    if name is None:
        raise InputError(
            f"{path} looks like a mixture-of-experts table, whose name must give its sizes and its device, "
            "as in E=8,N=14336,device_name=NVIDIA_H200.json. "
            "Rename it, or give --sizes E=8,N=14336 and --device."
        )
    configs = _configs(table, path)
    folder = _FOLDER.fullmatch(path.absolute().parent.name) if tool == "sglang" else None
    version = folder[1].replace("_", ".") if folder else table.get(_VERSION_KEY, "")
    if not isinstance(version, str):
        raise InputError(f"{path}: {_VERSION_KEY} is {shown(version)}. It must be a string.")
    dtype = "float32" if name["quant"] == "float32" else None
    compiler = version and f"triton {version}"
    scope = labels.scope(tool, "fused_moe", name["device"].replace("_", " "), dtype, compiler)
    sizes: dict[str, Value] = {key: int(name[key]) for key in ("E", "N", "block_n", "block_k") if name[key]}
    sizes |= {"quant": name["quant"]} if name["quant"] and not dtype else {}
    sizes |= {flag: True for flag in ("per_channel_quant", "down") if name[flag]}
    covered = nearest_ranges(list(configs))
    entries = []
    for position, (key, config) in enumerate(configs.items()):
        shape = {**given, **sizes, "M": key}
        # Records sort their keys, so the order is kept here: an export must give the same table back.
        order = {"position": position, "parameters": list(config)}
        bucket = Bucket.exact(shape) | {"M": covered[key]}
        entries.append(imported_entry(scope, bucket, shape, Measurement(config, "ok"), **order))
    return ImportedFile(str(path), entries)


def write(target: Path, live: Sequence[Entry], tool: str) -> int:
    """Writes tables into a folder, or one table into a file named *.json. Returns the number of rows."""
    winners = [*_latest_rows(live), *(e for e in resolve.winners(live).values() if not is_row(e))]
    tables = defaultdict(list)
    for entry in winners:
        if name := _file_name(entry, tool):
            tables[Path(name) if tool == "vllm" else Path("configs", _folder(entry), name)].append(entry)
    if not tables:
        raise InputError(f"There are no entries that fit a table for {tool}: they need the sizes M, E and N.")
    if left_out := len(winners) - sum(map(len, tables.values())):
        log.warning("%d entries fit no table for %s, and were left out.", left_out, tool)
    is_one_file = target.suffix == ".json" and not target.is_dir()
    if is_one_file and len(tables) > 1:
        raise InputError(f"There are {len(tables)} tables, and {target} is one file. Name a folder.")
    texts = {
        target if is_one_file else target / name: _table(rows, name, tool) for name, rows in tables.items()
    }
    for path, table in texts.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from None
        with replacing(path) as file:
            file.write(json.dumps(table, indent=4).encode() + b"\n")
    return sum(len(table.keys() - {_VERSION_KEY}) for table in texts.values())


def is_row(entry: Entry) -> bool:
    """Whether an entry was read from a table."""
    return entry.scope.is_imported and entry.scope.code in ("vllm", "sglang")


def subject(entry: Entry) -> str:
    """What an imported entry's file has results for: one shape, or for a table that shape at every M."""
    return key_of({**entry.shape, "M": None} if is_row(entry) else entry.shape)


def name_of(path: Path) -> re.Match[str] | None:
    """The parts of a table's file name. None if no engine would give a table that name."""
    return _NAME.fullmatch(path.name.removesuffix(".gz"))


def tool_of(table: dict[str, Any], path: Path) -> str:
    """Which engine a table is for: "vllm" or "sglang"."""
    name = name_of(path)
    has_sglang_name = name and (name["space"] or name["per_channel_quant"] or name["down"])
    is_sglangs = has_sglang_name or _FOLDER.fullmatch(path.absolute().parent.name)
    return "sglang" if is_sglangs and _VERSION_KEY not in table else "vllm"


def nearest_ranges(keys: list[int]) -> dict[int, list[int | None]]:
    """The values of M for which each key is the nearest. A tie goes to the key that the file has first."""
    position, ordered = {key: number for number, key in enumerate(keys)}, sorted(keys)
    tops = [(a + b - (position[b] < position[a])) // 2 for a, b in itertools.pairwise(ordered)]
    lows = [0, *(top + 1 for top in tops)]
    return {key: [low, top] for key, low, top in zip(ordered, lows, [*tops, None], strict=True)}


def _configs(table: dict[str, Any], path: Path) -> dict[int, dict[str, Value]]:
    configs = {}
    for key, config in table.items():
        if key != _VERSION_KEY:
            if not re.fullmatch(r"0|[1-9][0-9]{0,17}", key):
                raise InputError(f"{path}: the key {shown(key)} is not a number of tokens.")
            configs[int(key)] = dict(checked_config(config, f"{path}, key {key}"))
    if not configs:
        raise InputError(f"{path} holds no configs.")
    return configs


def _latest_rows(live: Sequence[Entry]) -> list[Entry]:
    """The rows of each table's newest version. After a sync there may be two, which must not be mixed."""
    tables = defaultdict[tuple[str, str], list[Entry]](list)
    for row in sorted(filter(is_row, live), key=lambda row: (row.origin.created, row.id), reverse=True):
        kept = tables[row.scope.id, subject(row)]
        if not any(_overlap(row, other) for other in kept):
            kept.append(row)
    return [row for rows in tables.values() for row in rows]


def _overlap(one: Entry, other: Entry) -> bool:
    a, b = one.bucket.get("M"), other.bucket.get("M")
    if not (isinstance(a, tuple) and isinstance(b, tuple)):
        return False
    return all(each.bucket.admits({"M": max(a[0], b[0])}) for each in (one, other))


def _file_name(entry: Entry, tool: str) -> str | None:
    """The name under which the engine looks for this entry's table. None if it has no such table."""
    shape, dtype, device = entry.shape, entry.dtype or "", re.sub(r"[\s/]+", "_", entry.device)
    if not all(is_size(shape.get(size)) for size in ("M", "E", "N")):
        return None
    came_from_tool = is_row(entry) and entry.scope.code == tool  # Such a table keeps its name.
    if tool == "vllm" and not came_from_tool and "H200" in device.split("_"):
        device = "NVIDIA_H200"
    name = f"E={shape['E']},N={shape['N']},device_name={device}"
    if quant := shape.get("quant") or ("fp8_w8a8" if "float8" in dtype else dtype == "float32" and dtype):
        name += f",dtype={quant}"
    if shape.get("block_n") and shape.get("block_k"):
        name += f",block_shape=[{shape['block_n']},{' ' * (tool == 'sglang')}{shape['block_k']}]"
    extras = ",per_channel_quant=True" if shape.get("per_channel_quant") else ""
    extras += "_down" if shape.get("down") else ""
    name += f"{extras}.json"
    is_safe = _NAME.fullmatch(name) and name.isprintable()
    return name if is_safe and not (extras and tool == "vllm") else None


def _folder(entry: Entry) -> str:
    """SGLang's folder for this entry's version of Triton."""
    version = _version(entry.scope.compiler) or _version(compilers.installed("triton"))
    if version is None:
        raise InputError(
            f"SGLang files tables by Triton's version. {entry.kernel}'s entries name none, and Triton is not "
            "installed. Export where SGLang is."
        )
    return f"triton_{version.replace('.', '_')}"


def _version(compiler: str | None) -> str | None:
    found = re.fullmatch(r"triton ([\w.+-]+)", compiler or "")
    return found[1] if found else None


def _table(entries: list[Entry], name: Path, tool: str) -> dict[str, Any]:
    """The JSON of one table. Rows and parameters keep the order in which they were imported."""
    if len(kernels := {entry.kernel for entry in entries}) > 1:
        raise InputError(f"{listing(sorted(kernels))} would share {name}. Choose one kernel.")

    # One imported table is taken whole. Entries that were checked here then override its rows.
    entries = sorted(entries, key=lambda e: (resolve.served(e), e.scope.code == tool, e.origin.created))
    imported = [entry for entry in entries if not resolve.served(entry)]
    imported = [entry for entry in imported if entry.scope.id == imported[-1].scope.id]
    used = [*imported, *filter(resolve.served, entries)]
    rows = {entry.shape["M"]: entry for entry in used}
    origins = {entry.shape["M"]: entry.origin for entry in imported}
    positions: dict[Any, Any] = {key: getattr(origins.get(key), "position", None) for key in rows}
    keeps_order = all(map(is_size, positions.values()))
    versions = list(filter(None, (_version(entry.scope.compiler) for entry in used)))
    table: dict[str, Any] = {_VERSION_KEY: versions[-1]} if tool == "vllm" and versions else {}
    for key in sorted(rows, key=lambda key: (positions[key], key) if keeps_order else (key,)):
        config, order = rows[key].config, getattr(origins.get(key), "parameters", None)
        names = [name for name in order if isinstance(name, str)] if isinstance(order, list) else []
        table[str(key)] = {name: config[name] for name in (*names, *config) if name in config}
    return table
