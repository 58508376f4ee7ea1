"""Which outside names a function uses, what they stand for, and which of them it changes."""

import ast
import contextlib
import dis
import functools
import gc
import importlib
import importlib.util
import sys
import sysconfig
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from veritune.tuner import compilers
from veritune.tuner.declare.call import leaves
from veritune.tuner.scope import sources

# The compiler's version stands for these.
_PLATFORM = (*(f"{name}." for name in compilers.KNOWN), "numpy.", "veritune.tuner.", "veritune.storage.")
_STDLIB = sysconfig.get_path("stdlib")
FILLERS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}
_MUTATORS = FILLERS | {"pop", "popitem", "remove", "discard", "clear", "sort", "reverse"}


def is_platform(module: str | None) -> bool:
    """Whether a module belongs to Python, a compiler or veritune, and so is not the author's code."""
    name = module or "__main__"
    if f"{name}.".startswith(_PLATFORM) or name == "veritune":
        return True
    file = getattr(sys.modules.get(name), "__file__", None) or _STDLIB
    is_standard = name.partition(".")[0] in sys.stdlib_module_names and file.startswith(_STDLIB)
    return is_standard and name != "__main__"


def is_installed(module: str) -> bool:
    return "-packages" in (getattr(sys.modules.get(module), "__file__", None) or "")


@dataclass(frozen=True)
class Variable:
    """A name with its value. `home` is the globals that hold it, if any do; `place` identifies it."""

    name: str
    value: Any
    home: dict[str, Any] | None
    place: Hashable

    @classmethod
    def among(cls, home: dict[str, Any], name: str) -> "Variable":
        return cls(name, home.get(name), home, (id(home), name))

    def follow(self, attributes: list[str]) -> "Variable":
        """What `module.a.b` leads to, through the author's modules."""
        found = self
        for attribute in attributes:
            if not isinstance(found.value, ModuleType) or is_platform(found.value.__name__):
                break
            getattr(found.value, attribute, None)  # A lazy module loads it now.
            found = Variable.among(vars(found.value), attribute)
        return found


def codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


def bytecode(code: CodeType) -> str:
    """A function with no source, as text. Unlike a syntax tree, this changes with the version of Python."""

    def constants(part: CodeType) -> list[str]:
        plain = (c for c in part.co_consts if not isinstance(c, CodeType))
        return [ascii(sorted(c, key=ascii) if isinstance(c, frozenset) else c) for c in plain]

    return str([(part.co_code.hex(), part.co_names, constants(part)) for part in codes(code)])


@functools.lru_cache(maxsize=4096)
def names(code: CodeType, use: str) -> set[str]:
    """The globals and enclosing variables that a function loads ("LOAD") or assigns ("STORE")."""
    return {
        step.argval
        for part in codes(code)
        for step in dis.get_instructions(part)
        if step.opname == f"{use}_GLOBAL"
        or (step.opname == f"{use}_DEREF" and step.argval in code.co_freevars)
        if not (step.argval.startswith("__") and step.argval.endswith("__"))
    }


def variables(function: FunctionType, node: ast.AST | None) -> dict[str, Variable]:
    """The globals, enclosing variables and imports that a function's body refers to."""
    code, home = function.__code__, function.__globals__
    used = names(code, "LOAD") | names(code, "STORE")
    found = {name: Variable.among(home, name) for name in used if name in home}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = Variable(name, cell.cell_contents, None, id(cell))
    return found | (_imports(node, home) if node else {})


def defaults(function: FunctionType) -> dict[str, Any]:
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    given = zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    return dict(sorted([*given, *(function.__kwdefaults__ or {}).items()], key=lambda pair: pair[0]))


