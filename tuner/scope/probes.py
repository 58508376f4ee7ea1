"""Probes: generated functions that read a kernel's conditions again, cheaply enough for every call.

A probe is one expression with no loop, such as `(token, a0.window) if type(a0) is Options else None`.
"""

import enum
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from veritune.tuner.scope.symbols import is_traced
from veritune.tuner.scope.tensors import inner_tensors

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
Probe = Callable[..., Any]
NOT_WRITTEN: Any = object()


class KeptIn(enum.Enum):
    """Where a plain value is kept, so that a change to it is a miss."""

    CODE = enum.auto()  # In the fingerprint.
    SCOPE = enum.auto()
    ENTRY = enum.auto()  # See `Conditions.implied`.
    # It is part of an argument that a scope describes already, except for numbers: those are the shape's.
    ARGUMENT = enum.auto()
    FIELD = enum.auto()  # The same, for a field that the code reads by name. Its numbers do count.


class Place(NamedTuple):
    """Where a value was found.

    Attributes:
        label: Its name for people.
        source: An expression that reads it again. None if it is not watched.
        handles: The names by which code reaches it, as `reads` has them.
        argument: The argument that it is part of, if any.
        written: For a class's attribute, the value that the source of the class spells out.
    """

    label: str
    source: str | None
    handles: frozenset[str]
    kept: KeptIn
    argument: str | None = None
    depth: int = 0
    written: Any = NOT_WRITTEN

    @property
    def is_described(self) -> bool:
        return self.kept in (KeptIn.ARGUMENT, KeptIn.FIELD)

    def part(self, step: str, handle: object, kept: KeptIn, code: str | None = None) -> "Place":
        """The place at `step`, such as ".factor". `code` reads it, where `step` itself would not."""
        handles = frozenset([handle]) if isinstance(handle, str) else self.handles
        source = self.source and self.source + (code or step)
        return Place(self.label + step, source, handles, kept, self.argument, self.depth + 1)


class ProbeWriter:
    """Gathers the `values` that a probe returns, and the `guards` under which those mean something."""

    def __init__(self) -> None:
        self.values, self.guards, self._code_guards = list[str](), list[str](), list[str]()
        self._constants: dict[str, Any] = {}

    def constant(self, value: object) -> str:
        """A name by which the generated code can refer to an object."""
        self._constants[name := f"c{id(value)}"] = value
        return name

    def value(self, source: str) -> int:
        """Has the probe return a value, and gives its index. Index 0 is a token for the probe itself."""
        self.values.append(source)
        return len(self.values)

    def guard(self, place: Place, test: str) -> None:
        if place.source is not None:
            self.guards.append(test)
            self._code_guards += [test] if place.kept is KeptIn.CODE and not place.argument else []

    def guard_identity(self, place: Place, value: object) -> None:
        if place.source not in (None, f"c{id(value)}"):
            self.guard(place, f"{place.source} is {self.constant(value)}")

    def guard_type(self, place: Place, value: object) -> None:
        self.guard(place, f"type({place.source}) is {self.constant(type(value))}")

    def probe(self, parameters: int) -> Probe:
        values, guards = ", ".join([self.constant(object()), *self.values]), " and ".join(self.guards)
        return self._compile(parameters, f"({values},) if {guards or True} else None")

    def code_probe(self) -> Probe:
        """A function that says whether the values in the fingerprint are as they were."""
        return self._compile(0, " and ".join(self._code_guards) or "True")

    def _compile(self, parameters: int, result: str) -> Probe:
        names, listed = dict(self._constants), ", ".join(f"a{number}" for number in range(parameters))
        # The text has only generated names, identifiers, numbers and quoted strings.
        exec(f"def probe({listed}):\n try: return {result}\n except Exception: return None", names)
        return names["probe"]  # type: ignore[no-any-return]


def tensor_key(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that have one scope and one shape. A fake tensor has no key."""
    if is_traced(tensor):
        raise TypeError("A traced tensor has no key.")
    layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15
    needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
    if type(tensor) in PLAIN_TENSORS:
        return layout, needs_gradient
    inner = (part for part in inner_tensors(tensor).values() if isinstance(part, torch.Tensor))
    return type(tensor), layout, needs_gradient, *map(tensor_key, inner)
