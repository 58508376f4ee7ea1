"""What the operator asked of a command's workers."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from veritune.tuner.service.queue.models import Job, Worker
from veritune.tuner.service.worker.messages import Setup


@dataclass(frozen=True)
class Terms:
    setup: Setup
    burst: bool
    misses: Mapping[str, Any] | None  # The options to tune them with, if they are to be tuned.
    lease_s: float
    tell: Callable[[Worker, Job | None], None]  # Once when a worker is ready, and then of each job.
    stop: threading.Event = field(default_factory=threading.Event)
