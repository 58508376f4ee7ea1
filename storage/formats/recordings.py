"""Reads recorded timings in any format that we know, which the contents decide and the name does not."""

import os

from veritune.storage.errors import InputError
from veritune.storage.formats.files import MAX_BYTES, is_json
from veritune.storage.formats.measurement import Measurement
from veritune.storage.formats.recording_csv import parse_csv
from veritune.storage.formats.recording_json import parse_json
from veritune.storage.formats.saved_text import read_saved


def read_recording(path: str | os.PathLike[str], *, max_bytes: int = MAX_BYTES) -> list[Measurement]:
    """Each config of our CSV, a Kernel Tuner cache or a T4 file, once, in the order of the file."""
    text = read_saved(path, max_bytes, "a recording")
    parse = parse_json if is_json(text) else parse_csv
    if not (rows := parse(text, str(path))):
        raise InputError(f"{path} holds no configs.")
    return rows
