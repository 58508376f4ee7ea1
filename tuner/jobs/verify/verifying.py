"""A job that checks stored entries here: it adopts the stale and the imported, and revokes the wrong."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from veritune.storage import resolve
from veritune.storage.database import Database
from veritune.storage.records import Entry
from veritune.storage.selection import model_name
from veritune.storage.stores.memory import DryRunStore
from veritune.storage.stores.urls import Location
from veritune.storage.values import Shape, dtype_name
from veritune.storage.wording import listing, refuse_unknown_sizes
from veritune.tuner.jobs.options import Options
from veritune.tuner.jobs.problems import make_problems, one_device
from veritune.tuner.jobs.results import Verification
from veritune.tuner.jobs.verify.rebuilding import Rebuilder
from veritune.tuner.jobs.verify.verifier import Verifier
from veritune.tuner.lookup import bundles, serving, staleness
from veritune.tuner.lookup.kernel import Kernel, expect_kernel
from veritune.tuner.scope.devices import Device
from veritune.tuner.workers.process import Stop
from veritune.tuner.workers.rig import rig_for

log = logging.getLogger("veritune")


def run_verify(
    kernel: Kernel,
    options: Options,
    db: "Database | Location | None",
    sizes: Shape,
    calls: Sequence[Any],
    *,
    is_rehearsal: bool,
    is_bundled: bool = False,
) -> list[Verification]:
    expect_kernel(kernel)
    if (taken := kernel.declaration.size_parameters()) is not None:
        refuse_unknown_sizes(kernel.name, sizes, [parameter.name for parameter in taken])
    options = replace(options, dtype=options.dtype and dtype_name(options.dtype))
    serving.refresh()  # The job is for the code as it is now.
    database = serving.job_database(db)
    database = Database(DryRunStore(database.store)) if is_rehearsal else database
    source = bundles.database_of(kernel.declaration) if is_bundled else database
    if not (stored := _less_namesakes(kernel, source.live(kernel.name, kernel.judge_id))):
        hint = " To check its bundle, pass --bundled." * bool(kernel.declaration.bundled and not is_bundled)
        hint = _misnamed(kernel, source) or hint
        log.warning("%s has no entries in %s.%s", kernel.name, source.store.name, hint)
        return []
    found = verify_entries(kernel, stored, options, database, sizes, calls, is_rehearsal=is_rehearsal)
    found.sort(key=lambda verification: resolve.reading_order(verification.entry))
    return [_rehearsed(verification) for verification in found] if is_rehearsal else found


def verify_entries(
    kernel: Kernel,
    stored: list[Entry],
    options: Options,
    database: Database,
    sizes: Shape,
    calls: Sequence[Any],
    *,
    is_rehearsal: bool = False,
) -> list[Verification]:
    """Those of `stored` that are for this device, wherever they came from. Outcomes go to `database`."""
    database.add([])
    device, stop = make_problems(kernel, calls, options)[1] if calls else one_device(options), Stop()
    try:
        with rig_for(kernel, device, stop) as rig:
            if not is_rehearsal:
                staleness.save_sources(kernel)
            verifier = Verifier(kernel, database, options, stored, stop)
            rebuilder = Rebuilder(kernel, rig, options, sizes, calls, stop)
            entries = _for_this_device(stored, kernel, rig.device)
            found = verifier.verify(entries, rebuilder)
            if entries and not found and not kernel.declaration.is_autotuned:  # That goes on to a search.
                log.warning("All of %s's entries are known to be wrong here. Tune it.", kernel.name)
    finally:
        stop.request()  # Ends the compiles that were not needed.
        serving.refresh()
    return found


def _less_namesakes(kernel: Kernel, stored: list[Entry]) -> list[Entry]:
    """A bare name means the built-in kernel, which must not adopt the entries of a user's `matmul`."""
    if not (kernel.declaration.address or "").startswith("veritune.kernels."):
        return stored
    others = {e.origin.declared_in for e in stored if e.origin.package not in (None, "veritune")}
    for module in sorted(map(str, others)):
        log.warning(
            "%s is the built-in kernel. For the entries of yours, name %s:%s.",
            kernel.name,
            module,
            kernel.name,
        )
    return [entry for entry in stored if entry.origin.declared_in not in others]


def _misnamed(kernel: Kernel, database: Database) -> str:
    """Other tools' files are stored under those tools' names for a kernel, unless the user gave one."""
    imported = {index.scope.kernel for index in database.indexes() if index.scope.is_imported}
    if not (names := sorted(imported - {kernel.name})[:5]):
        return ""
    return f" Files were imported as {listing(names)}. To use them, import them with --kernel {kernel.name}."


def _for_this_device(stored: list[Entry], kernel: Kernel, device: Device) -> list[Entry]:
    """In the order to go by: what is served, then the stale from the newest scope on, then the imported."""
    here = device.hardware
    own = [entry for entry in stored if entry.scope.hardware == here]
    newest = {entry.scope.id: entry.origin.created for entry in sorted(own, key=lambda e: e.origin.created)}
    own.sort(key=lambda entry: newest[entry.scope.id], reverse=True)
    own.sort(
        key=lambda entry: (
            (entry.scope.code, entry.scope.compiler)
            != (kernel.code.digest, kernel.code.compiler_version(device))
        )
    )
    imported = [entry for entry in stored if entry.scope.is_imported]
    # Another device's are a fair start, where this one has none: they are checked like any other.
    if any(model_name(entry.device) == model_name(device.name) for entry in imported):
        imported = [entry for entry in imported if model_name(entry.device) in ("", model_name(device.name))]
    if not own and not imported:
        devices = listing(sorted({entry.device for entry in stored}))
        log.warning("%s has no entries for %s, only for %s.", kernel.name, device.name, devices)
    return own + imported


def _rehearsed(verification: Verification) -> Verification:
    status: Any = {"adopted": "stale", "slower": "stale", "revoked": "wrong"}.get(verification.status)
    return replace(verification, status=status or verification.status, stored=None)
