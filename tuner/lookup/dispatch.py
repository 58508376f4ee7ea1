"""A call that the kernel has not seen before: find its config, launch it, and cache that for the next."""

import contextlib
import functools
import itertools
import sys
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator
from types import MappingProxyType, SimpleNamespace
from typing import Any

import torch

from veritune.storage import settings
from veritune.storage.bounded import Bounded
from veritune.storage.errors import DatabaseError, VerituneError
from veritune.storage.records import Entry, Scope
from veritune.storage.values import Shape, key_of
from veritune.tuner import compilers
from veritune.tuner.declare.call import Arguments, Call, leaves, tensors_in
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.lookup import graphs, hints, reasons, serving
from veritune.tuner.lookup.choice import Choice, Lookup, Query, choices
from veritune.tuner.lookup.database import ServingDatabase
from veritune.tuner.lookup.gradients import UncheckedGradients
from veritune.tuner.lookup.keys import KeyFunction, KeyParts, key_function, no_key
from veritune.tuner.lookup.readings import Readings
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
    """A call had no checked config, and VERITUNE_ON_MISS is `error`."""


class MissWarning(UserWarning):
    """A call had no checked config, and ran another."""


class LaunchPlan:
    """What the calls of one scope and shape run.

    Attributes:
        launch: The kernel's function, with the config filled in.
        policy: For a miss, VERITUNE_ON_MISS as it was set when the miss was last reported.
        counter: For a miss that has run, an object whose `count` each call raises by one.
        tuned_into: The database in which a job of this process stored an entry for the call, if one did.
    """

    __slots__ = (
        "_reason", "choice", "counter", "database", "is_miss", "launch", "policy", "query", "tuned_into",
    )  # fmt: skip

    def __init__(
        self, query: Query, choice: Choice, database: ServingDatabase, tuned_into: str | None
    ) -> None:
        self.query, self.choice, self.database, self.tuned_into = query, choice, database, tuned_into
        self.launch = functools.partial(query.declaration.function, config=choice.config)
        self.is_miss = choice.source != "exact"
        self.policy: object = NotImplemented
        self.counter: Any = None
        self._reason: reasons.Reason | None = None

    @property
    def lookup(self) -> Lookup:
        return Lookup(dict(self.choice.config), self.choice.source, self.reason.text, self.choice.entry)

    @property
    def reason(self) -> reasons.Reason:
        """Worked out only when it is asked for, because explaining a miss takes more reads."""
        if self._reason is None:
            self._reason = reasons.explain(self.query, self.choice, self.database, self.tuned_into)
        return self._reason


_Failures = list[tuple[LaunchPlan, Exception]]


