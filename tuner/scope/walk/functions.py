"""Finds conditions in functions, through their wrappers, their variables and the modules that they name."""

import functools
import inspect
import io
import logging
import os
from argparse import Namespace
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from veritune.storage.values import digest
from veritune.tuner import compilers
from veritune.tuner.compilers.protocol import Compiler
from veritune.tuner.scope import name_analysis, references, sources
from veritune.tuner.scope.conditions import CONTAINERS, CodeName, is_scalar
from veritune.tuner.scope.name_analysis import ANY, ENVIRONMENT
from veritune.tuner.scope.probes import KeptIn, Place
from veritune.tuner.scope.references import Variable, attribute_of, is_installed, is_platform
from veritune.tuner.scope.walk import attributes
from veritune.tuner.scope.walk.walker import Walker

_FOLLOWED = (FunctionType, type, ModuleType, SimpleNamespace, Namespace, functools.partial, torch.nn.Module)
_BY_NAME = {"globals", "eval", "exec", "__import__"}
_BY_NAME_IN_MODULES = {"sys": {"argv", "modules"}, "importlib": {"import_module"}}
_DEFAULT_DTYPE = "torch.get_default_dtype()"
TORCH_LAYERS = "torch.nn.modules."


def visit_code(walker: Walker, value: Any, place: Place) -> bool:
    """Follows a function through its wrappers. Returns False for any other value."""
    inner = place._replace(source=None, kept=KeptIn.CODE if place.kept is KeptIn.CODE else KeptIn.ENTRY)
    if (found := compilers.recognise(value)) is not None:
        if isinstance(found.source, FunctionType):
            visit_function(walker, found.source, inner, found.compiler)
        else:
            walker.queue.append((found.source, inner))
        walker.queue.append((found.options, inner._replace(kept=KeptIn.CODE)))
    elif isinstance(value, functools.partial | MethodType):
        walker.writer.guard_type(place, value)
        names = ("__func__", "__self__") if isinstance(value, MethodType) else ("func", "args", "keywords")
        for name in names:
            kept = KeptIn.SCOPE if place.is_described else place.kept
            walker.visit(getattr(value, name), place.part(f".{name}", f"({name})", kept))
        return True
    elif isinstance(value, FunctionType) and not is_platform(value.__globals__.get("__name__")):
        visit_function(walker, value, place)
        return True
    elif (wrapped := attribute_of(value, "__wrapped__") or attribute_of(value, "_init_fn")) is not None:
        registered = attribute_of(value, "registry").values() if attribute_of(value, "dispatch") else ()
        walker.queue += [(each, inner) for each in (wrapped, *registered)]
        _cached_result(walker, value, place)
    elif inspect.isroutine(value) or compilers.language_of(type(value).__module__):
        walker.reads.operations.add(getattr(value, "__name__", ""))
        if _reads_a_container(value):
            walker.visit(value.__self__, place.part(".__self__", "(__self__)", KeptIn.ENTRY))
        is_getenv = any(value is each for each in (os.getenv, os.getenvb, os.path.expandvars))
        if is_getenv and place.handles != {value.__name__}:
            walker.reads.steps[ENVIRONMENT].add(ANY)
    else:
        return False
    identify(walker, value, place)
    return True


def identify(walker: Walker, value: Any, place: Place) -> None:
    """Notes which function or class is in a place."""
    walker.writer.guard_identity(place, value)
    if place.kept is not KeptIn.CODE:
        name = getattr(compilers.source_of(value), "__name__", None) or attribute_of(value, "name")
        walker.note(place._replace(kept=KeptIn.ENTRY), CodeName(name or type(value).__name__))


def _cached_result(walker: Walker, getter: Any, place: Place) -> None:
    """Looks into the object that a getter under `functools.cache` has returned, as it may be changed."""
    code = getattr(attribute_of(getter, "__wrapped__"), "__code__", None)
    is_getter = attribute_of(getter, "cache_info") is not None and code and not code.co_argcount
    handles = frozenset(f"{handle}()" for handle in place.handles)
    if is_getter and walker.reads.steps_from(handles) - {ANY}:
        source, size = walker.writer.constant(getter), getter.cache_info().currsize
        result = Place(f"{place.label}()", f"{source}()", handles, KeptIn.ENTRY, place.argument)
        walker.writer.guard(result, f"{source}.cache_info().currsize == {size}")
        if size:
            walker.visit(getter(), result)


