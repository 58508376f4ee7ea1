"""The options that several commands share, and the parsing of sizes, configs and kernel names."""

import itertools
import json
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.values import LITERALS, Value, power

ADDRESS_HELP = "A built-in name, package.module:name or file.py:name."
Sizes = Annotated[
    list[str] | None, typer.Argument(help="name=value words; commas sweep, as in k=8,16.", show_default=False)
]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. [default: a GPU if there is one]")]
Db = Annotated[
    str | None,
    typer.Option(
        help="A SQLite or JSON file, or a Redis or http URL. "
        "[default: VERITUNE_DB, else a file in your data folder]"
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]


def readable_database(location: str | None) -> Database:
    """Opens a database and reads from it, so that a bad --db fails before torch takes seconds to import."""
    database = Database(location)
    database.store.read([])
    return database


def stored_name(word: str, records_of: Callable[[str], Sequence[object]]) -> str:
    """Turns `file.py:name` or `module:name` into `name`, unless the whole word is a stored kernel's name."""
    refuse_url(word, "a kernel")
    return word.rpartition(":")[2] if ":" in word and not records_of(word) else word


def refuse_url(word: str | None, what: str) -> None:
    """Refuses a database's URL in the place of `what`, without repeating it: it may hold a password."""
    if word and "://" in word:
        raise InputError(f"A URL is not {what}. Give a database with --db.")


def parse_sweep(words: Sequence[str] | None) -> dict[str, list[Value]]:
    """Returns the values of each size: `M=64 k=8,16` gives `{"M": [64], "k": [8, 16]}`."""
    sweep: dict[str, list[Value]] = {}
    for word in words or ():
        name, is_pair, text = (part.strip() for part in word.partition("="))
        values = [value.strip() for value in text.split(",")]
        refuse_url(word, "a size")
        if not (name and is_pair and all(values)):
            raise InputError(f'"{word}" is not a size. Write name=value, or name=8,16 to sweep.')
        if name in sweep:
            raise InputError(f'The size "{name}" is given twice. Write {name}=8,16 to sweep.')
        sweep[name] = [_parse_value(value) for value in dict.fromkeys(values)]
    return sweep


def parse_shapes(words: Sequence[str] | None) -> list[dict[str, Value]]:
    """Returns a shape for every combination of the values given."""
    sweep = parse_sweep(words)
    return [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]


def parse_shape(words: Sequence[str] | None, command: str) -> dict[str, Value]:
    """Returns the one shape of a command that does not sweep."""
    shape, *others = parse_shapes(words)
    if others:
        raise InputError(f"{command} takes one value for each size.")
    return shape


def parse_config(text: str) -> dict[str, Any]:
    """Reads a config from JSON, or from name=value words."""
    if not text.lstrip().startswith("{"):
        return parse_shapes(text.replace(",", " ").split())[0]
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise InputError(f"--config is not valid JSON: {error}.") from None


def _parse_value(text: str) -> Value:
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
