"""Why a call has no entry: what sets it apart from the nearest thing that is tuned."""

import re
from collections.abc import Iterator

from veritune.storage.database import Database
from veritune.storage.records import Scope
from veritune.storage.wording import listing
from veritune.tuner.lookup.bundles import Layers
from veritune.tuner.lookup.choice import Question
from veritune.tuner.lookup.cures import to_renew

_SCOPES = 6  # The most that are read.
_TRANSPOSED = re.compile(r" order=1,0(?!,\d)")


def why_not(question: Question, database: Database) -> str:
    scope, shape, judge = question.scope, question.shape, question.judge
    scopes = {index.scope.id: index.scope for index in database.indexes(scope.kernel)}
    if not scopes:
        return "the kernel has no entries there"
    if database.ever_held(scope, shape):
        return "its entry was revoked"
    others = sorted(
        (other for other in scopes.values() if other.id != scope.id),
        key=lambda other: (len(list(_differences(other, scope))), other.is_imported, other.id),
    )
    for other in others[:_SCOPES]:
        is_comparable = scope.id not in scopes or other.arguments == scope.arguments
        if is_comparable and database.holding(other, shape, judge):
            return " and ".join(_differences(other, scope, to_renew(question.declaration)))
    nearest = scopes.get(scope.id) or others[0]
    return " and ".join(["no such bucket", *_differences(nearest, scope)])


def why_not_bundled(question: Question, database: Database) -> str | None:
    """Why the bundle does not serve a call, where there is something to be done about it."""
    layers, scope = Layers(question.declaration, database), question.scope
    if failure := layers.bundle.failure:
        return f"its bundle is passed over ({failure.rstrip('.')})"
    if layers.shipped(scope, question.shape):
        is_live = layers.bundled(scope, question.judge, question.shape)
        return None if is_live else "its bundled entry was revoked"
    for other in (index.scope for index in layers.bundle.indexes):
        is_stale = other.hardware == scope.hardware and other.arguments == scope.arguments
        if is_stale and layers.shipped(other, question.shape):
            made = other.compiler if other.code == scope.code else "other code"
            command = to_renew(question.declaration, bundled=True)
            return f"its bundled entry is for {made} ({command} carries it over)"
    return None


def _differences(stored: Scope, asked: Scope, cure: str | None = None) -> Iterator[str]:
    """`cure` is the command that carries entries over, where that would get the call served."""
    advice = f"{cure} carries entries over" if cure and stored.hardware == asked.hardware else ""
    if stored.is_imported:
        yield f"an imported entry that has not passed {cure or 'a check'}"
        return
    if stored.code != asked.code:
        yield f"changed code ({advice})" if advice else "changed code"
    if stored.hardware != asked.hardware:
        detail = f" with {stored.arch} and {stored.sm_count} SMs" if stored.device == asked.device else ""
        yield f"other device (tuned on {stored.device}{detail})"
    tool, then = asked.compiler.partition(" ")[0], stored.compiler
    if then != asked.compiler and then.startswith(tool):
        name = "Triton" if tool == "triton" else tool
        rest = f"; {advice}" if advice and stored.code == asked.code else ""
        yield f"other {name} version (tuned with {then}, and this is {asked.compiler}{rest})"
    elif then != asked.compiler and stored.device == asked.device:
        yield f"other compiler (tuned with {then}, and this is {asked.compiler})"
    changes: dict[str, list[str]] = {}
    for name in sorted(stored.arguments.keys() | asked.arguments.keys()):
        was, now = (scope.arguments.get(name, "a number or absent") for scope in (stored, asked))
        if was != now:
            change = f"{name} is {now}, tuned as {was}"
            changes.setdefault(_kind(was, now), []).append(_TRANSPOSED.sub(" transposed", change))
    for kind, changed in changes.items():
        yield f"other {kind} ({listing(changed)})"


def _kind(was: str, now: str) -> str:
    dtypes = [text.partition(" ")[0] for text in (was, now)]
    if not all(word.startswith(("float", "bfloat", "int", "uint", "bool", "complex")) for word in dtypes):
        return "argument"
    return "layout" if dtypes[0] == dtypes[1] else "dtype"