def visit_function(walker: Walker, function: FunctionType, place: Place, jit: Compiler | None = None) -> None:
    """Follows the variables that a function reads. `jit` is its compiler, if it has one."""
    code, module = function.__code__, function.__globals__.get("__name__", "")
    if is_platform(module) and not module.startswith(TORCH_LAYERS):
        return
    node = sources.definition(code, walker.code.snapshot)
    is_foreign = jit is None and (is_platform(module) or walker.code.is_foreign(module))
    if function not in walker.functions:
        _scan(walker, function, node, jit, is_foreign=is_foreign)
    walker.modules.add(module)
    for name in () if is_foreign else _BY_NAME.intersection(walker.reads.variables, code.co_names):
        walker.unseen.add(f"whatever `{name}` finds in {code.co_name}")
    is_known = function in walker.code.functions
    if place.source not in (None, f"c{id(function)}"):  # A closure is often made anew for each call.
        walker.writer.guard(place, f"{place.source}.__code__ is {walker.writer.constant(code)}")
    if not is_platform(module) and not (is_known and place.kept is KeptIn.CODE):
        text = CodeName(f"{code.co_name} {_digest_of(node)}")
        walker.note(place._replace(label=f"the code of {place.label}", kept=KeptIn.ENTRY), text)
    for name, variable in walker.functions[function].items():
        if name not in code.co_freevars:
            _variable(walker, variable, name, module)
        elif not walker.accesses.is_assigned(variable):
            cell = f".__closure__[{code.co_freevars.index(name)}].cell_contents"
            if place.argument:
                walker.visit(variable.value, place.part(f".{name}", name, KeptIn.SCOPE, cell))
            else:
                _variable(walker, variable, name, module, walker.writer.constant(function) + cell)
    if place.argument and function.__defaults__:
        defaults = place.part(".defaults", None, KeptIn.ENTRY, ".__defaults__")
        walker.visit(function.__defaults__, defaults)
    for name, value in () if is_foreign or place.argument else references.defaults(function).items():
        source = None if is_scalar(value) or _is_package(module) else walker.writer.constant(value)
        handles, kept = frozenset([f"{code.co_name}:{name}"]), KeptIn.CODE if is_known else KeptIn.ENTRY
        walker.queue.append((value, Place(f"{code.co_name}'s {name}", source, handles, kept)))
    if vars(function) and not is_foreign:
        attributes.visit_attributes(walker, function, place._replace(kept=KeptIn.SCOPE))


def _scan(
    walker: Walker,
    function: FunctionType,
    node: sources.Definition | None,
    jit: Compiler | None,
    *,
    is_foreign: bool,
) -> None:
    """Of another package's function, only the JIT functions that it names are followed further."""
    own = name_analysis.of_function(function.__code__, node, jit is not None)
    walker.reads.add(own)
    walker.reads.steps[ENVIRONMENT] |= jit.variables_read(own.attributes) if jit else set()
    walker.calls_unseen |= is_foreign
    variables = references.variables(function, None if is_foreign else node)
    assigned = references.outer_names(function.__code__, "STORE") & variables.keys()
    walker.accesses.note_assigned(variables[name] for name in assigned)
    walker.functions[function] = {
        name: variables[name]
        for name in sorted(variables.keys() & own.variables)
        if not is_foreign or compilers.recognise(variables[name].value)
    }


