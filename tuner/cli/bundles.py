"""Bundles, for the commands that read them. A built-in kernel's is found without importing it, or torch."""

import contextlib
from importlib import resources
from typing import TYPE_CHECKING

from veritune.storage.database import Database
from veritune.storage.dtypes import dtype_name
from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.selection import is_on, other_devices
from veritune.storage.stores.memory import MemoryStore
from veritune.storage.values import Shape
from veritune.storage.wording import listing

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable


def _built_in() -> dict[str, "Traversable"]:
    folder = resources.files("veritune") / "kernels" / "bundle"
    files = folder.iterdir() if folder.is_dir() else ()
    return {file.name.removesuffix(".json"): file for file in files if file.name.endswith(".json")}


def bundle_of(address: str | None) -> Database:
    """A kernel's bundle, by its built-in name or its address; with neither, all the built-in ones."""
    if address and ":" in address:
        from veritune.tuner.cli.loading import load_kernel
        from veritune.tuner.lookup.bundles import database_of

        return database_of(load_kernel(address, to_look_up=True).declaration)
    files = _built_in()
    if address and address not in files:
        raise InputError(
            f'There is no built-in bundle "{address}". They are {listing(sorted(files))}. '
            "For another kernel's, write package.module:name or file.py:name."
        )
    chosen = [files[address]] if address else files.values()
    return Database(
        MemoryStore("the bundle", [row for file in chosen for row in Database(file).store.scan()])
    )


def mention(name: str, shape: Shape, dtype: str | None, device: str | None) -> str:
    """What to add where a database has no entry for some sizes, and a built-in kernel's bundle has."""
    with contextlib.suppress(DatabaseError):
        entries = bundle_of(name).entries(name) if name in _built_in() else []
        for entry in entries:
            is_alike = is_on(entry.scope, device) and (dtype is None or dtype_name(dtype) == entry.dtype)
            if is_alike and entry.bucket.admits(shape):
                where = f"{entry.bucket} on {entry.device}"
                return f" Its bundle has one for {where}: see `veritune list {name} --bundled`."
        return other_devices((entry.scope for entry in entries), device, "Its bundle has entries")
    return ""
