"""Reads recorded timings in any format that we know, which the contents decide and the name does not."""

import codecs
import gzip
import io
import os
import re
import zlib

from veritune.storage.errors import InputError
from veritune.storage.formats.measurement import Measurement
from veritune.storage.formats.recording_csv import parse_csv
from veritune.storage.formats.recording_json import parse_json

MAX_BYTES = 256 << 20
_GZIP = b"\x1f\x8b"
_JSON = re.compile(r'\s*(\{|\[\s*[]["{])')  # A CSV file's title may start with a bracket.


def _contents(path: str | os.PathLike[str], limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
        if data.startswith(_GZIP) and len(data) <= limit:
            with gzip.GzipFile(fileobj=io.BytesIO(data)) as packed:
                data = packed.read(limit + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a gzip file that is damaged or cut short: {error}.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > limit:
        raise InputError(f"{path} holds more than {limit >> 20} MB, which is the limit for a recording.")
    return data


def _text(data: bytes) -> str:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")  # What Excel saves unless told otherwise.


def read_recording(path: str | os.PathLike[str], *, max_bytes: int = MAX_BYTES) -> list[Measurement]:
    """Each config of our CSV, a Kernel Tuner cache or a T4 file, once, in the order of the file."""
    text = _text(_contents(path, max_bytes))
    if not text.strip():
        raise InputError(f"{path} is empty.")
    parse = parse_json if _JSON.match(text) else parse_csv
    if not (rows := parse(text, str(path))):
        raise InputError(f"{path} holds no configs.")
    return rows
