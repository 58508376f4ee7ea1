"""The callable kernel: look a config up, and launch."""

import enum
import functools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import BuiltinFunctionType, MappingProxyType, MethodType
from typing import Any

import torch

from veritune.storage import settings
from veritune.storage.errors import VerituneError
from veritune.storage.values import Config, Shape
from veritune.tuner.declare.call import Call
from veritune.tuner.declare.declaration import Declaration, Function
from veritune.tuner.declare.errors import DeclarationError, NotApplicable
from veritune.tuner.declare.validation import check_size_names, declare
from veritune.tuner.lookup.choice import Lookup, Question
from veritune.tuner.lookup.layout import misalignment
from veritune.tuner.lookup.scope import device_of, make_scope
from veritune.tuner.lookup.serving import Memory
from veritune.tuner.platform import devices, sources
from veritune.tuner.platform.fingerprint import Fingerprint, snapshot_of

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, enum.Enum, BuiltinFunctionType)
_Grid = Mapping[str, Sequence[Any]]


class MissError(VerituneError, LookupError):
    """A call had no checked config, and VERITUNE_ON_MISS is `error`."""


class MissWarning(UserWarning):
    """A call had no checked config, and ran another."""


class Kernel:
    """A function made tunable. Calling it launches the stored winner, else the default; it never tunes."""

    __wrapped__: Function
    __qualname__: str

    def __init__(self, declaration: Declaration, snapshot: sources.Snapshot) -> None:
        functools.update_wrapper(self, declaration.function, updated=())
        self.declaration, self.snapshot, self.name = declaration, snapshot, declaration.name
        self._memory, self._has_warned = Memory(), False

    def __repr__(self) -> str:
        return f"<veritune kernel {self.name}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        return self.__qualname__  # By name, as a function is pickled.

    def __call__(self, /, *args: Any, config: Config | None = None, **kwargs: Any) -> Any:
        if config is not None:
            return self.__wrapped__(*args, **kwargs, config=MappingProxyType(dict(config)))
        lookup = self.lookup(*args, **kwargs)
        if lookup.source != "exact":
            self._missed(lookup)
        try:
            return self.__wrapped__(*args, **kwargs, config=lookup.config)
        except NotApplicable as error:
            declined = error
        return self._after_declining(Call(*args, **kwargs), lookup, declined)

    def lookup(self, /, *args: Any, **kwargs: Any) -> Lookup:
        """What a call with these arguments would launch, and why."""
        key = _key(args, kwargs)
        lookup = self._memory.calls.get(key)
        if lookup is None:
            question = self._question(Call(*args, **kwargs))
            lookup = next(self._memory.choices(question), None)
            if lookup is None:
                raise NotApplicable(
                    f"No config can run {question}: none applies, or all are known to be wrong."
                )
            if key is not None:
                self._memory.remember(key, lookup)
        return lookup

    @property
    def code(self) -> Fingerprint:
        """The fingerprint of what runs."""
        return self._fingerprint("code", self.declaration.function, self.declaration.version)

    @property
    def judge(self) -> Fingerprint:
        """The fingerprint of all that decides whether a run was right."""
        d = self.declaration
        return self._fingerprint(
            "judge", d.reference, d.compare, d.precision, d.inputs, d.outputs, d.mutates, d.scratch
        )

    def judge_id(self) -> str:
        return self.judge.digest

    def _fingerprint(self, name: str, *roots: object) -> Fingerprint:
        # On first use, when the helpers defined below the kernel exist too; and again after a refresh,
        # as a notebook may have defined them anew.
        known = self._memory.fingerprints
        return known.get(name) or known.setdefault(
            name, Fingerprint(*roots, package=self.__module__ or "", snapshot=self.snapshot)
        )

    def _question(self, call: Call) -> Question:
        arguments = self.declaration.signature.bind(call)
        shape = MappingProxyType(self.declaration.shape_of(arguments))
        device = devices.describe(device_of(arguments))
        scope = make_scope(self.name, self.code.digest, device, self.declaration.scoped(arguments))
        return Question(self.declaration, self.judge_id, device, scope, shape)

    def _after_declining(self, call: Call, first: Lookup, error: NotApplicable) -> Any:
        question = self._question(call)
        for lookup in self._memory.choices(question):
            if lookup.config == first.config:
                continue
            self._missed(lookup)
            try:
                result = self.__wrapped__(*call.args, **call.kwargs, config=lookup.config)
            except NotApplicable:
                continue
            if (key := _key(call.args, call.kwargs)) is not None:
                self._memory.remember(key, lookup)
            return result
        raise NotApplicable(f"Every config declined {question}. The first said: {error}") from error

    def _missed(self, lookup: Lookup) -> None:
        policy = settings.on_miss()
        if policy == "error" and lookup.source == "default":
            raise MissError(f"{lookup.reason}. Tune it, or unset VERITUNE_ON_MISS.")
        if policy != "default" and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{lookup.reason}. Running the {lookup.source} config.", MissWarning, stacklevel=3)


