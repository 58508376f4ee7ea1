"""Reading vLLM's and SGLang's mixture-of-experts tables: a config for each of some numbers of tokens, M."""

import itertools
import re
from pathlib import Path
from typing import Any

from veritune.storage.bucket import Bucket
from veritune.storage.errors import InputError
from veritune.storage.formats.imported import Imported, Labels
from veritune.storage.formats.measurement import checked_config, shown
from veritune.storage.records import Entry, Origin
from veritune.storage.values import Value, key_of

NAME = re.compile(
    r"E=(?P<E>\d{1,9}),N=(?P<N>\d{1,9}),device_name=(?P<device>[^,/]+?)(?:,dtype=(?P<quant>\w+?))?"
    r"(?:,block_shape=\[(?P<block_n>\d{1,9}),(?P<space> ?)(?P<block_k>\d{1,9})\])?"
    r"(?P<per_channel_quant>,per_channel_quant=True)?(?P<down>_down)?\.json"
)
_FOLDER = re.compile(r"triton_(\d[\w+-]*)")
VERSION_KEY = "triton_version"


def is_row(entry: Entry) -> bool:
    """Whether an entry was read from a table."""
    return entry.scope.is_imported and entry.scope.code in ("vllm", "sglang")


def subject(entry: Entry) -> str:
    """What the file of an imported entry is about: a shape, or for a table every M."""
    return key_of({**entry.shape, "M": None} if is_row(entry) else entry.shape)


def name_of(path: Path) -> re.Match[str] | None:
    return NAME.fullmatch(path.name.removesuffix(".gz"))


def tool_of(table: dict[str, Any], path: Path) -> str:
    name = name_of(path)
    is_named_so = name and (name["space"] or name["per_channel_quant"] or name["down"])
    is_sglangs = is_named_so or _FOLDER.fullmatch(path.absolute().parent.name)
    return "sglang" if is_sglangs and VERSION_KEY not in table else "vllm"


def nearest_ranges(keys: list[int]) -> dict[int, list[int | None]]:
    """The values of M for which each key is the nearest. A tie goes to the one that the file has first."""
    position, ordered = {key: number for number, key in enumerate(keys)}, sorted(keys)
    tops = [(a + b - (position[b] < position[a])) // 2 for a, b in itertools.pairwise(ordered)]
    lows = [0, *(top + 1 for top in tops)]
    return {key: [low, top] for key, low, top in zip(ordered, lows, [*tops, None], strict=True)}


def read(table: dict[str, Any], path: Path, labels: Labels, tool: str) -> Imported:
    given, device = labels.given, labels.model.replace(",", " ")
    name = name_of(path) or NAME.fullmatch(f"E={given.get('E')},N={given.get('N')},device_name={device}.json")
    if name is None:
        raise InputError(
            f"{path} looks like a mixture-of-experts table, whose name must give its sizes and its device, "
            "as in E=8,N=14336,device_name=NVIDIA_H200.json. "
            "Rename it, or give --sizes E=8,N=14336 and --device."
        )
    configs = _configs(table, path)
    folder = _FOLDER.fullmatch(path.absolute().parent.name) if tool == "sglang" else None
    version = folder[1].replace("_", ".") if folder else table.get(VERSION_KEY, "")
    if not isinstance(version, str):
        raise InputError(f"{path}: {VERSION_KEY} is {shown(version)}. It must be a string.")
    dtype = "float32" if name["quant"] == "float32" else None
    scope = labels.scope(
        tool, "fused_moe", name["device"].replace("_", " "), dtype, version and f"triton {version}"
    )
    sizes: dict[str, Value] = {
        size: int(name[size]) for size in ("E", "N", "block_n", "block_k") if name[size]
    }
    sizes |= {"quant": name["quant"]} if name["quant"] and not dtype else {}
    sizes |= {flag: True for flag in ("per_channel_quant", "down") if name[flag]}
    covered = nearest_ranges(list(configs))
    entries = []
    for position, (key, config) in enumerate(configs.items()):
        shape = {**given, **sizes, "M": key}
        # Records sort their keys, and a table must come out as it went in.
        origin = Origin.model_validate(
            {"tool": tool, "host": "", "position": position, "parameters": list(config)}
        )
        bucket = Bucket.exact(shape) | {"M": covered[key]}
        entries.append(
            Entry(
                scope=scope,
                bucket=bucket,
                config=config,
                shape=shape,
                time_us=None,
                evidence="imported",
                origin=origin,
            )
        )
    return Imported(str(path), entries)


def _configs(table: dict[str, Any], path: Path) -> dict[int, dict[str, Value]]:
    configs = {}
    for key, config in table.items():
        if key != VERSION_KEY:
            if not re.fullmatch(r"0|[1-9][0-9]{0,17}", key):
                raise InputError(f"{path}: the key {shown(key)} is not a number of tokens.")
            configs[int(key)] = dict(checked_config(config, f"{path}, key {key}"))
    if not configs:
        raise InputError(f"{path} holds no configs.")
    return configs
