"""From a call that is new to its plan, and the caches that spare the next call the work."""

import functools
from collections.abc import Hashable, Iterator
from types import MappingProxyType
from typing import Any

import torch

from veritune.storage.bounded import Bounded
from veritune.storage.records import Entry, Scope
from veritune.storage.values import Shape, key_of, words
from veritune.tuner.declare.call import Arguments
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.lookup import serving
from veritune.tuner.lookup.choice import Choice, Lookup, Query, choices
from veritune.tuner.lookup.database import ServingDatabase
from veritune.tuner.lookup.reasons import Cause, why_none_runs, why_not, why_not_bundled
from veritune.tuner.lookup.turns import building
from veritune.tuner.scope import devices, sources
from veritune.tuner.scope.arguments import describe_arguments, device_of, make_scope
from veritune.tuner.scope.fingerprint import Fingerprint


class LaunchPlan:
    """What the calls of one scope and shape run. A miss gets its `policy` and `tally` when it first runs."""

    __slots__ = (
        "_cause",
        "_elsewhere",
        "choice",
        "counter",
        "is_miss",
        "launch",
        "policy",
        "question",
        "source",
    )

    def __init__(
        self, question: Query, choice: Choice, source: ServingDatabase, elsewhere: str | None
    ) -> None:
        self.question, self.choice, self.source, self._elsewhere = question, choice, source, elsewhere
        self.launch = functools.partial(question.declaration.function, config=choice.config)
        self.is_miss = choice.source != "exact"
        self.policy: object = NotImplemented
        self.counter: Any = None
        self._cause: Cause | None = None

    @property
    def lookup(self) -> Lookup:
        return Lookup(dict(self.choice.config), self.choice.source, self.cause.words, self.choice.entry)

    @property
    def cause(self) -> Cause:
        """Made only when it is asked for, as the reason for a miss takes more reading."""
        self._cause = self._cause or self._reason()
        return self._cause

    def _reason(self) -> Cause:
        question, choice, source = self.question, self.choice, self.source
        where = choice.entry and f"{choice.entry.bucket} on {choice.entry.device}"
        if choice.is_bundled:
            where = f"{where}, and bundled with the kernel"
        if not self.is_miss:
            return Cause(f"tuned for {where}")
        if choice.passed_over:
            cause = Cause(choice.passed_over)
        else:
            cause = source.evaluate(functools.partial(why_not, question))
            cause = cause if source.failure is None else Cause("the database cannot be read")
        reason, has_cure = f"{question} is not tuned in {source.name}: {cause.words}", cause.has_cure
        if unserved := source.evaluate(functools.partial(why_not_bundled, question)):
            reason, has_cure = f"{reason}, and {unserved.words}", has_cure or unserved.has_cure
        if self._elsewhere not in (None, source.name):
            reason += f", and it was tuned into {self._elsewhere}, which calls read only after vt.use(db)"
            has_cure = True
        if choice.known_wrong is not None:
            reason += f", and {words(choice.known_wrong)} is known to be wrong there"
        return Cause(f"{reason}; this is the winner for {where}" if where else reason, has_cure)


class Planner(serving.Cache):
    """One kernel's plans. Two threads may both work one out; they get the same answer."""

    def __init__(self, declaration: Declaration, snapshot: sources.Snapshot) -> None:
        self.declaration, self._snapshot = declaration, snapshot
        # What this process's jobs stored, each with its database's name: calls may be looking in another.
        self.tuned: list[tuple[Entry, str]] = []
        self._start_afresh()
        super().__init__()

    def clear(self) -> None:
        self._start_afresh()

    def after_fork(self) -> None:
        self._drop_plans()  # They lead to the parent's tallies.

    def _start_afresh(self) -> None:
        # In this order, and as new objects: a thread that is under way then fills only those that are gone.
        self._fingerprints: dict[str, Fingerprint] = {}
        self._scopes = Bounded[Hashable, Scope](512)
        self.broken: dict[str, str] = {}
        self._drop_plans()

    def _drop_plans(self) -> None:
        self.plans = Bounded[Hashable, LaunchPlan](2048)
        self.calls = Bounded[Hashable, LaunchPlan]()

    @property
    def code(self) -> Fingerprint:
        return self._fingerprint("code", self.declaration.function, self.declaration.version)

    @property
    def judge(self) -> Fingerprint:
        d = self.declaration
        return self._fingerprint(
            "judge", d.reference, d.compare, d.precision, d.inputs, d.outputs, d.mutates, d.scratch
        )

    def judge_id(self) -> str:
        return self.judge.digest

    def _fingerprint(self, name: str, *roots: object) -> Fingerprint:
        # On first use, when the helpers defined below the kernel exist too; and again after a refresh,
        # as a notebook may have defined them anew.
        known, package = self._fingerprints, getattr(self.declaration.function, "__module__", None) or ""
        if name not in known:
            with building.take():
                if name not in known:
                    known[name] = Fingerprint(*roots, package=package, snapshot=self._snapshot)
        return known[name]

    def question(
        self, arguments: Arguments, shape: Shape | None = None, on: torch.device | None = None
    ) -> Query:
        declaration, scopes = self.declaration, self._scopes
        shape = MappingProxyType(declaration.shape_of(arguments) if shape is None else shape)
        device, scoped = devices.describe(on or device_of(arguments)), declaration.scoped(arguments)
        key = device, *describe_arguments(scoped).items()
        if (scope := scopes.get(key)) is None:
            with building.take():
                scope = scopes.put(key, make_scope(declaration.name, self.code, device, scoped))
        return Query(declaration, self.judge_id, device, scope, shape)

    def plan(self, question: Query) -> LaunchPlan:
        mode = torch.are_deterministic_algorithms_enabled()  # `where` may ask for it.
        plans, key = self.plans, (question.scope.id, key_of(question.shape), mode)
        plan = plans.get(key) or next(self.candidates(question), None)
        if plan is None:
            why = serving.database().evaluate(functools.partial(why_none_runs, question))
            raise NotApplicable(f"No config can run {question}: {why}")
        return plan if key in plans else plans.put(key, plan)

    def candidates(self, question: Query) -> Iterator[LaunchPlan]:
        source = serving.database()
        in_scope = ((entry, name) for entry, name in self.tuned[::-1] if entry.scope.id == question.scope.id)
        stored_in = next((name for e, name in in_scope if e.bucket.holds(question.shape)), None)
        for choice in source.ask(functools.partial(choices, question, self.broken)):
            yield LaunchPlan(question, choice, source, stored_in)
