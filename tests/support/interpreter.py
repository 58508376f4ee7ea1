"""Triton's interpreter, less the work that changes no result."""

import dataclasses

from triton.runtime import interpreter


def speed_up():
    """Halves the time that the tests of the built-in kernels take."""
    # It tests each integer operation for overflow, and ignores the outcome unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # At each call within a launch it searches for functions to replace. The first search finds them all.
    patch, launch, patched = interpreter._patch_builtin, interpreter.GridExecutor.__call__, set()

    def patch_once(part, *rest):
        if part not in patched:
            patched.add(part)
            patch(part, *rest)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_builtin, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
