"""The live objects that a function refers to: its variables, and the author's code behind any wrapper."""

import _ctypes
import ast
import contextlib
import ctypes
import dis
import functools
import gc
import importlib
import importlib.util
import keyword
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

# A fingerprint leaves these out: the compiler's version, which is in the scope too, covers them.
_PACKAGES = (package for compiler in compilers.KNOWN.values() for package in compiler.packages)
_PLATFORM = (*(f"{name}." for name in _PACKAGES), "numpy.", "veritune.tuner.", "veritune.storage.")
_STDLIB = sysconfig.get_path("stdlib")


def is_platform(module: str | None) -> bool:
    """Whether a module belongs to Python, a compiler or veritune, and so is not the author's code."""
    name = module or "__main__"
    if name.startswith("veritune.tuner.engines."):  # These declare kernels, so they are an author's code.
        return False
    if f"{name}.".startswith(_PLATFORM) or name == "veritune":
        return True
    file = getattr(sys.modules.get(name), "__file__", None) or _STDLIB
    is_standard = name.partition(".")[0] in sys.stdlib_module_names and file.startswith(_STDLIB)
    return is_standard and name != "__main__"


def is_installed(module: str) -> bool:
    """Whether a module comes from site-packages."""
    return "-packages" in (getattr(sys.modules.get(module), "__file__", None) or "")


def is_authors_library(path: object) -> bool:
    """Whether a library is neither found by its name, nor part of the system or of an installed package."""
    text = str(path)
    return (
        "/" in text
        and "-packages" not in text
        and not text.startswith(("/usr/", "/lib", "/opt/", sys.prefix))
    )


def library_of(value: object) -> str | None:
    """The file of a library that ctypes has loaded, given that or one of its functions."""
    if issubclass(type(value), _ctypes.CFuncPtr):
        value = (attribute_of(value, "_objects") or {}).get("0")
    return str(attribute_of(value, "_name")) if issubclass(type(value), ctypes.CDLL) else None


def snapshot_of(*functions: object) -> sources.Snapshot:
    """The files of these functions, and of the helpers and modules that they name, as they are now."""
    files = set()
    for function in (function for function in functions if isinstance(function, FunctionType)):
        named = [function.__globals__.get(name) for name in outer_names(function.__code__, "LOAD")]
        for value in (function, *named):
            value = compilers.source_of(value)
            if isinstance(value, FunctionType) and not is_platform(value.__module__):
                files.add(value.__code__.co_filename)
            elif isinstance(value, ModuleType) and not is_platform(value.__name__):
                files |= {file for file in [attribute_of(value, "__file__")] if str(file).endswith(".py")}
    return {file: sources.read(file) for file in files}


@dataclass(frozen=True)
class Variable:
    """A name that a function uses, with its value.

    `namespace` is the globals that hold it, or None for a variable of an enclosing function. `identity` is
    equal for all uses of one variable.
    """

    name: str
    value: Any
    namespace: dict[str, Any] | None
    identity: Hashable

    @classmethod
    def in_namespace(cls, namespace: dict[str, Any], name: str) -> "Variable":
        return cls(name, namespace.get(name), namespace, (id(namespace), name))

    def follow(self, attributes: list[str]) -> "Variable":
        """The variable that `module.a.b` leads to. Only the author's modules are looked into."""
        found = self
        for attribute in attributes:
            if not isinstance(found.value, ModuleType) or is_platform(found.value.__name__):
                break
            getattr(found.value, attribute, None)  # A lazy module loads it now.
            found = Variable.in_namespace(vars(found.value), attribute)
        return found


def variables(function: FunctionType, node: ast.AST | None) -> dict[str, Variable]:
    """The globals, enclosing variables and imports that a function's body refers to."""
    code, namespace = function.__code__, function.__globals__
    used = outer_names(code, "LOAD") | outer_names(code, "STORE")
    found = {name: Variable.in_namespace(namespace, name) for name in used if name in namespace}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = Variable(name, cell.cell_contents, None, id(cell))
    return found | (_imports(node, namespace) if node else {})


def _imports(node: ast.AST, namespace: dict[str, Any]) -> dict[str, Variable]:
    """The variables that a function's own import statements bind. This imports those modules."""
    found = {}
    for statement in sources.nodes_in(node):
        for alias in statement.names if isinstance(statement, ast.Import | ast.ImportFrom) else ():
            # An optional import may fail in any way. If the function needs it, it will raise for itself.
            with contextlib.suppress(Exception):
                if isinstance(statement, ast.ImportFrom):
                    relative = "." * statement.level + (statement.module or "")
                    module = importlib.util.resolve_name(relative, namespace.get("__package__"))
                    if not is_platform(module):
                        source = __import__(module, fromlist=[alias.name])
                        found[alias.asname or alias.name] = Variable.in_namespace(vars(source), alias.name)
                elif not is_platform(alias.name):
                    name = alias.asname or alias.name.partition(".")[0]
                    value = importlib.import_module(alias.name) if alias.asname else __import__(alias.name)
                    found[name] = Variable(name, value, None, id(value))
    return found


