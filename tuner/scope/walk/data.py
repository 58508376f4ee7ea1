"""Finds conditions in data: plain values, and the lists, tables and other containers that hold them."""

import array
import ctypes
import enum
import io
import itertools
import operator
import weakref
from collections import ChainMap, UserDict
from collections.abc import Callable, Mapping
from configparser import RawConfigParser, SectionProxy
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from veritune.tuner.scope import conditions
from veritune.tuner.scope.conditions import CONTAINERS, is_plain, is_scalar
from veritune.tuner.scope.name_analysis import ANY
from veritune.tuner.scope.probes import KeptIn, Place, tensor_key
from veritune.tuner.scope.walk.walker import Walker

_MOST_NAMED = 16  # A table with more items is one condition.
_MOST_COMPARED = 1024  # Of a container with more items, a call looks at the length alone.
# Python's own code is not followed, so its other tables have to be named.
_OTHER_TABLES = (ChainMap, UserDict, RawConfigParser, SectionProxy, weakref.WeakValueDictionary)
# These hold one value, which a function gets out. It is state if the code uses one of `_SETTERS` on it.
_HOLDERS: dict[type, Callable[[Any], object]] = {
    bytearray: bytes,
    array.array: bytes,
    io.StringIO: io.StringIO.getvalue,
    io.BytesIO: io.BytesIO.getvalue,
    ctypes._SimpleCData: operator.attrgetter("value"),
    torch.memory_format: str,
    np.dtype: operator.attrgetter("str"),
    ContextVar: conditions.value_in_context,
}
_SETTERS = {"set", "write", "writelines"}


def is_container(value: object, place: Place) -> bool:
    return isinstance(value, (*CONTAINERS, *_OTHER_TABLES)) or (
        place.is_described and isinstance(value, Mapping)
    )


def getter_of(kind: type) -> Callable[[Any], object] | None:
    """The function that takes the value out of an instance, if it holds just one."""
    return next(filter(None, map(_HOLDERS.get, kind.__mro__)), None)


def visit_scalar(walker: Walker, value: Any, place: Place) -> None:
    """Notes a plain value, unless a fingerprint or the call's scope has it already."""
    walker.reads.add_word(value)
    if conditions.is_path(value) and not (place.is_described or walker.code.files):
        walker.unseen.add(f"the path in {place.label}")
    if place.kept is KeptIn.CODE:
        walker.writer.guard_identity(place, value)
        if conditions.may_be_path(value):
            walker.note(place._replace(kept=KeptIn.SCOPE), value)
        return
    walker.writer.guard_type(place, value)
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool | enum.Enum)
    if not place.is_described or (is_number and place.kept is KeptIn.FIELD):
        walker.note(place, value, place.source)
    elif place.source and place.depth and type(value) is not float:
        walker.writer.value(place.source)


def visit_opaque(walker: Walker, value: object, place: Place) -> None:
    """For a value whose contents no condition can hold, such as a tensor."""
    if not place.argument:
        walker.unseen.add(f"the contents of {place.label}")
        return
    walker.writer.guard_type(place, value)
    if place.source and isinstance(value, torch.Tensor):
        walker.writer.value(f"{walker.writer.constant(tensor_key)}({place.source})")


def visit_holder(walker: Walker, holder: object, place: Place, get: Callable[[Any], object]) -> None:
    """Notes the one value that `get` takes out of an object, unless the code sets it."""
    is_written = walker.accesses.is_written(holder, ANY) or walker.accesses.is_written(holder, "value")
    if is_written or walker.reads.steps_from(place.handles) & _SETTERS:
        return
    value = get(holder)
    if place.is_described or (isinstance(value, str | bytes) and len(value) > _MOST_COMPARED):
        visit_opaque(walker, holder, place)
        return
    walker.writer.guard_type(place, holder)
    source = place.source and f"{walker.writer.constant(get)}({place.source})"
    walker.visit(value, place._replace(source=source, kept=KeptIn.ENTRY))


