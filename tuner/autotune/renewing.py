"""Carrying a launch's stale winner over to this code and compiler, as `verify` does for a declared kernel."""

from dataclasses import replace

from veritune.storage.records import Entry
from veritune.tuner.autotune.declaring import AutotunedKernel
from veritune.tuner.declare.call import Call
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.results import Result
from veritune.tuner.jobs.verify.verifying import verify_entries
from veritune.tuner.jobs.winner import origin_of
from veritune.tuner.lookup import serving
from veritune.tuner.lookup.bundles import LayeredDatabase
from veritune.tuner.search.evaluator import Trial


def renewed(kernel: AutotunedKernel, call: Call, options: Options) -> Result | None:
    """None if there is no stale winner, or if it does not pass: the key then needs a search."""
    if options.retune or (stale := _stale_winner(kernel, call)) is None:
        return None
    database = serving.job_database(None)
    for found in verify_entries(kernel, [stale], replace(options, retune=True), database, {}, [call]):
        if (entry := found.stored) is not None:
            made = stale.scope.compiler if stale.scope.code == entry.scope.code else "other code"
            note = f"The winner for {made} was checked here, with no search. Pass retune for a new one."
            return Result(
                kernel=kernel.name,
                shape=entry.shape,
                dtype=entry.dtype,
                device=entry.device,
                winner=found.config if found.status == "adopted" else entry.config,
                time_us=entry.time_us,
                default_us=entry.default_us,
                entry=entry,
                trials=[Trial(entry.config, "ok", entry.time_us)],
                notes=[note, *([found.reason] if found.status == "slower" and found.reason else entry.notes)],
            )
    return None


def _stale_winner(kernel: AutotunedKernel, call: Call) -> Entry | None:
    """The last that served this very call on this device. The user's own go before the bundle's."""
    question, layers = kernel.query(call), LayeredDatabase(kernel.declaration, serving.job_database(None))
    here, origin = question.scope, origin_of(kernel.declaration)
    scopes = {
        scope.id: scope
        for scope in (index.scope for index in layers.indexes())
        if (scope.hardware, scope.arguments) == (here.hardware, here.arguments) and scope.id != here.id
    }
    winners = (layers.holding(scope, question.shape, question.judge)[:1] for scope in scopes.values())
    return max(
        (entry for first in winners for entry in first if entry.origin.is_same_project(origin)),
        key=lambda entry: (entry.scope.code == here.code, not layers.is_bundled(entry), entry.origin.created),
        default=None,
    )