def _key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Something cheap that is equal only for calls of one scope and shape; None if there is no such thing."""
    # A config may decline in deterministic mode, and must come back when that ends.
    key: list[object] = [torch.are_deterministic_algorithms_enabled(), *kwargs]
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            key.append((value.shape, value.stride(), value.dtype, value.device, misalignment(value)))
        elif isinstance(value, _PLAIN):
            key.append((type(value), value))
        elif isinstance(value, tuple | list) and (inner := _key(tuple(value), {})) is not None:
            key.append((list, inner))
        else:
            return None
    return tuple(key)


def tunable(
    function: None = None,
    /,
    *,
    space: _Grid | Sequence[_Grid] | Callable[[Shape, devices.Device], Any] | None = None,
    where: Callable[[Config, Shape], object] | None = None,
    default: Config | Callable[[Shape], Config] | None = None,
    shape: Function | None = None,
    buckets: str | Sequence[int] | Mapping[str, str | Sequence[int]] | None = None,
    inputs: Function | None = None,
    reference: Function | None = None,
    outputs: str | Sequence[str] = (),
    mutates: str | Sequence[str] = (),
    scratch: str | Sequence[str] = (),
    unscoped: str | Sequence[str] = (),
    compare: Callable[[Any, Any, Any], object] | None = None,
    precision: str | None = None,
    fallback: str | Sequence[str] = (),
    name: str | None = None,
    version: object = None,
) -> Callable[[Function], Kernel]:
    """Declares a function that takes a `config` as a kernel to tune. docs/declaring.md has the details.

    Args:
        space: A dict of value lists, a list of such dicts, or a function of (shape, device) giving either.
        where: Whether a config applies to a shape.
        default: What runs untuned: a config, or a function of the shape.
        shape: The problem's sizes by name, from those of the kernel's arguments that it names.
        buckets: Which other sizes a winner covers: one rule, or rules by name.
        inputs: Makes arguments from sizes, given by keyword with `dtype` and `device`.
        reference: Computes the right answer. Without one, configs are checked against one another.
        outputs: Arguments that the kernel fills.
        mutates: Arguments that it updates in place.
        scratch: Arguments that it uses as workspace.
        unscoped: Arguments that are not tensors, and whose every value one winner serves.
        compare: `(got, expected, args)`, raising AssertionError, in place of the built-in comparison.
        precision: "tf32" loosens the built-in comparison.
        fallback: What a miss may use before the default: "nearest", "borrowed" or both.
        name: The name in the database.
        version: A value to change when code that the fingerprint cannot see changes.
    """
    given = dict(locals())
    if function is not None or space is None:
        raise DeclarationError('tunable needs a space, as in @vt.tunable(space={"BLOCK": [64, 128]}).')

    def decorate(function: Function) -> Kernel:
        declaration = declare(function, given)
        shape_code = getattr(shape, "__code__", None)
        check_size_names(declaration, sources.returned_keys(shape_code) if shape_code else None)
        return Kernel(declaration, snapshot_of(function, reference, inputs, compare))

    return decorate
