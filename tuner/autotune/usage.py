"""Estimates the GPU time that goes to each key: its launches, times the time of one.

That time is the entry's, or else that of the key's first launch. So a later launch only adds one to a
count, which neither slows a step nor disturbs a profiler or a CUDA graph.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from triton import knobs
from triton.runtime.jit import mangle_type

from veritune.storage import settings
from veritune.storage.values import Shape, key_of
from veritune.tuner.autotune import autotuner, event_log
from veritune.tuner.autotune.kernel import AutotunedCall, stored_config
from veritune.tuner.declare.errors import NotApplicable

_LEAD_CYCLES = 2_000_000  # About a millisecond.


class Usage:
    """How often this process has launched one key, and the `time_us` of one launch, once that is known."""

    def __init__(self, kernel: str, identity: str) -> None:
        self.kernel, self.identity, self.tally = kernel, identity, event_log.new_tally()
        self.time_us: float | None = None

    @property
    def launches(self) -> int:
        return self.tally.counts[0]

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Times the last kernel that is launched within it, unless a time is known or none is wanted."""
        if self.time_us is not None or event_log.mode() in ("check", "profile"):
            yield
        elif settings.interpreting():
            mangle_type(0)  # Its first call imports much of Triton, which is no part of a kernel's time.
            began = time.perf_counter()
            yield
            self.time_us = (time.perf_counter() - began) * 1e6
        else:
            with _between_events() as events:
                yield
            if events:
                events[1].synchronize()
                self.time_us = events[0].elapsed_time(events[1]) * 1e3

    def rehearse(self, call: AutotunedCall, grid: Any) -> None:
        """Times the config that would run if the call were not tuned, on copies of its arguments."""
        from veritune.tuner.checking.copies import copy_arguments

        with contextlib.suppress(NotApplicable, torch.OutOfMemoryError):
            planned = call.allowed[key_of(call.kernel.plan(call.arguments).choice.config)]
            copies = copy_arguments({"args": call.args, "kwargs": call.kwargs})
            for config in (planned, *call.timed.values()):
                with contextlib.suppress(*autotuner.CANNOT_RUN), self.timing():
                    autotuner.launch_config(call.tuner.fn, config, grid, copies["args"], copies["kwargs"])
                    return

    def note_launch(self, call: AutotunedCall | None, config: Any, binary: str) -> None:
        """Counts a launch that the adapter had not cached. `binary` is the kernel's name in a profile."""
        self.tally.counts[0] += 1
        facts = {"shape": dict(_shape_of(call)), "config": stored_config(config), "binary": binary}
        tally, time_us = self.tally.place, self.time_us
        event_log.record(self.kernel, "launched", "", self.identity, tally=tally, time_us=time_us, **facts)


def usage_of(kernel: str, call: AutotunedCall | None) -> Usage:
    """The usage of a call's key. `call` is None if veritune cannot describe it."""
    if call is None or not call.has_a_choice:
        return _usage(kernel, identity_of(call))
    usage = _usage(kernel, call.identity)
    if (entry := call.entry()) is not None:
        usage.time_us = entry.time_us
    return usage


def identity_of(call: AutotunedCall | None) -> str:
    """Tells a kernel's keys apart, also where there is one config, and so no need to fingerprint its code."""
    return call.identity if call is not None and call.has_a_choice else key_of(_shape_of(call))


_usage = functools.lru_cache(maxsize=4096)(Usage)
os.register_at_fork(after_in_child=_usage.cache_clear)


def _shape_of(call: AutotunedCall | None) -> Shape:
    with contextlib.suppress(Exception):  # A key that cannot be stored must not stop a launch that works.
        return {} if call is None else call.shape
    return {}


@contextlib.contextmanager
def _between_events() -> Iterator[list[torch.cuda.Event]]:
    """Records CUDA events in Triton's launch hooks, so that compiling and loading are not between them.

    The list stays empty in a graph capture, and if a profiler has replaced the chains of hooks.
    """
    thread, chains = threading.get_ident(), (knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook)
    events: list[torch.cuda.Event] = []

    def mark(end: int, _launch: object) -> None:
        if threading.get_ident() == thread and not torch.cuda.is_current_stream_capturing():
            if not events:
                events.extend(torch.cuda.Event(enable_timing=True) for _ in chains)
                events[1].record()  # An event is created by its first use, which must not be timed.
            if not end:
                torch.cuda._sleep(_LEAD_CYCLES)  # Or the host's time to launch would count as the kernel's.
            events[end].record()

    with contextlib.ExitStack() as stack:
        for end, chain in enumerate(chains if all(hasattr(each, "add") for each in chains) else ()):
            chain.add(hook := functools.partial(mark, end))
            stack.callback(chain.remove, hook)
        yield events
