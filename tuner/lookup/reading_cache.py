"""What a kernel has read of its code and its conditions since the last refresh."""

import functools
import os
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from veritune.storage import settings
from veritune.storage.bounded import Bounded
from veritune.tuner.declare.call import Arguments, tensors_in
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.lookup.keys import KeyParts, holds_objects
from veritune.tuner.lookup.threads import parsing_lock
from veritune.tuner.scope import conditions, modes
from veritune.tuner.scope.conditions import Conditions
from veritune.tuner.scope.fingerprint import Fingerprint
from veritune.tuner.scope.name_analysis import ANY
from veritune.tuner.scope.overlaps import describe_overlaps
from veritune.tuner.scope.reading import Reading
from veritune.tuner.scope.sources import Snapshot

_MOST_READINGS = 32


class CallConditions(NamedTuple):
    """The conditions of one call, whose `attributes` have its overlaps and modes too, and their source."""

    conditions: Conditions
    reading: Reading


class ReadingCache:
    """One kernel's fingerprints and readings. Each is made on first use, when all its helpers are defined.

    Attributes:
        key_parts: What the key of a call must cover. It is replaced whenever that grows.
        changes: What `assumptions` has found of `where` and `shape`, by the id of the entry.
    """

    def __init__(self, declaration: Declaration, snapshot: Snapshot) -> None:
        self._declaration, self._snapshot = declaration, snapshot
        # By the names of the arguments that they look into, the newest first.
        self._known: dict[tuple[str, ...], list[Reading]] = {}
        self._fingerprints: dict[str, Fingerprint] = {}
        self.key_parts, self.changes = KeyParts(), Bounded[str, tuple[str | None, set[str]]]()

    @property
    def code(self) -> Fingerprint:
        """The fingerprint of the code that runs."""
        return self.reading({})[0].code

    @property
    def judge(self) -> Fingerprint:
        """The fingerprint of all that decides whether a run was right."""
        d = self._declaration
        return self._once(
            "judge", d.reference, d.compare, d.precision, d.inputs, d.outputs, d.mutates, d.scratch
        )

    @property
    def shape(self) -> Fingerprint:
        """The fingerprint of the kernel's `shape`."""
        return self._once("shape", self._declaration.shape)

    def of_call(
        self, arguments: Arguments, device: torch.device, in_modes: modes.Modes | None = None
    ) -> CallConditions:
        """The conditions of a call now, or in other modes."""
        declaration, parts = self._declaration, self.key_parts
        objects = (
            ()
            if declaration.is_autotuned
            else tuple(n for n, v in arguments.items() if n in parts.objects or holds_objects(v))
        )
        tensors = {name for name, value in arguments.items() if isinstance(value, torch.Tensor)}
        reading, probed = self.reading({name: arguments[name] for name in objects})
        use = reading.modes
        self._cover(
            objects=objects,
            tensors=parts.tensors | tensors,
            probes=tuple(each.probe for each in self._known[objects] if not each.is_constant),
            modes=tuple(dict.fromkeys([*(parts.modes or ()), *use.getters])) if use.matters else parts.modes,
        )
        found = self._conditions(reading, probed)
        found.attributes.update(describe_overlaps(arguments, declaration.written))
        if use.matters and (in_modes := modes.current() if in_modes is None else in_modes):
            found.attributes.update(use.scoped(in_modes, device, tensors_in(arguments)))
        return CallConditions(found, reading)

    def reading(self, objects: Arguments) -> tuple[Reading, tuple[Any, ...] | None]:
        """A reading that holds now for these arguments, with what its probe returns."""
        known = self._known.setdefault(tuple(objects), [])
        for reading in known[:]:
            if (probed := reading.probe(*objects.values())) is not None:
                return reading, probed
        declaration = self._declaration
        if objects:
            base, sizes = self.reading({})[0], self._sizes
            with parsing_lock.hold():
                reading = Reading(declaration.function, base.code, objects, sizes, declaration.unscoped, base)
        else:
            code = next((each.code for each in known if each.has_same_code()), None)
            with parsing_lock.hold():
                code = code or self._fingerprint(declaration.function, declaration.version)
                reading = Reading(declaration.function, code)
            for compiler in code.compilers:
                compiler.attach(reading.codes)
        known[:] = reading, *known[: _MOST_READINGS - 1]
        return reading, None

    def value_of(self, name: str, implied: Mapping[str, str]) -> str | None:
        """The present value of a condition that a scope leaves out, if the call has it.

        An environment variable is one that only a job saw the kernel read. From now on, every call reads it.
        """
        if name[:1] != "$":
            return implied.get(name)
        self._cover(variables=self.key_parts.variables | {name[1:]})
        return conditions.variable_as_text(name)

    def of_process(self) -> Conditions:
        """The conditions that do not depend on a call."""
        return self._conditions(*self.reading({}))

    def recorded(self) -> tuple[bytes | None, ...]:
        """The present values of the variables that `value_of` was asked for."""
        return tuple(settings.raw_variable(os.fsencode(name)) for name in sorted(self.key_parts.variables))

    def state(self) -> Hashable:
        """A key that is equal for as long as `of_process` and `recorded` are."""
        reading = self.reading({})[0]
        return reading, reading.probe(), self.recorded()

    def watcher(self) -> Callable[[], bool] | None:
        """A function that says whether `of_process` and `recorded` are still as now. None if they must be."""
        probe, recorded = (reading := self.reading({})[0]).probe, self.recorded()
        probed = probe()
        if recorded:
            return lambda: probe() == probed and self.recorded() == recorded
        return None if reading.is_constant else lambda: probe() == probed

    @functools.cached_property
    def _sizes(self) -> Collection[str]:
        """The attributes that `shape` reads. With no `shape`, every int that a scope describes is a size."""
        if self._declaration.shape is None:
            return {ANY}
        code = self.shape
        with parsing_lock.hold():
            return Reading(self._declaration.shape, code).reads.attributes - {ANY}

    def _conditions(self, reading: Reading, probed: tuple[Any, ...] | None) -> Conditions:
        found = reading.conditions(probed)
        found.settings.update(conditions.of_dead_inputs(self._declaration.dead_inputs))
        return found

    def _cover(self, **parts: Any) -> None:
        if (changed := self.key_parts._replace(**parts)) != self.key_parts:
            self.key_parts = changed

    def _once(self, name: str, *roots: object) -> Fingerprint:
        if name not in self._fingerprints:
            with parsing_lock.hold():
                if name not in self._fingerprints:
                    self._fingerprints[name] = self._fingerprint(*roots)
        return self._fingerprints[name]

    def _fingerprint(self, *roots: object) -> Fingerprint:
        package = getattr(self._declaration.function, "__module__", None) or ""
        return Fingerprint(*roots, package=package, snapshot=self._snapshot)
