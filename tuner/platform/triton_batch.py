"""Compiling the binaries of many calls side by side, in threads of the process that will launch them.

A call is stopped at the first binary that it lacks, and made again later. Leaving only that launch out, as
a job does, would have the rest of the call read garbage, which a serving process cannot risk.
"""

import contextlib
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from veritune.tuner.platform.devices import usable_cores
from veritune.tuner.platform.triton_compile import Binary, build, unbuilt

_patching = threading.RLock()


class _Stopped(BaseException):
    """Not an Exception, which a kernel might catch."""


class Batch:
    def __init__(self) -> None:
        self._wanted: dict[str, Binary] = {}
        self._tried: set[str] = set()

    def completes(self, call: Callable[[], object]) -> bool:
        """Makes a call. False if it was stopped, to be made again after `compile`. Other threads run on."""
        kind: Any = getattr(sys.modules.get("triton.runtime.jit"), "JITFunction", None)
        if not hasattr(kind, "_do_compile"):
            call()
            return True
        thread = threading.get_ident()

        def compile_or_stop(jit: Any, *request: Any, **more: Any) -> Any:
            if threading.get_ident() == thread and self._puts_off(jit, request):
                raise _Stopped
            return original(jit, *request, **more)

        with _patching:
            original, kind._do_compile = kind._do_compile, compile_or_stop
            try:
                call()
            except _Stopped:
                return False
            finally:
                kind._do_compile = original
        return True

    def compile(self) -> None:
        """Into Triton's cache on disk. What fails here is left to its call, which then has the error."""
        wanted, self._wanted = self._wanted, {}
        self._tried |= wanted.keys()
        pool = ThreadPoolExecutor(usable_cores(), "veritune-compile")
        try:
            for built in [pool.submit(build, binary.function, binary.recipe) for binary in wanted.values()]:
                built.exception()
        finally:
            pool.shutdown(cancel_futures=True)

    def _puts_off(self, jit: Any, request: tuple[Any, ...]) -> bool:
        with contextlib.suppress(Exception):  # Under a Triton that differs, each call compiles for itself.
            if (binary := unbuilt(jit, *request)) is not None and binary.key not in self._tried:
                self._wanted[binary.key] = binary
                return True
        return False
