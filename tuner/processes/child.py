"""One child process, from both ends of its channel.

A child holds one object, its target. The parent sends a `Request`, which is a call of one of the target's
methods, and gets back the method's result or a `Failure`, whatever becomes of the process.
"""

import contextlib
import faulthandler
import functools
import io
import logging
import os
import pickle
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from types import MappingProxyType
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import psutil
import torch

from veritune.storage import settings
from veritune.storage.errors import InputError
from veritune.tuner import compilers
from veritune.tuner.budget import Cancelled
from veritune.tuner.checking.mismatch import Mismatch, Outvoted, Unchecked
from veritune.tuner.checking.reference import NoMajority
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.failures import NO_ROOM, Cause, Failure, is_outside_signal
from veritune.tuner.processes.forkserver import ForkServer, search_path

log = logging.getLogger("veritune")

Target = TypeVar("Target")
Answer = TypeVar("Answer")
Parameters = ParamSpec("Parameters")

# Imports, inputs and references are not the config's doing, so they get this long in place of its timeout.
_SETUP_TIMEOUT_S = 600.0
# Checking a child for SIGSTOP is slow, so it starts only after a silence of this share of the timeout.
_SILENT_SHARE = 0.05


class Request(Generic[Target, Answer]):
    """A call to make in a child, such as `Request(Harness.check, config)`.

    The method's own signature gives the types of the arguments and of the answer, so mypy checks both ends.
    """

    def __init__(
        self,
        method: Callable[Concatenate[Target, Parameters], Answer],
        /,
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> None:
        self.name, self._call = method.__name__, (method, args, kwargs)

    def __call__(self, target: Target) -> Answer:
        method, args, kwargs = self._call
        return method(target, *args, **kwargs)


@dataclass(frozen=True)
class Surroundings:
    """What a child takes over from the job's process, where it may have changed since the server started."""

    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    folder: str = field(default_factory=os.getcwd)
    path: list[str] = field(default_factory=search_path)
    arguments: list[str] = field(default_factory=lambda: sys.argv[:])  # A module may parse them on import.

    def adopt(self) -> None:
        os.environ.clear()
        os.environ.update(self.environment | settings.CHILD_ENVIRONMENT)
        os.chdir(self.folder)
        sys.path[:], sys.argv[:] = self.path, self.arguments


@dataclass(frozen=True)
class _Heartbeat:
    """Says whose code the child is running, and starts the timeout again."""

    in_config: bool
    extra_s: float = 0.0
    voter: str | None = None


@dataclass(frozen=True)
class _Started:
    """A child's first message."""

    pid: int


class Child(Generic[Target]):
    """The parent's end. The child makes its target by calling `make_target` with its `Watcher`."""

    def __init__(
        self,
        server: ForkServer,
        surroundings: Surroundings,
        make_target: Callable[["Watcher"], Target],
        niceness: int = 0,
    ) -> None:
        self._server = server
        self._token, self._channel = server.fork()
        self._unread = 0
        self.pid: int | None = None
        self.is_alive, self.is_paused = True, False
        self._send((surroundings, make_target, niceness))

    def post(self, request: Request[Target, Any]) -> None:
        """Sends a request whose answer nobody waits for."""
        self._unread += 1
        self._send(request)

    def ask(
        self, request: Request[Target, Answer], *, timeout: float, is_cancelled: Callable[[], bool]
    ) -> Answer | Failure:
        """`timeout` is for each stretch of a config's own code. Cancelling a request kills the child."""
        began = time.monotonic()
        try:
            self.post(request)
            answer: Answer | Failure = self._wait(timeout, is_cancelled)
        except BaseException:
            self.kill()
            raise
        status = answer.cause.name if isinstance(answer, Failure) else "ok"
        log.debug("%s: %s after %.4f s", request.name, status, time.monotonic() - began)
        if isinstance(answer, Failure) and answer.ends_child:
            self.kill()
        return answer

    def pause(self, paused: bool) -> None:
        self.is_paused = paused
        self._server.signal(self._token, signal.SIGSTOP if paused else signal.SIGCONT)

    def kill(self) -> None:
        if self.is_alive:
            self.is_alive = False
            self._server.signal(self._token, signal.SIGKILL)
            self._channel.close()

    def join(self) -> None:
        """Waits for a killed child to be gone, and its memory with it."""
        self._server.exit_code(self._token)

    def _send(self, message: object) -> None:
        pickler = ForkingPickler(buffer := io.BytesIO())
        # Configs and shapes are often read-only views, which pickle refuses.
        pickler.dispatch_table = {**pickler.dispatch_table, MappingProxyType: lambda m: (dict, (m.copy(),))}
        pickler.dump(message)
        with contextlib.suppress(OSError):  # The child's death shows when its answer is read.
            self._channel.send_bytes(buffer.getbuffer())

    def _wait(self, timeout: float, is_cancelled: Callable[[], bool]) -> Any:
        heartbeat, waited, stopped = _Heartbeat(in_config=False), 0.0, 0.0
        while True:
            began = time.monotonic()
            try:
                has_message = self._channel.poll(0.02)
                message = self._channel.recv() if has_message else None
            except (EOFError, OSError):
                code = self._server.exit_code(self._token)
                # With no exit code, the fork server was killed, and took its children with it.
                was_killed = not self._server.is_usable if code is None else is_outside_signal(code)
                return self._lost(heartbeat, Cause.CRASHED, _how_it_ended(code), was_killed=was_killed)
            elapsed = min(time.monotonic() - began, 1.0)  # A longer gap means that the job was suspended.
            if isinstance(message, _Started):
                self.pid = message.pid
            elif isinstance(message, _Heartbeat):
                heartbeat, waited = message, -message.extra_s
            elif has_message:
                self._unread -= 1
                if not self._unread:
                    return message
            elif self.is_paused:
                pass
            elif waited + heartbeat.extra_s > _SILENT_SHARE * timeout and self._is_stopped():
                stopped += elapsed
            else:
                waited += elapsed
            if stopped > (timeout or _SETUP_TIMEOUT_S):
                return self._lost(heartbeat, Cause.CRASHED, "was stopped by a signal", was_killed=True)
            limit = timeout if heartbeat.in_config else max(timeout, _SETUP_TIMEOUT_S)
            if waited > limit:
                return self._lost(heartbeat, Cause.TIMEOUT, f"did not end within {limit:g} s")
            if is_cancelled():
                raise Cancelled

    def _is_stopped(self) -> bool:
        try:
            return self.pid is not None and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        except psutil.Error:
            return False

    def _lost(self, heartbeat: _Heartbeat, cause: Cause, what: str, *, was_killed: bool = False) -> Failure:
        if heartbeat.in_config:
            return Failure(cause, f"it {what}", ends_child=True, was_killed=was_killed, voter=heartbeat.voter)
        where = "" if cause is Cause.TIMEOUT else f"; see {self._server.log}"
        reason = f"outside the config's own code, its process {what}{where}"
        return Failure(Cause.UNCHECKED, reason, ends_child=True, was_killed=was_killed)


def _how_it_ended(code: int | None) -> str:
    if code is None or code >= 0:
        return "exited" if code is None else f"exited with status {code}"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name}" + (", as happens when memory runs out" if name == "SIGKILL" else "")


