"""Reads files as people save them, within limits on their size, and writes them whole or not at all."""

import codecs
import gzip
import io
import json
import math
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from veritune.storage.errors import InputError
from veritune.storage.wording import listing

MAX_BYTES = 256 << 20
GZIP = b"\x1f\x8b"
_ANY = "such a file"
_JSON = re.compile(r'\s*(\{|\[\s*[]["{])')  # A CSV file's title may start with a bracket.
_START = 1 << 14  # The bytes by which a file's kind is told.
_CONFLICT = re.compile(r"(?m)^<{7} .*\n")  # Git's marker.
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")  # Files joined end to end have a BOM in the middle.


def read_text(path: str | os.PathLike[str], limit: int, what: str) -> str:
    """The text of a file that a person wrote or saved, gzipped or not.

    `limit` is in bytes, both before and after gzip. `what` names the kind of file in the error about it.
    """
    data = read_bytes(path, limit, what)
    if data.startswith(_WORKBOOKS):
        raise InputError(f"{path} is a workbook or a zip file, not text. Save the sheet as CSV.")
    text = _INVISIBLE.sub("", decode(data))
    if "\0" in text:
        raise InputError(f"{path} is not text, or is damaged or cut short. Save it as UTF-8.")
    if not text.strip():
        raise InputError(f"{path} is empty.")
    return text


def read_bytes(path: str | os.PathLike[str], limit: int = MAX_BYTES, what: str = _ANY) -> bytes:
    """The `contents` of the file at a path."""
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise too_large(str(path), limit, what)
            return contents(file, str(path), limit, what)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def contents(file: IO[bytes], source: str, limit: int = MAX_BYTES, what: str = _ANY) -> bytes:
    """All of a file, unpacked if it is gzip. No more than `limit` bytes are ever read or unpacked."""
    try:
        data = _read_up_to(file, limit + 1)
        if data.startswith(GZIP) and len(data) <= limit:
            with gzip.GzipFile(fileobj=io.BytesIO(data)) as packed:
                # Seeking unpacks a little at a time and keeps nothing, so a bomb takes no memory.
                if (size := packed.seek(limit + 1)) > limit:
                    raise too_large(source, limit, what)
                packed.rewind()
                data = packed.read(size)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{source} is a gzip file that is damaged or cut short: {error}.") from error
    if len(data) > limit:
        raise too_large(source, limit, what)
    return data


def _read_up_to(file: IO[bytes], size: int) -> bytes:
    """Reads in pieces, because `file.read(size)` would first reserve all of `size`."""
    data = io.BytesIO()
    while piece := file.read(min(size - data.tell(), 1 << 20)):
        data.write(piece)
    return data.getvalue()


def start_of(path: Path, size: int = 4096) -> bytes:
    """The first bytes of a plain file, to tell its kind. Nothing for a pipe, which reading would use up."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(size)


def decode(data: bytes) -> str:
    """Text in UTF-8, UTF-16 or UTF-32. Anything else is read as Windows-1252, Excel's default."""
    from charset_normalizer import from_bytes  # Slow to import, and a lookup does not need it.

    # Given a choice without a byte-order mark, it takes many a short table of numbers for Chinese text.
    unmarked = {0: "utf_16_be", 1: "utf_16_le"}.get(data[:2].find(0), "utf_8")
    found = from_bytes(data, cp_isolation=["utf_16", "utf_32", unmarked], threshold=math.inf).best()
    if found is not None:
        return str(found)
    # A UTF-8 file gets here if it is cut inside a character, or was joined with one in another encoding.
    return data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")


def too_large(source: str, limit: int, what: str = _ANY) -> InputError:
    return InputError(f"{source} holds more than {limit >> 20} MB, which is the limit for {what}.")


def is_json(text: str) -> bool:
    """Whether a text starts like a JSON object, or like a list of objects, lists or strings."""
    return _JSON.match(text) is not None


def load_json(text: str, source: str, *, mended: str | None = None) -> Any:
    """Parses `text`, or else `mended`, which is for a tool that leaves its files unfinished."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if mended is not None:
            with suppress(ValueError, RecursionError):
                return json.loads(mended)
        raise not_json(error, source) from error


def not_json(error: ValueError | RecursionError, source: str, line: int | None = None) -> InputError:
    """The parser's error for users. `line` is where the value starts, in a file that may hold several."""
    if isinstance(error, json.JSONDecodeError):
        begun = f", in the value that starts on line {line}" if line and 1 < line < error.lineno else ""
        return InputError(
            f"{source}, line {error.lineno}, column {error.colno} is not valid JSON: "
            f"{error.msg.removesuffix(' at')}{begun}. Is the file cut short?"
        )
    fault = "is nested too deeply" if isinstance(error, RecursionError) else "holds a number that is too long"
    return InputError(f"{source if line is None else f'{source}, line {line}'} {fault} to read.")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file that replaces `path` if the block raises nothing. A reader sees either the old or the new."""
    target = Path(path).resolve()
    partial = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        expect_replaceable(Path(path))
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def refuse_other_kind(path: Path, kind: str, starts_one: Callable[[str], bool]) -> None:
    """Raises if a file holds something other than the `kind` that is about to replace it.

    It goes by how the text starts, so that a file which is cut short or has a conflict can be written again.
    """
    data = start_of(path, _START)
    if data.startswith(GZIP):
        with suppress(zlib.error):
            data = zlib.decompressobj(wbits=31).decompress(data, _START) or data
    text = _CONFLICT.sub("", _INVISIBLE.sub("", decode(data)))
    if (text.strip() or len(data) == _START) and not starts_one(text):
        raise InputError(f"{path} is not {kind}, and would be lost. Name another file, or give --force.")


def expect_replaceable(path: Path) -> None:
    if not is_replaceable(path):
        what = "a folder" if path.is_dir() else "read-only" if path.is_file() else "not a plain file"
        raise InputError(f"Cannot write {path}: it is {what}.")


def is_replaceable(path: Path) -> bool:
    """False for a device or a read-only file, which a rename would replace all the same."""
    return not path.exists() or (path.is_file() and bool(path.stat().st_mode & 0o222))


@contextmanager
def reported(verb: str) -> Iterator[None]:
    """Turns an `OSError` into an `InputError`. Even asking whether a file exists can raise one."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot {verb} {error.filename or 'the file'}: {error.strerror}.") from None


def format_named(name: str | None, known: Sequence[str], verb: str) -> str | None:
    """The one of the `known` formats that a user means by a spelling such as vLLM, T4 or kernel_tuner."""
    spellings = {format.replace("-", ""): format for format in known}
    found = spellings.get(re.sub(r"[\s_-]", "", str(name).lower()))
    if name is not None and found is None:
        raise InputError(f'There is no format "{name}" to {verb}. There are {listing(known)}.')
    return found