def visit_container(walker: Walker, value: Any, place: Place) -> None:
    """Notes the items of a container, unless the code fills it."""
    if not isinstance(value, tuple | frozenset):
        is_by_key = isinstance(value, Mapping) and walker.accesses.has_computed_writes(value)
        if walker.accesses.is_filled(value) and not (place.is_described or is_by_key):
            return
        if place.kept is KeptIn.CODE and not walker.code.has_contents_of(value):
            place = place._replace(kept=KeptIn.ENTRY if id(value) in walker.code.tables else KeptIn.SCOPE)
    if isinstance(value, Mapping):
        _table(walker, value, place)
    elif not place.is_described and is_plain(value):
        _plain(walker, value, place)
    elif isinstance(value, set | frozenset):
        if not all(is_scalar(part) or callable(part) for part in conditions.flattened(value)):
            walker.unseen.add(f"the objects in {place.label}")
    else:
        walker.writer.guard_type(place, value)
        walker.writer.guard(place, f"len({place.source}) == {len(value)}")
        for index, (part, name) in enumerate(itertools.zip_longest(value, getattr(value, "_fields", ()))):
            kept = (
                KeptIn.FIELD
                if place.is_described and name and walker.accesses.wanted(value, [name])
                else place.kept
            )
            walker.visit(part, place.part(f".{name}" if name else f"[{index}]", name, kept, f"[{index}]"))


def _table(walker: Walker, table: Mapping[Any, Any], place: Place) -> None:
    writer, steps = walker.writer, walker.reads.steps_from(place.handles)
    keys = [key for key in list(table) if place.is_described or not walker.accesses.is_written(table, key)]
    for key in (steps & {*table}) - {*keys} if place.handles & walker.reads.indexed else ():
        walker.note_state(f"{place.label}[{key!r}]", table[key])
    is_whole = place.is_described or not steps or any(s == ANY or hasattr(type(table), s) for s in steps)
    is_whole |= isinstance(table, SectionProxy)  # Its keys are arguments of `getint` and the like.
    # Which keys it has is state if the code adds some. What the others hold may still be a setting.
    is_cache = walker.accesses.is_filled(table) and not place.is_described
    is_growing = is_cache or walker.accesses.fills_on_read(table, place)
    if is_cache:
        is_whole, steps = False, steps - {ANY}
    elif is_growing and ANY in steps:
        walker.unseen.add(f"whatever is added to {place.label}")
    if is_growing and place.kept is KeptIn.SCOPE:
        place = place._replace(kept=KeptIn.ENTRY)
    is_large = len(keys) > _MOST_NAMED and not (place.is_described or is_growing)
    is_one = place.kept is KeptIn.CODE or is_large
    if is_whole and is_one and len(keys) == len(table) and is_plain(table):
        _plain(walker, table, place)
        return
    writer.guard_type(place, table)
    if not is_whole:
        for step in sorted(
            step for step in steps.difference(table) if not walker.accesses.is_written(table, step)
        ):
            writer.guard(place, f"{step!r} not in {place.source}")
        keys = [key for key in keys if key in steps]
    elif len(keys) == len(table):
        writer.guard(place, f"len({place.source}) == {len(table)}")
    if place.kept is KeptIn.ENTRY and not is_growing:
        walker.note(place._replace(label=f"the keys of {place.label}"), [*filter(is_plain, keys)])
    for number, key in enumerate(keys):
        # The items of a subclass, such as an AttrDict, may be read as attributes.
        is_field = place.is_described and type(table) is not dict and key in walker.reads.attributes
        step = f"[{key!r}]" if is_plain(key) else f"[#{number}]"
        kept = KeptIn.FIELD if is_field else place.kept
        part = place.part(step, key, kept, f"[{writer.constant(key)}]")
        walker.visit(table[key], part._replace(handles=part.handles | place.handles) if is_whole else part)


def _plain(walker: Walker, container: Any, place: Place) -> None:
    """A container of plain values is one condition, and one comparison."""
    writer, copy, parts = walker.writer, conditions.copied(container), [*conditions.flattened(container)]
    for part in parts:
        walker.reads.add_word(part)
    is_flat = isinstance(copy, list | tuple) and all(map(is_scalar, copy)) and len(copy) <= _MOST_COMPARED
    if is_flat and place.kept is not KeptIn.CODE:
        writer.guard_type(place, container)
        walker.note(place, copy, place.source and f"(*{place.source},)")
        return
    if len(parts) > _MOST_COMPARED:
        writer.guard(place, f"len({place.source}) == {len(copy)}")
    else:
        writer.guard(place, f"{place.source} == {writer.constant(copy)}")
    if place.kept is not KeptIn.CODE:
        walker.note(place, copy)
