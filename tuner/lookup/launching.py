"""The calls that have no plan yet, or whose plan has failed."""

import contextlib
import itertools
import sys
import traceback
import warnings
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any

import torch

from veritune.storage import settings
from veritune.storage.errors import DatabaseError, VerituneError
from veritune.tuner import compilers
from veritune.tuner.declare.call import Arguments, Call, leaves
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.lookup import counting, hints, rerunning
from veritune.tuner.lookup.choice import Lookup
from veritune.tuner.lookup.dispatch import LaunchPlan, Planner
from veritune.tuner.lookup.graphs import Graphs
from veritune.tuner.lookup.keys import key_function
from veritune.tuner.scope import sources
from veritune.tuner.scope.symbols import is_traced, never_trace

_UNCOUNTED = SimpleNamespace(count=0)


class MissError(VerituneError, LookupError):
    """A call had no checked config, and VERITUNE_ON_MISS is `error`."""


class MissWarning(UserWarning):
    """A call had no checked config, and ran another."""


class Launcher(Planner):
    def __init__(self, declaration: Declaration, snapshot: sources.Snapshot) -> None:
        self.function, self.graphs = declaration.function, Graphs(self)
        self._warned: dict[str | None, object] = {}
        self._use_keys(declaration, every_number=False)
        super().__init__(declaration, snapshot)

    def clear(self) -> None:
        super().clear()
        self.graphs.review()

    def _use_keys(self, declaration: Declaration, *, every_number: bool) -> None:
        self.key = never_trace(key_function(declaration, every_number=every_number))
        self._has_every_number = every_number

    def _key_of(self, call: Call) -> Hashable:
        with contextlib.suppress(Exception):
            return self.key(*call.args, **call.kwargs)
        return None

    @never_trace
    def lookup(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Lookup:
        call, calls = Call(*args, **kwargs), self.calls
        if (plan := calls.get(key := self._key_of(call))) is None:
            arguments = self.declaration.signature.bind(call)
            plan = self._plan_for(arguments)
            if key is not None and self.declaration.mutates == () and _has_one_device(arguments):
                calls.put(key, plan)
        return plan.lookup

    @never_trace
    def first(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        failed: tuple[LaunchPlan, Exception] | None = None,
    ) -> Any:
        """Launches the first config that will run, and keeps it for the calls like this one."""
        call, calls = Call(*args, **kwargs), self.calls
        arguments = self.declaration.signature.bind(call)
        start = failed[0] if failed else self._plan_for(arguments)
        declined: list[tuple[LaunchPlan, Exception]] = []
        if failed:
            self._set_aside(*failed, is_safe=not self.declaration.mutates)
            declined.append(failed)
        for plan in itertools.chain([start], self.candidates(start.question)):
            if any(plan.choice.config == other.choice.config for other, _ in declined):
                continue
            self.missed(plan, arguments, is_counted=not declined or not start.is_miss)
            try:
                with rerunning.watching(self.declaration, call, plan.choice.entry is not None) as rerun:
                    result = plan.launch(*args, **kwargs)
            except Exception as error:
                if not self.is_recoverable(plan, error):
                    raise
                self._set_aside(plan, error, is_safe=rerun.is_safe)
                declined.append((plan, error))
                continue
            if (key := self._key_of(call)) is not None and _has_one_device(arguments):
                calls.put(key, plan)
            return result
        refusal = declined[0][1]
        raise NotApplicable(f"Every config declined {start.question}. The first said: {refusal}") from refusal

    def _plan_for(self, arguments: Arguments) -> LaunchPlan:
        if any(is_traced(value) for _, value in leaves(arguments)):  # As by torch.export.
            return self.graphs.plan(arguments, 0)
        return self.plan(self.question(arguments))

    @staticmethod
    def is_recoverable(plan: LaunchPlan, error: Exception) -> bool:
        """A default that does not compile is the author's to mend, and stays visible."""
        return isinstance(error, NotApplicable) or (
            plan.choice.entry is not None and compilers.did_not_compile(error)
        )

    def _set_aside(self, plan: LaunchPlan, error: Exception, *, is_safe: bool) -> None:
        if isinstance(error, NotApplicable):
            if not self._has_every_number:  # It may have declined for a number that keys leave out.
                self._use_keys(self.declaration, every_number=True)
                self.calls.clear()
            return
        assert plan.choice.entry is not None
        last_line = (str(error).strip() or "it gave no reason").splitlines()[-1]
        self.broken[plan.choice.entry.id] = f"{type(error).__name__}: {last_line[:200]}"
        self.plans.clear()
        self.calls.clear()
        if not is_safe:
            error.add_note(f"{plan.question} may have changed its arguments. Later calls run another config.")
            raise error

    def missed(self, plan: LaunchPlan, arguments: Arguments, *, is_counted: bool = True) -> None:
        """Counts a call of a plan that is not exact, and does what VERITUNE_ON_MISS says."""
        if not plan.is_miss:
            return
        choice, failure = plan.choice, plan.source.failure
        if plan.counter is None:  # Tuning cannot help a shape whose entry was passed over.
            tally = None if choice.passed_over else counting.tally(plan.source, plan.question, arguments)
            plan.counter = tally or _UNCOUNTED
        plan.counter.count += is_counted
        as_set, policy = settings.on_miss_as_set(), settings.on_miss()
        if policy == "error" and choice.source == "default":
            if failure is not None:
                raise DatabaseError(str(failure))
            raise MissError(f"{plan.lookup.reason}. VERITUNE_ON_MISS is error.{_advice(plan)}")
        plan.policy = as_set
        # A config that no longer compiles is news, whatever was said before.
        topic = choice.passed_over if choice.follows_broken else None
        is_due = topic is not None or (policy != "default" and failure is None)
        if is_due and self._warned.setdefault(topic, token := object()) is token:
            self._warned.setdefault(None, token)
            reason = plan.lookup.reason
            if topic is not None or plan.source.failure is None:  # A database that fails has warned already.
                message = f"{reason}. Running the {choice.source} config.{_advice(plan)}"
                warnings.warn(message, MissWarning, stacklevel=_callers_level())


def _advice(plan: LaunchPlan) -> str:
    """How to tune the call, unless the reason names a shorter way, or tuning cannot help."""
    is_refused = plan.choice.passed_over is not None and not plan.choice.follows_broken
    return "" if plan.cause.has_cure or is_refused else f" {hints.to_tune(plan.question.declaration)}"


def _callers_level() -> int:
    """The `stacklevel` of the user's line, from a function that calls this one."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    ours = itertools.takewhile(
        lambda module: module.startswith("veritune.tuner.") or compilers.language_of(module), modules
    )
    return len(list(ours)) + 1


def _has_one_device(arguments: Arguments) -> bool:
    """A call that names no device runs on the current GPU, which its key does not hold."""
    is_named = any(isinstance(value, torch.Tensor | torch.device) for _, value in leaves(arguments))
    return is_named or torch.cuda.device_count() <= 1
