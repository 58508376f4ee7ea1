"""The process that tunes on one device, from its own side: load the kernels, then answer requests."""

import contextlib
import logging
import os
import queue
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

from veritune.storage.errors import VerituneError
from veritune.tuner.compilers import one_line
from veritune.tuner.service.worker.messages import Ended, FindMisses, Gone, Interrupt, Tune
from veritune.tuner.workers.spawner import prestart

_REST_S = 2.0


class _Line(logging.Handler):
    """The channel to the parent. Requests are read by a thread, so that they are heard during a job."""

    def __init__(self, channel: Connection) -> None:
        super().__init__(logging.WARNING)
        self._channel, self._sending = channel, threading.Lock()
        self.requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.presses, self.is_tuning = 0, False
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGUSR1, self.press)
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: object) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._channel.send(message)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(record.getMessage())

    def press(self, *_: object) -> None:
        """Runs whatever handles Ctrl-C at this moment, but only within a job."""
        while self.is_tuning and self.presses:
            self.presses -= 1
            handler: Any = signal.getsignal(signal.SIGINT)
            try:
                handler(signal.SIGINT, None)
            except KeyboardInterrupt:
                self.is_tuning = False
                raise

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                request = self._channel.recv()
                self.presses = request.presses if isinstance(request, Interrupt) else 0
                if self.presses:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
                else:
                    self.requests.put(request)
        os._exit(0)  # The parent is gone. The fork server sees this, and kills the rest.


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    line = _Line(Connection(descriptor))
    logging.getLogger("veritune").addHandler(line)
    logging.getLogger("veritune").propagate = False
    device, setup = line.requests.get()
    prestart()
    from veritune.tuner.service.worker.tuning import Workshop, turn_log_over

    try:
        workshop = Workshop(device, setup)
    except VerituneError as error:
        line.send(Gone("", _plain(error)))
        sys.exit(2)
    line.send(workshop.ready)
    while True:
        try:
            request = line.requests.get(timeout=_REST_S)
        except queue.Empty:
            workshop.rest()
            continue
        if isinstance(request, FindMisses):
            line.send(workshop.misses(request.options))
        elif isinstance(request, Tune):
            result, failure = None, None
            try:
                try:
                    line.is_tuning = True
                    line.press()
                    result = workshop.tune(request, line.send)
                finally:
                    line.is_tuning = False
            except KeyboardInterrupt:
                pass
            except (Exception, SystemExit) as error:
                failure = _plain(error)
            if (failure or (result and result.winner is None)) and not workshop.has_device():
                sys.exit(1)  # Not the job's fault, and this worker would fail every other one too.
            line.send(Ended(result, failure, workshop.holds_gpu))
            turn_log_over()


def _plain(error: BaseException) -> Exception:
    """One that the parent can unpickle without importing a kernel's module."""
    if isinstance(error, VerituneError):
        return next(k for k in type(error).__mro__ if k.__module__ == VerituneError.__module__)(str(error))  # type: ignore[no-any-return]
    traceback.print_exception(error)
    return VerituneError(f"Tuning raised {one_line(error)}.")
