"""Telling that an entry is stale, for `veritune list` and the page, without importing torch or the kernel.

A job saves digests of the functions and constants that its fingerprint reached, in the user's state folder.
If one of them differs now, the fingerprint has changed. The converse does not hold: only `verify` is sure.
"""

import ast
import contextlib
import functools
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from veritune.storage import settings
from veritune.storage.compilers import is_behind, parse, release
from veritune.storage.errors import InputError
from veritune.storage.records import Entry, Origin, Scope
from veritune.storage.values import canonical, digest
from veritune.tuner import compilers
from veritune.tuner.scope import sources

if TYPE_CHECKING:
    from veritune.tuner.scope.fingerprint import Fingerprint

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_Source = tuple[object, ...]


class Staleness:
    """Says why an entry would not be served here.

    `code` is the kernel's fingerprint, if that is known. Without it, an entry is stale if its source has been
    edited, or if a newer one of the `entries` has other code.
    """

    def __init__(self, entries: Iterable[Entry] = (), code: str | None = None) -> None:
        self._code, self._edited = code, functools.cache(_edited_part)
        self._has_gpu = any(map(os.path.exists, _GPU_DRIVERS))
        self._reasons: dict[_Source, str | None] = {}
        self._newest: dict[str, list[Entry]] = defaultdict(list)  # Of each source, by kernel. Newest last.
        self._compilers: dict[tuple[str, str], set[str]] = defaultdict(set)  # By kernel and device.
        by_source = {_source(entry): entry for entry in sorted(entries, key=_created)}
        for entry in sorted(by_source.values(), key=_created):
            if not (scope := entry.scope).is_imported:
                if not self._edited(scope.kernel, scope.code):
                    self._newest[scope.kernel].append(entry)
                self._compilers[scope.kernel, scope.device].add(scope.compiler)

    def reason(self, entry: Entry) -> str | None:
        """None if the entry seems current. An imported entry is never stale, as it was never served."""
        if (source := _source(entry)) not in self._reasons:
            self._reasons[source] = self._reason(entry.scope, self._latest_version(entry.origin, entry.scope))
        return self._reasons[source]

    def of_scope(self, scope: Scope, last_used: Origin) -> str | None:
        """The same for a scope's trials and revocations. `last_used` says when its code last ran in a job."""
        latest = self._latest_version(last_used, scope)
        return self._reason(scope, latest if latest and _created(latest) > last_used.created else None)

    def _latest_version(self, origin: Origin, scope: Scope) -> Entry | None:
        """Other releases of the compiler are left out, because a kernel may have other code for them."""
        return next(
            (
                entry
                for entry in reversed(self._newest[scope.kernel])
                if _are_versions(entry.origin, origin) and not _is_other_release(entry.scope, scope)
            ),
            None,
        )

    def _later_versions(self, scope: Scope, package: str, version: str) -> list[str]:
        tuned_with = self._compilers[scope.kernel, scope.device]
        return [parse(other)[package] for other in tuned_with if is_behind(f"{package} {version}", other)]

    def _reason(self, scope: Scope, latest: Entry | None) -> str | None:
        if scope.is_imported:
            return None
        runs_here = self._has_gpu or not scope.sm_count  # A laptop's compiler says nothing of a GPU's.
        for package, version in parse(scope.compiler).items():
            if here := runs_here and compilers.installed(package):
                if here != version:
                    return f"{package} {here} is installed"
            elif later := self._later_versions(scope, package, version):
                return f"the kernel has entries for {package} {max(later, key=release)}"
        if self._code is not None:
            return None if scope.code == self._code else "the code has changed"
        if what := self._edited(scope.kernel, scope.code):
            return f"{what} has changed"
        return None if latest is None or latest.scope.code == scope.code else "newer code was tuned"


def _created(entry: Entry) -> str:
    return entry.origin.created


def _is_other_release(one: Scope, other: Scope) -> bool:
    return is_behind(one.compiler, other.compiler) or is_behind(other.compiler, one.compiler)


def _source(entry: Entry) -> _Source:
    """All that an entry's staleness depends on. Thousands of entries have the same."""
    scope, origin = entry.scope, entry.origin
    return scope.kernel, scope.code, scope.hardware, scope.compiler, origin.declared_in, *_lineage(origin)


