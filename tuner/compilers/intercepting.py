"""What TileLang, CuPy and torch's extensions have in common: one function compiles and loads all their code.

veritune wraps that function. In a job's runner the wrapper returns a `StandIn`, which launches nothing during
a trace, and loads the real thing when it is first needed. So the user's own caches may keep it.
"""

import contextlib
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

from veritune.storage import settings
from veritune.tuner.compilers import streams
from veritune.tuner.compilers.protocol import Binary, Compiler, Trace, TraceEnded


@contextlib.contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """Within this block, a module or a class has these attributes in place of its own."""
    with contextlib.ExitStack() as undo:
        for name, value in attributes.items():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


class Intercepting(Compiler):
    """A compiler whose language's compiles are wrapped, from when a kernel is first seen to use it."""

    includes_headers = hides_launches = True

    def __init__(self) -> None:
        self.tracing: Trace | None = None
        self._is_wrapped, self._lock = False, threading.Lock()
        self._codes, self._thread = set[CodeType](), threading.local()

    def attach(self, codes: Iterable[CodeType]) -> None:
        with self._lock:
            self._codes.update(codes)
            if not self._is_wrapped:
                self._wrap()
                self._is_wrapped = True

    @contextlib.contextmanager
    def trace(self, trace: Trace) -> Iterator[None]:
        self.tracing = trace
        try:
            yield
        finally:
            self.tracing = None

    @contextlib.contextmanager
    def before_compiles(self, hook: Callable[[Binary], None]) -> Iterator[None]:
        self._thread.hook = hook
        try:
            yield
        finally:
            self._thread.hook = None

    def _wrap(self) -> None:
        """Imports the language, and replaces its function with one that calls `_intercept`."""
        raise NotImplementedError

    def _intercept(self, stand_in: "StandIn") -> Any:
        """What the wrapper returns."""
        hook = self.tracing.missing.append if self.tracing else getattr(self._thread, "hook", None)
        if hook is not None and (binary := stand_in._uncached()) is not None:
            hook(binary)
        if self.tracing:
            return stand_in
        real = stand_in._real()
        return stand_in if settings.is_child() else real

    def _is_called_by_a_kernel(self) -> bool:
        """What a module builds as it is imported, or a library for itself, is left to the language."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code in self._codes or frame.f_code.co_name == "<module>":
                return frame.f_code in self._codes
        return False


class StandIn:
    """Takes the place of a compiled module or kernel.

    `load` gives the real one, and `uncached` gives the binary that loading would have to compile.
    """

    def __init__(
        self, compiler: Intercepting, load: Callable[[], Any], uncached: Callable[[], Binary | None]
    ) -> None:
        self._compiler, self._load, self._uncached, self._loaded = compiler, load, uncached, list[Any]()

    def _real(self) -> Any:
        if not self._loaded:
            if trace := self._compiler.tracing:
                self._add_to(trace)
                raise TraceEnded
            self._loaded.append(self._load())
        return self._loaded[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        part = StandIn(self._compiler, lambda: getattr(self._real(), name), self._uncached)
        if self._compiler.tracing and not self._loaded:
            return part
        value = getattr(self._real(), name)
        return part if inspect.isbuiltin(value) else value

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if trace := self._compiler.tracing:
            self._add_to(trace)
            trace.launches += 1
            return self._unfilled_result(args)
        streams.follow(self._stream(kwargs))
        return self._real()(*args, **kwargs)

    def _add_to(self, trace: Trace) -> None:
        """A cache may have kept this from another config's trace, whose compile has not ended."""
        if not self._loaded and (binary := self._uncached()) is not None:
            trace.missing.append(binary)

    def _unfilled_result(self, args: tuple[Any, ...]) -> Any:
        """What a launch returns during a trace."""
        return None

    def _stream(self, kwargs: dict[str, Any]) -> Any:
        """The stream that a launch takes, if that is not torch's current one."""
        return None
