"""The executor: the process that tunes on one device, so that its parent never runs a kernel's code.

`Executor` is the parent's handle, and `serve` is the process itself. They exchange the messages below,
which are pickled. Nothing in them comes pickled from Redis.
"""

import contextlib
import json
import logging
import math
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import psutil

from veritune.storage import settings
from veritune.storage.errors import VerituneError
from veritune.tuner.compilers import one_line
from veritune.tuner.jobs.results import Progress, Result
from veritune.tuner.processes.forkserver import prestart, search_path
from veritune.tuner.service.queue.models import Order
from veritune.tuner.service.worker.slots import Slot

if TYPE_CHECKING:
    from veritune.tuner.lookup.kernel import Kernel
    from veritune.tuner.service.worker.tuning import OrderTuner

log = logging.getLogger("veritune")

_PROGRAM = (
    f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import serve; "
    "serve(int(sys.argv[2]))"
)
_KILL_AFTER_S = 5.0  # For an executor that does not abort its job when it is told to.
_FREE_MEMORY_AFTER_S = 2.0


@dataclass(frozen=True)
class ExecutorSetup:
    """How an executor starts. It calls `load`, which returns the only kernels that it will run."""

    load: Callable[[], Mapping[str, "Kernel"]]
    db: str | None = field(repr=False)
    rides_out_outages: bool = True


@dataclass(frozen=True)
class ExecutorReady:
    """The answer to the setup: the executor's device and kernels, as fields of a `Worker`."""

    device: str
    arch: str
    is_gpu: bool
    compiler: str
    codes: dict[str, str]
    needs_gpu: list[str]


@dataclass(frozen=True)
class TuneOrder:
    """Asks for an order to be tuned. `kernel` is a key of what the setup's `load` returned."""

    kernel: str
    order: Order


@dataclass(frozen=True)
class OrderEnded:
    """The answer to `TuneOrder`. With neither a result nor an error, it was interrupted."""

    result: Result | None = None
    error: Exception | None = None
    holds_gpu: bool = False  # The executor has started CUDA, and only its exit frees that memory.
    is_declared_otherwise: bool = False


@dataclass(frozen=True)
class FindMisses:
    """Asks for the misses that the executor could tune. `options` are fields for their orders."""

    options: Mapping[str, Any]


@dataclass(frozen=True)
class MissesFound:
    """The answer to `FindMisses`: for each bucket, the most frequent first, its orders by their jobs' ids."""

    buckets: list[dict[str, Order]]


@dataclass(frozen=True)
class CtrlC:
    """Interrupts a job. One press ends the search and stores its best config, and two abort the job."""

    presses: int


@dataclass(frozen=True)
class ExecutorExited:
    """The process has ended. `error` is why it could not start, if it said so."""

    cause: str = ""
    error: Exception | None = None


@dataclass(frozen=True)
class Warned:
    """A warning of the executor's, for its parent to log."""

    text: str


ToExecutor = TuneOrder | FindMisses | CtrlC
FromExecutor = ExecutorReady | Progress | OrderEnded | MissesFound | ExecutorExited | Warned


class Executor:
    """Starts an executor. It stays from job to job, with its fork server, and ends when its parent does."""

    def __init__(self, slot: Slot, setup: ExecutorSetup) -> None:
        self.slot, self._setup = slot, setup
        self.start()

    def start(self) -> None:
        """Starts the process, or another after `close`."""
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, json.dumps(search_path()), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a kernel's module prints must not end up in the JSON.
                env=settings.environment_with(self.slot.environment),
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the parent's to handle.
            )
        self.channel = Connection(ours.detach())
        self.has_started = self.is_free = False
        self._kill_at = math.inf
        with contextlib.suppress(OSError):  # `receive` reports its death.
            self.channel.send((self.slot.device, self._setup))

    def ask(self, request: TuneOrder | FindMisses) -> None:
        self.is_free = False
        self._send(request)

    def wind_down(self) -> None:
        """Ends the search, and lets the job store its best config."""
        self._send(CtrlC(1))

    def abort(self) -> None:
        """Ends the job at once. The process is killed if it does not obey."""
        if self.has_started and not self.is_free:
            self._kill_at = time.monotonic() + _KILL_AFTER_S
            self._send(CtrlC(2))

    def receive(self, seconds: float) -> FromExecutor | None:
        """Its next message, or None if there is none in that time. After `ExecutorExited` it is closed."""
        message: FromExecutor | None
        try:
            message = self.channel.recv() if self.channel.poll(seconds) else None
        except (EOFError, OSError):
            message = ExecutorExited()
        if message is None and (self._process.poll() is not None or time.monotonic() > self._kill_at):
            message = None if self.channel.poll(0) else ExecutorExited()  # A fork may keep the channel open.
        if isinstance(message, ExecutorExited):
            self.close()
            code = self._process.returncode
            cause = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            return ExecutorExited(cause, message.error)
        if isinstance(message, Warned):
            log.warning("%s", message.text)
        if isinstance(message, ExecutorReady | OrderEnded | MissesFound):
            self.has_started = self.is_free = True
            self._kill_at = math.inf
        return message

    def close(self) -> None:
        """Kills it before its own children, whose deaths it would otherwise store as crashes of a config."""
        is_running = self._process.poll() is None
        children = psutil.Process(self._process.pid).children(recursive=True) if is_running else []
        self._process.kill()
        self._process.wait()
        self.channel.close()
        self.is_free, deadline = False, time.monotonic() + 3
        for child in children:  # The fork server kills them. `psutil.wait_procs` would wait for zombies too.
            with contextlib.suppress(psutil.Error):
                while child.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.01)

    def _send(self, message: ToExecutor) -> None:
        with contextlib.suppress(OSError):
            self.channel.send(message)


