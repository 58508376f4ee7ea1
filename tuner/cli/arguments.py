"""The words of a command line: sizes, configs, and the options that several commands share."""

import itertools
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypedDict

import typer

from veritune.storage.errors import InputError
from veritune.storage.values import LITERALS, Value, power

Sizes = Annotated[
    list[str] | None, typer.Argument(help="name=value words; commas sweep, as in k=8,16.", show_default=False)
]
Db = Annotated[
    str | None,
    typer.Option(
        help="A SQLite or JSON file, or a Redis or http URL. "
        "[default: VERITUNE_DB, else a file in your data folder]"
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would change, and change nothing.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]


def parse_value(text: str) -> Value:
    if len(text) > 1 and text[0] == text[-1] == '"':
        return text[1:-1]
    if text.lower() in LITERALS:
        return LITERALS[text.lower()]
    if (raised := power(text)) is not None:
        return raised
    for number in (int, float):
        try:
            value = number(text)
        except ValueError:
            continue
        return value if math.isfinite(value) else text
    return text


def refuse_url(word: str | None, what: str) -> None:
    if word and "://" in word:
        raise InputError(f"A URL is not {what}. Give a database with --db.")


def stored_name(word: str, records_of: Callable[[str], Sequence[object]]) -> str:
    """`file.py:name` and `module:name` stand for `name`, unless the database knows the whole word."""
    refuse_url(word, "a kernel")
    return word.rpartition(":")[2] if ":" in word and not records_of(word) else word


def parse_sizes(words: Sequence[str] | None) -> list[dict[str, Value]]:
    """Every combination of the values given."""
    sizes: dict[str, list[Value]] = {}
    for word in words or ():
        name, is_pair, text = (part.strip() for part in word.partition("="))
        values = [value.strip() for value in text.split(",")]
        refuse_url(word, "a size")
        if not (name and is_pair and all(values)):
            raise InputError(f'"{word}" is not a size. Write name=value, or name=8,16 to sweep.')
        if name in sizes:
            raise InputError(f'The size "{name}" is given twice. Write {name}=8,16 to sweep.')
        sizes[name] = [parse_value(value) for value in dict.fromkeys(values)]
    return [dict(zip(sizes, values, strict=True)) for values in itertools.product(*sizes.values())]


def parse_config(text: str) -> dict[str, Any]:
    """JSON, or name=value words."""
    if not text.lstrip().startswith("{"):
        return parse_sizes(text.replace(",", " ").split())[0]
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise InputError(f"--config is not valid JSON: {error}.") from None


# Lists, because of an option that is given twice the last would silently win.
Kernel = Annotated[list[str] | None, typer.Option(help="Only this kernel's records.")]
Device = Annotated[
    list[str] | None, typer.Option(help='Only a model\'s, such as "NVIDIA H200"; or cuda, or cpu.')
]
Side = Annotated[str, typer.Argument(help="A SQLite file, a Redis or http URL or an exported JSON file.")]


class _Filters(TypedDict):
    kernel: str | None
    device: str | None


def chosen(kernels: list[str] | None, devices: list[str] | None) -> _Filters:
    for option, given in (("--kernel", kernels), ("--device", devices)):
        if len(set(given or ())) > 1:
            raise InputError(f"{option} is given more than once. Run the command once for each.")
    kernel = (
        re.sub(r"^(?:[^:]*\.py|\w+(?:\.\w+)+):(?!:)", "", kernels[0]) if kernels else None
    )  # As `tune` names a kernel.
    return {"kernel": kernel, "device": devices[0] if devices else None}
