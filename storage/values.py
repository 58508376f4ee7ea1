"""The plain values that records are made of, and their one spelling as bytes and as text."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Literal

Value = bool | int | float | str | None
# Any, not Value: a kernel's author knows that config["BLOCK"] is an int, and should not have to cast it.
Config = Mapping[str, Any]
Shape = Mapping[str, Any]
Status = Literal["ok", "wrong", "failed", "crashed", "timeout", "skipped"]
# Bare words that are not strings, on a command line and in a CSV cell.
LITERALS: dict[str, Value] = {"true": True, "false": False, "none": None, "null": None}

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
