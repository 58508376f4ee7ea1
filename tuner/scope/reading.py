"""Finds a kernel's conditions, by following the names that its code reads through the live objects.

They are environment variables, and plain values in objects, classes and tables, whoever put them there. What
the code itself writes is state, such as a counter or a cache, and is no condition.
"""

import array
import ast
import contextlib
import ctypes
import dataclasses
import enum
import functools
import inspect
import io
import itertools
import logging
import operator
import os
import re
import string
import sys
import threading
import weakref
from collections import ChainMap, UserDict, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Mapping
from configparser import RawConfigParser, SectionProxy
from contextvars import ContextVar
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from veritune.storage import settings
from veritune.storage.values import digest
from veritune.tuner import compilers
from veritune.tuner.compilers.protocol import Compiler
from veritune.tuner.declare.call import Arguments, children
from veritune.tuner.scope import conditions, reads, references, sources
from veritune.tuner.scope.conditions import CONTAINERS, CodeName, Conditions, is_plain, is_scalar
from veritune.tuner.scope.fingerprint import Fingerprint
from veritune.tuner.scope.modes import ModeUse
from veritune.tuner.scope.probes import NOT_WRITTEN, KeptIn, Place, ProbeWriter, tensor_key
from veritune.tuner.scope.reads import ANY, COPY, ENVIRONMENT
from veritune.tuner.scope.references import Variable, attribute_of, is_installed, is_platform

_MOST_OBJECTS, _MOST_DEPTH, _MOST_WALKS = 4000, 24, 64
_MOST_NAMED = 16  # A table with more items is one condition.
_MOST_COMPARED = 1024  # Of a container with more items, a call looks at the length alone.
_WHOLE = "(whole)"  # Among the state, this marks an object that is read by reflection.
_COMPUTED = "(computed)"  # This marks one that is written under computed names.
# Python's own code is not followed, so these say what its classes hold.
_OTHER_TABLES = (ChainMap, UserDict, RawConfigParser, SectionProxy, weakref.WeakValueDictionary)
_PARTS: dict[type, tuple[str, ...]] = {
    string.Template: ("template",),
    re.Pattern: ("pattern",),
    CodeType: ("co_consts",),
    slice: ("start", "stop", "step"),
}
# These hold one value, which a function gets out. It is state if the code uses one of `_SETTERS` on it.
_HOLDERS: dict[type, Callable[[Any], object]] = {
    bytearray: bytes,
    array.array: bytes,
    io.StringIO: io.StringIO.getvalue,
    io.BytesIO: io.BytesIO.getvalue,
    ctypes._SimpleCData: operator.attrgetter("value"),
    ContextVar: conditions.value_in_context,
}
_SETTERS = {"set", "write", "writelines"}
_BY_NAME = {"globals", "eval", "exec", "__import__"}
_BY_NAME_IN_MODULES = {"sys": {"argv", "modules"}, "importlib": {"import_module"}}
_TORCH_LAYERS = "torch.nn.modules."
# The methods that run without the code naming them.
_IMPLIED = re.compile(
    r"forward|backward|setup_context"
    r"|__(call|getattr|getitem|missing|get|iter|next|len|contains|bool|int|float|index|enter|exit)__"
    r"|__r?(add|sub|mul|truediv|matmul)__"
)


