"""A call that the kernel has not seen before: find its config, launch it, and cache that for the next."""

import contextlib
import itertools
import sys
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from veritune.storage import settings
from veritune.storage.bounded import Bounded
from veritune.storage.errors import DatabaseError, VerituneError
from veritune.storage.records import Entry, Scope
from veritune.storage.values import Shape
from veritune.tuner import compilers
from veritune.tuner.declare.call import Arguments, Call, leaves, tensors_in
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.lookup import graphs, hints, serving
from veritune.tuner.lookup.choice import Lookup, Query
from veritune.tuner.lookup.database import ServingDatabase
from veritune.tuner.lookup.gradients import UncheckedGradients
from veritune.tuner.lookup.keys import (
    FormFunction,
    KeyFunction,
    KeyParts,
    form_function,
    key_function,
    no_key,
)
from veritune.tuner.lookup.plans import LaunchPlan, Planner, situation_of
from veritune.tuner.lookup.reading_cache import ReadingCache
from veritune.tuner.lookup.threads import parsing_lock
from veritune.tuner.scope import devices
from veritune.tuner.scope.arguments import describe_arguments, device_of, make_scope
from veritune.tuner.scope.fingerprint import Fingerprint
from veritune.tuner.scope.modes import Modes
from veritune.tuner.scope.sources import Snapshot
from veritune.tuner.scope.symbols import is_traced, never_trace
from veritune.tuner.scope.tensors import needing_gradients

# The counter of misses that are not recorded, so that the hot path can count without asking.
_UNRECORDED = SimpleNamespace(count=0)


class MissError(VerituneError, LookupError):
    """Raised by a call that has no checked config, if VERITUNE_ON_MISS is `error`."""


class MissWarning(UserWarning):
    """Warns, once for each kernel, that a call had no checked config and ran the default or a fallback."""


class _Keys(NamedTuple):
    """The functions that were generated to cover `parts`, with the query and situation of each known form."""

    parts: KeyParts | None
    key: KeyFunction
    form: FormFunction
    forms: Bounded[Hashable, tuple[Query, Hashable]]


_NO_KEYS = _Keys(None, no_key, no_key, Bounded())
_UNWATCHED = contextlib.nullcontext(lambda _: True)  # `_watching_mutations`, for a kernel that has none.
_INTS = frozenset([int])
_Failures = list[tuple[LaunchPlan, Exception]]


