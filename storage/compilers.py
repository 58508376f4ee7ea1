"""A scope's `compiler`, such as "triton 3.6.0" or "tilelang 0.1.16, nvcc 13.0.88", and what is installed."""

import functools
import re
import sys
from pathlib import Path


def parse(compiler: str) -> dict[str, str]:
    """The version of each package that a scope names."""
    parts = (part.partition(" ") for part in compiler.split(", "))
    return {package: version for package, _, version in parts if package}


def release(version: str) -> tuple[int, ...]:
    """A sort key: `(3, 6, 0)` for "3.6.0+git1234"."""
    return tuple(map(int, re.findall(r"\d{1,9}", version.partition("+")[0])[:3]))


def is_behind(compiler: str, other: str) -> bool:
    """Whether `other` has a later release of any package that both name."""
    own, others = parse(compiler), parse(other)
    return any(release(own[package]) < release(others[package]) for package in own.keys() & others.keys())


def installed(package: str) -> str | None:
    """What this Python would put in a scope for a package. It does not import that, which is slow."""
    version = getattr(sys.modules.get(package), "__version__", None) or _written_version(package)
    return version and f"{package} {version.partition('+')[0] if package == 'torch' else version}"


@functools.cache
def _written_version(package: str) -> str | None:
    """The `__version__` in a package's source, or else the version in its metadata."""
    from importlib.util import find_spec

    try:
        spec = find_spec(package)
        if not (spec and spec.origin):
            return None
        for file in map(Path(spec.origin).with_name, ("version.py", "_version.py", "__init__.py")):
            text = file.read_text() if file.is_file() else ""
            if found := re.search(r"""^__version__\s*=\s*['"]([^'"]+)""", text, re.MULTILINE):
                return found[1]
        from importlib.metadata import version

        return version(package)
    except (ImportError, OSError, ValueError):
        return None
