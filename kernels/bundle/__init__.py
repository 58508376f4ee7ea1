"""The winners that ship with the built-in kernels, a file for each. scripts/make_bundle.py makes them."""

from importlib import resources
from importlib.resources.abc import Traversable


def file_of(kernel: str) -> Traversable:
    return resources.files(__name__) / f"{kernel}.json"
