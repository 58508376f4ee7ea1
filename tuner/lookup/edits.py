"""Telling that a kernel's source was edited, without torch and without running it.

A job notes, in the user's state folder, the functions and constants that the fingerprint reached. If one of
them reads differently now, the fingerprint has changed. The converse does not hold: only `verify` is sure.
"""

import ast
import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from types import FunctionType

from veritune.storage import settings
from veritune.storage.errors import InputError
from veritune.storage.values import canonical, digest
from veritune.tuner.scope import sources


def note(kernel: str, code: str, functions: Iterable[FunctionType], snapshot: sources.Snapshot) -> None:
    from veritune.storage.formats.files import replacing

    parts = set()
    for function in functions:
        file = function.__code__.co_filename
        if Path(file).is_file() and (node := sources.definition(function.__code__, snapshot)) is not None:
            path = str(Path(file).absolute())
            parts.add((path, "function", function.__code__.co_name, _of_function(node)))
            for name in _read_by(node):
                if sources.assignments(name, file, snapshot):
                    parts.add((path, "constant", name, _of_constant(name, file, snapshot)))
    with contextlib.suppress(OSError, InputError):  # A job does not depend on it.
        settings.sources_folder().mkdir(parents=True, exist_ok=True)
        with replacing(_path(kernel, code)) as written:
            written.write(canonical(sorted(parts)))


def edited(kernel: str, code: str) -> str | None:
    """What has changed since a job on this machine ran that code, if anything is known to have."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        for file, kind, name, then in json.loads(_path(kernel, code).read_bytes()):
            if not (tree := sources.parse(sources.read(file))).body:
                continue  # Moved, or half edited: nothing is known.
            if kind == "constant":
                now = {_of_constant(name, file, None)}
            else:
                nodes = (node for node in ast.walk(tree) if isinstance(node, sources.Definition))
                now = {_of_function(node) for node in nodes if getattr(node, "name", "<lambda>") == name}
            if now and then not in now:
                return f"{name} in {file}"
    return None


def _path(kernel: str, code: str) -> Path:
    return settings.sources_folder() / f"{digest(canonical([kernel, code]))}.json"


def _read_by(node: sources.Definition) -> set[str]:
    """The names that its body reads and does not bind."""
    body = node.body if isinstance(node.body, list) else [node.body]
    names = [part for statement in body for part in ast.walk(statement) if isinstance(part, ast.Name)]
    bound = {name.id for name in names if not isinstance(name.ctx, ast.Load)}
    return (
        {name.id for name in names} - bound - {arg.arg for arg in ast.walk(node) if isinstance(arg, ast.arg)}
    )


def _of_function(node: sources.Definition) -> str:
    calls = [each for each in getattr(node, "decorator_list", ()) if isinstance(each, ast.Call)]
    version = [keyword.value for call in calls for keyword in call.keywords if keyword.arg == "version"]
    return digest(sources.normal_form([node.args, version, node.body], annotations=False).encode())


def _of_constant(name: str, file: str, snapshot: sources.Snapshot | None) -> str:
    return digest(sources.normal_form(sources.assignments(name, file, snapshot), annotations=False).encode())