class Dispatcher(serving.Cache):
    """One kernel's caches, and the way from a call's arguments to a `Query`, a `LaunchPlan` and a launch.

    It takes no lock. Two threads may both work out a plan, and they get the same answer.

    Attributes:
        key: Makes a call's key, from the kernel's own arguments.
        calls: The plan that last ran, by a call's key. `Kernel.__call__` reads this.
        readings: The kernel's fingerprints and conditions.
        planner: The first plan to try, by scope and shape.
        tuned: The entries that this process's jobs stored, each with the name of its database.
    """

    def __init__(self, declaration: Declaration, snapshot: Snapshot) -> None:
        self.declaration, self.function, self._snapshot = declaration, declaration.function, snapshot
        self.graphs = graphs.GraphGuards()
        self.tuned: list[tuple[Entry, str]] = []
        self._warned: dict[str | None, object] = {}
        self._has_warned_of_gradients = False
        self._keys_hold_every_number = False
        self.planner: Planner
        self.calls: Bounded[Hashable, LaunchPlan]
        self._reset()
        super().__init__()

    # Launching.

    @never_trace
    def first_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable, failures: _Failures | None = None
    ) -> Any:
        """Launches the first config that will run, and caches its plan for calls like this one.

        `key` is the call's, if it has one. `failures` has the cached plan that has just been tried on this
        call, with what it raised.
        """
        failures = failures or []
        try:
            return self._launch_first(Call(*args, **kwargs), key, failures)
        finally:
            # An error refers to the frames that hold it. That cycle would keep the arguments' memory.
            failures.clear()

    def _launch_first(self, call: Call, key: Hashable, failures: _Failures) -> Any:
        calls, keys = self.calls, self._keys
        if failures:
            first, arguments = failures[0][0], self.declaration.signature.bind(call)
            is_cacheable = _names_its_device(arguments)
        else:
            first, arguments, is_cacheable = self._first_plan(call)
        if failures and not self._reject(*failures[0], may_rerun=not self.declaration.mutates):
            raise failures[0][1]
        for plan in itertools.chain([first], self.planner.candidates(first.query)):
            if failures and any(plan.choice.config == other.choice.config for other, _ in failures):
                continue
            self.report_miss(plan, arguments, is_counted=not failures or not first.is_miss)
            unchecked = UncheckedGradients(plan.choice.entry, arguments, plan.query.gradients)
            if key is None or keys is not self._keys or keys.parts is not self.readings.key_parts:
                key = self._key_of(call, plan)  # Now, as the launch may change what the key holds.
            with _watching_mutations(plan, arguments) if self.declaration.mutates else _UNWATCHED as undo:
                try:
                    result = self.function(*call.args, **call.kwargs, config=plan.config)
                except Exception as error:
                    if not (
                        self.is_recoverable(plan, error) and self._reject(plan, error, may_rerun=undo(error))
                    ):
                        raise
                    failures.append((plan, error))
                    continue
            self.report_gradients(plan, unchecked, result)
            was_killed = failures and any(compilers.was_killed(error) for _, error in failures)
            if is_cacheable and key is not None and not was_killed:
                calls.put(key, plan)
            return result
        message = f"Every config declined {first.query}. The first said: {failures[0][1]}"
        raise NotApplicable(message) from failures[0][1]

    @never_trace
    def lookup(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Lookup:
        """What a call would launch."""
        call, calls = Call(*args, **kwargs), self.calls
        if (plan := calls.get(self._key_of(call))) is None:
            plan, _, is_cacheable = self._first_plan(call)
            key = self._key_of(call, plan)
            if is_cacheable and key is not None and not self._is_watched(plan):
                calls.put(key, plan)
        return plan.lookup

    def _is_watched(self, plan: LaunchPlan) -> bool:
        """Whether `first_call` must see a plan's launch, for mutations or for unchecked gradients."""
        entry = plan.choice.entry
        return bool(self.declaration.mutates or (entry and {*plan.query.gradients} - {*entry.backward}))

    @staticmethod
    def is_recoverable(plan: LaunchPlan, error: Exception) -> bool:
        """Whether to try the next config. A default that does not compile is a bug that must be seen."""
        return isinstance(error, NotApplicable) or (
            plan.choice.entry is not None and compilers.did_not_compile(error)
        )

    def _reject(self, plan: LaunchPlan, error: Exception, *, may_rerun: bool) -> bool:
        """Keeps later calls away from a plan that has failed. Returns whether this call may try another."""
        if isinstance(error, NotApplicable):
            if not self._keys_hold_every_number:  # It may have declined for a number that keys leave out.
                self._keys_hold_every_number, self._keys = True, _NO_KEYS
                self.calls.clear()
            return True
        if not compilers.was_killed(error):  # After a signal to the compiler, the next call tries again.
            assert plan.choice.entry is not None
            last_line = (str(error).strip() or "it gave no reason").splitlines()[-1]
            self.planner.compile_errors[plan.choice.entry.id] = f"{type(error).__name__}: {last_line[:200]}"
            self._drop_plans(self.planner.compile_errors)
        if not may_rerun:
            error.add_note(f"{plan.query} may have changed its arguments. Later calls run another config.")
        return may_rerun

    def report_miss(self, plan: LaunchPlan, arguments: Arguments, *, is_counted: bool = True) -> None:
        """If the plan is a miss, counts the call, and warns or raises as VERITUNE_ON_MISS says."""
        if not plan.is_miss:
            return
        choice, failure = plan.choice, plan.database.failure
        if plan.counter is None:
            # Tuning cannot help a shape whose entry was passed over, unless that was for other values.
            if settings.records_misses() and (choice.other_values or not choice.passed_over):
                plan.counter = serving.miss_recorder(plan.database).counter(
                    plan.query, plan.bucket, arguments, choice.other_values or {}
                )
            else:
                plan.counter = _UNRECORDED
        plan.counter.count += is_counted
        as_set, policy = settings.on_miss_as_set(), settings.on_miss()
        if policy == "error" and choice.source == "default":
            if failure is not None:
                raise DatabaseError(str(failure))
            raise MissError(f"{plan.lookup.reason}. VERITUNE_ON_MISS is error.{_advice(plan)}")
        plan.policy = as_set
        # A kernel warns of one miss, and of each stored config that no longer compiles.
        compile_error = choice.passed_over if choice.follows_compile_error else None
        is_due = compile_error is not None or (policy != "default" and failure is None)
        if is_due and self._warned.setdefault(compile_error, token := object()) is token:
            self._warned.setdefault(None, token)
            reason = plan.lookup.reason
            # The database may have failed while the reason was read, and has then warned for itself.
            if compile_error is not None or plan.database.failure is None:
                message = f"{reason}. Running the {choice.source} config.{_advice(plan)}"
                warnings.warn(message, MissWarning, stacklevel=_user_stacklevel())

    def report_gradients(self, plan: LaunchPlan, unchecked: UncheckedGradients, result: object) -> None:
        """A kernel warns once of a result whose gradient was not checked."""
        if not self._has_warned_of_gradients and (warning := unchecked.warning(plan.query, result)):
            self._has_warned_of_gradients = True
            warnings.warn(warning, stacklevel=_user_stacklevel())

    # Planning.

    def _first_plan(self, call: Call) -> tuple[LaunchPlan, Arguments, bool]:
        """The first plan to try, the bound arguments, and whether the call's key settles the plan.

        A call of a known form, with a shape that a rule covers, needs no scope to be worked out.
        """
        keys, planner = self._keys, self.planner
        try:
            form, arguments, sizes = keys.form(*call.args, **call.kwargs)
            query, situation = keys.forms[form]
            is_plain = type(sizes) is dict and _INTS.issuperset(map(type, sizes.values()))
            query = query.resized({**sizes} if is_plain else self.declaration.checked_shape(sizes))
            if keys.parts is self.readings.key_parts and (plan := planner.by_rule(query, situation)):
                return plan, arguments, True
        except Exception:  # The form is new, or the call has a fault that the way below explains.
            pass
        arguments = self.declaration.signature.bind(call)
        if any(is_traced(value) for _, value in leaves(arguments)):  # As under torch.export.
            return self.traced_plan(arguments), arguments, False
        plan, is_cacheable = planner.first(query := self.query(arguments)), _names_its_device(arguments)
        if is_cacheable:
            with contextlib.suppress(Exception):
                keys = self._current_keys(query)
                keys.forms.put(keys.form(*call.args, **call.kwargs)[0], (query, situation_of(query)))
        return plan, arguments, is_cacheable

    def query(
        self,
        arguments: Arguments,
        shape: Shape | None = None,
        on: torch.device | None = None,
        in_modes: Modes | None = None,
    ) -> Query:
        """The scope and the shape of a call. The other parameters override what the call itself says."""
        declaration, scopes, readings = self.declaration, self._scopes, self.readings
        shape = MappingProxyType(declaration.shape_of(arguments) if shape is None else shape)
        on, scoped = on or device_of(arguments), declaration.scoped(arguments)
        found, reading = readings.of_call(arguments, on, in_modes)
        device, code = devices.describe(on), reading.code
        described = describe_arguments(scoped) | found.attributes
        key = device, code, *described.items(), None, *found.settings.items()
        if (scope := scopes.get(key)) is None:
            with parsing_lock.hold():
                scope = scopes.put(key, make_scope(declaration.name, code, device, scoped, found))
        return Query(
            declaration,
            self.judge_id,
            device,
            scope,
            shape,
            readings,
            found.implied,
            gradients=needing_gradients(arguments),
        )

    def traced_plan(self, arguments: Arguments, declined: int = 0) -> LaunchPlan:
        """The plan for a call that torch is tracing, after `declined` configs have declined it.

        The graph is guarded to the shapes for which an eager call would come to the same config.
        """
        sizes, shape = graphs.traced_shape(self.declaration, arguments)
        query = self.query(arguments, shape)
        plan = next(itertools.islice(self.planner.candidates(query), declined, None), None)
        if plan is None:
            raise NotApplicable(f"No config can run {query}: each declines, or is known to be wrong.")
        self.graphs.guard(query, sizes, plan.choice, plan.database)
        return plan

    # Fingerprints.

    @property
    def code(self) -> Fingerprint:
        return self.readings.code

    @property
    def judge(self) -> Fingerprint:
        return self.readings.judge

    def judge_id(self) -> str:
        return self.judge.digest

    # Caches.

    def clear(self) -> None:
        self._reset()
        self.graphs.invalidate_if_changed(lambda: self.code.digest)

    def renewal(self, database: ServingDatabase) -> Callable[[], None]:
        parts, planner = self.readings.key_parts, self.planner.renewed(database)
        calls, swap_graphs = Bounded[Hashable, LaunchPlan](), self.graphs.renewal(database)
        for key, old in self.calls.copy().items():
            if (new := planner.again(old.query, old.situation)) is None:
                continue
            if is_same := new.runs_as(old):
                new.counter, new.policy = old.counter, old.policy
            elif new.is_miss and not self._warned:
                _ = new.reason  # A warning will want it, and no call is to wait for those reads.
            if is_same or not self._is_watched(new):
                calls[key] = new

        def swap() -> None:
            planner.database = None
            self.planner = planner
            # A new entry may depend on more than the keys hold.
            self.calls = calls if self.readings.key_parts is parts else Bounded()
            swap_graphs()

        return swap

    def after_fork(self) -> None:
        self._drop_plans(self.planner.compile_errors)

    def _reset(self) -> None:
        # New objects, in this order: a thread that is under way then fills only caches that were dropped.
        self.readings = ReadingCache(self.declaration, self._snapshot)
        self.key: KeyFunction = no_key
        self._keys = _NO_KEYS
        self._scopes = Bounded[Hashable, Scope](512)
        self._drop_plans({})

    def _drop_plans(self, compile_errors: dict[str, str]) -> None:
        self.planner = Planner(compile_errors, self.tuned)
        self.calls = Bounded[Hashable, LaunchPlan]()

    def _current_keys(self, query: Query) -> _Keys:
        """An autotuned kernel has no keys here, as its adapter caches its launches."""
        declaration, parts, keys = self.declaration, self.readings.key_parts, self._keys
        if parts is not keys.parts and not declaration.is_autotuned:
            every_number, on_cpu = self._keys_hold_every_number, not query.device.is_gpu
            key = key_function(declaration, parts, every_number=every_number, on_cpu=on_cpu)
            self._keys = keys = _Keys(parts, key, form_function(declaration, parts), Bounded(512))
            self.key = key
        return keys

    def _key_of(self, call: Call, plan: LaunchPlan | None = None) -> Hashable:
        """A call's key, or None. With `plan`, it covers all that planning has found the kernel to read."""
        key = self.key if plan is None else self._current_keys(plan.query).key
        try:
            hash(found := key(*call.args, **call.kwargs))
        except Exception:
            return None
        return found


@contextlib.contextmanager
def _watching_mutations(plan: LaunchPlan, arguments: Arguments) -> Iterator[Callable[[Exception], bool]]:
    """Watches the arguments that a launch updates in place.

    It gives a function to call if the launch fails. That undoes what it can, and returns whether another
    config may run without updating anything twice.
    """
    mutates = plan.query.declaration.mutates
    if plan.choice.entry is None:  # Only a stored config's compile error leads to a rerun.
        yield lambda _: False
        return
    tensors = tensors_in([arguments[name] for name in mutates])
    # An interpreter runs the lines above a compile error before it finds it, so those must be undone.
    saved = [tensor.detach().clone() for tensor in tensors] if compilers.active_interpreter() else None
    versions = _versions(tensors)
    launches = [None for compiler in plan.query.readings.code.compilers if compiler.hides_launches]

    def undo(error: Exception) -> bool:
        if saved is None:
            return not launches and versions is not None and versions == _versions(tensors)
        if compilers.did_not_compile(error):
            for tensor, values in zip(tensors, saved, strict=True):
                tensor.data.copy_(values)
        return True

    with contextlib.ExitStack() as hooks:
        for compiler in compilers.KNOWN.values():
            hooks.enter_context(compiler.on_launches(lambda: launches.append(None)))
        yield undo


def _versions(tensors: list[torch.Tensor]) -> list[int] | None:
    """How often torch has written to each tensor. None in inference mode, where torch does not count."""
    return None if any(tensor.is_inference() for tensor in tensors) else [each._version for each in tensors]


def _names_its_device(arguments: Arguments) -> bool:
    """Whether a call's key settles its device. One that names none runs on whichever GPU is current."""
    is_named = any(isinstance(value, torch.Tensor | torch.device) for _, value in leaves(arguments))
    return is_named or torch.cuda.device_count() <= 1


def _advice(plan: LaunchPlan) -> str:
    """How to tune the call, unless the reason names a quicker way, or the kernel refuses its winner."""
    is_refused = plan.choice.passed_over is not None and not plan.choice.follows_compile_error
    return "" if plan.reason.has_hint or is_refused else f" {hints.to_tune(plan.query.declaration)}"


def _user_stacklevel() -> int:
    """The `stacklevel` that points a warning from this function's caller at the user's own line."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    ours = itertools.takewhile(
        lambda module: module.startswith("veritune.tuner.") or compilers.language_of(module), modules
    )
    return len(list(ours)) + 1
