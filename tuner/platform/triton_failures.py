"""Telling a config that Triton cannot build from any other error. This never imports Triton."""

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator

from veritune.tuner.platform.triton_compile import is_own_fault


def did_not_compile(error: BaseException) -> bool:
    """Whether Triton could not compile or load a kernel, which it therefore did not launch."""
    if is_own_fault(error):
        return True
    if type(error).__name__ != "InterpreterError":  # The compiler's passes raise a plain RuntimeError.
        return any(module == "triton.compiler.compiler" for module, _ in _frames(error))
    while error.__cause__ is not None:
        error = error.__cause__
    module, function = _frames(error)[-1]
    return module.startswith(("triton.language", "triton._utils")) or function.endswith("static_assert")


def _frames(error: BaseException) -> list[tuple[str, str]]:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in frames] or [("", "")]


@contextlib.contextmanager
def noting_launches() -> Iterator[list[object]]:
    """Gives a list that grows with each launch that this thread makes on a GPU."""
    launches: list[object] = []
    thread = threading.get_ident()

    def note(launch: object) -> None:
        if threading.get_ident() == thread:
            launches.append(launch)

    if (knobs := sys.modules.get("triton.knobs")) is None:
        yield launches
    elif not hasattr(hooks := knobs.runtime.launch_enter_hook, "add"):
        yield [None]  # A profiler has taken the hook, so anything may have run.
    else:
        hooks.add(note)
        try:
            yield launches
        finally:
            hooks.remove(note)
