"""A fingerprint of functions, with the helpers that they call and the constants that they read.

Paths, comments, docstrings, line numbers and the version of Python do not change it. Nor does state: a
variable that this very code assigns or fills, such as a counter or a cache, counts as it was written.
"""

import ast
import dataclasses
import enum
import functools
import os
import sys
from collections import deque
from collections.abc import Hashable
from decimal import Decimal
from fractions import Fraction
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import torch

from veritune.storage.values import digest, from_numpy
from veritune.tuner import compilers
from veritune.tuner.compilers.protocol import Compiler
from veritune.tuner.scope import references, sources, tables, volatile
from veritune.tuner.scope.devices import Device
from veritune.tuner.scope.references import (
    Variable,
    attribute_of,
    function_of,
    has_source,
    holds_tensors,
    is_platform,
    written_code_in,
)

_CONTAINERS = (list, dict, set)


class Fingerprint:
    """Walks `roots`. It then has their `digest`, and the `functions` and `compilers` that they reach."""

    def __init__(self, *roots: object, package: str = "", snapshot: sources.Snapshot | None = None) -> None:
        """`package` is the author's own. Of other installed packages, only what is called directly counts."""
        self._package, self._snapshot = package.partition(".")[0], sources.Files(snapshot or {})
        self._state: set[Hashable] = set()
        self._changed: set[int] = set()  # The part of the state that the walked code itself fills.
        text = self._walk(roots)
        # Only the whole walk shows what is state: the helper that fills a cache may come after its reader.
        self.digest = digest((self._walk(roots) if self._state else text).encode())

    @property
    def builds_binaries(self) -> bool:
        """Whether the code launches kernels that are compiled for a GPU."""
        return any(compiler.builds_binaries for compiler in self.compilers)

    def compiler_version(self, device: Device) -> str:
        """The `compiler` of this code's scopes on a device."""
        return compilers.version(self.compilers, on_cpu=device.is_cpu)

    def holds_state(self) -> bool:
        """Whether an earlier call in this process may have left something for the next."""
        return bool(self._state) or any(holds_tensors(value) for _, value in self._seen.values())

    def _walk(self, roots: tuple[object, ...]) -> str:
        self._seen: dict[int, tuple[int, object]] = {}
        self._waiting: deque[tuple[object, int]] = deque()
        self._registered: deque[object] = deque()
        self.functions: list[FunctionType] = []
        self.compilers: list[Compiler] = []
        parts = [self._value(roots)]
        while self._waiting or self._registered:
            if self._waiting:
                parts.append(self._object(*self._waiting.popleft()))
            else:  # A registry's functions count. A cache's were reached already, and add nothing.
                self._value(self._registered.popleft())
        return ";".join(parts)

    def _is_foreign(self, module: str) -> bool:
        """All that a library such as SciPy can reach would take minutes to read, and change as it runs."""
        return module.partition(".")[0] != self._package and references.is_installed(module)

    def _value(self, value: Any, wrappers: int = 0) -> str:
        """Plain data as text. An object gets a number, and waits its turn, so that cycles end."""
        value = from_numpy(compilers.constant(value))
        if isinstance(value, str) and os.path.isabs(value):
            return "None"  # Where a log or a cache is kept says nothing about the code.
        if isinstance(value, enum.Enum):
            return f"{value.name}={self._value(value.value)}"
        if value is None or isinstance(value, int | float | complex | str | bytes | range | torch.dtype):
            return ascii(value)
        if isinstance(value, slice):
            return f"slice{self._value((value.start, value.stop, value.step))}"
        if isinstance(value, Fraction | Decimal):
            return str(value)
        if isinstance(value, tuple):
            return f"({','.join(map(self._value, value))})"
        if isinstance(value, ModuleType):
            return value.__name__ if is_platform(value.__name__) else "module"
        if id(value) in self._state:
            self._registered += written_code_in(value, depth=3)
            return "state"
        if id(value) in self._seen:
            return f"#{self._seen[id(value)][0]}"
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, set | frozenset):
            return f"{{{','.join(sorted(map(self._value, value)))}}}"
        if isinstance(value, list | dict | MappingProxyType):
            return self._value(tuple(value if isinstance(value, list) else value.items()))
        self._waiting.append((value, wrappers))
        return f"#{len(self._seen) - 1}"

    def _object(self, value: Any, wrappers: int) -> str:
        """`wrappers` counts the plain functions that were unwrapped to reach it."""
        if (found := compilers.recognise(value)) is not None:
            self.compilers += [] if found.compiler in self.compilers else [found.compiler]
            inner = found.source
            text = self._function(inner, jit=True) if isinstance(inner, FunctionType) else self._value(inner)
            return f"{found.compiler.name}({text},{self._value(found.options)})"
        if isinstance(value, FunctionType) and not is_platform(value.__globals__.get("__name__")):
            return self._function(value, decorators=wrappers)
        if isinstance(value, functools.partial):
            return self._value((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return self._value((value.__func__, value.__self__))
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, torch.jit.ScriptFunction):
            return str(value.code)
        if isinstance(value, FunctionType) and hasattr(value, "registry"):  # functools.singledispatch
            return self._value(tuple(value.registry.items()))
        for attribute in ("__wrapped__", "fget", "_init_fn"):  # decorators, properties, torch's custom ops
            if (wrapped := attribute_of(value, attribute)) is not None:
                return self._value(wrapped, wrappers + isinstance(value, FunctionType))
        if dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
            return self._value((type(value), *(getattr(value, f.name) for f in dataclasses.fields(value))))
        if not is_platform(type(value).__module__) or isinstance(value, torch.nn.Module):
            return self._value(type(value))
        # Functions of the platform, and a language's dtypes: `op = torch.sin` differs from `op = torch.cos`.
        is_named = callable(value) or compilers.language_of(type(value).__module__) is not None
        return str(attribute_of(value, "__name__") or attribute_of(value, "name") or "") if is_named else ""

    def _function(self, function: FunctionType, *, jit: bool = False, decorators: int = 0) -> str:
        """`decorators` is how many of the innermost ones belong to it, as `torch.autocast(...)` does."""
        if is_platform(function.__globals__.get("__name__")):
            return function.__name__
        self.functions.append(function)
        code = function.__code__
        node = sources.definition(code, self._snapshot)
        is_foreign = not jit and self._is_foreign(function.__globals__.get("__name__", ""))
        known = references.variables(function, None if is_foreign else node)
        defaults = {} if is_foreign else references.defaults(function)
        if is_foreign:
            known = {name: each for name, each in known.items() if compilers.recognise(each.value)}
        self._state |= {known[name].place for name in references.names(code, "STORE") if name in known}
        if node is None:
            text, chains = references.bytecode(code), [[name] for name in sorted(known)]
        else:
            # A JIT compiler reads annotations: they decide what is compiled in.
            arguments = [arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)]
            head = [[arg.arg, arg.annotation if jit else None] for arg in arguments]
            applied = getattr(node, "decorator_list", [])[::-1][:decorators]
            text = sources.normal_form([head, applied, node.body], annotations=jit)
            chains = list(references.chains(node))
            for name, *rest in references.changed_chains(node):
                changed = known[name].follow(rest).value if name in known else defaults.get(name)
                self._changed |= {id(changed)} if isinstance(changed, _CONTAINERS) else set()
            self._state |= self._changed
        used = [self._variable(known[name].follow(rest), code) for name, *rest in chains if name in known]
        return f"{text}{self._value(tuple(defaults.items()))}{used}"

    def _variable(self, variable: Variable, user: CodeType) -> str:
        """By its value; or, if it is state, by the code that first assigns it."""
        value, home = variable.value, variable.home
        file = home.get("__file__", user.co_filename) if home is not None else None
        if variable.place not in self._state and not isinstance(value, _CONTAINERS):
            is_plain = isinstance(value, int | float | str)
            if file and is_plain and variable.name in volatile.names_in(sources.read(file, self._snapshot)):
                return sources.normal_form(
                    sources.assignments(variable.name, file, self._snapshot), annotations=False
                )
            return self._value(value)
        written = sources.assignments(variable.name, file, self._snapshot) if file else []
        if isinstance(value, _CONTAINERS) and written and all(map(sources.is_empty, written)):
            self._state.add(id(value))  # Whoever fills it, it is a cache or a registry.
        if variable.place not in self._state and id(value) not in self._state:
            return self._value(value)
        contents = self._value(value) if variable.place not in self._state else ""
        is_table = isinstance(value, _CONTAINERS) and id(value) not in self._changed
        filled = (
            tables.filling(variable.name, sources.read(file, self._snapshot)) if file and is_table else ""
        )
        return self._written(written, home or {}, but=variable.name) + contents + filled

    def _written(self, nodes: list[Any], home: dict[str, Any], but: str = "") -> str:
        """Code at the top level of a module or a class, with what it names."""
        chains = [chain for node in nodes for chain in references.chains(node) if chain[0] in home]
        named = (Variable.among(home, name).follow(rest) for name, *rest in chains if name != but)
        values = [self._value(each.value) for each in named if each.place not in self._state]
        return f"{sources.normal_form(nodes, annotations=False)}{values}"

    def _class(self, kind: type) -> str:
        """By its source, and its methods that have one: what Python generates differs by version."""
        parts = [kind.__name__, str(getattr(kind, "_fields", ""))]
        for base in kind.__mro__:
            if is_platform(base.__module__) or self._is_foreign(base.__module__):
                continue
            members = [function_of(member) for member in vars(base).values()]
            methods = [member for member in members if has_source(member, self._snapshot)]
            home = vars(sys.modules[base.__module__]) if base.__module__ in sys.modules else {}
            files = (method.__code__.co_filename for method in methods if isinstance(method, FunctionType))
            file = home.get("__file__") or next(files, "")
            attributes = sources.class_body(base.__name__, file, self._snapshot, ast.Assign, ast.AnnAssign)
            parts.append(self._written(attributes, home))
            parts += map(self._value, methods)
            nested = sources.class_body(base.__name__, file, self._snapshot, ast.ClassDef)
            parts += (sources.normal_form(node, annotations=False) for node in nested)
        return ",".join(parts)
