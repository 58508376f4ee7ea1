"""Launch plans, and one kernel's cache of them for one state of the database."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from veritune.storage.bounded import Bounded
from veritune.storage.database import Database
from veritune.storage.records import Entry
from veritune.storage.values import key_of
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.lookup import reasons, serving
from veritune.tuner.lookup.choice import Choice, Lookup, Query, choices
from veritune.tuner.lookup.database import ServingDatabase
from veritune.tuner.lookup.rules import Rule, rule_for

_RULES_IN_A_BUCKET = 16


class LaunchPlan:
    """What the calls of one scope and shape run.

    Attributes:
        situation: The `situation_of` the query when the plan was made.
        bucket: The key of the shape's declared bucket.
        policy: For a miss, VERITUNE_ON_MISS as it was set when the miss was last reported.
        counter: For a miss that has run, an object whose `count` each call raises by one.
    """

    __slots__ = (
        "_reason", "_tuned", "bucket", "choice", "config", "counter", "database", "is_miss", "policy",
        "query", "situation",
    )  # fmt: skip

    def __init__(
        self,
        query: Query,
        situation: Hashable,
        bucket: Hashable,
        choice: Choice,
        database: ServingDatabase,
        tuned: Sequence[tuple[Entry, str]],
    ) -> None:
        self.query, self.situation, self.bucket = query, situation, bucket
        self.database, self._tuned = database, tuned
        self.choice, self.config = choice, query.declaration.in_order(choice.config)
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
            query = self.query
            in_scope = (pair for pair in self._tuned[::-1] if pair[0].scope.id == query.scope.id)
            tuned_into = next((name for entry, name in in_scope if entry.bucket.holds(query.shape)), None)
            self._reason = reasons.explain(query, self.choice, self.database, tuned_into)
        return self._reason

    def runs_as(self, other: "LaunchPlan") -> bool:
        """Whether two plans launch the same config on the same grounds."""
        mine, theirs = (
            (repr(choice.config), choice.source, choice.entry and choice.entry.id, choice.passed_over)
            for choice in (self.choice, other.choice)
        )
        return mine == theirs


def situation_of(query: Query) -> Hashable:
    """All that a choice depends on now, besides the shape and the database."""
    mode = torch.are_deterministic_algorithms_enabled()  # `where` may depend on it.
    return query.scope.id, mode, query.gradients, query.readings.recorded(), *query.implied.items()


class Planner:
    """Makes one kernel's plans, and keeps them with the rules that cover their neighbours.

    It reads `database`, or else the one that the process serves from.

    Attributes:
        compile_errors: The compiler's message for each entry that has failed to compile, by the entry's id.
        tuned: The entries that this process's jobs stored, each with the name of its database.
        plans: The first plan to try, by situation and shape.
    """

    def __init__(
        self,
        compile_errors: dict[str, str],
        tuned: Sequence[tuple[Entry, str]],
        database: ServingDatabase | None = None,
    ) -> None:
        self.compile_errors, self.tuned, self.database = compile_errors, tuned, database
        self.plans = Bounded[Hashable, LaunchPlan](2048)
        # By situation and declared bucket, the newest first.
        self._rules = Bounded[tuple[Hashable, Hashable], tuple[tuple[Rule, ServingDatabase], ...]](2048)

    def first(self, query: Query) -> LaunchPlan:
        """The first plan to try."""
        key = (situation := situation_of(query)), key_of(query.shape)
        return self.plans.get(key) or self.plans.put(key, self.by_rule(query, situation) or self._new(query))

    def by_rule(self, query: Query, situation: Hashable) -> LaunchPlan | None:
        """The first plan, if a rule covers the shape."""
        bucket = query.declaration.buckets.key(query.shape)
        for rule, database in self._rules.get((situation, bucket), ()):
            try:
                if rule.covers(query.shape):
                    return LaunchPlan(query, situation, bucket, rule.choice, database, self.tuned)
            except Exception:  # One of the author's functions has raised. If that matters, `choices` says so.
                return None
        return None

    def candidates(self, query: Query) -> Iterator[LaunchPlan]:
        """Every plan that may run a call, in order."""
        database, bucket = self.database or serving.database(), query.declaration.buckets.key(query.shape)
        for choice in database.iterate(functools.partial(choices, query, self.compile_errors)):
            yield LaunchPlan(query, situation_of(query), bucket, choice, database, self.tuned)

    def renewed(self, database: ServingDatabase) -> "Planner":
        """A planner for a newer state of the database, which has rules and plans wherever this one has."""
        planner = Planner(self.compile_errors, self.tuned, database)
        for (situation, _), rules in self._rules.copy().items():
            for rule, _ in rules:
                planner.again(rule.query, situation)
        for plan in self.plans.copy().values():
            planner.again(plan.query, plan.situation)
        return planner

    def again(self, query: Query, situation: Hashable) -> LaunchPlan | None:
        """The first plan for an earlier call. None if there is none, or only a new call can tell."""
        with contextlib.suppress(Exception):  # The next such call raises it, to a caller.
            if situation == situation_of(query):
                plan = self.first(query)
                # A new entry may name an environment variable that the earlier call's key does not hold.
                return plan if situation == situation_of(query) else None
        return None

    def _new(self, query: Query) -> LaunchPlan:
        database, bucket = self.database or serving.database(), query.declaration.buckets.key(query.shape)
        # A bucket's first call reads only a few records. A second size shows that a scan will pay.
        may_scan = self.database is not None or (situation_of(query), bucket) in self._rules

        def decide(source: Database) -> tuple[Choice, Rule | None]:
            if (choice := next(choices(query, self.compile_errors, source), None)) is None:
                raise NotApplicable(f"No config can run {query}: {reasons.why_none_runs(query, source)}")
            return choice, rule_for(query, choice, source, may_scan=may_scan)

        choice, rule = database.evaluate(decide)
        situation = situation_of(query)
        rules = self._rules.get((situation, bucket), ())[: _RULES_IN_A_BUCKET - 1]
        self._rules.put((situation, bucket), ((rule, database), *rules) if rule else rules)
        return LaunchPlan(query, situation, bucket, choice, database, self.tuned)