# The rest of this module runs in the child.


class Watcher:
    """Tells the parent whose code is running, so that only a config's own hang or crash counts against it."""

    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self.in_config = False
        self.shape: dict[str, Any] | None = None  # The shape that is running, for a failure to name.

    @contextlib.contextmanager
    def __call__(self, extra_s: float = 0.0, *, voter: str | None = None) -> Iterator[None]:
        """Goes around a config's own code, which may take the timeout and `extra_s` more."""
        self.in_config = voter is None  # A voter's exception only means that it abstains.
        self._channel.send_bytes(_pickled_heartbeat(True, extra_s, voter))
        yield
        self.leave_config()  # An exception skips this, so that it is still put down to the config.

    def leave_config(self) -> None:
        self.in_config = False
        self._channel.send_bytes(_pickled_heartbeat(False))


@functools.lru_cache(maxsize=16)  # Each run of a config sends two.
def _pickled_heartbeat(in_config: bool, extra_s: float = 0.0, voter: str | None = None) -> bytes:
    return pickle.dumps(_Heartbeat(in_config, extra_s, voter))


def serve(channel: Connection) -> None:
    """A child's main loop."""
    faulthandler.enable()  # A segfault leaves its Python stack in the log,
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # and no core file of gigabytes.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A KeyboardInterrupt would look like the config's error.
    with contextlib.suppress(OSError):
        channel.send(_Started(os.getpid()))
    surroundings, make_target, niceness = _receive(channel)
    surroundings.adopt()
    os.nice(niceness)
    watcher, pid = Watcher(channel), os.getpid()
    target = make_target(watcher)
    while True:
        request = _receive(channel)
        watcher.in_config, watcher.shape = False, None
        try:
            answer = request(target)
        except BaseException as error:  # A config may call sys.exit().
            answer = _failure_from(error, watcher)
        sys.stdout.flush()
        if os.getpid() != pid:
            os._exit(0)  # A config forked, and its child came back here.
        channel.send(answer)


