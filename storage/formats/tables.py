"""The files in which vLLM and SGLang keep tuned configs: their names, their places and their contents.

A table has a config for each of some numbers of tokens, M, and the engine uses the row nearest to a batch.
The file's name gives the other sizes, the device and the dtype. `table_rows` has its rows as entries.
"""

import itertools
import json
import re
import string
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from veritune.storage.bucket import is_size
from veritune.storage.errors import InputError
from veritune.storage.formats import cells, files
from veritune.storage.formats.imported import checked_config
from veritune.storage.values import Config, Shape, Value
from veritune.storage.wording import shown

ENGINES = ("vllm", "sglang")
VERSION_FOLDER = re.compile(r"triton_(\d[\w+-]*)")
_VERSION_KEY = "triton_version"
# What a table's text looks like unless it says otherwise: its indent, and what follows its last brace.
USUAL_STYLE = (4, "\n")

_FLAGS = ("per_channel_quant", "down")
_WORDS = {"device": r"[^,/]*?", **dict.fromkeys(("quant", "backend", "op"), r"\w+?")}
_INTEGER_PARAMETER = re.compile(r"(?:\w+\.)?(?:BLOCK_|GROUP_SIZE_|SPLIT_K$|num_)")
_TEXT_PARAMETERS = ("grf_mode",)  # Intel's Triton takes "256" here, and not 256.


class _Naming:
    """How an engine names one kind of table. The first part is in every name, and the others are optional."""

    def __init__(self, *parts: str, versioned_in: str = "") -> None:
        self._parts, self.versioned_in = parts, versioned_in
        self._fields = [[name for _, name, *_ in string.Formatter().parse(part) if name] for part in parts]
        self.sizes = [name for names in self._fields for name in names if name != "device"]

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        def group(found: re.Match[str]) -> str:
            name = found[1]
            return f"(?P<{name}>{'' if name in _FLAGS else _WORDS.get(name, '[0-9]{1,9}')})"

        first, *optional = (re.sub(r"\\{(\w+)\\}", group, re.escape(part)) for part in self._parts)
        return re.compile(first + "".join(f"(?:{part})?" for part in optional) + r"\.json")

    def parse(self, name: str) -> dict[str, Any] | None:
        if (found := self._pattern.fullmatch(name)) is None:
            return None
        texts = {field: text for field, text in found.groupdict().items() if text is not None}
        return {f: True if f in _FLAGS else text if f in _WORDS else int(text) for f, text in texts.items()}

    def spell(self, fields: dict[str, Any]) -> str | None:
        """None unless the name reads back as these very fields, which also keeps it inside its folder."""
        given = (p for p, names in zip(self._parts, self._fields, strict=True) if fields.keys() >= {*names})
        name = "".join(given).format_map(fields | dict.fromkeys(_FLAGS, "")) + ".json"
        return name if name.isprintable() and self.parse(name) == fields else None


_MOE = "E={E},N={N},device_name={device}", ",dtype={quant}"
_GEMM = "N={N},K={K},device_name={device},dtype={quant}"
_BLOCK, _SPACED_BLOCK = ",block_shape=[{block_n},{block_k}]", ",block_shape=[{block_n}, {block_k}]"
_NAMINGS = {
    "moe": {
        "vllm": _Naming(*_MOE, _BLOCK, ",backend={backend}", "_down{down}"),
        "sglang": _Naming(
            *_MOE,
            _SPACED_BLOCK,
            ",per_channel_quant=True{per_channel_quant}",
            "_down{down}",
            versioned_in="configs",
        ),
    },
    "gemm": {"vllm": _Naming(_GEMM + _BLOCK), "sglang": _Naming(_GEMM, _SPACED_BLOCK)},
    "mamba": {"vllm": _Naming("headdim={headdim},dstate={dstate},device_name={device},cache_dtype={quant}")},
    "lora": {"sglang": _Naming("lora_{op},K={K},R={R},S={S},device={device}", versioned_in="csgmv_configs")},
}
KINDS = tuple(_NAMINGS)


@dataclass(frozen=True)
class TableName:
    """What a table's file name says, whichever engine spells it.

    Attributes:
        kind: "moe" for the experts' products, "gemm" for a dense one, "mamba" or "lora".
        device: The model, such as "NVIDIA H200".
        sizes: Such as `E`, `N`, `quant` (the name's dtype), `block_n`, `block_k` and `down`. Those that no
            name of this kind holds, and those that are None or False, are ignored.
    """

    kind: str
    device: str
    sizes: Shape

    @classmethod
    def parse(cls, path: Path) -> "TableName | None":
        """None if no engine would give a table this file's name."""
        for kind, namings in _NAMINGS.items():
            for naming in namings.values():
                if sizes := naming.parse(path.name.removesuffix(".gz")):
                    return cls(kind, sizes.pop("device").replace("_", " "), sizes)
        return None

    @property
    def held(self) -> list[str]:
        """The sizes that names of this kind can hold."""
        return list(dict.fromkeys(name for each in _NAMINGS[self.kind].values() for name in each.sizes))

    def file(self, engine: str, *, exact_device: bool = False) -> str | None:
        """The name that the engine looks for. None if it has no such table.

        vLLM has one mixture-of-experts table for every kind of H200, unless `exact_device` overrules that.
        """
        device = re.sub(r"[\s/]+", "_", self.device)
        if (engine, self.kind) == ("vllm", "moe") and "H200" in device.split("_") and not exact_device:
            device = "NVIDIA_H200"
        fields = {name: self.sizes[name] for name in self.held if self.sizes.get(name)}
        naming = _NAMINGS[self.kind].get(engine)
        return naming.spell(fields | {"device": device}) if naming else None

    def is_versioned(self, engine: str) -> bool:
        """Whether the engine keeps such tables in a folder for each version of Triton."""
        return engine in _NAMINGS[self.kind] and bool(_NAMINGS[self.kind][engine].versioned_in)

    def path(self, engine: str, triton_version: str | None, *, exact_device: bool = False) -> Path:
        """Where the table goes, within a folder that is given to the engine."""
        if (file := self.file(engine, exact_device=exact_device)) is None:
            raise InputError(f"{engine} has no {self.kind} table for the sizes {dict(self.sizes)}.")
        if not self.is_versioned(engine):
            return Path(file)
        if triton_version is None:
            raise InputError(
                f"SGLang files tables by Triton's version. That of {file} is unknown, and Triton is not "
                "installed. Export where SGLang is."
            )
        folder = _NAMINGS[self.kind][engine].versioned_in
        return Path(folder, f"triton_{triton_version.replace('.', '_')}", file)


