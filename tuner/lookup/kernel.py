"""The callable kernel: `tunable` makes one, and a call of it looks its config up and launches."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.resources.abc import Traversable
from inspect import Parameter
from types import MappingProxyType, MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from veritune.storage.errors import InputError
from veritune.storage.records import Entry
from veritune.storage.selection import by_flags, varying_arguments
from veritune.storage.settings import on_miss_as_set
from veritune.storage.values import Config, Shape, dtype_name, words
from veritune.storage.wording import listing, refuse_unknown_sizes
from veritune.tuner import compilers
from veritune.tuner.declare.call import Arguments, Call
from veritune.tuner.declare.declaration import Declaration, Function
from veritune.tuner.declare.errors import DeclarationError, NotApplicable
from veritune.tuner.declare.validation import check_size_names, declare
from veritune.tuner.lookup import hints, serving, torch_compile
from veritune.tuner.lookup.bundles import LayeredDatabase
from veritune.tuner.lookup.choice import Lookup, Query
from veritune.tuner.lookup.dispatch import Dispatcher
from veritune.tuner.lookup.plans import LaunchPlan
from veritune.tuner.lookup.reading_cache import ReadingCache
from veritune.tuner.scope import devices, modes, sources
from veritune.tuner.scope.arguments import make_scope
from veritune.tuner.scope.fingerprint import Fingerprint
from veritune.tuner.scope.references import snapshot_of
from veritune.tuner.scope.symbols import never_trace

_Grid = Mapping[str, Sequence[Any]]


class Kernel:
    """A function that `tunable` has made tunable.

    `kernel(x)` runs the stored winner for that call, or else the default config. It never tunes. `kernel(x,
    config={...})` runs the given config, and raises `InputError` if that lacks a parameter which the kernel
    reads.

    Attributes:
        name: The kernel's name in the database.
    """

    __wrapped__: Function
    __qualname__: str

    def __init__(self, declaration: Declaration, snapshot: sources.Snapshot) -> None:
        functools.update_wrapper(self, declaration.function, updated=())
        self.declaration, self.snapshot, self.name = declaration, snapshot, declaration.name
        self._dispatcher = Dispatcher(declaration, snapshot)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # The hot path, which scripts/bench_lookup.py measures. Every Python call shows, even an empty `**`.
        if kwargs and (config := kwargs.pop("config", None)) is not None:
            try:
                return self.__wrapped__(*args, **kwargs, config=MappingProxyType(dict(config)))
            except KeyError as error:
                self._refuse_if_incomplete(config, error, Call(*args, **kwargs))
                raise
        dispatcher = self._dispatcher
        if is_dynamo_compiling():
            return torch_compile.traced_call(self, dispatcher, args, kwargs)
        try:
            key = dispatcher.key(*args, **kwargs) if kwargs else dispatcher.key(*args)
            plan = dispatcher.calls.get(key)
        except Exception:  # The call has no key, or does not fit the signature.
            plan = key = None
        if plan is None:
            return dispatcher.first_call(args, kwargs, key)
        if plan.is_miss:
            if plan.policy != on_miss_as_set():
                return dispatcher.first_call(args, kwargs, key)
            plan.counter.count += 1
        try:
            if kwargs:
                return dispatcher.function(*args, **kwargs, config=plan.config)
            return dispatcher.function(*args, config=plan.config)
        except Exception as error:
            if not dispatcher.is_recoverable(plan, error):
                raise
            failures = [(plan, error)]
        return dispatcher.first_call(args, kwargs, None, failures)

    def lookup(self, /, *args: Any, **kwargs: Any) -> Lookup:
        """Says which config a call would run, and why. It launches nothing, and does not count as a miss.

        Args:
            *args: The call's positional arguments.
            **kwargs: Its keyword arguments.
        """
        return self._dispatcher.lookup(args, kwargs)

    @never_trace
    def lookup_sizes(self, sizes: Shape, dtype: object = None, device: object = None) -> Lookup:
        """Like `lookup`, for the arguments that `inputs` would make from these sizes, without making them.

        Args:
            sizes: The sizes by name, as `tune` takes them.
            dtype: The arguments' dtype. The default is float32.
            device: "cpu", "cuda" or "cuda:N". The default is the current GPU if there is one.
        """
        dispatcher, planner, on = self._dispatcher, self._dispatcher.planner, devices.serving_device(device)
        state = modes.renewed_key(), dispatcher.readings.state()
        key = (dtype, on, state, *((name, type(size), size) for name, size in sizes.items()))
        if (plan := planner.plans.get(key)) is None:
            make_query = _query_from_entries if self.declaration.inputs is None else _query_from_inputs
            query = make_query(dispatcher, sizes, dtype_name(dtype or "float32"), on)
            plan = planner.plans.put(key, planner.first(query))
        return plan.lookup

    @property
    def code(self) -> Fingerprint:
        """The fingerprint of the code that runs."""
        return self._dispatcher.code

    @property
    def judge(self) -> Fingerprint:
        """The fingerprint of all that decides whether a run was right, such as the reference."""
        return self._dispatcher.judge

    @property
    def readings(self) -> ReadingCache:
        """What the code reads that its fingerprint does not hold."""
        return self._dispatcher.readings

    def judge_id(self) -> str:
        """The digest of `judge`. It is a method so that it can be passed on, and called only if needed."""
        return self.judge.digest

    def query(self, call: Call) -> Query:
        """The scope and the shape under which a call is looked up."""
        return self._dispatcher.query(self.declaration.signature.bind(call), in_modes=modes.of(call))

    def plan(self, arguments: Arguments) -> LaunchPlan:
        """The cached plan that a call with these arguments tries first."""
        return self._dispatcher.planner.first(self._dispatcher.query(arguments))

    def note_tuned(self, entries: Iterable[Entry], database: str) -> None:
        """Remembers where a job stored its entries: a call that misses in another database says so."""
        self._dispatcher.tuned += [(entry, database) for entry in entries]

    def __repr__(self) -> str:
        return f"<veritune kernel {self.name}>"

    def __set_name__(self, owner: type, name: str) -> None:
        if type(self) is Kernel:
            self.__class__ = _Method

    def __reduce__(self) -> str:
        return self.__qualname__  # It is pickled by name, as a function is.

    def _refuse_if_incomplete(self, config: Config, error: KeyError, call: Call) -> None:
        """If the kernel read a parameter that a given config lacks, names all that it lacks."""
        missing: list[str] = []
        with contextlib.suppress(Exception):  # The kernel's own error is then the one to show.
            query = self.query(call)
            space = self.declaration.space_for(query.shape, query.device)
            missing = space.missing_from(dict(config), error.args[0])
        if missing:
            raise InputError(
                f"{self.name}'s config lacks {listing(missing)}. Give every parameter, or leave config out."
            ) from error


class _Method(Kernel):
    """A kernel in a class, which binds as a method does.

    Other kernels must not have `__get__`: torch.compile 2.11 cannot read such an object out of a module.
    """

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
    """Declares a function as a kernel to tune.

    The function takes torch tensors and a `config`, which is a read-only dict of tuning parameters. It may
    launch one GPU kernel, several, or none. Writing to an argument that is not named in `outputs`, `mutates`
    or `scratch` makes a config wrong.

    Args:
        space: The configs to search, and the only required argument. It is a dict of value lists, a list of
            such dicts (their union), or a function of `(shape, device)` that returns either. Values are ints,
            finite floats, bools, strings or None. The device has `name`, `arch`, `sm_count` and
            `shared_memory`. A config's parameters come in the order of its dict, or sorted if the space is a
            function.
        where: A function of `(config, shape)` that says whether a config may run on a shape. A call asks it
            again for each new shape.
        default: The config that runs until the kernel is tuned, or a function of the shape that returns one.
            It need not be in the space. Without it, the first config that `where` allows runs.
        shape: A function that returns a call's sizes as a dict. It takes any of the kernel's arguments by
            name, and must not read a tensor's contents. Without it, every tensor dimension and every int
            argument is a size, with names such as `x_0`, `x_1` and `k`.
        buckets: Which other sizes share a winner: one rule for all int sizes, or a dict of rules by size. The
            rules are "exact" (the default), "pow2" (1, 2, 3-4, 5-8 and so on), "min2" (0, 1, and 2 upwards),
            "zero_nonzero", or a list of upper edges: `[16, 256]` gives 1-16, 17-256, and 257 upwards.
        inputs: A function that makes the kernel's arguments, as a tuple or a `Call`. It is given the sizes,
            `dtype` and `device` by keyword, and raises `NotApplicable` for sizes that make no sense. Tuning
            by sizes needs it, and so do buckets.
        reference: A function that computes the correct result from its own copy of the arguments. It may take
            only some of them, by name. Without it, configs are checked against one another.
        outputs: The names of arguments that the kernel fills. They are overwritten with junk before a run,
            and compared like results. The reference may fill its own copies, or return their values: first
            those of `outputs`, then those of `mutates`.
        mutates: The names of arguments that the kernel updates in place, or fills only in part. They are
            compared like results, and restored between timed runs.
        scratch: The names of arguments that the kernel uses as workspace. They are not compared, and the
            kernel must cope with what it left in them.
        unscoped: The names of arguments that do not affect which config is correct or fastest, such as a
            `keepdim` flag. One winner then serves all their values, though it was checked with only one.
            Tensors cannot be unscoped.
        compare: A function of `(got, expected, args)` to use instead of the built-in comparison. It raises
            AssertionError for a wrong result. `args` is a tuple of the arguments as they were before the
            call.
        precision: "tf32" loosens the built-in comparison, for a kernel that uses `tl.dot` on float32.
        fallback: What a call with no entry may run instead of the default config: "nearest" (the winner of
            the nearest bucket), "borrowed" (the winner from another device), or both. Neither was checked for
            that call, so both are off by default.
        name: The kernel's name in the database. The default is the function's name.
        version: Change this value to make the stored entries stale after an edit that veritune cannot see,
            such as one in a compiled extension.
        bundled: A file from `veritune export` that ships with the kernel. Calls use its entries where the
            user's database has none.

    Returns:
        A decorator that turns the function into a `Kernel`.

    Raises:
        DeclarationError: An argument is not valid. Mistakes that only a call can show are raised before the
            first trial.
    """
    given = dict(locals())
    if function is not None or space is None:
        raise DeclarationError('tunable needs a space, as in @vt.tunable(space={"BLOCK": [64, 128]}).')

    def decorate(function: Function) -> Kernel:
        if found := compilers.recognise(function):
            called, compiler = getattr(found.source, "__name__", "This"), found.compiler
            instead = ", or vt.autotune where triton.autotune would go" * (compiler.name == "triton")
            raise DeclarationError(
                f"{called} is a {compiler.title} function. Put vt.tunable on the Python function that "
                f"launches it{instead}."
            )
        declaration = declare(function, given, shape_names=sources.returned_keys(shape))
        check_size_names(declaration)
        kind = _Method if declaration.signature.names[:1] in [("self",), ("cls",)] else Kernel
        return kind(declaration, snapshot_of(function, reference, inputs, compare))

    return decorate


def expect_kernel(value: object, called: str | None = None) -> Kernel:
    """Returns a kernel, and explains why anything else is none. `called` is the user's name for it."""
    if isinstance(value, Kernel):
        return value
    if isinstance(kernel := getattr(value, "__func__", None), Kernel):
        name = kernel.__qualname__
        raise InputError(
            f"{name} is bound to an object. Give {name} itself, with the object as its first argument."
        )
    how_to_tune = f"run its program under {hints.RUN_AND_TUNE}, or launch it within vt.tuning()"
    if (found := compilers.recognise(value)) is not None and found.is_autotuned:
        name = called or getattr(compilers.source_of(value), "__name__", repr(value))
        raise InputError(
            f"{name} is autotuned, so its arguments must come from its program. "
            f"To tune it, or to get its entries back after an upgrade or an edit, {how_to_tune}. "
            "Or give vt.autotune an `inputs` function."
        )
    if found is not None:
        instead = f" Or put @vt.autotune above it, and {how_to_tune}." * (found.compiler.name == "triton")
        raise InputError(
            f"{called or value} is a bare {found.compiler.title} function. Declare its launcher with "
            f"@vt.tunable.{instead}"
        )
    raise InputError(f"{called or repr(value)} is not a kernel. Declare it with @vt.tunable.")


