"""Runs a function on the program's main thread, between two of its bytecodes, as a signal handler runs."""

import ctypes
from collections.abc import Callable


class MainThreadCall:
    """A call that any thread may request. The main thread makes it once it is outside native code.

    Python's queue of pending calls takes a C function. That is `PyObject_IsTrue` here, and not a callback of
    ctypes, which would swallow a KeyboardInterrupt. The queue holds no reference, so keep this object alive.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self._function, self._is_pending = function, False

    def request(self) -> None:
        if not self._is_pending:
            self._is_pending = True
            if ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(self)):
                self._is_pending = False  # The queue is full.

    def __bool__(self) -> bool:
        self._is_pending = False
        self._function()
        return False