def _lineage(origin: Origin) -> tuple[str, str]:
    """Its `definition` and `variant`. Early entries have neither, and a plain function has no variant."""
    fields = origin.__pydantic_extra__ or {}
    return str(fields.get("definition", "")), str(fields.get("variant", ""))


def _are_versions(one: Origin, other: Origin) -> bool:
    """Whether two kernels of one name may be versions of each other. Two that a factory has made are not.

    A plain function's definition does not count, because it also differs once its folder has moved.
    """
    definitions, variants = zip(_lineage(one), _lineage(other), strict=True)
    are_namesakes = all(definitions) and any(variants) and _lineage(one) != _lineage(other)
    return one.is_same_project(other) and (one.package == "veritune" or not are_namesakes)


class Fingerprinted(Protocol):
    """What `save_sources` needs of a `Kernel`, whose messages in turn need this module."""

    name: str
    snapshot: sources.Snapshot

    @property
    def code(self) -> "Fingerprint": ...


def save_sources(kernel: Fingerprinted) -> None:
    """Saves digests of a kernel's source, by which `Staleness` can later tell that it was edited."""
    from veritune.storage.formats.files import replacing

    parts, snapshot = set(), kernel.snapshot
    for function in kernel.code.functions:
        file = function.__code__.co_filename
        if Path(file).is_file() and (node := sources.definition(function.__code__, snapshot)) is not None:
            path = str(Path(file).absolute())
            parts.add((path, "function", function.__code__.co_name, _function_digest(node)))
            for name in _free_names(node):
                if sources.assignments(name, file, snapshot):
                    parts.add((path, "constant", name, _constant_digest(name, file, snapshot)))
    parts |= {(str(file), "file", file.name, digest(data)) for file, data in kernel.code.files.items()}
    with contextlib.suppress(OSError, InputError):  # A job must not fail for want of this.
        settings.sources_folder().mkdir(parents=True, exist_ok=True)
        with replacing(_path(kernel.name, kernel.code.digest)) as written:
            written.write(canonical(sorted(parts)))


def declaring_file(entry: Entry) -> Path | None:
    """The file of an entry's module, if a job on this machine ran its code and the file is still there."""
    module = (entry.origin.declared_in or "").removesuffix(".py").replace(".", "/")
    with contextlib.suppress(OSError, ValueError, TypeError):
        for file, *_ in json.loads(_path(entry.kernel, entry.scope.code).read_bytes()):
            if str(file).endswith((f"/{module}.py", f"/{module}/__init__.py")) and Path(file).is_file():
                return Path(file)
    return None


def _edited_part(kernel: str, code: str) -> str | None:
    """A function, constant or header that has changed since a job on this machine ran that code."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        for file, kind, name, then in json.loads(_path(kernel, code).read_bytes()):
            if kind == "file":
                if os.path.isfile(file) and digest(Path(file).read_bytes()) != then:
                    return str(file)
                continue
            if not (tree := sources.parse(sources.read(file))).body:
                continue  # The file has moved, or does not parse, so nothing is known.
            if kind == "constant":
                now = {_constant_digest(name, file, None)}
            else:
                nodes = (node for node in ast.walk(tree) if isinstance(node, sources.Definition))
                now = {_function_digest(node) for node in nodes if getattr(node, "name", "<lambda>") == name}
            if now and then not in now:
                return f"{name} in {file}"
    return None


def _path(kernel: str, code: str) -> Path:
    return settings.sources_folder() / f"{digest(canonical([kernel, code]))}.json"


def _free_names(node: sources.Definition) -> set[str]:
    """The names that a function's body reads and does not bind."""
    body = node.body if isinstance(node.body, list) else [node.body]
    names = [part for statement in body for part in ast.walk(statement) if isinstance(part, ast.Name)]
    bound = {name.id for name in names if not isinstance(name.ctx, ast.Load)}
    parameters = {arg.arg for arg in ast.walk(node) if isinstance(arg, ast.arg)}
    return {name.id for name in names} - bound - parameters


def _function_digest(node: sources.Definition) -> str:
    calls = [each for each in getattr(node, "decorator_list", ()) if isinstance(each, ast.Call)]
    version = [keyword.value for call in calls for keyword in call.keywords if keyword.arg == "version"]
    return digest(sources.normal_form([node.args, version, node.body], annotations=False).encode())


def _constant_digest(name: str, file: str, snapshot: sources.Snapshot | None) -> str:
    return digest(sources.normal_form(sources.assignments(name, file, snapshot), annotations=False).encode())
