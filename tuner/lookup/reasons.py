"""Why a call has no entry: what sets it apart from the nearest thing that is tuned."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from veritune.storage.database import Database
from veritune.storage.records import Scope
from veritune.storage.values import words
from veritune.storage.wording import listing
from veritune.tuner import compilers
from veritune.tuner.lookup.bundles import LayeredDatabase
from veritune.tuner.lookup.choice import Query, revoked_here
from veritune.tuner.lookup.hints import to_renew

_SCOPES = 6  # The most that are read.
_TRANSPOSED = re.compile(r" order=1,0(?!,\d)")


class Cause(NamedTuple):
    words: str
    has_cure: bool = False  # Whether the words name a shorter way than tuning.


def why_not(question: Query, database: Database) -> Cause:
    scope, shape, judge = question.scope, question.shape, question.judge
    scopes = {index.scope.id: index.scope for index in database.indexes(scope.kernel)}
    if not scopes:
        return Cause("the kernel has no entries there")
    if database.ever_held(scope, shape):
        return Cause("its entry was revoked")
    others = sorted(
        (other for other in scopes.values() if other.id != scope.id),
        key=lambda other: (len(list(_differences(other, scope))), other.is_imported, other.id),
    )
    for other in others[:_SCOPES]:
        is_comparable = scope.id not in scopes or other.arguments == scope.arguments
        if is_comparable and database.holding(other, shape, judge):
            return _joined(*_differences(other, scope, to_renew(question.declaration)))
    nearest = scopes.get(scope.id) or others[0]
    return _joined(Cause("no such bucket"), *_differences(nearest, scope))


def why_not_bundled(question: Query, database: Database) -> Cause | None:
    """Why the bundle does not serve a call, where there is something to be done about it."""
    layers, scope = LayeredDatabase(question.declaration, database), question.scope
    if failure := layers.bundle.failure:
        return Cause(f"its bundle is passed over ({failure.rstrip('.')})")
    if layers.shipped(scope, question.shape):
        is_live = layers.bundled(scope, question.judge, question.shape)
        return None if is_live else Cause("its bundled entry was revoked")
    for other in (index.scope for index in layers.bundle.indexes):
        is_stale = other.hardware == scope.hardware and other.arguments == scope.arguments
        if is_stale and layers.shipped(other, question.shape):
            made = other.compiler if other.code == scope.code else "other code"
            command = to_renew(question.declaration, bundled=True)
            return Cause(f"its bundled entry is for {made} ({command} carries it over)", has_cure=True)
    return None


def why_none_runs(question: Query, database: Database) -> str:
    if not (revocations := revoked_here(question, LayeredDatabase(question.declaration, database))):
        return "none applies."
    first = revocations[0]
    doubt = " If the check is at fault, mend the reference or compare, and they run again."
    evidence = f"{words(first.config)}: {first.reason.rstrip('.')}."
    return f"all that apply are known to be wrong. {evidence}{doubt * (first.judge is not None)}"


def _joined(*causes: Cause) -> Cause:
    return Cause(" and ".join(cause.words for cause in causes), any(cause.has_cure for cause in causes))


def _differences(stored: Scope, asked: Scope, cure: str | None = None) -> Iterator[Cause]:
    """`cure` is the command that carries entries over, where that would get the call served."""
    advice = f"{cure} carries entries over" if cure and stored.hardware == asked.hardware else ""
    if stored.is_imported:
        yield Cause(f"an imported entry that has not passed {cure or 'a check'}", bool(cure))
        return
    if stored.code != asked.code:
        yield Cause(f"changed code ({advice})" if advice else "changed code", bool(advice))
    if stored.hardware != asked.hardware:
        detail = f" with {stored.arch} and {stored.sm_count} SMs" if stored.device == asked.device else ""
        yield Cause(f"other device (tuned on {stored.device}{detail})")
    tool, then = asked.compiler.partition(" ")[0], stored.compiler
    if then != asked.compiler and then.startswith(tool):
        name = compilers.KNOWN[tool].title
        rest = f"; {advice}" if advice and stored.code == asked.code else ""
        versions = f"tuned with {then}, and this is {asked.compiler}"
        yield Cause(f"other {name} version ({versions}{rest})", bool(rest))
    elif then != asked.compiler and stored.device == asked.device:
        yield Cause(f"other compiler (tuned with {then}, and this is {asked.compiler})")
    changes: dict[str, list[str]] = {}
    for name in sorted(stored.arguments.keys() | asked.arguments.keys()):
        was, now = (scope.arguments.get(name, "a number or absent") for scope in (stored, asked))
        if was != now:
            change = f"{name} is {now}, tuned as {was}"
            changes.setdefault(_kind(was, now), []).append(_TRANSPOSED.sub(" transposed", change))
    for kind, changed in changes.items():
        yield Cause(f"other {kind} ({listing(changed)})")


def _kind(was: str, now: str) -> str:
    dtypes = [text.partition(" ")[0] for text in (was, now)]
    if not all(word.startswith(("float", "bfloat", "int", "uint", "bool", "complex")) for word in dtypes):
        return "argument"
    return "layout" if dtypes[0] == dtypes[1] else "dtype"
