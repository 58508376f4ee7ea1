"""Finds a kernel's conditions, by following the names that its code reads through the live objects.

They are environment variables, and plain values in objects, classes and tables, whoever put them there. What
the code itself writes is state, such as a counter or a cache, and is no condition.
"""

import enum
import logging
import os
import weakref
from collections.abc import Collection
from types import ModuleType
from typing import Any

import numpy as np
import torch

from veritune.storage import settings
from veritune.tuner.declare.call import Arguments
from veritune.tuner.scope import conditions, sources
from veritune.tuner.scope.conditions import Conditions, is_scalar
from veritune.tuner.scope.fingerprint import Fingerprint
from veritune.tuner.scope.modes import ModeUse
from veritune.tuner.scope.name_analysis import ANY
from veritune.tuner.scope.probes import KeptIn, Place
from veritune.tuner.scope.references import attribute_of
from veritune.tuner.scope.walk import attributes, data, functions, objects
from veritune.tuner.scope.walk.walker import Walker

_MOST_WALKS = 64


class Reading:
    """The places that a kernel reads, in the process and in the objects among a call's arguments.

    Args:
        arguments: The arguments that hold objects, by name.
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
        arguments: Arguments | None = None,
        sizes: Collection[str] = (),
        unscoped: Collection[str] = (),
        base: "Reading | None" = None,
    ) -> None:
        walker, known = Walker(_look_at, code, sizes, unscoped), None
        # A walk finds more methods, whose names lead further. It is repeated until it learns nothing new.
        # That may never be, as a table can make a new function whenever it is read.
        for _ in range(_MOST_WALKS):
            if known == (known := walker.progress):
                break
            walker.walk(function, arguments or {})
            self.variables = _read_environment(walker)
        else:
            walker.unseen.add("more code than can be followed")
        # The walker itself would keep the caller's objects alive.
        self.code, self._base, self._found, writer = code, base, walker.found, walker.writer
        self.reads, self.modules, self.unseen = walker.reads, walker.modules, walker.unseen
        self.probe, self.has_same_code = writer.probe(len(arguments or ())), writer.code_probe()
        self.is_constant = not (writer.guards or writer.values)
        self.modes = ModeUse(
            self.reads, builds_binaries=code.builds_binaries, calls_unseen_code=walker.calls_unseen
        )
        self.codes = {function.__code__ for function in walker.functions}

    def conditions(self, probed: tuple[Any, ...] | None = None) -> Conditions:
        """The conditions for what `probe` returned, or else as they were when this reading was made."""
        found = Conditions()
        for name, (place, value, index) in self._found.items():
            value = value if probed is None or index is None else probed[index]
            if (text := conditions.as_text(name, value, is_argument=bool(place.argument))) is None:
                continue
            is_as_written = type(value) is type(place.written) and value == place.written
            if is_as_written and name.startswith("$"):  # The kernel sets this value if there is none.
                continue
            # What only an argument's methods read would make the process's conditions differ by call.
            is_local = self._base is not None and not place.argument and name not in self._base._found
            if place.kept is KeptIn.ENTRY or is_as_written or is_local:
                found.implied[name] = text
            elif text not in (conditions.UNSET, conditions.EMPTY):
                (found.attributes if place.argument else found.settings)[name] = text
        return Conditions(*map(conditions.shortened, (found.settings, found.attributes, found.implied)))


def _look_at(walker: Walker, value: Any, place: Place) -> None:
    """Hands a value to the function for its kind."""
    if type(value) in weakref.ProxyTypes:  # Only its methods say what a proxy stands for.
        walker.visit(value.__repr__.__self__, place.part("", None, place.kept, ".__repr__.__self__"))
    elif isinstance(value, weakref.ref):
        handles = frozenset(f"{handle}()" for handle in place.handles)
        kept = KeptIn.ENTRY if place.kept is KeptIn.CODE else place.kept
        walker.writer.guard_type(place, value)
        walker.visit(value(), place.part("()", None, kept)._replace(handles=handles))
    elif is_scalar(value):
        data.visit_scalar(walker, value, place)
        if isinstance(value, enum.Enum):
            objects.visit_members(walker, value, type(value), place)
    elif isinstance(value, torch.Tensor | np.ndarray):
        data.visit_opaque(walker, value, place)
    elif value is os.environ or value is os.environb:
        walker.environments |= place.handles
    elif isinstance(value, ModuleType):
        functions.visit_module(walker, value, place)
    elif not isinstance(value, logging.Logger | logging.LoggerAdapter):
        kind = value if isinstance(value, type) else type(value)
        walker.accesses.note(value, place.handles | {base.__name__ for base in kind.__mro__})
        if kind is not value and (get := data.getter_of(kind)):
            data.visit_holder(walker, value, place, get)
            return
        is_container = data.is_container(value, place)
        if not walker.is_new(value, place, place.handles if is_container else None):
            return
        if is_container:
            data.visit_container(walker, value, place)
            # A named tuple's class may hold instances of itself, which lead back to it.
            if walker.seen.setdefault((id(value), place.argument), mark := (None, value)) is mark:
                objects.visit_members(walker, value, kind, place)
                held = attribute_of(value, "__dict__")  # That of an AttrDict may be the table itself.
                if isinstance(value, list | dict) and held and held is not value:
                    kept = KeptIn.ENTRY if place.kept is KeptIn.CODE else place.kept
                    attributes.visit_attributes(walker, value, place._replace(kept=kept))
        elif not functions.visit_code(walker, value, place):
            objects.visit_object(walker, value, kind, place)


def _read_environment(walker: Walker) -> set[str]:
    """Notes the environment variables that the code reads. Returns those that it reads or sets."""
    names = walker.reads.steps_from(walker.environments)
    # A name that is computed is most likely among the code's strings. A job records any other.
    names |= walker.reads.words if names & {ANY, "copy"} else set()
    assigned = walker.accesses.keys_set_in(walker.environments)
    for name in sorted(names - assigned - {ANY}):
        if not sources.RANK_VARIABLES.fullmatch(name):
            source = f"{walker.writer.constant(settings.raw_variable)}({os.fsencode(name)!r})"
            place = Place(f"${name}", source, frozenset(), KeptIn.SCOPE)
            if (default := walker.accesses.default_of(name)) is not None:
                place = place._replace(written=os.fsencode(default))
            walker.note(place, settings.raw_variable(os.fsencode(name)), source)
    return names | assigned