class Reading:
    """The places that a kernel reads, in the process and in the objects among a call's arguments.

    Args:
        objects: The arguments that hold objects, by name.
        sizes: The attributes whose ints are left to the shape. With ANY, those are all fields.
        unscoped: The arguments whose attributes are no conditions.
        base: The kernel's reading with no arguments, which decides what is in its scopes.

    Attributes:
        probe: Takes such arguments, and returns the present values in those places. It returns None if the
            objects are no longer of the same kinds, so that a new reading is needed.
        has_same_code: A function that says whether `code` still holds.
        is_constant: Nothing is watched, so there is no need to call `probe`.
        codes: The code of the functions that may run.
        modules: The names of the modules that those, and the values, come from.
        modes: Which of torch's modes can reach the code.
        unseen: What the code reads that has no plain value.
        variables: The environment variables that the code is seen to read or to set.
    """

    def __init__(
        self,
        function: object,
        code: Fingerprint,
        objects: Arguments | None = None,
        sizes: Collection[str] = (),
        unscoped: Collection[str] = (),
        base: "Reading | None" = None,
    ) -> None:
        self.code, self._sizes, self._unscoped, self._base = code, sizes, unscoped, base
        self.reads, self._functions = reads.Reads(), dict[FunctionType, dict[str, Variable]]()
        self._calls_unseen, self._environments = False, {ENVIRONMENT, "environb"}
        self._state = set[Hashable]()  # The identities of variables, and (id, step) for parts of objects.
        # A walk finds more methods, whose names lead further. It is repeated until it learns nothing new.
        # That may never be, as a table can make a new function whenever it is read.
        known = None
        for _ in range(_MOST_WALKS):
            if known == (known := (len(self._functions), len(self._state), len(self._environments))):
                break
            self._walk(function, objects or {})
        else:
            self.unseen.add("more code than can be followed")
        writer = self._writer
        self.probe, self.has_same_code = writer.probe(len(objects or ())), writer.code_probe()
        self.is_constant = not (writer.guards or writer.values)
        self.modes = ModeUse(
            self.reads, builds_binaries=code.builds_binaries, calls_unseen_code=self._calls_unseen
        )
        self.codes = {function.__code__ for function in self._functions}
        del self._seen, self._functions  # They would keep the caller's objects alive.

    def conditions(self, probed: tuple[Any, ...] | None = None) -> Conditions:
        """The conditions for what `probe` returned, or else as they were when this reading was made."""
        found = Conditions()
        for name, (place, value, index) in self._found.items():
            value = value if probed is None or index is None else probed[index]
            if (text := conditions.as_text(name, value, is_argument=bool(place.argument))) is None:
                continue
            is_as_written = type(value) is type(place.written) and value == place.written
            # What only an argument's methods read would make the process's conditions differ by call.
            is_local = self._base is not None and not place.argument and name not in self._base._found
            if place.kept is KeptIn.ENTRY or is_as_written or is_local:
                found.implied[name] = text
            elif text not in (conditions.UNSET, conditions.EMPTY):
                (found.attributes if place.argument else found.settings)[name] = text
        return Conditions(*map(conditions.shortened, (found.settings, found.attributes, found.implied)))

    def _walk(self, function: object, objects: Arguments) -> None:
        self._writer, self._writes = ProbeWriter(), self.reads.written()
        self._reflected, self._computed = self.reads.read_whole(), self.reads.behind(self.reads.computed)
        self._defaulted = self.reads.written(self.reads.defaulted)
        self._indexed = self.reads.behind(self.reads.indexed)
        self.reads.attributes |= self._writes.get(COPY, set())  # `mine.size *= 2` starts from the original's.
        self._looks = 0
        self._found: dict[str, tuple[Place, Any, int | None]] = {}
        self._seen: dict[Hashable, tuple[str | None, object]] = {}
        self.unseen, self.modules = set[str](), set[str]()
        self._queue = deque([(function, Place("", None, frozenset(), KeptIn.CODE))])
        for number, (name, value) in enumerate(objects.items()):
            handles = frozenset([f"{getattr(function, '__name__', '')}:{name}"])
            self._queue.append((value, Place(name, f"a{number}", handles, KeptIn.ARGUMENT, name)))
        while self._queue:
            self._visit(*self._queue.popleft())
        self._environment()

    def _visit(self, value: Any, place: Place) -> None:
        try:
            self._look_at(value, place)
        except Exception:  # A proxy may raise at any touch, and the kernel must run all the same.
            self.unseen.add(place.label)

    def _look_at(self, value: Any, place: Place) -> None:
        if type(value) in weakref.ProxyTypes:  # Only its methods say what a proxy stands for.
            self._visit(value.__repr__.__self__, place.part("", None, place.kept, ".__repr__.__self__"))
        elif isinstance(value, weakref.ref):
            handles = frozenset(f"{handle}()" for handle in place.handles)
            kept = KeptIn.ENTRY if place.kept is KeptIn.CODE else place.kept
            self._writer.guard_type(place, value)
            self._visit(value(), place.part("()", None, kept)._replace(handles=handles))
        elif is_scalar(value):
            self._scalar(value, place)
        elif isinstance(value, torch.Tensor | np.ndarray):
            self._opaque(value, place)
        elif value is os.environ or value is os.environb:
            self._environments |= place.handles
        elif isinstance(value, ModuleType):
            self._module(value, place)
        elif not isinstance(value, logging.Logger | logging.LoggerAdapter):
            kind = value if isinstance(value, type) else type(value)
            handles = place.handles | {base.__name__ for base in kind.__mro__}
            self._state |= {(id(value), step) for each in handles for step in self._writes.get(each, ())}
            self._state |= {(id(value), _WHOLE)} if handles & self._reflected else set()
            self._state |= {(id(value), _COMPUTED)} if handles & self._computed else set()
            if kind is not value and (get := next(filter(None, map(_HOLDERS.get, kind.__mro__)), None)):
                self._holder(value, place, get)
                return
            is_container = isinstance(value, (*CONTAINERS, *_OTHER_TABLES)) or (
                place.is_described and isinstance(value, Mapping)
            )
            if not self._is_new(value, place, place.handles if is_container else None):
                return
            if is_container:
                self._container(value, place)
                # A named tuple's class may hold instances of itself, which lead back to it.
                if self._seen.setdefault((id(value), place.argument), mark := (None, value)) is mark:
                    self._members(value, kind, place)
            elif not self._code(value, place):
                self._object(value, kind, place)

    def _is_new(self, value: object, place: Place, handles: object) -> bool:
        """Whether to look inside a value. A table is read anew under each name, as other keys may be used."""
        key = id(value), place.argument, handles, place.kept is KeptIn.ENTRY
        if key in self._seen and not isinstance(value, tuple):
            if place.argument and (source := self._seen[key][0]):
                self._writer.guard(place, f"{place.source} is {source}")
            return False
        self._looks += 1
        if self._looks > _MOST_OBJECTS or place.depth > _MOST_DEPTH:
            self.unseen.add(f"the far parts of {re.split(r'[.[]', place.label)[0]}")
            return False
        self._seen[key] = place.source, value
        return True

    def _note(self, place: Place, value: Any, source: str | None = None) -> None:
        """Notes a condition. With a `source`, the probe reads it, so it may change without a new reading."""
        parts = list(conditions.flattened(value)) if place.argument else []
        is_size = bool(parts) and all(type(part) is int for part in parts)
        is_size &= any(place.handles.intersection(self._sizes)) or (place.is_described and ANY in self._sizes)
        is_left_out = is_size or place.argument in self._unscoped
        # A float that is left out may be new on each call, as a learning rate is.
        index = self._writer.value(source) if source and not (is_left_out and type(value) is float) else None
        if not is_left_out:
            names = (place.label + "'" * count for count in itertools.count())  # Modules may share a name.
            self._found[next(name for name in names if name not in self._found)] = place, value, index

    # Data.

    def _scalar(self, value: Any, place: Place) -> None:
        self.reads.add_word(value)
        if place.kept is KeptIn.CODE:
            self._writer.guard_identity(place, value)
            if conditions.may_be_path(value):
                self._note(place._replace(kept=KeptIn.SCOPE), value)
            return
        self._writer.guard_type(place, value)
        is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool | enum.Enum)
        if not place.is_described or (is_number and place.kept is KeptIn.FIELD):
            self._note(place, value, place.source)
        elif place.source and place.depth and type(value) is not float:
            self._writer.value(place.source)

    def _opaque(self, value: object, place: Place) -> None:
        if not place.argument:
            self.unseen.add(f"the contents of {place.label}")
            return
        self._writer.guard_type(place, value)
        if place.source and isinstance(value, torch.Tensor):
            self._writer.value(f"{self._writer.constant(tensor_key)}({place.source})")

    def _holder(self, holder: object, place: Place, get: Callable[[Any], object]) -> None:
        is_written = self._is_written(holder, ANY) or self._is_written(holder, "value")
        if is_written or self.reads.steps_from(place.handles) & _SETTERS:
            return
        value = get(holder)
        if place.is_described or (isinstance(value, str | bytes) and len(value) > _MOST_COMPARED):
            self._opaque(holder, place)
            return
        self._writer.guard_type(place, holder)
        source = place.source and f"{self._writer.constant(get)}({place.source})"
        self._visit(value, place._replace(source=source, kept=KeptIn.ENTRY))

    def _container(self, value: Any, place: Place) -> None:
        if not isinstance(value, tuple | frozenset):
            is_by_key = isinstance(value, Mapping) and (id(value), _COMPUTED) in self._state
            if (id(value), ANY) in self._state and not (place.is_described or is_by_key):
                return
            if place.kept is KeptIn.CODE and not self.code.has_contents_of(value):
                place = place._replace(kept=KeptIn.ENTRY if id(value) in self.code.tables else KeptIn.SCOPE)
        if isinstance(value, Mapping):
            self._table(value, place)
        elif not place.is_described and is_plain(value):
            self._plain(value, place)
        elif not isinstance(value, set | frozenset):
            self._writer.guard_type(place, value)
            self._writer.guard(place, f"len({place.source}) == {len(value)}")
            for index, (part, name) in enumerate(itertools.zip_longest(value, getattr(value, "_fields", ()))):
                kept = (
                    KeptIn.FIELD
                    if place.is_described and name and self._wanted(value, [name])
                    else place.kept
                )
                self._visit(part, place.part(f".{name}" if name else f"[{index}]", name, kept, f"[{index}]"))

    def _table(self, table: Mapping[Any, Any], place: Place) -> None:
        writer, steps = self._writer, self.reads.steps_from(place.handles)
        keys = [key for key in list(table) if place.is_described or not self._is_written(table, key)]
        is_whole = place.is_described or not steps or any(s == ANY or hasattr(type(table), s) for s in steps)
        is_whole |= isinstance(table, SectionProxy)  # Its keys are arguments of `getint` and the like.
        # Which keys it has is state if the code adds some. What the others hold may still be a setting.
        is_cache = (id(table), ANY) in self._state and not place.is_described
        is_growing = is_cache or self._fills_on_read(table, place)
        if is_cache:
            is_whole, steps = False, steps - {ANY}
        elif is_growing and ANY in steps:
            self.unseen.add(f"whatever is added to {place.label}")
        if is_growing and place.kept is KeptIn.SCOPE:
            place = place._replace(kept=KeptIn.ENTRY)
        is_large = len(keys) > _MOST_NAMED and not (place.is_described or is_growing)
        is_one = place.kept is KeptIn.CODE or is_large
        if is_whole and is_one and len(keys) == len(table) and is_plain(table):
            self._plain(table, place)
            return
        writer.guard_type(place, table)
        if not is_whole:
            for step in sorted(step for step in steps.difference(table) if not self._is_written(table, step)):
                writer.guard(place, f"{step!r} not in {place.source}")
            keys = [key for key in keys if key in steps]
        elif len(keys) == len(table):
            writer.guard(place, f"len({place.source}) == {len(table)}")
        if place.kept is KeptIn.ENTRY and not is_growing:
            self._note(place._replace(label=f"the keys of {place.label}"), [*filter(is_plain, keys)])
        for number, key in enumerate(keys):
            # The items of a subclass, such as an AttrDict, may be read as attributes.
            is_field = place.is_described and type(table) is not dict and key in self.reads.attributes
            step, kept = (
                f"[{key!r}]" if is_plain(key) else f"[#{number}]",
                KeptIn.FIELD if is_field else place.kept,
            )
            part = place.part(step, key, kept, f"[{writer.constant(key)}]")
            self._visit(table[key], part._replace(handles=part.handles | place.handles) if is_whole else part)

    def _fills_on_read(self, table: object, place: Place) -> bool:
        is_indexed = isinstance(table, defaultdict) and place.handles & self._indexed
        return bool(is_indexed or place.handles & self._defaulted.keys()) and not place.is_described

    def _is_written(self, value: object, step: Hashable) -> bool:
        """Whether the code writes a key or an attribute. A computed one is most likely among its strings."""
        is_computed = (id(value), _COMPUTED) in self._state and step in self.reads.strings
        return is_computed or (id(value), step) in self._state

    def _plain(self, container: Any, place: Place) -> None:
        """A container of plain values is one condition, and one comparison."""
        writer, copy, parts = self._writer, conditions.copied(container), [*conditions.flattened(container)]
        for part in parts:
            self.reads.add_word(part)
        is_flat = isinstance(copy, list | tuple) and all(map(is_scalar, copy)) and len(copy) <= _MOST_COMPARED
        if is_flat and place.kept is not KeptIn.CODE:
            writer.guard_type(place, container)
            self._note(place, copy, place.source and f"(*{place.source},)")
            return
        if len(parts) > _MOST_COMPARED:
            writer.guard(place, f"len({place.source}) == {len(copy)}")
        else:
            writer.guard(place, f"{place.source} == {writer.constant(copy)}")
        if place.kept is not KeptIn.CODE:
            self._note(place, copy)

    def _environment(self) -> None:
        names = self.reads.steps_from(self._environments)
        # A name that is computed is most likely among the code's strings. A job records any other.
        names |= self.reads.words if names & {ANY, "copy"} else set()
        assigned = {name for handle in self._environments for name in self._writes.get(handle, ())}
        assigned |= {name for handle in self._environments for name in self._defaulted.get(handle, ())}
        self.variables = names | assigned
        for name in sorted(names - assigned - {ANY}):
            if not sources.RANK_VARIABLES.fullmatch(name):
                source = f"{self._writer.constant(settings.raw_variable)}({os.fsencode(name)!r})"
                place = Place(f"${name}", source, frozenset(), KeptIn.SCOPE)
                self._note(place, settings.raw_variable(os.fsencode(name)), source)

    # Functions and their variables.

    def _code(self, value: Any, place: Place) -> bool:
        """Follows a function through its wrappers. Returns False for any other value."""
        inner = place._replace(source=None, kept=KeptIn.CODE if place.kept is KeptIn.CODE else KeptIn.ENTRY)
        if (found := compilers.recognise(value)) is not None:
            if isinstance(found.source, FunctionType):
                self._function(found.source, inner, found.compiler)
            else:
                self._queue.append((found.source, inner))
            self._queue.append((found.options, inner._replace(kept=KeptIn.CODE)))
        elif isinstance(value, functools.partial | MethodType):
            self._writer.guard_type(place, value)
            names = (
                ("__func__", "__self__") if isinstance(value, MethodType) else ("func", "args", "keywords")
            )
            for name in names:
                kept = KeptIn.SCOPE if place.is_described else place.kept
                self._visit(getattr(value, name), place.part(f".{name}", f"({name})", kept))
            return True
        elif isinstance(value, FunctionType) and not is_platform(value.__globals__.get("__name__")):
            self._function(value, place)
            return True
        elif (wrapped := attribute_of(value, "__wrapped__") or attribute_of(value, "_init_fn")) is not None:
            registered = attribute_of(value, "registry").values() if attribute_of(value, "dispatch") else ()
            self._queue += [(each, inner) for each in (wrapped, *registered)]
            self._cached_result(value, place)
        elif inspect.isroutine(value) or compilers.language_of(type(value).__module__):
            self.reads.operations.add(getattr(value, "__name__", ""))
            if _reads_a_container(value):
                self._visit(value.__self__, place.part(".__self__", "(__self__)", KeptIn.ENTRY))
            is_getenv = any(value is each for each in (os.getenv, os.getenvb, os.path.expandvars))
            if is_getenv and place.handles != {value.__name__}:
                self.reads.steps[ENVIRONMENT].add(ANY)
        else:
            return False
        self._identify(value, place)
        return True

    def _identify(self, value: Any, place: Place) -> None:
        """Notes which function or class is in a place."""
        self._writer.guard_identity(place, value)
        if place.kept is not KeptIn.CODE:
            name = getattr(compilers.source_of(value), "__name__", None) or attribute_of(value, "name")
            self._note(place._replace(kept=KeptIn.ENTRY), CodeName(name or type(value).__name__))

    def _cached_result(self, getter: Any, place: Place) -> None:
        """Looks into the object that a getter under `functools.cache` has returned, as it may be changed."""
        code = getattr(attribute_of(getter, "__wrapped__"), "__code__", None)
        is_getter = attribute_of(getter, "cache_info") is not None and code and not code.co_argcount
        handles = frozenset(f"{handle}()" for handle in place.handles)
        if is_getter and self.reads.steps_from(handles) - {ANY}:
            source, size = self._writer.constant(getter), getter.cache_info().currsize
            result = Place(f"{place.label}()", f"{source}()", handles, KeptIn.ENTRY, place.argument)
            self._writer.guard(result, f"{source}.cache_info().currsize == {size}")
            if size:
                self._visit(getter(), result)

    def _function(self, function: FunctionType, place: Place, jit: Compiler | None = None) -> None:
        code, module = function.__code__, function.__globals__.get("__name__", "")
        if is_platform(module) and not module.startswith(_TORCH_LAYERS):
            return
        node = sources.definition(code, self.code.snapshot)
        is_foreign = jit is None and (is_platform(module) or self.code.is_foreign(module))
        if function not in self._functions:
            self._scan(function, node, jit, is_foreign=is_foreign)
        self.modules.add(module)
        for name in () if is_foreign else _BY_NAME.intersection(self.reads.variables, code.co_names):
            self.unseen.add(f"whatever `{name}` finds in {code.co_name}")
        is_known = function in self.code.functions
        if place.source not in (None, f"c{id(function)}"):  # A closure is often made anew for each call.
            self._writer.guard(place, f"{place.source}.__code__ is {self._writer.constant(code)}")
        if not is_platform(module) and not (is_known and place.kept is KeptIn.CODE):
            text = CodeName(f"{code.co_name} {_digest_of(node)}")
            self._note(place._replace(label=f"the code of {place.label}", kept=KeptIn.ENTRY), text)
        for name, variable in self._functions[function].items():
            if name not in code.co_freevars:
                self._variable(variable, name, module)
            elif variable.identity not in self._state:
                cell = f".__closure__[{code.co_freevars.index(name)}].cell_contents"
                if place.argument:
                    self._visit(variable.value, place.part(f".{name}", name, KeptIn.SCOPE, cell))
                else:
                    self._variable(variable, name, module, self._writer.constant(function) + cell)
        if place.argument and function.__defaults__:
            defaults = place.part(".defaults", None, KeptIn.ENTRY, ".__defaults__")
            self._visit(function.__defaults__, defaults)
        for name, value in () if is_foreign or place.argument else references.defaults(function).items():
            source = None if is_scalar(value) or _is_package(module) else self._writer.constant(value)
            handles, kept = frozenset([f"{code.co_name}:{name}"]), KeptIn.CODE if is_known else KeptIn.ENTRY
            self._queue.append((value, Place(f"{code.co_name}'s {name}", source, handles, kept)))
        if vars(function) and not is_foreign:
            self._attributes(function, place._replace(kept=KeptIn.SCOPE))

    def _scan(
        self,
        function: FunctionType,
        node: sources.Definition | None,
        jit: Compiler | None,
        *,
        is_foreign: bool,
    ) -> None:
        """Of another package's function, only the JIT functions that it names are followed further."""
        own = reads.of_function(function.__code__, node, jit is not None)
        self.reads.add(own)
        self.reads.steps[ENVIRONMENT] |= jit.variables_read(own.attributes) if jit else set()
        self._calls_unseen |= is_foreign
        variables = references.variables(function, None if is_foreign else node)
        assigned = references.outer_names(function.__code__, "STORE") & variables.keys()
        self._state |= {variables[name].identity for name in assigned}
        self._functions[function] = {
            name: variables[name]
            for name in sorted(variables.keys() & own.variables)
            if not is_foreign or compilers.recognise(variables[name].value)
        }

    def _variable(self, variable: Variable, handle: str, module: str, source: str | None = None) -> None:
        name, value, namespace = variable.name, variable.value, variable.namespace or {}
        if (variable.identity, handle) in self._seen:
            return
        self._seen[variable.identity, handle] = None, None
        if variable.identity in self._state:
            if handle in self.reads.lazy and name in namespace:
                source = f"{self._writer.constant(namespace)}[{name!r}]"
                self._singleton(value, Place(handle, source, frozenset([handle]), KeptIn.ENTRY))
            return
        kept = KeptIn.CODE if variable.identity in self.code.variables else KeptIn.SCOPE
        if kept is KeptIn.SCOPE and is_scalar(value) and "__file__" in namespace:
            text = sources.read(namespace["__file__"], self.code.snapshot)
            if name in sources.per_process_names(text, sources.RANK_VARIABLES) | sources.rank_globals(text):
                return
        is_definition = (
            isinstance(value, ModuleType) or attribute_of(compilers.source_of(value), "__name__") == name
        )
        is_constant = (
            inspect.isroutine(value)
            or isinstance(value, type | tuple)
            or is_scalar(value)
            or self.code.has_contents_of(value)
        )
        if is_constant and _is_package(module):
            source = None  # A package's constants are many, and nobody changes them.
        elif is_definition:
            source = self._writer.constant(value)
        elif name in namespace:
            source = f"{self._writer.constant(namespace)}[{name!r}]"
        self._queue.append((value, Place(handle, source, frozenset([handle]), kept)))

    def _singleton(self, value: object, place: Place) -> None:
        """Looks into an object that a getter has made on first use, as others may set its attributes."""
        if value is None:
            self._writer.guard_identity(place, value)
        elif hasattr(value, "__dict__") and not (callable(value) or isinstance(value, torch.Tensor)):
            self._queue.append((value, place))

    def _module(self, module: ModuleType, place: Place) -> None:
        self._writer.guard_identity(place, module)
        steps, namespace = self.reads.steps_from(place.handles), vars(module)
        if is_platform(module.__name__):
            names = steps & _BY_NAME_IN_MODULES.get(module.__name__, set())
            self.unseen |= {f"whatever `{module.__name__}.{name}` gives" for name in names}
            return
        self.modules.add(module.__name__)
        self._state |= {(id(namespace), n) for handle in place.handles for n in self._writes.get(handle, ())}
        self._state |= {(id(module), _WHOLE)} if place.handles & self._reflected else set()
        for name in sorted(self._wanted(module, namespace) if ANY in steps else steps & namespace.keys()):
            # As for a fingerprint, a module that an object holds is a way to keep its code out.
            if not (place.depth and callable(namespace[name])):
                self._variable(Variable.in_namespace(namespace, name), name, module.__name__)

    # Objects and their classes.

    def _object(self, value: Any, kind: type, place: Place) -> None:
        if value is kind:
            self._identify(kind, place)
        else:
            self._writer.guard_type(place, value)
            if place.kept is not KeptIn.CODE:
                named = place._replace(label=f"the class of {place.label}", kept=KeptIn.ENTRY)
                self._note(named, CodeName(kind.__name__))
        if not (
            issubclass(kind, enum.Enum)
            or (kind.__module__.startswith("veritune.") and is_platform(kind.__module__))
        ):
            self._members(value, kind, place)
            if value is not kind:
                self._attributes(value, place)

    def _members(self, value: Any, kind: type, place: Place) -> None:
        """The methods that may run, and the attributes that an object takes from its class."""
        shadowed = set() if value is kind else set(_attributes_of(value))
        constructors = reads.CONSTRUCTORS if value is kind else ()
        for base in kind.__mro__:
            is_layer = base.__module__.startswith(_TORCH_LAYERS) and base is not torch.nn.Module
            if is_platform(base.__module__) and not is_layer:
                continue
            self.modules.add(base.__module__)
            has_code = issubclass(kind, torch.nn.Module) or not self.code.is_foreign(base.__module__)
            for name, member in list(vars(base).items()):
                function = references.function_of(member)
                if _is_method(function):
                    is_run = (
                        _in_source(name) in self.reads.attributes
                        or name in constructors
                        or _IMPLIED.fullmatch(name)
                    )
                    if has_code and is_run and not _is_generated(function):
                        kept = KeptIn.CODE if base in self.code.classes else KeptIn.ENTRY
                        method = Place(f"{base.__name__}.{name}", None, frozenset([name]), kept)
                        if is_layer and isinstance(function, FunctionType):
                            self._function(function, method)
                        else:
                            self._queue.append((function, method))
                elif name not in shadowed and self._is_read(value, base, name) and not _is_descriptor(member):
                    self._visit(member, self._class_attribute(place, base, name))
                elif value is kind and name not in shadowed and name in self.reads.lazy:
                    self._singleton(member, place.part(f".{name}", name, KeptIn.ENTRY))
                shadowed.add(name)

    def _class_attribute(self, owner: Place, kind: type, name: str) -> Place:
        """Its value is implied if the class is an argument's, or if its source spells that value out."""
        place = owner.part(f".{name}", name, KeptIn.ENTRY if owner.argument else KeptIn.SCOPE)
        written, value = _as_written(kind, name, self.code.classes.get(kind, [])), vars(kind)[name]
        if is_scalar(value):
            return place._replace(written=written)
        is_same = written is not NOT_WRITTEN and is_plain(value) and is_plain(written) and written == value
        return place._replace(kept=KeptIn.ENTRY) if is_same else place

    def _attributes(self, value: Any, place: Place) -> None:
        kind, held = type(value), _attributes_of(value)
        layers = value._modules if isinstance(value, torch.nn.Module) else {}
        described = children(value) or {} if place.is_described else {}
        wanted = self._wanted(value, {*held, *layers}) | (described.keys() & held.keys())
        if (id(value), _WHOLE) in self._state:  # `asdict` goes on into nested dataclasses.
            self._state |= {(id(part), _WHOLE) for part in held.values() if dataclasses.is_dataclass(part)}
        if is_platform(kind.__module__) or self.code.is_foreign(kind.__module__):
            # Its methods are not followed, so source text that it holds counts even if it is not named.
            wanted |= {name for name, part in held.items() if _is_source(part) and name != "__doc__"}
        # A slice among the arguments is left to the shape, as ints are.
        for name in () if kind is slice and place.is_described else _PARTS.get(kind, ()):
            if name not in wanted:
                self._visit(getattr(value, name), place.part(f".{name}", name, KeptIn.ENTRY))
        if {(id(value), _WHOLE), (id(value), _COMPUTED)} <= self._state:
            self.unseen.add(f"the attributes of {place.label} that it does not name")
        for name in sorted(self.reads.optional - held.keys()) if hasattr(value, "__dict__") else ():
            if not self._is_state(value, kind, name):
                self._writer.guard(place, f"{name!r} not in {place.source}.__dict__")
        is_in_code = place.kept is KeptIn.CODE and self.code.has_contents_of(value)
        usual = KeptIn.CODE if is_in_code else KeptIn.ENTRY if place.kept is KeptIn.ENTRY else KeptIn.SCOPE
        for name in sorted(wanted):
            if name in described:
                is_field = dataclasses.is_dataclass(value) and self._is_read(value, kind, name)
                kept = KeptIn.FIELD if is_field else KeptIn.ARGUMENT
                self._visit(held[name], place.part(f".{name}", name, kept))
            elif name in layers:
                self._visit(layers[name], place.part(f".{name}", name, usual, f"._modules[{name!r}]"))
            elif not self._is_state(value, kind, name):
                self._visit(held[name], place.part(f".{name}", name, usual))

    def _wanted(self, value: object, names: Collection[str]) -> set[str]:
        """Those of an object's attributes that the code may read."""
        attributes = self.reads.attributes
        is_whole = (id(value), _WHOLE) in self._state and (id(value), _COMPUTED) not in self._state
        return {name for name in names if _in_source(name) in attributes or (is_whole and name[0] != "_")}

    def _is_read(self, value: object, kind: type, name: str) -> bool:
        return bool(self._wanted(value, [name])) and not self._is_state(value, kind, name)

    def _is_state(self, value: object, kind: type, name: str) -> bool:
        """Whether the code writes an attribute, or its class computes it from the process's rank or id."""
        if self._is_written(value, _in_source(name)) or isinstance(
            getattr(kind, name, None), functools.cached_property
        ):
            return True
        file = (
            None
            if is_platform(kind.__module__)
            else getattr(sys.modules.get(kind.__module__), "__file__", None)
        )
        return name in sources.per_process_attributes(sources.read(file, self.code.snapshot) if file else "")


