"""Making configs ready for a clock to read, on a case's arguments and under the timeout."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType

from veritune.storage.values import Config
from veritune.tuner.checking.case import Case
from veritune.tuner.timing import Clock, Read, TimedCall
from veritune.tuner.workers.watcher import Watcher


@dataclass(frozen=True)
class Reader:
    launch: TimedCall
    read: Read


def readers_for(case: Case, configs: Sequence[Config | None], clock: Clock, watch: Watcher) -> list[Reader]:
    """All on one copy of the arguments. None stands for the reference."""
    declaration, arguments = case.declaration, case.arena.load(None)
    call, reset = declaration.signature.unbind(arguments), case.arena.make_reset()

    def reader(config: Config | None) -> Reader:
        if config is None and declaration.reference:
            run = declaration.signature.prepare(declaration.reference, arguments)
        else:
            frozen = MappingProxyType(config or {})
            run = functools.partial(declaration.function, *call.args, **call.kwargs, config=frozen)
        launch, began = TimedCall(run, reset), time.monotonic()
        with watch():  # The first run may load code or grow the allocator.
            if reset:
                reset()
            run()
            case.synchronise()
        run_s = time.monotonic() - began

        def read(count: int) -> list[float]:
            # The timeout is for one run. A clock takes several, and may take them again.
            with watch(extra_s=6 * count * run_s):
                return clock.read(launch, count)

        return Reader(launch, read)

    return [reader(config) for config in configs]
