"""Explaining a lookup. For a miss, the reason says what sets the call apart from the nearest tuned one."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from veritune.storage.compilers import parse
from veritune.storage.database import Database
from veritune.storage.records import Scope
from veritune.storage.values import words
from veritune.storage.wording import listing
from veritune.tuner import compilers
from veritune.tuner.lookup import hints
from veritune.tuner.lookup.bundles import LayeredDatabase
from veritune.tuner.lookup.choice import Choice, Query, revoked_here
from veritune.tuner.lookup.database import ServingDatabase
from veritune.tuner.scope import conditions, modes, overlaps

_MOST_SCOPES = 6  # No more than these are read to explain one miss.
_TRANSPOSED = re.compile(r" order=1,0(?!,\d)")


class Reason(NamedTuple):
    """Part of a message. `has_hint` is true if it names a quicker way out than tuning."""

    text: str
    has_hint: bool = False


def explain(query: Query, choice: Choice, database: ServingDatabase, tuned_into: str | None) -> Reason:
    """The `reason` of a `Lookup`. `tuned_into` is where a job of this process stored the call's entry."""
    tuned_for = choice.entry and f"{choice.entry.bucket.label} on {choice.entry.device}"
    if choice.entry and (choice.entry.backward or query.gradients):
        checked = listing(choice.entry.backward) if choice.entry.backward else "no argument"
        tuned_for = f"{tuned_for}, with its backward pass checked for {checked}"
    if choice.is_bundled:
        tuned_for = f"{tuned_for}, and bundled with the kernel"
    if choice.source == "exact":
        return Reason(f"tuned for {tuned_for}")
    if choice.passed_over:
        why = Reason(choice.passed_over)
    else:
        why = database.evaluate(functools.partial(_why_not_stored, query))
        why = why if database.failure is None else Reason("the database cannot be read")
    parts = [Reason(f"{query} is not tuned in {database.name}: {why.text}", why.has_hint)]
    if unserved := database.evaluate(functools.partial(_why_not_bundled, query)):
        parts.append(unserved)
    if tuned_into not in (None, database.name):
        parts.append(Reason(f"it was tuned into {tuned_into}, which calls read only after vt.use(db)", True))
    if choice.known_wrong is not None:
        parts.append(Reason(f"{words(choice.known_wrong)} is known to be wrong there"))
    text, has_hint = _joined(", and ", *parts)
    return Reason(f"{text}; this is the winner for {tuned_for}" if tuned_for else text, has_hint)


def why_none_runs(query: Query, database: Database) -> str:
    """The end of the message for a call that has no config at all."""
    if not (revocations := revoked_here(query, LayeredDatabase(query.declaration, database))):
        return "its `space` and `where` allow none for this shape."
    first = revocations[0]
    hint = " If the check is at fault, mend the reference or compare, and they run again."
    evidence = f"{words(first.config)}: {first.reason.rstrip('.')}."
    return f"all that apply are known to be wrong. {evidence}{hint * (first.judge is not None)}"


def _why_not_stored(query: Query, database: Database) -> Reason:
    scope, shape = query.scope, query.shape
    scopes = {index.scope.id: index.scope for index in database.indexes(scope.kernel)}
    if not scopes:
        return Reason("the kernel has no entries there")
    if database.ever_held(scope, shape):
        return Reason("its entry was revoked")
    others = sorted(
        (other for other in scopes.values() if other.id != scope.id),
        key=lambda other: (len(list(_differences(other, scope))), other.is_imported, other.id),
    )
    for other in others[:_MOST_SCOPES]:
        is_comparable = scope.id not in scopes or other.arguments == scope.arguments
        if is_comparable and database.holding(other, shape, query.judge):
            return _joined(" and ", *_differences(other, scope, hints.to_renew(query.declaration)))
    nearest = scopes.get(scope.id) or others[0]
    return _joined(" and ", Reason("no such bucket"), *_differences(nearest, scope))


