"""Configs, shapes and dtypes as plain values, and the one way in which each is written and hashed."""

import hashlib
import json
import re
import sys
from collections.abc import Mapping
from typing import Any, Literal

from veritune.storage.errors import InputError
from veritune.storage.wording import listing, suggestion

Value = bool | int | float | str | None
# Any, not Value: a kernel's author knows that config["BLOCK"] is an int, and should not have to cast it.
Config = Mapping[str, Any]
Shape = Mapping[str, Any]
Status = Literal["ok", "wrong", "failed", "crashed", "timeout", "skipped"]
# The bare words that do not stand for strings, on a command line and in a CSV cell.
LITERALS: dict[str, Value] = {"true": True, "false": False, "none": None, "null": None}
_POWER = re.compile(r"([0-9]{1,4}) ?(?:\^|\*\*) ?([0-9]{1,2})")

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode
_DTYPES = """
    float16 bfloat16 float32 float64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    float4_e2m1fn_x2 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool complex64 complex128
"""
_DTYPE_ALIASES = {
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
    "fp64": "float64",
    "f64": "float64",
    "double": "float64",
    "int": "int32",
    "long": "int64",
    **{f"{sign[0]}{bits}": f"{sign}{bits}" for sign in ("int", "uint") for bits in (8, 16, 32, 64)},
}
# What torch, its C++ profiler, Triton, NumPy and JAX print before a dtype's name.
_DTYPE_PREFIX = re.compile(r"^(?:torch\.|c10::|tl\.|np\.|numpy\.|jnp\.)")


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


def at_shape(shape: Shape | None) -> str:
    """` at rows=64`, to end a clause with. It is empty for a kernel that has no sizes."""
    return f" at {words(shape)}" if shape else ""


def power(text: str) -> int | None:
    """The number that `2^12` or `2**12` stands for; None for any other text."""
    found = _POWER.fullmatch(text)
    return int(found[1]) ** int(found[2]) if found else None


def is_number(value: Any) -> bool:
    """Whether a value is an int or a float, and fits in a finite float."""
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def from_numpy(value: Any) -> Any:
    """A NumPy scalar as Python's own, and anything else as it is."""
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0 else value


def dtype_name(dtype: object) -> str:
    """Torch's name for a `torch.dtype`, or for a spelling such as "bf16". It does not import torch."""
    word = _DTYPE_PREFIX.sub("", str(dtype).strip().lower())
    name, names = _DTYPE_ALIASES.get(word, word), _DTYPES.split()
    if name not in names and type(dtype).__module__ != "torch":
        hint = suggestion(word, names) or f" The usual ones are {listing(names[:3])}."
        raise InputError(f'There is no dtype "{dtype}".{hint}')
    return name