def serve(descriptor: int) -> None:
    """The executor's main function: it loads the kernels, and then answers its parent's requests."""
    os.set_inheritable(descriptor, False)
    channel = Connection(descriptor)
    try:
        first: tuple[str | None, ExecutorSetup] = channel.recv()
    except EOFError:  # The parent is gone.
        return
    (device, setup), parent = first, _ParentChannel(channel)
    log.addHandler(parent)
    log.propagate = False
    prestart()  # Before torch is imported here, so that the two imports overlap.
    from veritune.tuner.service.worker.tuning import OrderTuner, rotate_log

    try:
        with settings.as_child():  # A module that tunes or submits as it is imported must not do so here.
            kernels = setup.load()
        tuner = OrderTuner(device, kernels, setup.db, rides_out_outages=setup.rides_out_outages)
    except VerituneError as error:
        parent.send(ExecutorExited(error=_portable(error)))
        sys.exit(2)
    kind = tuner.device
    parent.send(
        ExecutorReady(kind.name, kind.arch, kind.is_gpu, tuner.compiler, tuner.codes, tuner.needs_gpu)
    )
    while True:
        try:
            request = parent.requests.get(timeout=_FREE_MEMORY_AFTER_S)
        except queue.Empty:
            tuner.free_memory()
            continue
        if isinstance(request, FindMisses):
            parent.send(MissesFound(tuner.find_misses(request.options)))
        else:
            parent.send(_tune(tuner, request, parent))
            rotate_log()


def _tune(tuner: "OrderTuner", request: TuneOrder, parent: "_ParentChannel") -> OrderEnded:
    result, failure = None, None
    try:
        try:
            parent.is_tuning = True
            parent.deliver_ctrl_c()
            result = tuner.tune(request.kernel, request.order, parent.send)
        finally:
            parent.is_tuning = False
    except KeyboardInterrupt:
        pass
    except (Exception, SystemExit) as error:
        failure = _portable(error)
    if (failure or (result and result.winner is None)) and not tuner.can_open_device():
        sys.exit(1)  # It is not the job's fault, and this executor would fail every other job too.
    is_otherwise = result is not None and tuner.declares_otherwise(request.kernel, request.order)
    return OrderEnded(result, failure, tuner.holds_gpu, is_otherwise)


class _ParentChannel(logging.Handler):
    """The executor's end of the channel. A thread reads it, so that a `CtrlC` is heard during a job."""

    def __init__(self, channel: Connection) -> None:
        super().__init__(logging.WARNING)
        self._channel, self._sending, self._presses = channel, threading.Lock(), 0
        self.requests = queue.SimpleQueue[TuneOrder | FindMisses]()
        self.is_tuning = False
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGUSR1, self.deliver_ctrl_c)
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: FromExecutor) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._channel.send(message)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(Warned(record.getMessage()))

    def deliver_ctrl_c(self, *_: object) -> None:
        """Calls the present handler of SIGINT for each press, but only during a job."""
        while self.is_tuning and self._presses:
            self._presses -= 1
            handler: Any = signal.getsignal(signal.SIGINT)
            try:
                handler(signal.SIGINT, None)
            except KeyboardInterrupt:
                self.is_tuning = False
                raise

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                request: ToExecutor = self._channel.recv()
                if isinstance(request, CtrlC):
                    self._presses = request.presses
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
                else:
                    self._presses = 0
                    self.requests.put(request)
        os._exit(0)  # The parent is gone. The fork server sees this exit, and kills the other processes.


def _portable(error: BaseException) -> Exception:
    """An error that the parent can unpickle without importing a kernel's module."""
    if isinstance(error, VerituneError):
        kinds: tuple[type[Exception], ...] = type(error).__mro__
        return next(kind for kind in kinds if kind.__module__ == VerituneError.__module__)(str(error))
    traceback.print_exception(error)
    return VerituneError(f"Tuning raised {one_line(error)}.")