class Dispatcher(serving.Cache):
    """One kernel's caches, and the way from a call's arguments to a `Query`, a `LaunchPlan` and a launch.

    It takes no lock. Two threads may both work out a plan, and they get the same answer.

    Attributes:
        key: Makes a call's key, from the kernel's own arguments.
        calls: The plan that last ran, by a call's key. `Kernel.__call__` reads this.
        readings: The kernel's fingerprints and conditions.
        plans: The first plan to try, by scope and shape.
        tuned: The entries that this process's jobs stored, each with the name of its database.
    """

    def __init__(self, declaration: Declaration, snapshot: Snapshot) -> None:
        self.declaration, self.function, self._snapshot = declaration, declaration.function, snapshot
        self.graphs = graphs.GraphGuards()
        self.tuned: list[tuple[Entry, str]] = []
        self._warned: dict[str | None, object] = {}
        self._has_warned_of_gradients = False
        self._keys_hold_every_number = False
        self._keyed_for: KeyParts | None
        self._reset()
        super().__init__()

    # Launching.

    @never_trace
    def first_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], failures: _Failures | None = None
    ) -> Any:
        """Launches the first config that will run, and caches its plan for calls like this one.

        `failures` has the cached plan that has just been tried on this call, with what it raised.
        """
        failures = failures or []
        try:
            return self._launch_first(Call(*args, **kwargs), failures)
        finally:
            # An error refers to the frames that hold it. That cycle would keep the arguments' memory.
            failures.clear()

    def _launch_first(self, call: Call, failures: _Failures) -> Any:
        calls, arguments = self.calls, self.declaration.signature.bind(call)
        first = failures[0][0] if failures else self._plan_for(arguments)
        if failures and not self._reject(*failures[0], may_rerun=not self.declaration.mutates):
            raise failures[0][1]
        for plan in itertools.chain([first], self._candidates(first.query)):
            if any(plan.choice.config == other.choice.config for other, _ in failures):
                continue
            self.report_miss(plan, arguments, is_counted=not failures or not first.is_miss)
            unchecked = UncheckedGradients(plan.choice.entry, arguments)
            key = self._key_of(call)  # Now, as the launch may change what the key holds.
            with _watching_mutations(plan, arguments) as undo:
                try:
                    result = plan.launch(*call.args, **call.kwargs)
                except Exception as error:
                    if not (
                        self.is_recoverable(plan, error) and self._reject(plan, error, may_rerun=undo(error))
                    ):
                        raise
                    failures.append((plan, error))
                    continue
            self.report_gradients(plan, unchecked, result)
            is_lasting = not any(compilers.was_killed(error) for _, error in failures)
            if is_lasting and key is not None and _names_its_device(arguments):
                calls.put(key, plan)
            return result
        message = f"Every config declined {first.query}. The first said: {failures[0][1]}"
        raise NotApplicable(message) from failures[0][1]

    @never_trace
    def lookup(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Lookup:
        """What a call would launch."""
        call, calls = Call(*args, **kwargs), self.calls
        if (plan := calls.get(self._key_of(call))) is None:
            arguments = self.declaration.signature.bind(call)
            plan, key = self._plan_for(arguments), self._key_of(call)
            # `first_call` watches a first launch for mutations, and for gradients that were not checked.
            is_watched = self.declaration.mutates or UncheckedGradients(plan.choice.entry, arguments)
            if key is not None and not is_watched and _names_its_device(arguments):
                calls.put(key, plan)
        return plan.lookup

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
                self._keys_hold_every_number, self._keyed_for = True, None
                self.calls.clear()
            return True
        if not compilers.was_killed(error):  # After a signal to the compiler, the next call tries again.
            assert plan.choice.entry is not None
            last_line = (str(error).strip() or "it gave no reason").splitlines()[-1]
            self._compile_errors[plan.choice.entry.id] = f"{type(error).__name__}: {last_line[:200]}"
            self.plans.clear()
            self.calls.clear()
        if not may_rerun:
            error.add_note(f"{plan.query} may have changed its arguments. Later calls run another config.")
        return may_rerun

    def report_miss(self, plan: LaunchPlan, arguments: Arguments, *, is_counted: bool = True) -> None:
        """If the plan is a miss, counts the call, and warns or raises as VERITUNE_ON_MISS says."""
        if not plan.is_miss:
            return
        choice, failure = plan.choice, plan.database.failure
        if plan.counter is None:
            # Tuning cannot help a shape whose entry was passed over.
            if settings.records_misses() and not choice.passed_over:
                plan.counter = serving.miss_recorder(plan.database).counter(plan.query, arguments)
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

    def _plan_for(self, arguments: Arguments) -> LaunchPlan:
        if any(is_traced(value) for _, value in leaves(arguments)):  # As under torch.export.
            return self.traced_plan(arguments)
        return self.plan(self.query(arguments))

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

    def plan(self, query: Query) -> LaunchPlan:
        """The first plan to try."""
        mode = torch.are_deterministic_algorithms_enabled()  # `where` may depend on it.
        plans = self.plans
        key = (
            query.scope.id,
            key_of(query.shape),
            mode,
            query.gradients,
            query.readings.recorded(),
            *query.implied.items(),
        )
        plan = plans.get(key) or next(self._candidates(query), None)
        if plan is None:
            why = serving.database().evaluate(functools.partial(reasons.why_none_runs, query))
            raise NotApplicable(f"No config can run {query}: {why}")
        return plan if key in plans else plans.put(key, plan)

    def traced_plan(self, arguments: Arguments, declined: int = 0) -> LaunchPlan:
        """The plan for a call that torch is tracing, after `declined` configs have declined it.

        The graph is guarded to the shapes for which an eager call would come to the same config.
        """
        sizes, shape = graphs.traced_shape(self.declaration, arguments)
        query = self.query(arguments, shape)
        plan = next(itertools.islice(self._candidates(query), declined, None), None)
        if plan is None:
            raise NotApplicable(f"No config can run {query}: each declines, or is known to be wrong.")
        self.graphs.guard(query, sizes, plan.choice, plan.database)
        return plan

    def _candidates(self, query: Query) -> Iterator[LaunchPlan]:
        database = serving.database()
        in_scope = ((entry, name) for entry, name in self.tuned[::-1] if entry.scope.id == query.scope.id)
        tuned_into = next((name for entry, name in in_scope if entry.bucket.holds(query.shape)), None)
        for choice in database.iterate(functools.partial(choices, query, self._compile_errors)):
            yield LaunchPlan(query, choice, database, tuned_into)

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

    def after_fork(self) -> None:
        self._drop_plans()

    def _reset(self) -> None:
        # New objects, in this order: a thread that is under way then fills only caches that were dropped.
        self.readings = Readings(self.declaration, self._snapshot)
        self.key: KeyFunction = no_key
        self._keyed_for = None
        self._scopes = Bounded[Hashable, Scope](512)
        self._compile_errors: dict[str, str] = {}  # By the id of the entry.
        self._drop_plans()

    def _drop_plans(self) -> None:
        self.plans = Bounded[Hashable, LaunchPlan](2048)
        self.calls = Bounded[Hashable, LaunchPlan]()

    def _key_of(self, call: Call) -> Hashable:
        """An autotuned kernel has no keys here, as its adapter caches its launches."""
        if (parts := self.readings.key_parts) is not self._keyed_for and not self.declaration.is_autotuned:
            key = key_function(self.declaration, parts, every_number=self._keys_hold_every_number)
            self.key, self._keyed_for = never_trace(key), parts
        with contextlib.suppress(Exception):
            hash(found := self.key(*call.args, **call.kwargs))
            return found
        return None


@contextlib.contextmanager
def _watching_mutations(plan: LaunchPlan, arguments: Arguments) -> Iterator[Callable[[Exception], bool]]:
    """Watches the arguments that a launch updates in place.

    It gives a function to call if the launch fails. That undoes what it can, and returns whether another
    config may run without updating anything twice.
    """
    mutates = plan.query.declaration.mutates
    if not mutates or plan.choice.entry is None:  # Only a stored config's compile error leads to a rerun.
        yield lambda _: not mutates
        return
    tensors = tensors_in([arguments[name] for name in mutates])
    # An interpreter runs the lines above a compile error before it finds it, so those must be undone.
    saved = [tensor.detach().clone() for tensor in tensors] if compilers.active_interpreter() else None
    versions = _versions(tensors)
    launches: list[None] = []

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