def chains(node: ast.AST) -> Iterator[list[str]]:
    """Each `a.b.c` in a piece of code, in the order written."""
    chain: list[str] = []
    while isinstance(node, ast.Attribute):
        chain.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield [node.id, *chain]
        return
    for field, value in ast.iter_fields(node):
        if field not in ("decorator_list", "annotation", "returns"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from chains(child)


def changed_chains(node: ast.AST, methods: set[str] = _MUTATORS) -> Iterator[list[str]]:
    """Each `a.b` whose contents are changed in place, as by `a.b[key] = 1` or `a.b.append(1)`."""
    for part in ast.walk(node):
        match part:
            case ast.Subscript(value=target, ctx=ast.Store() | ast.Del()):
                pass
            case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in methods:
                pass
            case _:
                continue
        yield next(chains(target), [""])


def assigned(node: ast.AST) -> set[str]:
    """The names that a piece of code assigns."""
    found = (part for part in ast.walk(node) if isinstance(part, ast.Name))
    return {name.id for name in found if isinstance(name.ctx, ast.Store)}


def _imports(node: ast.AST, home: dict[str, Any]) -> dict[str, Variable]:
    found = {}
    for statement in ast.walk(node):
        for alias in statement.names if isinstance(statement, ast.Import | ast.ImportFrom) else ():
            # An optional import may fail in any way. The function will meet that itself, if it gets there.
            with contextlib.suppress(Exception):
                if isinstance(statement, ast.ImportFrom):
                    relative = "." * statement.level + (statement.module or "")
                    module = importlib.util.resolve_name(relative, home.get("__package__"))
                    if not is_platform(module):
                        source = __import__(module, fromlist=[alias.name])
                        found[alias.asname or alias.name] = Variable.among(vars(source), alias.name)
                elif not is_platform(alias.name):
                    name = alias.asname or alias.name.partition(".")[0]
                    value = importlib.import_module(alias.name) if alias.asname else __import__(alias.name)
                    found[name] = Variable(name, value, None, id(value))
    return found


def snapshot_of(*functions: object) -> sources.Snapshot:
    """The files of these functions, and of the helpers and modules that they name, as they are now."""
    files = set()
    for function in (function for function in functions if isinstance(function, FunctionType)):
        named = [function.__globals__.get(name) for name in names(function.__code__, "LOAD")]
        for value in (function, *named):
            value = compilers.source_of(value)
            if isinstance(value, FunctionType) and not is_platform(value.__module__):
                files.add(value.__code__.co_filename)
            elif isinstance(value, ModuleType) and not is_platform(value.__name__):
                files |= {file for file in [attribute_of(value, "__file__")] if str(file).endswith(".py")}
    return {file: sources.read(file) for file in files}


def attribute_of(value: object, name: str) -> Any:
    try:
        return object.__getattribute__(value, name)  # Never a proxy's or a mock's __getattr__.
    except AttributeError:
        return None


def function_of(member: object) -> object:
    """What a static method, a property or the like stands for. Any other member of a class is itself."""
    return next(filter(None, (attribute_of(member, name) for name in ("__func__", "fget", "func"))), member)


def holds_tensors(value: object) -> bool:
    """Whether it is a tensor or an array, or has one now: as a part, as an attribute, or in its cache."""
    if attribute_of(value, "cache_info") is not None:
        value = gc.get_referents(value)
    elif isinstance(value, type):
        value = None if is_platform(value.__module__) else dict(vars(value))
    return any(isinstance(leaf, torch.Tensor | np.ndarray) for _, leaf in leaves(value))


def _innermost(value: object) -> object:
    for _ in range(8):
        found = compilers.recognise(value)
        value = found.source if found else attribute_of(value, "__wrapped__") or value
    return value


def has_source(member: object, snapshot: sources.Snapshot | None) -> bool:
    function = _innermost(member)
    return (
        isinstance(function, FunctionType)
        and not is_platform(function.__globals__.get("__name__"))
        and sources.definition(function.__code__, snapshot) is not None
    )


def written_code_in(value: object, depth: int) -> Iterator[object]:
    """The functions and classes in a container that stand at the top level of a module."""
    if isinstance(value, list | tuple | dict):
        for part in list(value.values() if isinstance(value, dict) else value) if depth else ():
            yield from written_code_in(part, depth - 1)
    elif isinstance(inner := _innermost(value), FunctionType | type):
        is_authors = not is_platform(inner.__module__)
        yield from [value] if is_authors and "<locals>" not in inner.__qualname__ else ()
