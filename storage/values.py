"""The plain values that records are made of, and their one spelling as bytes and as text."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, Literal

Value = bool | int | float | str | None
# Any, not Value: a kernel's author knows that config["BLOCK"] is an int, and should not have to cast it.
Config = Mapping[str, Any]
Shape = Mapping[str, Any]
Status = Literal["ok", "wrong", "failed", "crashed", "timeout", "skipped"]
# Bare words that are not strings, on a command line and in a CSV cell.
LITERALS: dict[str, Value] = {"true": True, "false": False, "none": None, "null": None}
_POWER = re.compile(r"([0-9]{1,4}) ?(?:\^|\*\*) ?([0-9]{1,2})")

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode


def canonical(value: object) -> bytes:
    """JSON with sorted keys, no spaces and only ASCII."""
    return _encode(value).encode()


def digest(data: bytes) -> str:
    """The first 128 bits of SHA-256, in hex."""
    return hashlib.sha256(data).hexdigest()[:32]


def key_of(values: Mapping[str, Any]) -> str:
    """A config's or a shape's identity. Unlike `==`, it tells 1, 1.0 and True apart."""
    return _encode(dict(values))


def words(values: Mapping[str, Any]) -> str:
    """A config or a shape as people read it: `BLOCK=64 num_warps=4`."""
    return " ".join(f"{name}={value}" for name, value in values.items())


def power(text: str) -> int | None:
    """The number that `2^12` or `2**12` stands for; None for any other text."""
    found = _POWER.fullmatch(text)
    return int(found[1]) ** int(found[2]) if found else None


def from_numpy(value: Any) -> Any:
    """A NumPy scalar as Python's own, and anything else as it is."""
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0 else value
