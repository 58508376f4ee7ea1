"""Finds conditions in the attributes that an object or a function holds itself."""

import dataclasses
import re
import string
import threading
from types import CodeType, MemberDescriptorType
from typing import Any

import torch

from veritune.tuner.declare.call import children
from veritune.tuner.scope import references
from veritune.tuner.scope.probes import KeptIn, Place
from veritune.tuner.scope.references import attribute_of, is_platform
from veritune.tuner.scope.walk.walker import Walker

# Python's own code is not followed, so this says what its classes hold.
_PARTS: dict[type, tuple[str, ...]] = {
    string.Template: ("template",),
    re.Pattern: ("pattern",),
    CodeType: ("co_consts",),
    slice: ("start", "stop", "step"),
}


def visit_attributes(walker: Walker, value: Any, place: Place) -> None:
    """Follows those of an object's own attributes that the code reads."""
    kind, held = type(value), attributes_of(value)
    layers = value._modules if isinstance(value, torch.nn.Module) else {}
    described = children(value) or {} if place.is_described else {}
    wanted = walker.accesses.wanted(value, {*held, *layers}) | (described.keys() & held.keys())
    if walker.accesses.is_read_whole(value):  # `asdict` goes on into nested dataclasses.
        walker.accesses.note_read_whole(filter(dataclasses.is_dataclass, held.values()))
    if is_platform(kind.__module__) or walker.code.is_foreign(kind.__module__):
        # Its methods are not followed, so source text that it holds counts even if it is not named.
        wanted |= {name for name, part in held.items() if _is_source(part) and name != "__doc__"}
    # A slice among the arguments is left to the shape, as ints are.
    for name in () if kind is slice and place.is_described else _PARTS.get(kind, ()):
        if name not in wanted:
            walker.visit(getattr(value, name), place.part(f".{name}", name, KeptIn.ENTRY))
    if walker.accesses.is_read_whole(value) and walker.accesses.has_computed_writes(value):
        walker.unseen.add(f"the attributes of {place.label} that it does not name")
    for name in sorted(walker.reads.optional - held.keys()) if hasattr(value, "__dict__") else ():
        if not walker.accesses.is_state(value, kind, name):
            walker.writer.guard(place, f"{name!r} not in {place.source}.__dict__")
    is_in_code = place.kept is KeptIn.CODE and walker.code.has_contents_of(value)
    usual = KeptIn.CODE if is_in_code else KeptIn.ENTRY if place.kept is KeptIn.ENTRY else KeptIn.SCOPE
    for name in sorted(wanted):
        if name in described:
            is_field = dataclasses.is_dataclass(value) and walker.accesses.is_read(value, kind, name)
            kept = KeptIn.FIELD if is_field else KeptIn.ARGUMENT
            walker.visit(held[name], place.part(f".{name}", name, kept))
        elif name in layers:
            walker.visit(layers[name], place.part(f".{name}", name, usual, f"._modules[{name!r}]"))
        elif not walker.accesses.is_state(value, kind, name):
            walker.visit(held[name], place.part(f".{name}", name, usual))
        elif walker.accesses.is_written(value, name):
            walker.note_state(f"{place.label}.{name}", held[name])


def attributes_of(value: object) -> dict[str, Any]:
    """What an object holds itself, in its dict or its slots."""
    members = (pair for base in type(value).__mro__ for pair in vars(base).items())
    slots = [name for name, member in members if type(member) is MemberDescriptorType and name[:2] != "__"]
    held = {name: attribute_of(value, name) for name in slots if hasattr(value, name)}
    held |= vars(value) if isinstance(value, threading.local) else attribute_of(value, "__dict__") or {}
    return {name: part for name, part in held.items() if references.is_name(name)}


def _is_source(value: object) -> bool:
    return isinstance(value, str) and any(mark in value for mark in "\n;")