def _query_from_inputs(dispatcher: Dispatcher, sizes: Shape, dtype: str, on: torch.device) -> Query:
    """Has `inputs` make the arguments on the meta device, where they take no memory."""
    declaration = dispatcher.declaration
    parameters = declaration.size_parameters() or []
    names = [parameter.name for parameter in parameters]
    if absent := [p.name for p in parameters if p.default is Parameter.empty and p.name not in sizes]:
        refuse_unknown_sizes(declaration.name, sizes, names)
        raise InputError(f"{declaration.name} needs a value for {listing(absent)}.")

    def query_on(device: torch.device) -> Query:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return dispatcher.query(declaration.make_arguments(sizes, getattr(torch, dtype), device), on=on)

    try:
        query = query_on(torch.device("meta"))
    except NotApplicable as error:
        raise InputError(f"{declaration.name} declines {words(sizes)}: {str(error).rstrip('.')}.") from None
    except Exception:  # `inputs` needs real values.
        query = query_on(on)
    refuse_unknown_sizes(declaration.name, sizes, [*{*query.shape, *names}])
    return query


def _query_from_entries(dispatcher: Dispatcher, given: Shape, dtype: str, on: torch.device) -> Query:
    """With no `inputs`, assumes the arguments that the kernel was tuned on, if they were of only one kind."""
    declaration, device = dispatcher.declaration, devices.describe(on)
    indexes = serving.database().evaluate(lambda database: LayeredDatabase(declaration, database).indexes())
    indexes = [index for index in indexes if not index.scope.is_imported]
    flagged, sizes = by_flags(indexes, given)
    flags = {name: json.dumps(given[name], default=str) for name in given.keys() - sizes.keys()}
    if indexes and not any(index.grain.keys() == sizes.keys() for index in indexes):
        refuse_unknown_sizes(declaration.name, sizes, list(indexes[0].grain))
        raise InputError(f"{declaration.name} needs a value for each of {listing(indexes[0].grain)}.")
    stored = [index.scope for index in flagged or indexes if index.scope.dtype == dtype]
    readings, floats = dispatcher.readings, [torch.empty(0, dtype=getattr(torch, dtype), device="meta")]
    flags |= readings.reading({})[0].modes.scoped(modes.current(), on, floats)
    kinds = {tuple(sorted((modes.without(scope.arguments) | flags).items())) for scope in stored}
    if len(kinds) > 1:
        raise InputError(
            f"{declaration.name} has several layouts or flags: {listing(varying_arguments(stored))}. "
            "Give a flag among the sizes, or give its lookup real arguments."
        )
    found = readings.of_process()
    scope = make_scope(declaration.name, readings.code, device, {}, found)
    scope, shape = scope.replaced(dtype=dtype, arguments=dict(*kinds)), declaration.checked_shape(sizes)
    return Query(declaration, dispatcher.judge_id, device, scope, shape, readings, found.implied)
