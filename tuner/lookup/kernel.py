"""The callable kernel: look a config up, and launch."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.resources.abc import Traversable
from types import MappingProxyType, MethodType
from typing import Any

from torch.compiler import is_dynamo_compiling

from veritune.storage.errors import InputError
from veritune.storage.records import Entry
from veritune.storage.settings import on_miss_as_set
from veritune.storage.values import Config, Shape
from veritune.storage.wording import listing
from veritune.tuner import compilers
from veritune.tuner.declare.call import Arguments, Call
from veritune.tuner.declare.declaration import Declaration, Function
from veritune.tuner.declare.errors import DeclarationError
from veritune.tuner.declare.incomplete import lacking
from veritune.tuner.declare.validation import check_size_names, declare
from veritune.tuner.lookup import by_sizes, compiling
from veritune.tuner.lookup.choice import Lookup, Query
from veritune.tuner.lookup.dispatch import LaunchPlan
from veritune.tuner.lookup.hints import RUN_AND_TUNE
from veritune.tuner.lookup.launching import Launcher, MissError, MissWarning
from veritune.tuner.scope import devices, sources
from veritune.tuner.scope.fingerprint import Fingerprint
from veritune.tuner.scope.references import snapshot_of

__all__ = ["Kernel", "MissError", "MissWarning", "tunable"]
_Grid = Mapping[str, Sequence[Any]]


class Kernel:
    """A function made tunable. Calling it launches the stored winner, else the default; it never tunes."""

    __wrapped__: Function
    __qualname__: str

    def __init__(self, declaration: Declaration, snapshot: sources.Snapshot) -> None:
        functools.update_wrapper(self, declaration.function, updated=())
        self.declaration, self.snapshot, self.name = declaration, snapshot, declaration.name
        self._launcher = Launcher(declaration, snapshot)

    def __repr__(self) -> str:
        return f"<veritune kernel {self.name}>"

    def __set_name__(self, owner: type, name: str) -> None:
        if type(self) is Kernel:
            self.__class__ = _Method

    def __reduce__(self) -> str:
        return self.__qualname__  # By name, as a function is pickled.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # scripts/bench_lookup.py measures this. Every call that it makes counts, and so does an empty `**`.
        if kwargs and (config := kwargs.pop("config", None)) is not None:
            try:
                return self.__wrapped__(*args, **kwargs, config=MappingProxyType(dict(config)))
            except KeyError as error:
                self._refuse_if_incomplete(config, error, Call(*args, **kwargs))
                raise
        launcher = self._launcher
        if is_dynamo_compiling():
            return compiling.trace(self, launcher, args, kwargs)
        try:
            plan = launcher.calls.get(launcher.key(*args, **kwargs) if kwargs else launcher.key(*args))
        except Exception:
            plan = None
        if plan is None:
            return launcher.first(args, kwargs)
        if plan.is_miss:
            if plan.policy != on_miss_as_set():
                return launcher.first(args, kwargs)
            plan.counter.count += 1
        try:
            return plan.launch(*args, **kwargs) if kwargs else plan.launch(*args)
        except Exception as error:
            if not launcher.is_recoverable(plan, error):
                raise
            failure = error
        return launcher.first(args, kwargs, (plan, failure))

    def lookup(self, /, *args: Any, **kwargs: Any) -> Lookup:
        """What a call with these arguments would launch, and why. It does not count as a miss."""
        return self._launcher.lookup(args, kwargs)

    def lookup_sizes(self, sizes: Shape, dtype: object = None, device: object = None) -> Lookup:
        """What a call would launch on the arguments that `inputs` makes for these sizes, without making them.

        Args:
            sizes: By name, as `tune` takes them.
            dtype: float32 unless told.
            device: "cpu", "cuda" or "cuda:N". Left out: the current GPU if there is one.
        """
        return by_sizes.lookup(self._launcher, sizes, dtype, device)

    @property
    def code(self) -> Fingerprint:
        """The fingerprint of what runs."""
        return self._launcher.code

    @property
    def judge(self) -> Fingerprint:
        """The fingerprint of all that decides whether a run was right."""
        return self._launcher.judge

    def judge_id(self) -> str:
        return self.judge.digest

    def query(self, call: Call) -> Query:
        """The scope and the shape under which a call is looked up."""
        return self._launcher.question(self.declaration.signature.bind(call))

    def plan(self, arguments: Arguments) -> LaunchPlan:
        """The cached plan that a call with these arguments starts from."""
        return self._launcher.plan(self._launcher.question(arguments))

    def note_tuned(self, entries: Iterable[Entry], database: str) -> None:
        """Remembers where a job stored its entries: a call that misses in another database says so."""
        self._launcher.tuned += [(entry, database) for entry in entries]

    def _refuse_if_incomplete(self, config: Config, error: KeyError, call: Call) -> None:
        names: list[str] = []
        with contextlib.suppress(Exception):  # The kernel's own error is then the one to show.
            question = self.query(call)
            names = lacking(self.declaration, dict(config), error.args[0], question.shape, question.device)
        if names:
            raise InputError(
                f"{self.name}'s config lacks {listing(names)}. Give every parameter, or leave config out."
            ) from error


class _Method(Kernel):
    """Only these bind. torch.compile 2.11 cannot read an object that has `__get__` out of a module."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return functools.partial(self, instance) if is_dynamo_compiling() else MethodType(self, instance)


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
    bundled: str | os.PathLike[str] | Traversable | None = None,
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
        bundled: An exported database that ships with the kernel, and serves beneath the user's own.
    """
    given = dict(locals())
    if function is not None or space is None:
        raise DeclarationError('tunable needs a space, as in @vt.tunable(space={"BLOCK": [64, 128]}).')

    def decorate(function: Function) -> Kernel:
        if found := compilers.recognise(function):
            called, compiler = getattr(found.source, "__name__", "This"), found.compiler
            raise DeclarationError(
                f"{called} is a {compiler.title} function. Put vt.tunable on the Python function that "
                f"launches it, or vt.autotune where {compiler.name}.autotune would go."
            )
        declaration = declare(function, given)
        shape_code = getattr(shape, "__code__", None)
        check_size_names(declaration, sources.returned_keys(shape_code) if shape_code else None)
        kind = _Method if declaration.signature.names[:1] in [("self",), ("cls",)] else Kernel
        return kind(declaration, snapshot_of(function, reference, inputs, compare))

    return decorate


_TUNE_AUTOTUNED = f"run its program under {RUN_AND_TUNE}, or launch it within vt.tuning()"


def expect_kernel(value: object, called: str | None = None) -> Kernel:
    """`called` is what the user called it, such as file.py:name."""
    if isinstance(value, Kernel):
        return value
    if isinstance(kernel := getattr(value, "__func__", None), Kernel):
        name = kernel.__qualname__
        raise InputError(
            f"{name} is bound to an object. Give {name} itself, with the object as its first argument."
        )
    if (found := compilers.recognise(value)) is not None and found.is_autotuned:
        name = called or getattr(compilers.source_of(value), "__name__", repr(value))
        raise InputError(
            f"{name} is autotuned, so only its program has its arguments. "
            f"To tune it, or to get its entries back after an upgrade or an edit, {_TUNE_AUTOTUNED}."
        )
    if found is not None:
        raise InputError(
            f"{called or value} is a bare {found.compiler.title} function. Declare its launcher with "
            f"@vt.tunable. Or put @vt.autotune above it, and {_TUNE_AUTOTUNED}."
        )
    raise InputError(f"{called or repr(value)} is not a kernel. Declare it with @vt.tunable.")