@dataclass(frozen=True)
class Table:
    """A table's contents. A row with a config for each product has parameters such as `fc1.num_warps`,
    and a row that is null has none.

    Only vLLM's loaders of "moe" and "mamba" tables expect a `triton_version`. The others fail on it.
    """

    rows: dict[int, Config]
    triton_version: str | None = None
    style: tuple[int, str] = USUAL_STYLE

    @classmethod
    def load(cls, path: Path) -> "Table":
        return cls.parse(files.read_text(path, files.MAX_BYTES, "a table"), path)

    @classmethod
    def parse(cls, text: str, source: Path) -> "Table":
        if not isinstance(document := files.load_json(text, str(source)), dict):
            raise InputError(f"{source} is not a table: it must be an object with a config for each M.")
        if not isinstance(version := document.pop(_VERSION_KEY, ""), str):
            raise InputError(f"{source}: {_VERSION_KEY} is {shown(version)}. It must be a string.")
        for key in document:
            if not re.fullmatch(r"0|[1-9][0-9]{0,17}", key):
                raise InputError(f"{source}: the key {shown(key)} is not a number of tokens.")
        if not document:
            raise InputError(f"{source} holds no configs.")
        # In a dense table, SGLang takes null to mean that its other kernel is faster there.
        is_dense = (name := TableName.parse(source)) is not None and name.kind == "gemm"
        rows = {
            int(key): {} if is_dense and row is None else _config(row, f"{source}, key {key}")
            for key, row in document.items()
        }
        style = 2 if text.startswith('{\n  "') else 4, "" if text.endswith("\n}") else "\n"
        return cls(rows, version or None, style)

    @property
    def ranges(self) -> dict[int, list[int | None]]:
        """The values of M for which the engine picks each row."""
        return nearest_ranges(list(self.rows))

    @property
    def text(self) -> str:
        version = {_VERSION_KEY: self.triton_version} if self.triton_version else {}
        rows = {str(key): _nested(config) or None for key, config in self.rows.items()}
        return json.dumps(version | rows, indent=self.style[0]) + self.style[1]

    def save(self, path: Path, *, force: bool = False) -> None:
        """Writes the file and its folder. Without `force`, it replaces only another table."""
        with files.reported("write"):
            if not force:
                files.refuse_other_kind(path, "a table", starts_one)
            path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as file:
            file.write(self.text.encode())


def starts_one(text: str) -> bool:
    """Whether a file that starts with this text is a table: its first row is a config."""
    version, product = rf'(?:"{_VERSION_KEY}"\s*:\s*"[^"]*"\s*,\s*)?', r'(?:"\w+"\s*:\s*\{\s*)?'
    # A map of labels has such keys too, so a config that starts with a word counts only in our own style.
    value = r"[^\s\[{]" if text.startswith('{\n    "') else r'(?:"?\d|true|false)'
    row = rf'"\d+"\s*:\s*(?:null|\{{\s*{product}"[^"]+"\s*:\s*{value})'
    return re.match(rf"\s*\{{\s*{version}{row}", text) is not None


def nearest_ranges(keys: list[int]) -> dict[int, list[int | None]]:
    """The values of M for which each key is the nearest. A tie goes to the key that the file has first."""
    position, ordered = {key: number for number, key in enumerate(keys)}, sorted(keys)
    tops = [(a + b - (position[b] < position[a])) // 2 for a, b in itertools.pairwise(ordered)]
    lows = [0, *(top + 1 for top in tops)]
    return {key: [low, top] for key, low, top in zip(ordered, lows, [*tops, None], strict=True)}


def _config(row: Any, where: str) -> Config:
    if isinstance(row, dict) and all(isinstance(part, dict) for part in row.values()):
        row = {f"{product}.{name}": value for product, part in row.items() for name, value in part.items()}
    return {name: _value(name, value, where) for name, value in checked_config(row, where).items()}


def _value(name: str, given: Value, where: str) -> Value:
    """A parameter's value, where a spreadsheet or a script may have written 16 as 16.0 or as "16"."""
    is_cell = isinstance(given, str) and name not in _TEXT_PARAMETERS
    value = cells.parse(str(given).strip(), ".") if is_cell else given
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if _INTEGER_PARAMETER.match(name) and not (value is None or is_size(value)):
        raise InputError(f"{where}: {shown(name)} is {shown(given)}. It must be a whole number.")
    return checked_config({name: value}, where)[name]  # type: ignore[no-any-return]


def _nested(config: Config) -> dict[str, Any]:
    if not all("." in name for name in config):
        return dict(config)
    products: dict[str, Any] = {}
    for name, value in config.items():
        product, _, parameter = name.partition(".")
        products.setdefault(product, {})[parameter] = value
    return products