def _variable(
    walker: Walker, variable: Variable, handle: str, module: str, source: str | None = None
) -> None:
    name, value, namespace = variable.name, variable.value, variable.namespace or {}
    if (variable.identity, handle) in walker.seen:
        return
    walker.seen[variable.identity, handle] = None, None
    if walker.accesses.is_assigned(variable):
        if handle in walker.reads.loaded and not _is_package(module):
            walker.note_state(handle, value)
        if handle in walker.reads.lazy and name in namespace:
            source = f"{walker.writer.constant(namespace)}[{name!r}]"
            visit_singleton(walker, value, Place(handle, source, frozenset([handle]), KeptIn.ENTRY))
        return
    kept = KeptIn.CODE if variable.identity in walker.code.variables else KeptIn.SCOPE
    if kept is KeptIn.SCOPE and is_scalar(value) and "__file__" in namespace:
        text = sources.read(namespace["__file__"], walker.code.snapshot)
        if name in sources.per_process_names(text, sources.RANK_VARIABLES) | sources.rank_globals(text):
            return
    if "__file__" in namespace and _is_opaque(walker, value) and not _is_package(module):
        text = sources.code_that_makes(name, sources.read(namespace["__file__"], walker.code.snapshot))
        if text:
            place = Place(f"the code that makes {handle}", None, frozenset(), KeptIn.ENTRY)
            walker.note(place, CodeName(digest(text.encode())[:12]))
    is_definition = (
        isinstance(value, ModuleType) or attribute_of(compilers.source_of(value), "__name__") == name
    )
    is_constant = (
        inspect.isroutine(value)
        or isinstance(value, type | tuple)
        or is_scalar(value)
        or walker.code.has_contents_of(value)
    )
    if is_constant and _is_package(module):
        source = None  # A package's constants are many, and nobody changes them.
    elif is_definition:
        source = walker.writer.constant(value)
    elif name in namespace:
        source = f"{walker.writer.constant(namespace)}[{name!r}]"
    walker.queue.append((value, Place(handle, source, frozenset([handle]), kept)))


def _is_opaque(walker: Walker, value: object) -> bool:
    """Whether a library has made a value, such as a tensor, so that a walk cannot see all that it holds."""
    module = type(value).__module__
    is_followed = (
        isinstance(value, (*CONTAINERS, *_FOLLOWED)) or is_scalar(value) or compilers.recognise(value)
    )
    is_a_record = isinstance(value, io.IOBase | logging.Logger | logging.LoggerAdapter)
    return not (is_followed or is_a_record) and (is_platform(module) or walker.code.is_foreign(module))


def visit_singleton(walker: Walker, value: object, place: Place) -> None:
    """Looks into an object that a getter has made on first use, as others may set its attributes."""
    if value is None:
        walker.writer.guard_identity(place, value)
    elif hasattr(value, "__dict__") and not (callable(value) or isinstance(value, torch.Tensor)):
        walker.queue.append((value, place))


def visit_module(walker: Walker, module: ModuleType, place: Place) -> None:
    """Follows those of a module's variables that the code reads."""
    walker.writer.guard_identity(place, module)
    steps, namespace = walker.reads.steps_from(place.handles), vars(module)
    if is_platform(module.__name__):
        names = steps & _BY_NAME_IN_MODULES.get(module.__name__, set())
        walker.unseen |= {f"whatever `{module.__name__}.{name}` gives" for name in names}
        if module is torch and "get_default_dtype" in steps and _DEFAULT_DTYPE not in walker.found:
            source = f"{walker.writer.constant(torch.get_default_dtype)}()"
            setting = Place(_DEFAULT_DTYPE, source, frozenset(), KeptIn.ENTRY)
            walker.note(setting, torch.get_default_dtype(), source)
        return
    walker.modules.add(module.__name__)
    walker.accesses.note_module(module, place.handles)
    for name in sorted(
        walker.accesses.wanted(module, namespace) if ANY in steps else steps & namespace.keys()
    ):
        # As for a fingerprint, a module that an object holds is a way to keep its code out.
        if not (place.depth and callable(namespace[name])):
            _variable(walker, Variable.in_namespace(namespace, name), name, module.__name__)


def _reads_a_container(routine: object) -> bool:
    """Whether it is a bound method such as `TABLE.get`."""
    is_bound = isinstance(routine, BuiltinMethodType) and isinstance(routine.__self__, CONTAINERS)
    return is_bound and getattr(routine, "__name__", "") not in sources.MUTATING_METHODS


def _is_package(module: str) -> bool:
    return is_installed(module) or module.startswith("veritune.")


@functools.lru_cache(maxsize=1024)
def _digest_of(node: sources.Definition | None) -> str:
    return digest(sources.normal_form(node and [node.args, node.body], annotations=False).encode())[:12]
