"""Writing winners as the tables that vLLM and SGLang read, under the names that they look for."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from veritune.storage import compilers, resolve
from veritune.storage.bucket import is_size
from veritune.storage.errors import InputError
from veritune.storage.formats.files import replacing
from veritune.storage.formats.moe_tables import NAME, VERSION_KEY, is_row, subject
from veritune.storage.records import Entry
from veritune.storage.wording import listing

log = logging.getLogger("veritune")


def write(target: Path, live: Sequence[Entry], tool: str) -> int:
    """Into a folder, or one table into a file named *.json. Returns the number of rows."""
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
    return sum(len(table.keys() - {VERSION_KEY}) for table in texts.values())


def _latest_rows(live: Sequence[Entry]) -> list[Entry]:
    """Two machines may each have imported a version of a table. After a sync, their rows must not mix."""
    tables = defaultdict[tuple[str, str], list[Entry]](list)
    for row in sorted(filter(is_row, live), key=lambda row: (row.origin.created, row.id), reverse=True):
        kept = tables[row.scope.id, subject(row)]
        if not any(_overlap(row, other) for other in kept):
            kept.append(row)
    return [row for rows in tables.values() for row in rows]


def _overlap(one: Entry, other: Entry) -> bool:
    a, b = one.bucket.get("M"), other.bucket.get("M")
    return (
        isinstance(a, tuple)
        and isinstance(b, tuple)
        and all(each.bucket.admits({"M": max(a[0], b[0])}) for each in (one, other))
    )


def _file_name(entry: Entry, tool: str) -> str | None:
    shape, dtype, device = entry.shape, entry.dtype or "", re.sub(r"[\s/]+", "_", entry.device)
    if not all(is_size(shape.get(size)) for size in ("M", "E", "N")):
        return None
    is_its_own = is_row(entry) and entry.scope.code == tool  # It keeps the name that it came with.
    if tool == "vllm" and not is_its_own and "H200" in device.split("_"):
        device = "NVIDIA_H200"
    name = f"E={shape['E']},N={shape['N']},device_name={device}"
    if quant := shape.get("quant") or ("fp8_w8a8" if "float8" in dtype else dtype == "float32" and dtype):
        name += f",dtype={quant}"
    if shape.get("block_n") and shape.get("block_k"):
        name += f",block_shape=[{shape['block_n']},{' ' * (tool == 'sglang')}{shape['block_k']}]"
    extras = ",per_channel_quant=True" if shape.get("per_channel_quant") else ""
    extras += "_down" if shape.get("down") else ""
    name += f"{extras}.json"
    is_safe = NAME.fullmatch(name) and name.isprintable()
    return name if is_safe and not (extras and tool == "vllm") else None


def _version(compiler: str | None) -> str | None:
    found = re.fullmatch(r"triton ([\w.+-]+)", compiler or "")
    return found[1] if found else None


def _folder(entry: Entry) -> str:
    version = _version(entry.scope.compiler) or _version(compilers.installed("triton"))
    if version is None:
        raise InputError(
            f"SGLang files tables by Triton's version. {entry.kernel}'s entries name none, and Triton is not "
            "installed. Export where SGLang is."
        )
    return f"triton_{version.replace('.', '_')}"


def _table(entries: list[Entry], name: Path, tool: str) -> dict[str, Any]:
    if len(kernels := {entry.kernel for entry in entries}) > 1:
        raise InputError(f"{listing(sorted(kernels))} would share {name}. Choose one kernel.")

    # Of imported tables one is taken whole, and what was checked here takes the place of its rows.
    entries = sorted(entries, key=lambda e: (resolve.served(e), e.scope.code == tool, e.origin.created))
    base = [entry for entry in entries if not resolve.served(entry)]
    base = [entry for entry in base if entry.scope.id == base[-1].scope.id]
    used = [*base, *filter(resolve.served, entries)]
    rows = {entry.shape["M"]: entry for entry in used}
    origins = {entry.shape["M"]: entry.origin for entry in base}
    positions: dict[Any, Any] = {key: getattr(origins.get(key), "position", None) for key in rows}
    is_as_read = all(map(is_size, positions.values()))
    versions = filter(None, (_version(entry.scope.compiler) for entry in reversed(used)))
    table: dict[str, Any] = (
        {VERSION_KEY: version} if tool == "vllm" and (version := next(versions, None)) else {}
    )
    for key in sorted(rows, key=lambda key: (positions[key], key) if is_as_read else (key,)):
        config, order = rows[key].config, getattr(origins.get(key), "parameters", None)
        names = [name for name in order if isinstance(name, str)] if isinstance(order, list) else []
        table[str(key)] = {name: config[name] for name in (*names, *config) if name in config}
    return table
