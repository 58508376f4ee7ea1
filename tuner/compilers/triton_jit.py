"""What a function under `triton.jit` really compiles, and how a child process gets a copy of it.

Triton compiles the text in a function's `src`. That need not be the text of any file: a library may have
rewritten or generated it, and the file may have been edited since its import.

A copy is given that text and never a hash. It derives its own key in Triton's cache, which every program on
the machine shares, so it cannot store a binary under the key of other source.
"""

import ast
import functools
import inspect
import io
import linecache
import sys
import textwrap
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

from veritune.storage.values import digest
from veritune.tuner.compilers import protocol
from veritune.tuner.compilers.protocol import IN_MEMORY

SPECIALISATION_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment")
_OPTIONS = (*SPECIALISATION_OPTIONS, "debug", "noinline", "launch_metadata")
# What Triton works out from a function's file. Not every release has all of these.
_FROM_FILE = (
    *("_src", "raw_src", "starting_line_number", "__name__", "_fn_name"),
    *("file_name", "def_file_line_number", "def_file_col_number"),
)
# These packages are the same in every process.
_PLATFORM = {"triton", "torch", "numpy", *sys.stdlib_module_names}


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for one of Triton's classes. If nothing has imported Triton, there are no instances."""
    return protocol.is_instance(value, f"triton.{module}", name)


def is_jit(value: object) -> bool:
    """Whether this came from `triton.jit` or `triton.constexpr_function`, compiled or interpreted."""
    return _is_interpreted(value) or is_instance(value, "runtime.jit", "JITCallable")


def _is_interpreted(jit: object) -> bool:
    return is_instance(jit, "runtime.interpreter", "InterpretedFunction")


def options_of(jit: Any) -> dict[str, Any]:
    """The arguments that `triton.jit` was given."""
    if _is_interpreted(jit):
        return dict(jit.kwargs)
    if is_instance(jit, "runtime.jit", "JITFunction"):
        return {name: getattr(jit, name) for name in _OPTIONS} | {"repr": jit._repr}
    return {}


# The real source.


def function_of(jit: Any) -> Any:
    """A Python function whose source is what Triton compiles. It is `jit.fn` if its file still says that."""
    if _is_interpreted(jit):
        return jit.fn
    code = inspect.unwrap(jit.fn).__code__
    linecache.checkcache(code.co_filename)
    file = "".join(linecache.getlines(code.co_filename, jit.fn.__globals__))
    if _definition_at(file, code.co_firstlineno).endswith(jit.src):
        return jit.fn
    function = _with_source(jit.fn, jit.src)
    name = function.__code__.co_filename
    # With no time of modification, linecache never looks for it on disk.
    linecache.cache[name] = len(jit.src), None, _lines(jit.src), name
    return function


def _lines(text: str) -> list[str]:
    return io.StringIO(text).readlines()


@functools.lru_cache(maxsize=1024)
def _definition_at(file: str, line: int) -> str:
    try:
        return textwrap.dedent("".join(inspect.getblock(_lines(file)[line - 1 :])))
    except (tokenize.TokenError, SyntaxError):
        return ""


@functools.lru_cache(maxsize=4096)  # Those who walk a kernel's code know a function by its identity.
def _with_source(function: FunctionType, source: str) -> FunctionType:
    """The function that `source` defines, among the variables of `function`. Nothing is run."""
    enclosing = function.__code__.co_freevars
    definition: Any = ast.parse(source).body[0]
    binding = "pass" if definition.name in enclosing else f"global {definition.name}"
    module: Any = ast.parse(f"def outer({', '.join(enclosing)}): {binding}")
    module.body[0].body.append(definition)
    code = compile(module, f"{IN_MEMORY}{digest(source.encode())}>", "exec", dont_inherit=True)
    for name in ("outer", definition.name):
        code = next(part for part in code.co_consts if isinstance(part, CodeType) and part.co_name == name)
    return _with_code(function, code)


