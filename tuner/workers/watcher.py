"""Telling the parent whose code is running, so that only a config's own hang or crash counts against it."""

import contextlib
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from veritune.tuner.workers.messages import Tick


class Watcher:
    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self.in_config = False
        self.shape: dict[str, Any] | None = None  # What is being run, for the evidence.

    @contextlib.contextmanager
    def __call__(self, extra_s: float = 0.0, *, voter: str | None = None) -> Iterator[None]:
        """Around a config's own code, which may take the timeout and `extra_s`."""
        self.in_config = voter is None  # A voter's exception only means that it abstains.
        self._channel.send(Tick(True, extra_s, voter))
        yield
        self.rest()  # Not on an exception, which is then still the config's when a verdict is made of it.

    def rest(self) -> None:
        self.in_config = False
        self._channel.send(Tick(False))
