"""Tells an edited kernel from another of the same name. Both have other code, but only one is a successor.

An edit leaves alone where a function is defined, and the values that a factory has bound to it.
"""

import ast
import functools
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

from veritune.storage.values import canonical, digest
from veritune.tuner import compilers
from veritune.tuner.scope import references, sources
from veritune.tuner.scope.conditions import flattened, may_be_path
from veritune.tuner.scope.fingerprint import Fingerprint


def lineage(function: Callable[..., Any], version: str | None, snapshot: sources.Snapshot) -> dict[str, str]:
    """The `definition` and `variant` of an entry's origin. A plain top-level function has no variant."""
    definitions: list[object] = []
    seen: set[int] = set()

    def bound_to(value: Any) -> tuple[Any, ...]:
        """The values that a function carries, without its source or that of the functions among them."""
        if id(value) in seen:
            return ()
        if (found := compilers.recognise(value)) is not None:
            return bound_to(found.source)
        if isinstance(value, functools.partial):
            return (*bound_to(value.func), value.args, sorted(value.keywords.items()))
        if not isinstance(value, FunctionType):
            wrapped = references.attribute_of(value, "__wrapped__")
            return (value,) if wrapped is None else bound_to(wrapped)
        seen.add(id(value))
        if (place := _definition(value, snapshot)) is None:
            return (value,)
        definitions.append(place)
        if "<locals>" not in value.__code__.co_qualname:  # Its defaults may come from a loop around it.
            return _computed_defaults(value, snapshot)
        cells = (each.value for each in references.variables(value, None).values() if each.namespace is None)
        return ("local", *map(bound_to, (*cells, *references.defaults(value).values())))

    bound = bound_to(function)
    # A new `version` is an edit, unless it may stand for bound values that a fingerprint cannot tell apart.
    if Fingerprint(bound, snapshot=snapshot).holds_state() or any(map(may_be_path, flattened(bound))):
        bound = (*bound, version)
    variant = {"variant": Fingerprint(bound, definitions[1:], snapshot=snapshot).digest} if bound else {}
    return {"definition": digest(canonical(definitions[:1])), **variant}


def _definition(function: FunctionType, snapshot: sources.Snapshot) -> tuple[str, str, int] | None:
    """A function's file, its name, and how many of that name come before it there. None without a file."""
    code = function.__code__
    # Generated source may be registered under one made-up file name for every kernel.
    node = sources.definition(code, snapshot) if Path(code.co_filename).is_file() else None
    if node is None or isinstance(node, ast.Lambda):
        return None
    tree = sources.parse(sources.read(code.co_filename, snapshot))
    namesakes = (
        n for n in sources.nodes_in(tree) if isinstance(n, ast.FunctionDef) and n.name == code.co_name
    )
    return _file_of(function), code.co_qualname, sum(each.lineno < node.lineno for each in namesakes)


def _file_of(function: FunctionType) -> str:
    """A name for a function's file that is the same in a colleague's checkout, or after a new install."""
    module, path = str(function.__globals__.get("__name__")), Path(function.__code__.co_filename).resolve()
    if references.is_installed(module):
        return module
    root = next((folder for folder in path.parents if (folder / ".git").exists()), None)
    return str(path if root is None else path.relative_to(root.parent))


def _computed_defaults(function: FunctionType, snapshot: sources.Snapshot) -> tuple[Any, ...]:
    """A function's defaults, unless the source spells them all out, so that only an edit can change them."""
    node = sources.definition(function.__code__, snapshot)
    written = [*node.args.defaults, *node.args.kw_defaults] if node else []
    is_computed = any(isinstance(part, ast.Name) for each in written if each for part in ast.walk(each))
    return tuple(references.defaults(function).values()) if is_computed else ()
