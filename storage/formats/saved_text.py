"""The text of a file that a person wrote or saved."""

import codecs
import os
import re

from veritune.storage.errors import InputError
from veritune.storage.formats.files import decode, read_bytes

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")  # Files joined end to end have a BOM in the middle.


def read_saved(path: str | os.PathLike[str], limit: int, what: str) -> str:
    """Gzipped or not, in UTF-8, UTF-16 or Windows-1252. `limit` is in bytes, before and after gzip."""
    data = read_bytes(path, limit, what)
    if data.startswith(_WORKBOOKS):
        raise InputError(f"{path} is a workbook or a zip file, not text. Save the sheet as CSV.")
    if b"\0" in data[:2]:  # UTF-16 with no BOM.
        data = (codecs.BOM_UTF16_LE if data[0] else codecs.BOM_UTF16_BE) + data
    text = _INVISIBLE.sub("", decode(data))
    if "\0" in text:
        raise InputError(f"{path} is not text, or is damaged or cut short. Save it as UTF-8.")
    if not text.strip():
        raise InputError(f"{path} is empty.")
    return text
