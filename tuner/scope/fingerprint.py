"""A fingerprint of functions, with the helpers that they call and the constants that they read.

Paths, comments, docstrings, line numbers and the version of Python do not change it. Nor does state: a
variable that this very code assigns or fills, such as a counter or a cache, counts by the code that makes it,
and not by its value.

Every stored entry holds a digest of the text that this module makes. A change to that text makes them stale.
"""

import ast
import dataclasses
import enum
import functools
import os
import re
import sys
from collections import deque
from collections.abc import Hashable
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import torch

from veritune.storage.values import digest, from_numpy
from veritune.tuner import compilers
from veritune.tuner.compilers import headers
from veritune.tuner.compilers.protocol import Compiler
from veritune.tuner.scope import conditions, name_analysis, references, sources
from veritune.tuner.scope.devices import Device
from veritune.tuner.scope.references import Variable, attribute_of, is_platform

_CONTAINERS = (list, dict, set)


class Fingerprint:
    """The `digest` of `roots` and all that they refer to, with the `functions` and `compilers` among that.

    `package` is the author's own. Of other installed packages, only the functions that the author calls
    directly count.

    Attributes:
        variables: The identities of the variables whose values it has looked at.
        tables: The ids of the containers that count by the code that fills them on import.
        classes: The classes whose source counts, each with the assignments in its body.
        files: The author's C++ files that count, with their contents.
        unknown_compilers: Those that the code uses, and that veritune has no `Compiler` for.
    """

    def __init__(self, *roots: object, package: str = "", snapshot: sources.Snapshot | None = None) -> None:
        self._package, self.snapshot = package.partition(".")[0], sources.GrowingSnapshot(snapshot or {})
        # State: the identities of variables that are assigned, and the ids of containers that are filled.
        self._state: set[Hashable] = set()
        self._mutated: set[int] = set()  # The containers that the walked code itself fills.
        self.compilers: list[Compiler] = []
        self.unknown_compilers, self._strings = set[str](), set[str]()
        # The keys that the code changes under any name, by variable, and by id, what such a container was.
        self._written, self._as_written = dict[str, set[str]](), dict[int, Any]()
        self._ranked = set[int]()  # The ids of the values that a module has made from the process's rank.
        text = self._walk(roots)
        self._written = {
            name: keys for name, keys in self._reads.written().items() if name in self._containers
        }
        # State is known only after a whole walk: the helper that fills a cache may come after its reader.
        text = self._walk(roots) if self._state or self._written else text
        tools = [tool for compiler in self.compilers for tool in compiler.tools(self._strings)]
        self.compilers = list(dict.fromkeys([*self.compilers, *tools]))
        self.files: dict[Path, bytes] = {}
        if any(compiler.includes_headers for compiler in self.compilers):
            sources_at = (Path(function.__code__.co_filename) for function in self.functions)
            folders = {file.absolute().parent for file in sources_at if os.path.isfile(file)}
            self.files = headers.named_by(self._strings, folders)
        self.digest = digest((text + headers.digest_of(self.files) if self.files else text).encode())

    @property
    def builds_binaries(self) -> bool:
        """Whether the code launches kernels that are compiled for a GPU."""
        return any(compiler.builds_binaries for compiler in self.compilers)

    def compiler_version(self, device: Device) -> str:
        """The `compiler` of this code's scopes on a device."""
        return compilers.version(self.compilers, on_cpu=device.is_cpu)

    def holds_state(self) -> bool:
        """Whether an earlier call in this process may have left state for the next."""
        has_tensors = (references.holds_tensors(value) for _, value in self._seen.values())
        return bool(self._state or self._written) or any(has_tensors)

    def has_contents_of(self, value: object) -> bool:
        """Whether the digest covers what a container or a frozen dataclass holds."""
        is_data = isinstance(value, (*_CONTAINERS, frozenset, MappingProxyType)) or _is_frozen(value)
        return is_data and id(value) in self._seen and id(value) not in self._state

    def is_foreign(self, module: str) -> bool:
        """Whether a module is another package's. All of SciPy, say, would take minutes to walk."""
        return module.partition(".")[0] != self._package and references.is_installed(module)

    def _walk(self, roots: tuple[object, ...]) -> str:
        self._seen: dict[int, tuple[int, object]] = {}
        self._queue: deque[tuple[object, int]] = deque()
        self._registered: deque[object] = deque()
        self._reads, self._containers = name_analysis.Reads(), set[str]()
        self.functions: list[FunctionType] = []
        self.variables, self.tables, self.classes = set[Hashable](), set[int](), dict[type, list[Any]]()
        self.compilers, self.unknown_compilers, self._strings = [], set(), set()
        parts = [self._value(roots)]
        while self._queue or self._registered:
            if self._queue:
                parts.append(self._object(*self._queue.popleft()))
            else:  # The functions in a registry count. Those in a cache were seen already, and add nothing.
                self._value(self._registered.popleft())
        return ";".join(parts)

    def _value(self, value: Any, decorators: int = 0) -> str:
        """Plain data as text. Any other object gets a number and joins the queue, so that cycles end."""
        value = from_numpy(compilers.constant(value))
        if isinstance(value, str | PurePath):
            self._strings.add(str(value))
        if isinstance(value, str) and os.path.isabs(value):
            return "None"  # Where a log or a cache is kept says nothing about the code.
        if type(value) is str:
            return ascii(headers.without_paths(value))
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
        if isinstance(value, ModuleType) and compilers.recognise(value) is None:
            return value.__name__ if is_platform(value.__name__) else "module"
        if id(value) in self._state:
            self._registered += references.registered_code(value, depth=3)
            return "state"
        if id(value) in self._seen:
            return f"#{self._seen[id(value)][0]}"
        self._seen[id(value)] = len(self._seen), value
        is_ranked, value = id(value) in self._ranked, self._as_written.get(id(value), value)
        if is_ranked and isinstance(value, dict):
            value = {key: _on_first_rank(key, part) for key, part in value.items()}
        if isinstance(value, set | frozenset):
            # Objects are numbered as they are met, and the order of a set differs between processes.
            return f"{{{','.join(sorted(map(self._value, sorted(value, key=_sort_key))))}}}"
        if isinstance(value, list | dict | MappingProxyType):
            return self._value(tuple(value if isinstance(value, list) else value.items()))
        self._queue.append((value, decorators))
        return f"#{len(self._seen) - 1}"

    def _object(self, value: Any, decorators: int) -> str:
        """An object from the queue as text. `decorators` counts the functions unwrapped to reach it."""
        if (found := compilers.recognise(value)) is not None:
            self.compilers.append(found.compiler)
            inner = found.source
            text = self._function(inner, jit=True) if isinstance(inner, FunctionType) else self._value(inner)
            return f"{found.compiler.name}({text},{self._value(found.options)})"
        self._note_compiler(references.full_name(value))
        if (library := references.library_of(value)) and references.is_authors_library(library):
            self.unknown_compilers.add(f"the compiler of {os.path.basename(library)}")
        if self._is_foreign_kernel(value):
            self.unknown_compilers.add(type(value).__module__.partition(".")[0])
        if isinstance(value, FunctionType) and not is_platform(value.__globals__.get("__name__")):
            return self._function(value, decorators=decorators)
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
                return self._value(wrapped, decorators + isinstance(value, FunctionType))
        if _is_frozen(value):
            fields = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
            is_ranked = id(value) in self._ranked
            return self._value((type(value), *(_on_first_rank(*f) if is_ranked else f[1] for f in fields)))
        if not is_platform(type(value).__module__) or isinstance(value, torch.nn.Module):
            return self._value(type(value))
        # Functions of the platform, and a language's dtypes: `op = torch.sin` differs from `op = torch.cos`.
        is_named = callable(value) or compilers.language_of(type(value).__module__) is not None
        return str(attribute_of(value, "__name__") or attribute_of(value, "name") or "") if is_named else ""

    def _function(self, function: FunctionType, *, jit: bool = False, decorators: int = 0) -> str:
        """A function's source, its defaults, and the variables that it uses.

        Its innermost `decorators` count as source too, since one like `torch.autocast(...)` changes results.
        """
        if is_platform(function.__globals__.get("__name__")):
            return function.__name__
        self.functions.append(function)
        code = function.__code__
        node = sources.definition(code, self.snapshot)
        is_foreign = not jit and self.is_foreign(function.__globals__.get("__name__", ""))
        variables = references.variables(function, None if is_foreign else node)
        defaults = {} if is_foreign else references.defaults(function)
        if is_foreign:
            variables = {name: each for name, each in variables.items() if compilers.recognise(each.value)}
        assigned = references.outer_names(code, "STORE") & variables.keys()
        self._state |= {variables[name].identity for name in assigned}
        self._strings.update(() if is_foreign else references.strings_in(code))
        if node is None:
            text, dotted = references.bytecode(code), [[name] for name in sorted(variables)]
        else:
            named = () if is_foreign else references.full_names(node, variables)
            entered = [compiler for compiler in map(self._note_compiler, named) if compiler]
            evaluated = sources.annotations_in(node) if any(c.evaluates_annotations for c in entered) else []
            # A JIT compiler reads annotations: they decide what is compiled in.
            jit = jit or bool(evaluated)
            text = sources.function_form(node, decorators, annotations=jit)
            dotted = [names for part in (node, *evaluated) for names in sources.names_in(part)]
            # Under `from __future__ import annotations`, the bytecode does not name what they use.
            annotated = {names[0] for part in evaluated for names in sources.dotted_names(part)}
            annotated &= function.__globals__.keys() - {
                n for c in references.codes(code) for n in c.co_varnames
            }
            variables = {n: Variable.in_namespace(function.__globals__, n) for n in annotated} | variables
            if not (is_foreign or jit):
                self._reads.add(name_analysis.of_function(code, node, jit))
            for name, *rest in sources.mutated_names(node):
                mutated = variables[name].follow(rest).value if name in variables else defaults.get(name)
                self._mutated |= {id(mutated)} if isinstance(mutated, _CONTAINERS) else set()
            self._state |= self._mutated
        used = [
            self._variable(variables[name].follow(rest), code) for name, *rest in dotted if name in variables
        ]
        return f"{text}{self._value(tuple(defaults.items()))}{used}"

    def _note_compiler(self, name: str) -> Compiler | None:
        """Notes the compiler that a name such as "cupy.RawKernel" belongs to. Returns it if it is known."""
        if compiler := compilers.entered_by(name):
            self.compilers.append(compiler)
        elif unknown := compilers.unknown_named(name):
            self.unknown_compilers.add(unknown)
        return compiler

    def _note_kernels_in(self, table: object) -> None:
        """A table that is filled on import counts by its code, which does not show its compilers."""
        for found in filter(None, map(compilers.recognise, conditions.flattened(table))):
            if found.compiler.includes_headers:
                self.compilers.append(found.compiler)
                parts = conditions.flattened((found.source, found.options))
                self._strings.update(part for part in parts if isinstance(part, str))

    def _is_foreign_kernel(self, value: object) -> bool:
        """Whether another package has made an object of the author's function, as JIT compilers do."""
        module, held = type(value).__module__, attribute_of(value, "__dict__") or {}
        if is_platform(module) or not self.is_foreign(module) or isinstance(value, torch.nn.Module | type):
            return False
        modules = (each.__module__ or "" for each in held.values() if isinstance(each, FunctionType))
        is_launched = callable(value) or hasattr(type(value), "__getitem__")
        return is_launched and any(not is_platform(each) and not self.is_foreign(each) for each in modules)

    def _variable(self, variable: Variable, used_by: CodeType) -> str:
        """A variable's value. For state, and for a value such as a rank, the code that assigns it."""
        name, value, namespace = variable.name, variable.value, variable.namespace
        file = namespace.get("__file__", used_by.co_filename) if namespace is not None else None
        is_container = isinstance(value, _CONTAINERS)
        if file and (isinstance(value, dict) or _is_frozen(value)):
            names = sources.per_process_names(sources.read(file, self.snapshot), sources.RANK_VARIABLES)
            self._ranked |= {id(value)} if name in names else set()
        if variable.identity not in self._state and not is_container:
            is_plain = isinstance(value, int | float | str)
            # All the ranks of a job must share one fingerprint.
            if file and is_plain and name in sources.per_process_names(sources.read(file, self.snapshot)):
                return sources.normal_form(sources.assignments(name, file, self.snapshot), annotations=False)
            is_index = type(value) is int and value >= 0
            if file and is_index and name in sources.rank_globals(sources.read(file, self.snapshot)):
                return self._value(0)  # The entries that the first rank has stored keep their digest.
            self.variables.add(variable.identity)
            return self._value(value)
        initial = sources.assignments(name, file, self.snapshot) if file else []
        if is_container and initial and all(map(sources.is_empty_container, initial)):
            self._state.add(id(value))  # It starts empty, so it is a cache or a registry.
        self.variables |= {variable.identity} - self._state
        if variable.identity not in self._state and id(value) not in self._state:
            self._containers.add(name)
            is_aliased = name in self._written and len(initial) == 1
            if file and is_aliased and not sources.code_that_fills(name, sources.read(file, self.snapshot)):
                self._as_written[id(value)] = _before_any_call(value, initial[0], self._written[name])
            return self._value(value)
        contents = self._value(value) if variable.identity not in self._state else ""
        filling = ""
        if file and is_container and id(value) not in self._mutated:  # A table that is filled on import.
            filling = sources.code_that_fills(name, sources.read(file, self.snapshot))
        if filling:
            self._note_kernels_in(value)
        if filling or not all(map(sources.is_empty_container, initial)):
            self.tables.add(id(value))
        return self._top_level_code(initial, namespace or {}, skip=name) + contents + filling

    def _top_level_code(self, nodes: list[Any], namespace: dict[str, Any], skip: str = "") -> str:
        """Code at the top level of a module or a class, with the values that it names, except `skip`."""
        used = [dotted for node in nodes for dotted in sources.dotted_names(node) if dotted[0] in namespace]
        full_names = (".".join([references.full_name(namespace[name]), *rest]) for name, *rest in used)
        if list(filter(None, map(self._note_compiler, full_names))):
            parts = (part for node in nodes for part in ast.walk(node) if isinstance(part, ast.Constant))
            self._strings.update(part.value for part in parts if isinstance(part.value, str))
        named = (Variable.in_namespace(namespace, name).follow(rest) for name, *rest in used if name != skip)
        values = [self._value(each.value) for each in named if each.identity not in self._state]
        return f"{sources.normal_form(nodes, annotations=False)}{values}"

    def _class(self, kind: type) -> str:
        """A class's attributes and methods. Generated methods are left out: they differ between Pythons."""
        parts = [kind.__name__, str(getattr(kind, "_fields", ""))]
        for base in kind.__mro__:
            if is_platform(base.__module__) or self.is_foreign(base.__module__):
                continue
            members = [references.function_of(member) for member in vars(base).values()]
            methods = [member for member in members if references.has_source(member, self.snapshot)]
            namespace = vars(sys.modules[base.__module__]) if base.__module__ in sys.modules else {}
            files = (method.__code__.co_filename for method in methods if isinstance(method, FunctionType))
            file = namespace.get("__file__") or next(files, "")
            attributes = sources.class_body(base.__name__, file, self.snapshot, ast.Assign, ast.AnnAssign)
            self.classes[base] = attributes
            parts.append(self._top_level_code(attributes, namespace))
            parts += map(self._value, methods)
            nested = sources.class_body(base.__name__, file, self.snapshot, ast.ClassDef)
            parts += (sources.normal_form(node, annotations=False) for node in nested)
            for name in (node.name for node in nested if isinstance(node, ast.ClassDef)):
                body = sources.class_body(name, file, self.snapshot, ast.Assign, ast.AnnAssign)
                self.classes |= {inner: body for inner in [vars(base).get(name)] if isinstance(inner, type)}
        return ",".join(parts)


def _before_any_call(container: Any, initial: ast.expr, written: set[str]) -> Any:
    """A container that is changed through an alias, with the `written` keys as its literal has them."""
    try:
        literal = ast.literal_eval(initial)
    except (ValueError, TypeError):
        return container
    if name_analysis.ANY in written or not (isinstance(container, dict) and isinstance(literal, dict)):
        return literal
    return literal | {key: part for key, part in container.items() if key not in written}


def _on_first_rank(name: object, value: object) -> object:
    """An item or a field as the first rank has it, whose entries thus keep their digest and serve all."""
    return 0 if isinstance(name, str) and conditions.is_rank(name, value) else value


def _is_frozen(value: Any) -> bool:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_instance and bool(value.__dataclass_params__.frozen)


def _sort_key(value: object) -> tuple[str, int]:
    """The same in every process, for the members of a set."""
    line = getattr(attribute_of(value, "__code__"), "co_firstlineno", 0)
    return re.sub(r" at 0x\w+", "", repr(value)), line
