"""The rows of a JSON file of shapes: a list of objects, or one object after another as in JSON Lines."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from veritune.storage.errors import InputError
from veritune.storage.formats.files import not_json
from veritune.storage.formats.measurement import shown

COMMENT = re.compile(r"^[ \t]*(?:#|//).*", re.MULTILINE)  # No string of JSON goes over a line's end.
_BETWEEN = re.compile(r"[\s,]*")
_LISTS, _NESTED = ("shapes", "workloads"), ("shape", "sizes")


class _Object(dict[str, Any]):
    """An object that remembers its pairs, since a key may be there twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def documents(text: str, source: str) -> list[tuple[int, Any]]:
    """Each value at the top of a file, with the line on which it starts."""
    text, decoder = COMMENT.sub("", text), json.JSONDecoder(object_pairs_hook=_Object)
    found, line, start, end = [], 1, 0, 0
    try:
        while (between := _BETWEEN.match(text, end)) and between.end() < len(text):
            line, start = line + text.count("\n", start, between.end()), between.end()
            document, end = decoder.raw_decode(text, start)
            found.append((line, document))
    except (ValueError, RecursionError) as error:
        raise not_json(error, source, line) from error
    return found


def rows(
    found: list[tuple[int, Any]], source: str
) -> Iterator[tuple[str, tuple[str, ...], Sequence[object]]]:
    """Rows as (place, keys, values)."""
    for line, document in found:
        place, shared = f"{source}, line {line}", []
        if isinstance(document, _Object) and (key := _holding(document, _LISTS, list)):
            document, shared = document[key], [pair for pair in document.pairs if pair[0] != key]
        if not isinstance(document, list):
            yield _row(document, place, [])
            continue
        for number, item in enumerate(document, 1):
            if item is not None:
                yield _row(item, f"{source if len(found) == 1 else place}, row {number}", shared)


def _holding(item: _Object, keys: Sequence[str], kind: type) -> str | None:
    return next((key for key, value in item.items() if key.lower() in keys and isinstance(value, kind)), None)


def _row(item: Any, place: str, shared: list[tuple[str, Any]]) -> tuple[str, tuple[str, ...], list[object]]:
    if not isinstance(item, _Object):
        raise InputError(f'{place} is {shown(item)}. A shape is an object of sizes, such as {{"rows": 64}}.')
    pairs = item.pairs
    if key := _holding(item, _NESTED, _Object):  # As `tune --json` and `list --json` print a shape.
        pairs = [*item[key].pairs, *(pair for pair in pairs if pair[0] != key)]
    own = {key.strip().casefold() for key, _ in pairs} if shared else ()
    pairs = [*pairs, *(pair for pair in shared if pair[0].strip().casefold() not in own)]
    return place, tuple(key.strip() for key, _ in pairs), [value for _, value in pairs]