def _with_code(function: FunctionType, code: CodeType) -> FunctionType:
    """A new function that runs `code`, and has all else of `function`."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in code.co_freevars)
    made = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    made.__module__, made.__qualname__ = function.__module__, function.__qualname__
    made.__kwdefaults__, made.__annotations__ = function.__kwdefaults__, function.__annotations__
    vars(made).update(vars(function))
    return made


# Copies.

# A global's namespace and name. Triton counts a constant once for each module or closure that has it.
_Global = tuple[str, str]


@dataclass
class _Original:
    """What a child is told of a JIT function.

    Attributes:
        names: The globals that only its signature or its annotations name, which pickle leaves out.
        from_file: What Triton read from its file, or was told in place of that.
        attributes: What it reads from modules, as (module, name, value). A child imports a module from disk,
            where these may be different.
        tracked: The globals that went into its key, if it has one.
    """

    function: FunctionType
    file: str
    options: dict[str, Any]
    names: dict[str, Any]
    from_file: dict[str, Any]
    attributes: Sequence[tuple[ModuleType, str, Any]] = ()
    tracked: set[_Global] | None = None


def reduce(jit: Any, names: Mapping[str, Any], *, same_binaries: bool) -> tuple[Any, ...]:
    """A JIT function holds a lock, so it cannot be pickled, and a child decorates its function again."""
    real = function_of(jit)
    function = _with_code(real, real.__code__)  # Pickle cannot find this one by name, on disk.
    from_file = {name: vars(jit)[name] for name in _FROM_FILE if name in vars(jit)}
    original = _Original(function, jit.fn.__code__.co_filename, options_of(jit), dict(names), from_file)
    if same_binaries and not _is_interpreted(jit):
        original.attributes = list(_module_attributes(jit, function))
        original.tracked = None if jit.hash is None else set(map(_global_of, jit.used_global_vals.items()))
    # The object comes first and its contents after, because a function may refer to itself.
    return object.__new__, (type(jit),), original, None, None, _decorate


def _module_attributes(jit: Any, function: FunctionType) -> Iterator[tuple[ModuleType, str, Any]]:
    scope, local = jit.get_capture_scope(), function.__code__.co_varnames

    def value_of(node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(owner, node.attr, None) if _is_authors(owner := value_of(node.value)) else None
        return scope.get(node.id) if isinstance(node, ast.Name) and node.id not in local else None

    for node in ast.walk(jit.parse()):
        if isinstance(node, ast.Attribute) and _is_authors(module := value_of(node.value)):
            yield module, node.attr, value_of(node)


def _is_authors(value: object) -> bool:
    return type(value) is ModuleType and value.__name__.partition(".")[0] not in _PLATFORM


def _decorate(jit: Any, original: _Original) -> None:
    function = original.function
    # The interpreter wants the language among a function's globals, and only those that it names were sent.
    function.__globals__.update(original.names, __language__=sys.modules["triton.language"])
    type(jit).__init__(jit, function, **original.options)
    vars(jit).update(original.from_file, _original=original)
    function.__code__ = function.__code__.replace(co_filename=original.file)  # For the binary's line numbers.


def finish(copies: Sequence[Any]) -> None:
    """Completes the JIT functions of one pickle. Until all of it is loaded, their helpers may be missing."""
    originals = {id(jit): vars(jit).pop("_original") for jit in copies}
    _replace_modules(list(originals.values()))
    hashed: list[Any] = []

    def derive_key(jit: Any) -> None:
        if (original := originals.pop(id(jit), None)) is None or original.tracked is None:
            return
        scope = jit.get_capture_scope()
        named = (scope.get(name) for name in (*jit.fn.__code__.co_names, *jit.fn.__code__.co_freevars))
        for helper in (*named, *(jit.fn.__defaults__ or ()), *(value for *_, value in original.attributes)):
            derive_key(helper)
        _hash(jit, original.tracked, hashed)
        hashed.append(jit)

    for jit in copies:
        derive_key(jit)


def _replace_modules(originals: list[_Original]) -> None:
    """Gives the copies modules of their own, whose attributes are those that the originals read."""
    attributes = [attribute for original in originals for attribute in original.attributes]
    own = {id(module): ModuleType(module.__name__) for module, *_ in attributes}
    for module, *_ in attributes:
        vars(own[id(module)]).update(vars(module))
    for module, name, value in attributes:
        setattr(own[id(module)], name, own.get(id(value), value))
    for function in (original.function for original in originals if original.attributes):
        function.__globals__.update({n: own[id(v)] for n, v in function.__globals__.items() if id(v) in own})
        for cell in function.__closure__ or ():
            cell.cell_contents = own.get(id(cell.cell_contents), cell.cell_contents)


def _hash(jit: Any, tracked: set[_Global], helpers: list[Any]) -> None:
    """Has Triton derive a key, which is the original's if the source and the constants are.

    In Triton 3.6 a key lists the constants of just those helpers that had been hashed before. So the helpers
    show only the `tracked` ones here. The others are in the helpers' own keys, which this one covers.
    """
    used = [helper.used_global_vals for helper in helpers]
    for helper, whole in zip(helpers, used, strict=True):
        helper.used_global_vals = dict(item for item in whole.items() if _global_of(item) in tracked)
    _ = jit.cache_key
    for helper, whole in zip(helpers, used, strict=True):
        helper.used_global_vals = whole


def _global_of(item: tuple[tuple[str, int], tuple[Any, Mapping[str, Any]]]) -> _Global:
    """Names an item of `used_global_vals` in a way that holds in another process."""
    (name, _), (_, namespace) = item
    return namespace.get("__name__") or " ".join(namespace), name  # A closure is known by its variables.