def _receive(channel: Connection) -> Any:
    try:
        return channel.recv()
    except (EOFError, OSError):
        os._exit(0)


def _failure_from(error: BaseException, watcher: Watcher) -> Failure:
    """Decides whose fault an exception was, and whether this child can go on."""
    shape, is_dead = watcher.shape, _cuda_is_dead()
    if isinstance(error, Mismatch):
        trace = _traceback(error.__cause__) if error.__cause__ else None
        cause = Cause.OUTVOTED if isinstance(error, Outvoted) else Cause.WRONG
        return Failure(
            cause, error.at(shape), shape, trace, ends_child=is_dead, is_backward=error.is_backward
        )
    if isinstance(error, NotApplicable):
        return Failure(Cause.DECLINED, str(error) or "it declined", shape, is_certain=True)
    if isinstance(error, Unchecked | NoMajority):
        return Failure(Cause.UNCHECKED, str(error), shape, is_certain=True, ends_child=is_dead)
    line, trace = compilers.one_line(error), _traceback(error)
    print(trace, file=sys.stderr, flush=True)
    if compilers.was_killed(error):
        return Failure(Cause.CRASHED, line, shape, trace, ends_child=is_dead, was_killed=True)
    if not watcher.in_config and isinstance(error, InputError):
        return Failure(Cause.UNCHECKED, str(error), shape, error=error, is_certain=True)
    if not watcher.in_config:
        if not is_dead and compilers.diagnose(error) is Cause.OUT_OF_MEMORY:
            return Failure(Cause.OUT_OF_MEMORY, f"{NO_ROOM} ({line})", shape, trace)
        reason = f"the inputs or the reference raised {line}"
        return Failure(Cause.UNCHECKED, reason, shape, trace, raised=line, ends_child=is_dead)
    cause = Cause.CRASHED if is_dead else compilers.diagnose(error)
    # A compiler's refusal cannot be due to an earlier config. An interpreter's can, as it runs the code.
    is_certain = cause in compilers.REFUSALS and compilers.active_interpreter() is None
    return Failure(cause, line, shape, trace, is_certain=is_certain, ends_child=is_dead)


def _cuda_is_dead() -> bool:
    """After an illegal access or a device-side assert, every later CUDA call of the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def _traceback(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error))
    return text if len(text) < 8000 else f"{text[:5000]}\n...\n{text[-3000:]}"
