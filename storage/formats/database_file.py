"""A database as one JSON file, with a record on each line. docs/format.md specifies it."""

import codecs
import hashlib
import io
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from veritune.storage.errors import DatabaseError
from veritune.storage.formats import files
from veritune.storage.partitions import PARTITION
from veritune.storage.records import FORMAT, newer_format
from veritune.storage.stores.base import Row
from veritune.storage.values import canonical

KIND = "veritune-database"
# A file in our own layout is read line by line. Any other is parsed whole, and limited to files.MAX_BYTES.
MAX_BYTES, MAX_LINE = 4 << 30, 16 << 20
_HEAD = b'{"format":%d,"kind":"%s","records":[' % (FORMAT, KIND.encode())
_LINE = re.compile(rb'\{"id":"([0-9a-f]{32})","partition":"(%s)","record":' % PARTITION.pattern.encode())
_TAIL = re.compile(rb'\],"checksum":"([0-9a-f]{64})"\}\s*')
_VERSION = re.compile(rb'\s*\{\s*"format"\s*:\s*(\d{1,9})\s*,\s*"kind"\s*:\s*"%s"' % KIND.encode())


def lines(rows: Iterable[Row]) -> Iterator[bytes]:
    """The file's bytes. The same rows give the same bytes, in whatever order they come."""
    ordered = sorted(set(rows))
    yield _HEAD + b"\n"
    for number, (partition, id, body) in enumerate(ordered, 1):
        comma = b"," if number < len(ordered) else b""
        yield b'{"id":"%s","partition":"%s","record":%s}%s\n' % (id.encode(), partition.encode(), body, comma)
    yield b'],"checksum":"%s"}\n' % _checksum(ordered).encode()


def read(file: IO[bytes], source: str, *, for_repair: bool = False) -> list[Row]:
    """The sorted rows of a file. It raises if one is damaged or missing, but does not check their fields.

    With `for_repair`, damaged rows are returned as they are.
    """
    size = file.seek(0, io.SEEK_END)
    if size > MAX_BYTES:
        raise files.too_large(source, MAX_BYTES)
    file.seek(0)
    is_packed = file.read(2) == files.GZIP
    file.seek(0)
    if is_packed:
        file = io.BytesIO(files.contents(file, source))
    found = _as_written(file, source)
    if found is None:
        if size > files.MAX_BYTES:
            raise files.too_large(source, files.MAX_BYTES)
        file.seek(0)
        found = _reformatted(files.load_json(files.decode(file.read()), source), source)
    rows, checksum = sorted(found[0]), found[1]
    if not for_repair:
        expect_whole(rows, source)
    if _checksum(rows) != checksum:
        raise _damaged(source, "its checksum does not match, so records were added, moved or removed")
    return rows


def expect_whole(rows: Iterable[Row], source: str) -> None:
    for row in rows:
        if not row.is_whole:
            raise _damaged(source, f"record {row.id} does not match its id")


def starts_one(start: bytes) -> bool:
    """Whether these first bytes of a file are those of an exported database."""
    return _VERSION.match(start.removeprefix(codecs.BOM_UTF8)) is not None


def is_one(document: Any) -> bool:
    """Whether parsed JSON is an exported database."""
    return isinstance(document, dict) and document.get("kind") == KIND


def _as_written(file: IO[bytes], source: str) -> tuple[list[Row], object] | None:
    """The rows and the checksum of a file in our own layout. None if it has another."""
    head = file.readline(4096).removeprefix(codecs.BOM_UTF8)
    if (version := _VERSION.match(head)) and int(version[1]) != FORMAT:
        raise newer_format(source, int(version[1]))
    if head.rstrip() != _HEAD:
        return None
    start, end = file.tell(), file.seek(0, io.SEEK_END)
    file.seek(max(end - 4096, 0))
    if b'"checksum"' not in file.read():
        raise _damaged(source, "it is cut short")
    file.seek(start)
    rows = []
    while found := _LINE.match(line := file.readline(MAX_LINE)):
        rest = line[found.end() :].rstrip().removesuffix(b",")
        if not rest.endswith(b"}}"):
            return None
        rows.append(Row(found[2].decode(), found[1].decode(), rest[:-1]))
    tail = _TAIL.fullmatch(line + file.read(4096))
    return None if tail is None else (rows, tail[1].decode())


def _reformatted(document: Any, source: str) -> tuple[list[Row], object]:
    """The rows and the checksum of a file that was reformatted. Each record's bytes are made again."""
    if not is_one(document):
        raise DatabaseError(
            f"{source} is not a database that `veritune export` wrote. "
            "For another tool's file, use `veritune import`."
        )
    if document.get("format") != FORMAT:
        raise newer_format(source, str(document.get("format"))[:20])
    try:
        rows = [Row(item["partition"], item["id"], canonical(item["record"])) for item in document["records"]]
        if not all(PARTITION.fullmatch(row.partition) and PARTITION.fullmatch(row.id) for row in rows):
            raise ValueError
    except (KeyError, TypeError, ValueError, RecursionError):
        raise _damaged(source, 'its "records" do not each have an id, a partition and a record') from None
    return rows, document.get("checksum")


def _checksum(rows: Iterable[Row]) -> str:
    """Shows that no record is missing. The ids show only that those which are there are whole."""
    hashed = hashlib.sha256()
    for row in rows:
        hashed.update(f"{row.partition} {row.id}\n".encode())
    return hashed.hexdigest()


def _damaged(source: str, how: str) -> DatabaseError:
    return DatabaseError(f"{source} is damaged or was edited: {how}. Export it again.")
