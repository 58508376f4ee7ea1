"""Records the environment variables and the files that a kernel really reads, while the runner checks it.

That finds what reading the code cannot: a name that is put together at run time, or a read deep in a library.
"""

import itertools
import os
import re
import sys
import traceback
from collections.abc import Collection, Iterator
from types import CodeType, FrameType
from typing import Any

from veritune.storage import settings
from veritune.tuner.declare.call import Arguments
from veritune.tuner.lookup.assumptions import Observation, sketch
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.scope import conditions, sources
from veritune.tuner.scope.arguments import device_of
from veritune.tuner.scope.references import is_authors_library, is_installed, is_platform

# The packages whose frames lie between a reader and what it reads.
_IN_ENVIRON = {"os", "collections", "_collections_abc"}
_IN_OPEN = {"pathlib", "configparser", "codecs", "gzip", "numpy", "torch"}
_IN_START = {"subprocess", "os", "ctypes"}
_BUILD_TOOL = re.compile(
    r"(?<![\w.-])(nvcc|ptxas|hipcc|cc|gcc|[cg]\+\+|clang(\+\+)?|rustc|ninja|c?make)(?![\w./])"
)


class Recorder:
    """Listens for the rest of the process's life. A read counts if one of `codes` is running."""

    def __init__(self) -> None:
        self.clear()
        recorder, environment = self, type(os.environ)

        class RecordedEnvironment(environment):  # type: ignore[misc,valid-type]
            """Every way to read os.environ, such as os.getenv, comes down to these two methods."""

            def __getitem__(self, name: str | bytes) -> Any:
                recorder._on_variable(os.fsdecode(name) if isinstance(name, bytes) else name)
                return super().__getitem__(name)

            def __iter__(self) -> Iterator[str]:
                recorder._on_listing()
                return super().__iter__()  # type: ignore[no-any-return]

        os.environ.__class__ = os.environb.__class__ = RecordedEnvironment
        sys.addaudithook(self._on_event)

    def clear(self) -> None:
        self.codes, self._variables, self._unseen = set[CodeType](), dict[str, str](), set[str]()
        self._files, self._compilers = set[str](), set[str]()
        self._listing: tuple[CodeType, int] | None = None

    def observation(self, kernel: Kernel, arguments: Arguments) -> Observation:
        """What a call reads beyond its scope. From now on, its arguments' methods are listened to too."""
        found, reading = kernel.readings.of_call(arguments, device_of(arguments))
        self.codes |= reading.codes
        recorded = {
            f"${name}": text for name, text in self._variables.items() if name not in reading.variables
        }
        covered = {file.name for file in kernel.code.files}
        files = {f"the file {name}" for name in self._files - covered}
        return Observation(
            found.implied | recorded,
            reading.unseen | self._unseen | files,
            sketch(kernel.declaration, arguments),
            frozenset(kernel.code.unknown_compilers | self._compilers),
        )

    def _on_variable(self, name: str) -> None:
        if not isinstance(name, str) or name in self._variables or not (reader := self._reader(_IN_ENVIRON)):
            return
        # A library reads such paths as HOME for its own caches.
        value = os.fsdecode(settings.raw_variable(os.fsencode(name)) or b"")
        is_a_librarys_path = is_installed(_module_of(reader)) and conditions.is_path(value)
        is_copied = self._listing == (reader.f_code, reader.f_lineno)
        if not (is_a_librarys_path or is_copied or sources.RANK_VARIABLES.fullmatch(name)):
            self._variables[name] = conditions.variable_as_text(f"${name}")

    def _on_listing(self) -> None:
        if reader := self._reader(_IN_ENVIRON):
            self._listing = reader.f_code, reader.f_lineno
            self._unseen.add("the whole environment")

    def _on_event(self, event: str, details: tuple[Any, ...]) -> None:
        is_read = (
            event == "open" and isinstance(details[0], str | os.PathLike) and not details[2] & os.O_ACCMODE
        )
        if is_read and self._reader(_IN_OPEN):
            self._files.add(os.path.basename(details[0]))
        elif event == "veritune.header" and self._is_in_kernel():
            self._files.add(details[0].name)
        elif event in ("subprocess.Popen", "os.system") and self._reader(_IN_START):
            self._compilers.update(found[0] for found in _BUILD_TOOL.findall(str(details[:2]))[:1])
        elif event == "ctypes.dlopen" and is_authors_library(details[0]) and self._reader(_IN_START):
            self._compilers.add(f"the compiler of {os.path.basename(details[0])}")

    def _is_in_kernel(self) -> bool:
        return any(frame.f_code in self.codes for frame, _ in traceback.walk_stack(sys._getframe()))

    def _reader(self, skipped: Collection[str]) -> FrameType | None:
        """The frame that reads, if it works for the kernel, and is neither an import's nor the platform's."""
        frames = (
            frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_globals is not globals()
        )
        # The rest of os.path reads only HOME, which says where files are.
        frames = (frame for frame in frames if frame.f_code is not os.path.expandvars.__code__)
        reader = next((f for f in frames if _module_of(f).partition(".")[0] not in skipped), None)
        if reader is None or is_platform(_module_of(reader)):
            return None
        for frame in itertools.chain([reader], frames):
            if frame.f_code.co_name == "<module>":
                break
            if frame.f_code in self.codes:
                return reader
        return None


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
