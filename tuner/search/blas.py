"""Keeps NumPy on one thread. Its threads spin while they wait, and every core is busy compiling."""

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Callable, Iterator

# OpenBLAS as NumPy 2's wheels, NumPy 1's wheels and distributions name it.
_NAMES = (
    "scipy_openblas_{}_num_threads64_",
    "openblas_{}_num_threads64_",
    "openblas_{}_num_threads",
)


@functools.cache
def _controls() -> tuple[Callable[[], int], Callable[[int], object]] | None:
    with contextlib.suppress(ImportError, OSError):
        # Looking a symbol up in NumPy's extension searches the libraries that it is linked to.
        library = ctypes.CDLL(importlib.import_module("numpy.linalg._umath_linalg").__file__)
        for name in _NAMES:
            with contextlib.suppress(AttributeError):
                return getattr(library, name.format("get")), getattr(library, name.format("set"))
    return None


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Does nothing where the BLAS is not OpenBLAS."""
    controls = _controls()
    if controls is None or (before := controls[0]()) == 1:
        yield
        return
    controls[1](1)
    try:
        yield
    finally:
        controls[1](before)
