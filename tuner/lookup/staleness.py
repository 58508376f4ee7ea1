"""Why an entry would not be served here, as far as can be told without importing torch or the kernel."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable

from veritune.storage import compilers
from veritune.storage.records import Entry
from veritune.tuner.lookup import edits

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


class Staleness:
    """`entries` are those to compare with. `code` is the kernel's fingerprint, if that is known."""

    def __init__(self, entries: Iterable[Entry] = (), code: str | None = None) -> None:
        self._code, self._edited = code, functools.cache(edits.edited)
        self._has_gpu = any(map(os.path.exists, _GPU_DRIVERS))
        self._newest: dict[str, dict[str | None, Entry]] = defaultdict(dict)  # By kernel, then module.
        self._newest_compiler: dict[tuple[str, str], str] = {}
        for entry in sorted(entries, key=lambda entry: entry.origin.created):
            if not (scope := entry.scope).is_imported:
                if not self._edited(scope.kernel, scope.code):
                    self._newest[scope.kernel][entry.origin.declared_in] = entry
                known = self._newest_compiler.get((scope.kernel, scope.device), "")
                self._newest_compiler[scope.kernel, scope.device] = max(
                    scope.compiler, known, key=compilers.release
                )

    def reason(self, entry: Entry) -> str | None:
        """None if it seems current. An imported entry is not stale: it was never checked."""
        scope = entry.scope
        if scope.is_imported:
            return None
        runs_here = self._has_gpu or not scope.sm_count  # A laptop's Triton says nothing of the fleet's.
        here = compilers.installed(scope.compiler.partition(" ")[0]) if runs_here else None
        if here not in (None, scope.compiler):
            return f"{here} is installed"
        newest = self._newest_compiler.get((scope.kernel, scope.device), scope.compiler)
        if here is None and newest != scope.compiler:
            return f"the kernel has entries for {newest}"
        if self._code is not None:
            return None if scope.code == self._code else "the code has changed"
        if what := self._edited(scope.kernel, scope.code):
            return f"{what} has changed"
        ours = (e for e in self._newest[scope.kernel].values() if e.origin.is_same_project(entry.origin))
        latest = max(ours, key=lambda each: each.origin.created, default=entry)
        return None if latest.scope.code == scope.code else "newer code was tuned"
