"""Running a config's Python with its launches left out, to learn what the compile pool should build."""

import functools
import logging
from typing import Any

import torch

from veritune.storage.values import Config
from veritune.tuner import compilers
from veritune.tuner.checking.case import Case
from veritune.tuner.checking.guards import DispatchMode
from veritune.tuner.compilers.protocol import Trace
from veritune.tuner.workers import shipping
from veritune.tuner.workers.messages import Order

log = logging.getLogger("veritune")


class _NeedsResults(BaseException):
    """Not an Exception, so that the kernel's own handlers let it through."""


class _WithoutResults(DispatchMode):
    """Makes it harmless that nothing is launched: unfilled indices are 0, and no value is ever waited for."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._trace.launches and torch.Tag.data_dependent_output in func.tags:
            raise _NeedsResults
        made = func(*args, **(kwargs or {}))
        if "empty" in func.overloadpacket.__name__ and not made.is_floating_point():
            made.zero_()
        return made


@functools.lru_cache(maxsize=64)
def _packed(function: Any) -> bytes:
    # By value, so that sixteen compilers need not each import the package that it is from.
    return shipping.pack(function, jit_by_value=True)


def orders_for(case: Case, config: Config) -> list[Order]:
    """The binaries that a run would need and that are not cached. What is missed is compiled by the run."""
    trace = Trace()
    with compilers.KNOWN["triton"].trace(trace):
        try:
            with _WithoutResults(trace):
                case.declaration.run(case.arena.load(None), config)
        except (Exception, _NeedsResults) as error:
            log.debug("The trace ended early: %r", error)  # The real run will meet this, if it is real.
    case.synchronise()
    try:
        return [
            Order(b.key, _packed(b.function), shipping.pack(b.recipe, jit_by_value=True))
            for b in trace.missing
        ]
    except Exception as error:
        log.debug("A JIT function cannot be sent to the compile pool: %r", error)
        return []
