"""The process that tunes on one device, as its parent sees it. The parent never runs a kernel's code."""

import contextlib
import json
import logging
import os
import socket
import subprocess
import sys
import time
from multiprocessing.connection import Connection

from veritune.tuner.service.queue import pids
from veritune.tuner.service.worker.messages import Ended, Gone, Interrupt, Misses, Ready, Setup
from veritune.tuner.service.worker.slots import Slot
from veritune.tuner.workers.spawner import search_path

log = logging.getLogger("veritune")

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from veritune.tuner.service.worker.executing import main; main(int(sys.argv[2]))"
)
_DROP_S = 5.0


class Executor:
    """It lives from job to job, and its fork server with it. It ends when its parent does."""

    def __init__(self, slot: Slot, setup: Setup) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, json.dumps(search_path()), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a kernel's module prints must not end up in the JSON.
                env=os.environ | dict(slot.environment),
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the parent's to handle.
            )
        self.channel = Connection(ours.detach())
        self.ready: Ready | None = None
        self.has_started, self._is_busy, self._kill_at = False, False, float("inf")
        self._send((slot.device, setup))

    @property
    def is_free(self) -> bool:
        return self.ready is not None and not self._is_busy

    def ask(self, request: object) -> None:
        self._is_busy = True
        self._send(request)

    def wind_down(self) -> None:
        self._send(Interrupt(1))

    def drop(self) -> None:
        """Ends the work at hand. The process is killed if it does not obey."""
        if self._is_busy:
            self._kill_at = time.monotonic() + _DROP_S
            self._send(Interrupt(2))

    def receive(self, seconds: float) -> object:
        """Its next message, or None. After `Gone` it is closed."""
        try:
            message = self.channel.recv() if self.channel.poll(seconds) else None
        except (EOFError, OSError):
            message = Gone("")
        if message is None and (self._process.poll() is not None or time.monotonic() > self._kill_at):
            message = None if self.channel.poll(0) else Gone("")  # A fork may keep the channel open.
        if isinstance(message, Gone):
            self.close()
            code = self._process.returncode
            return Gone(
                f"was killed by signal {-code}" if code < 0 else f"exited with status {code}", message.error
            )
        if isinstance(message, str):
            log.warning("%s", message)
            return None
        if isinstance(message, Ready):
            self.ready, self.has_started = message, True
        if isinstance(message, Ended | Misses):
            self._is_busy, self._kill_at = False, float("inf")
        return message

    def close(self) -> None:
        """It dies before its own workers do, or it would store their deaths as crashes of a config."""
        left = pids.descendants(self._process.pid) if self._process.poll() is None else []
        self._process.kill()
        self._process.wait()
        self.channel.close()
        self.ready, deadline = None, time.monotonic() + 3
        while any(map(pids.is_running, left)) and time.monotonic() < deadline:
            time.sleep(0.01)  # The fork server kills the rest.

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # Its death shows in `receive`.
            self.channel.send(message)
