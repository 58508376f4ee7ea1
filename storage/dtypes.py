"""Names of dtypes, without importing torch."""

import re

from veritune.storage.errors import InputError
from veritune.storage.wording import listing, suggestion

_NAMES = """
    float16 bfloat16 float32 float64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool complex64 complex128
"""
_ALIASES = {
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
# As torch, its C++ profiler, Triton, NumPy and JAX print a dtype in a log.
_PREFIX = re.compile(r"^(?:torch\.|c10::|tl\.|np\.|numpy\.|jnp\.)")


def dtype_name(dtype: object) -> str:
    """Torch's own name for a `torch.dtype`, or for a spelling such as "bf16" or "torch.bfloat16"."""
    word = _PREFIX.sub("", str(dtype).strip().lower())
    name, names = _ALIASES.get(word, word), _NAMES.split()
    if name not in names and type(dtype).__module__ != "torch":
        hint = suggestion(word, names) or f" The usual ones are {listing(names[:3])}."
        raise InputError(f'There is no dtype "{dtype}".{hint}')
    return name