def _attributes_of(value: object) -> dict[str, Any]:
    """What an object holds itself, in its dict or its slots."""
    members = (pair for base in type(value).__mro__ for pair in vars(base).items())
    slots = [name for name, member in members if type(member) is MemberDescriptorType and name[:2] != "__"]
    held = {name: attribute_of(value, name) for name in slots if hasattr(value, name)}
    held |= vars(value) if isinstance(value, threading.local) else attribute_of(value, "__dict__") or {}
    return {name: part for name, part in held.items() if references.is_name(name)}


def _as_written(kind: type, name: str, statements: list[Any]) -> Any:
    """The value that the body of a class gives an attribute, if it takes no call to work that out."""
    for statement in statements[::-1]:
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        if statement.value and name in (getattr(target, "id", None) for target in targets):
            if any(isinstance(part, ast.Call | ast.Subscript) for part in ast.walk(statement.value)):
                break
            with contextlib.suppress(Exception):
                code = compile(ast.Expression(statement.value), "<attribute>", "eval")
                return eval(code, vars(sys.modules[kind.__module__]), dict(vars(kind)))
    return NOT_WRITTEN


def _reads_a_container(routine: object) -> bool:
    """Whether it is a bound method such as `TABLE.get`."""
    is_bound = isinstance(routine, BuiltinMethodType) and isinstance(routine.__self__, CONTAINERS)
    return is_bound and getattr(routine, "__name__", "") not in sources.MUTATING_METHODS


def _is_method(member: object) -> bool:
    is_wrapper = attribute_of(member, "__wrapped__") is not None or compilers.recognise(member) is not None
    return isinstance(member, FunctionType) or is_wrapper


def _is_descriptor(member: object) -> bool:
    return hasattr(type(member), "__get__")


def _in_source(name: str) -> str:
    """An attribute as code spells it. Python stores `self.__size` as `_Tile__size`."""
    return re.sub(r"^_[^\W_]\w*?(?=__\w)", "", name)


def _is_generated(method: object) -> bool:
    """Whether a method was made by `dataclass` or `namedtuple`."""
    code = attribute_of(method, "__code__")
    return code is not None and code.co_filename == "<string>" and method.__name__[:2] == "__"  # type: ignore[attr-defined]


def _is_package(module: str) -> bool:
    return is_installed(module) or module.startswith("veritune.")


def _is_source(value: object) -> bool:
    return isinstance(value, str) and any(mark in value for mark in "\n;")


@functools.lru_cache(maxsize=1024)
def _digest_of(node: sources.Definition | None) -> str:
    return digest(sources.normal_form(node and [node.args, node.body], annotations=False).encode())[:12]