def _why_not_bundled(query: Query, database: Database) -> Reason | None:
    """None if the bundle simply has nothing for the call, which is not worth saying."""
    layers, scope, shape = LayeredDatabase(query.declaration, database), query.scope, query.shape
    bundle = layers.bundle
    if bundle.failure:
        return Reason(f"its bundle is ignored ({bundle.failure.rstrip('.')})")
    if bundle.holding(scope, shape):
        return None if layers.bundled(scope, query.judge, shape) else Reason("its bundled entry was revoked")
    here = (index.scope for index in bundle.indexes if index.scope.hardware == scope.hardware)
    holding = [other for other in here if bundle.holding(other, shape)]
    if stale := next((other for other in holding if other.arguments == scope.arguments), None):
        made_for = stale.compiler if stale.compiler != scope.compiler else "other settings"
        made_for = made_for if stale.code == scope.code else "other code"
        command = hints.to_renew(query.declaration, bundled=True)
        return Reason(f"its bundled entry is for {made_for} ({command} carries it over)", has_hint=True)
    nearest = min((list(_differences(other, scope)) for other in holding), key=len, default=None)
    return Reason(f"its bundled entry is for {_joined(' and ', *nearest).text}") if nearest else None


def _joined(separator: str, *parts: Reason) -> Reason:
    return Reason(separator.join(part.text for part in parts), any(part.has_hint for part in parts))


def _differences(stored: Scope, asked: Scope, command: str | None = None) -> Iterator[Reason]:
    """Each way in which two scopes differ. `command` carries entries over, and is named where that helps."""
    if stored.is_imported:
        yield Reason(f"an imported entry that has not passed {command or 'a check'}", bool(command))
        return
    hint = f"{command} carries entries over" if command and stored.hardware == asked.hardware else ""
    if stored.code != asked.code:
        yield Reason(f"changed code ({hint})" if hint else "changed code", bool(hint))
    if stored.hardware != asked.hardware:
        detail = f" with {stored.arch} and {stored.sm_count} SMs" if stored.device == asked.device else ""
        yield Reason(f"other device (tuned on {stored.device}{detail})")
    if stored.compiler != asked.compiler:
        then, now = parse(stored.compiler), parse(asked.compiler)
        versions = f"tuned with {stored.compiler}, and this is {asked.compiler}"
        if then.keys() & now.keys():
            differing = (package for package in now | then if then.get(package) != now.get(package))
            titles = [getattr(compilers.KNOWN.get(package), "title", package) for package in differing]
            rest = f"; {hint}" if hint and stored.code == asked.code else ""
            yield Reason(f"other {listing(titles)} version ({versions}{rest})", bool(rest))
        elif stored.device == asked.device:
            yield Reason(f"other compiler ({versions})")
    if settings := [text for _, text in _changes(stored.conditions, asked.conditions)]:
        rest = f"; {hint}" if hint and stored.code == asked.code else ""
        yield Reason(f"other settings ({listing(settings)}{rest})", bool(rest))
    changes: dict[str, list[str]] = {}
    for kind, text in _changes(stored.arguments, asked.arguments, are_arguments=True):
        changes.setdefault(kind, []).append(text)
    for kind, changed in changes.items():
        yield Reason(f"other {kind} ({listing(changed)})")


def _changes(
    stored: Mapping[str, str], asked: Mapping[str, str], *, are_arguments: bool = False
) -> Iterator[tuple[str, str]]:
    """Each difference between the `arguments` or the `conditions` of two scopes: its kind, and a clause."""
    for name in sorted(name for name in {*stored, *asked} if stored.get(name) != asked.get(name)):
        if not are_arguments:
            kind, absent = "setting", "unset" if name.startswith("$") else "unrecorded"
        elif mode := modes.kind_of(name):
            kind, absent = mode, "off" if mode == "autocast" else "the default"
        elif conditions.is_attribute(name):
            kind, absent = "attribute", "unrecorded"
        else:
            kind, absent = "", "a number or absent"
        was, now = stored.get(name, absent), asked.get(name, absent)
        if are_arguments and overlaps.is_overlap(name):
            then, here = (each.get(name, "nowhere") for each in (stored, asked))
            yield "overlap in memory", f"{name} {here}, and did {then} when tuned"
        else:
            change = f"{name} is {now}, tuned as {was}"
            yield kind or _what_changed(was, now), _TRANSPOSED.sub(" transposed", change)


def _what_changed(was: str, now: str) -> str:
    """Compares two of a scope's descriptions of an argument. A tensor's starts with its dtype."""
    dtypes = [text.partition(" ")[0] for text in (was, now)]
    if not all(word.startswith(("float", "bfloat", "int", "uint", "bool", "complex")) for word in dtypes):
        return "argument"
    return "layout" if dtypes[0] == dtypes[1] else "dtype"
