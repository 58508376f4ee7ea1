"""A fingerprint of functions, with the helpers that they call and the constants that they read.

Paths, comments, docstrings, line numbers and the version of Python do not change it.
"""

import ast
import contextlib
import dataclasses
import dis
import enum
import functools
import importlib
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from veritune.storage.values import digest
from veritune.tuner.platform import sources, triton_jit

# The compiler's version stands for these.
_PLATFORM = ("torch.", "triton.", "numpy.", "veritune.tuner.", "veritune.storage.")
_STDLIB = sysconfig.get_path("stdlib")


def is_platform(module: str | None) -> bool:
    """Whether a module belongs to Python, torch, Triton or veritune, and so is not the author's code."""
    name = module or "__main__"
    if f"{name}.".startswith(_PLATFORM) or name == "veritune":
        return True
    file = getattr(sys.modules.get(name), "__file__", None) or _STDLIB
    return (
        name != "__main__" and name.partition(".")[0] in sys.stdlib_module_names and file.startswith(_STDLIB)
    )


def snapshot_of(*functions: object) -> sources.Snapshot:
    """The files of these functions, and of the helpers and modules that they name, as they are now."""
    files = set()
    for function in (function for function in functions if isinstance(function, FunctionType)):
        named = [
            function.__globals__.get(name) for code in _codes(function.__code__) for name in code.co_names
        ]
        for value in (function, *named):
            while wrapper := triton_jit.unwrap(value):
                value = wrapper[0]
            if isinstance(value, FunctionType) and not is_platform(value.__module__):
                files.add(value.__code__.co_filename)
            elif isinstance(value, ModuleType) and not is_platform(value.__name__):
                files |= {file for file in [_attribute(value, "__file__")] if str(file).endswith(".py")}
    return {file: sources.read(file) for file in files}


class Fingerprint:
    """Walks `roots`. Afterwards it has their `digest`, and knows which `functions` they reach."""

    def __init__(self, *roots: object, snapshot: sources.Snapshot | None = None) -> None:
        self._snapshot = snapshot
        self._seen: dict[int, tuple[int, object]] = {}
        self.functions: list[FunctionType] = []
        self.has_triton = False
        self.digest = digest(";".join(map(self._value, roots)).encode())

    def _value(self, value: Any) -> str:
        value = triton_jit.constexpr_value(value)
        if isinstance(value, str) and os.path.isabs(value):
            return "None"  # Where a log or a cache is kept says nothing about the code.
        if isinstance(value, enum.Enum):
            return f"{value.name}={self._value(value.value)}"
        if value is None or isinstance(value, int | float | complex | str | bytes | range | torch.dtype):
            return ascii(value)
        if isinstance(value, tuple):
            return f"({','.join(map(self._value, value))})"
        if isinstance(value, frozenset):
            return f"{{{','.join(sorted(map(self._value, value)))}}}"
        if isinstance(value, ModuleType):
            return value.__name__ if is_platform(value.__name__) else "module"
        if id(value) in self._seen:
            return f"#{self._seen[id(value)][0]}"
        if isinstance(value, list | dict | set):
            # Their contents are state, such as counters and caches, unless they are code to dispatch to.
            parts = list(
                value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
            )
            return f"[{','.join(self._value(part) for part in parts if _is_code(part))}]"
        self._seen[id(value)] = len(self._seen), value
        return self._object(value)

    def _object(self, value: Any) -> str:
        if (wrapper := triton_jit.unwrap(value)) is not None:
            self.has_triton = True
            inner, extras = wrapper
            text = self._function(inner, jit=True) if isinstance(inner, FunctionType) else self._value(inner)
            return f"triton({text},{self._value(extras)})"
        if isinstance(value, FunctionType) and not is_platform(value.__globals__.get("__name__")):
            return self._function(value, jit=False)
        if isinstance(value, functools.partial):
            return self._value((value.func, value.args, tuple(sorted(value.keywords.items()))))
        if isinstance(value, MethodType):
            return self._value((value.__func__, value.__self__))
        if isinstance(value, type):
            own = [base for base in value.__mro__ if not is_platform(base.__module__)]
            members = [(name, part) for base in own for name, part in sorted(vars(base).items())]
            return value.__name__ + self._value(tuple(m for m in members if _is_written_member(*m)))
        for attribute in ("__wrapped__", "fget", "_init_fn"):  # decorators, properties, torch's custom ops
            if (wrapped := _attribute(value, attribute)) is not None:
                return self._value(wrapped)
        if dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
            return self._value((type(value), *(getattr(value, f.name) for f in dataclasses.fields(value))))
        if not is_platform(type(value).__module__):
            return self._value(type(value))
        return (
            str(_attribute(value, "__name__") or _attribute(value, "name") or "") if _is_named(value) else ""
        )

    def _function(self, function: FunctionType, *, jit: bool) -> str:
        if is_platform(function.__globals__.get("__name__")):
            return function.__name__
        self.functions.append(function)
        code = function.__code__
        node = sources.definition(code, self._snapshot)
        if node is None:
            text, chains = _bytecode(code), [[name] for name in sorted(_variables(code))]
        else:
            # Triton reads annotations: tl.constexpr decides what is compiled in.
            names = [
                [arg.arg, arg.annotation if jit else None]
                for arg in ast.walk(node.args)
                if isinstance(arg, ast.arg)
            ]
            text, chains = sources.normal_form([names, node.body], annotations=jit), list(_chains(node))
        scope = {
            name: function.__globals__[name] for name in _variables(code) if name in function.__globals__
        }
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                scope[name] = cell.cell_contents
        for name in _variables(code, "STORE"):
            scope.pop(name, None)  # What the function itself assigns is state, not a constant.
        scope |= _imports(node, function) if node else {}
        used = [self._named(chain, scope[chain[0]], function) for chain in chains if chain[0] in scope]
        defaults = (function.__defaults__, tuple(sorted((function.__kwdefaults__ or {}).items())))
        return f"{text}{self._value(defaults)}{used}"

    def _named(self, chain: list[str], value: Any, function: FunctionType) -> str:
        name, file = chain[0], function.__code__.co_filename
        for attribute in chain[1:]:
            if not isinstance(value, ModuleType) or is_platform(value.__name__):
                break
            name, file = attribute, getattr(value, "__file__", None) or ""
            value = getattr(value, attribute, None)
        if not isinstance(value, list | dict | set):
            return self._value(value)
        # A table counts as it was written, whatever has been put in it since.
        written = sources.assignments(name, file, self._snapshot)
        return sources.normal_form(written, annotations=False) + self._value(value)