def full_names(node: ast.AST, variables: dict[str, Variable]) -> Iterator[str]:
    """What a function takes from modules, by names such as "cupy.RawKernel", however it imported them."""
    roots = {name: full_name(variable.value) for name, variable in variables.items()}
    for statement in sources.nodes_in(node):
        if isinstance(statement, ast.ImportFrom) and not statement.level:
            roots |= {each.asname or each.name: f"{statement.module}.{each.name}" for each in statement.names}
        elif isinstance(statement, ast.Import):
            for each in statement.names:
                name = each.name if each.asname else each.name.partition(".")[0]
                roots[each.asname or name] = name
    return (".".join([roots[name], *rest]) for name, *rest in sources.names_in(node) if name in roots)


def full_name(value: object) -> str:
    """That of a module, a function or a class. Any other value has its class's."""
    if isinstance(value, ModuleType):
        return str(attribute_of(value, "__name__"))
    named = value if isinstance(value, type | FunctionType) else type(value)
    return f"{named.__module__}.{named.__name__}"


def strings_in(code: CodeType) -> Iterator[str]:
    """The strings that a function spells out, which include the keywords of its calls."""
    for constant in (constant for part in codes(code) for constant in part.co_consts):
        parts = constant if isinstance(constant, tuple | frozenset) else [constant]
        yield from (part for part in parts if isinstance(part, str))


@functools.lru_cache(maxsize=4096)
def outer_names(code: CodeType, use: str) -> set[str]:
    """The globals and enclosing variables that a function reads ("LOAD") or assigns ("STORE")."""
    return {
        step.argval
        for part in codes(code)
        for step in dis.get_instructions(part)
        if step.opname == f"{use}_GLOBAL"
        or (step.opname == f"{use}_DEREF" and step.argval in code.co_freevars)
        if not (step.argval.startswith("__") and step.argval.endswith("__"))
    }


def defaults(function: FunctionType) -> dict[str, Any]:
    """A function's default arguments, sorted by name."""
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    given = zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    return dict(sorted([*given, *(function.__kwdefaults__ or {}).items()], key=lambda pair: pair[0]))


def codes(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of every function inside it."""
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


def attribute_of(value: object, name: str) -> Any:
    """An object's attribute, or None."""
    try:
        return object.__getattribute__(value, name)  # Never a proxy's or a mock's __getattr__.
    except AttributeError:
        return None


def is_name(name: object) -> bool:
    """Whether a key of an object's dict can be written after a dot."""
    return isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)


def function_of(member: object) -> object:
    """The function behind a static method, a property or the like. Any other member of a class is itself."""
    return next(filter(None, (attribute_of(member, name) for name in ("__func__", "fget", "func"))), member)


def has_source(member: object, snapshot: sources.Snapshot | None) -> bool:
    """Whether a member of a class is a function of the author's whose source can be found."""
    function = _innermost(member)
    return (
        isinstance(function, FunctionType)
        and not is_platform(function.__globals__.get("__name__"))
        and sources.definition(function.__code__, snapshot) is not None
    )


def registered_code(value: object, depth: int) -> Iterator[object]:
    """The author's functions and classes in a container, except those that were made inside a function."""
    if isinstance(value, list | tuple | dict):
        for part in list(value.values() if isinstance(value, dict) else value) if depth else ():
            yield from registered_code(part, depth - 1)
    elif isinstance(inner := _innermost(value), FunctionType | type):
        is_authors = not is_platform(inner.__module__)
        if is_authors and "<locals>" not in inner.__qualname__:
            yield value


def _innermost(value: object) -> object:
    """The function beneath a stack of decorators."""
    for _ in range(8):
        found = compilers.recognise(value)
        value = found.source if found else attribute_of(value, "__wrapped__") or value
    return value


def holds_tensors(value: object) -> bool:
    """Whether a value is a tensor or an array, or holds one: as a part, an attribute, or in its cache."""
    if attribute_of(value, "cache_info") is not None:
        value = gc.get_referents(value)
    elif isinstance(value, type):
        value = None if is_platform(value.__module__) else dict(vars(value))
    return any(isinstance(leaf, torch.Tensor | np.ndarray) for _, leaf in leaves(value))
