"""Making configs ready for a clock to read, on a case's arguments and under the timeout."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType

from veritune.storage.values import Config
from veritune.tuner.checking.case import Case
from veritune.tuner.timing.clock import Clock, Launch
from veritune.tuner.timing.measure import Read
from veritune.tuner.workers.watcher import Watcher


@dataclass(frozen=True)
class Reader:
    launch: Launch
    read: Read


def readers_for(case: Case, configs: Sequence[Config | None], clock: Clock, watch: Watcher) -> list[Reader]:
    """All on one copy of the arguments. None stands for the reference."""
    declaration, arguments = case.declaration, case.arena.load(None)
    call, stateful = declaration.signature.unbind(arguments), case.arena.stateful_views()

    def reset() -> None:
        for view in stateful:
            view.restore()

    def reader(config: Config | None) -> Reader:
        if config is None and declaration.reference:
            run = declaration.signature.prepare(declaration.reference, arguments)
        else:
            frozen = MappingProxyType(config or {})
            run = functools.partial(declaration.function, *call.args, **call.kwargs, config=frozen)
        launch, began = Launch(run, reset if stateful else None), time.monotonic()
        with watch():  # The first run may load code or grow the allocator.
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