def _attribute(value: object, name: str) -> Any:
    try:
        return object.__getattribute__(value, name)  # Never a proxy's or a mock's __getattr__.
    except AttributeError:
        return None


def _is_named(value: object) -> bool:
    """Functions of the platform, and Triton's dtypes: `op = torch.sin` differs from `op = torch.cos`."""
    return callable(value) or type(value).__module__.startswith("triton.")


def _is_code(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_code, value))
    return isinstance(value, FunctionType | functools.partial) or triton_jit.unwrap(value) is not None


def _is_written_member(name: str, member: object) -> bool:
    """Methods that have source, and constants. What Python generates for a class differs by version."""
    if isinstance(member, FunctionType):
        return not member.__code__.co_filename.startswith(("<string>", _STDLIB + os.sep + "dataclasses"))
    return name.isupper() or isinstance(member, staticmethod | classmethod | property) or _is_code(member)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _variables(code: CodeType, use: str = "LOAD") -> set[str]:
    """The globals and enclosing variables that a function loads, or stores."""
    return {
        step.argval
        for part in _codes(code)
        for step in dis.get_instructions(part)
        if step.opname == f"{use}_GLOBAL"
        or (step.opname == f"{use}_DEREF" and step.argval in code.co_freevars)
        if not step.argval.startswith("__")
    }


def _bytecode(code: CodeType) -> str:
    """For a function with no source. Unlike a syntax tree, this changes with the version of Python."""

    def constants(part: CodeType) -> list[str]:
        plain = (c for c in part.co_consts if not isinstance(c, CodeType))
        return [ascii(sorted(c, key=ascii) if isinstance(c, frozenset) else c) for c in plain]

    return str([(part.co_code.hex(), part.co_names, constants(part)) for part in _codes(code)])


def _chains(node: ast.AST) -> Iterator[list[str]]:
    """Each `a.b.c` in a function's body, in the order written."""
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
                    yield from _chains(child)


def _imports(node: ast.AST, function: FunctionType) -> dict[str, Any]:
    """The author's modules and helpers that a function imports in its body."""
    found = {}
    for statement in ast.walk(node):
        for alias in statement.names if isinstance(statement, ast.Import | ast.ImportFrom) else ():
            module = alias.name
            # An optional import may fail in any way. The function will meet that itself, if it gets there.
            with contextlib.suppress(Exception):
                if isinstance(statement, ast.ImportFrom):
                    relative = "." * statement.level + (statement.module or "")
                    module = importlib.util.resolve_name(relative, function.__globals__.get("__package__"))
                if is_platform(module):
                    continue
                if isinstance(statement, ast.ImportFrom):
                    found[alias.asname or alias.name] = getattr(
                        __import__(module, fromlist=[alias.name]), alias.name
                    )
                elif alias.asname:
                    found[alias.asname] = importlib.import_module(module)
                else:
                    found[module.partition(".")[0]] = __import__(module)
    return found
