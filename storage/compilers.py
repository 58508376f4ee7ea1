"""A scope's `compiler`, such as "triton 3.6.0": which of two is the later, and which is installed."""

import functools
import re
import sys
from pathlib import Path

_VERSION_FILES = {"triton": "__init__.py", "torch": "version.py"}


def release(compiler: str) -> tuple[int, ...]:
    """A sort key by version: `(3, 6, 0)` for "triton 3.6.0+git1234"."""
    return tuple(map(int, re.findall(r"\d{1,9}", compiler.partition("+")[0])[:3]))


def installed(package: str) -> str | None:
    """The `compiler` that this Python would put in a scope. It does not import the package, which is slow."""
    if package not in _VERSION_FILES:
        return None
    version = getattr(sys.modules.get(package), "__version__", None) or _written_version(package)
    return version and f"{package} {version.partition('+')[0] if package == 'torch' else version}"


@functools.cache
def _written_version(package: str) -> str | None:
    """The `__version__` in a package's source file."""
    from importlib.util import find_spec

    try:
        spec = find_spec(package)
        if not (spec and spec.origin):
            return None
        text = Path(spec.origin).with_name(_VERSION_FILES[package]).read_text()
    except (ImportError, OSError, ValueError):
        return None
    found = re.search(r"""^__version__\s*=\s*['"]([^'"]+)""", text, re.MULTILINE)
    return found[1] if found else None
