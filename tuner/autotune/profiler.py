"""`veritune run --profile`: adds up the time of every kernel in a process, whoever launches it.

On a GPU, torch's profiler records them, and in Triton's interpreter each launch is timed. Only a total is
kept for each name, so memory does not grow as a program runs. The `watch_` functions are called as torch
and Triton are imported, so this module imports neither at its top.
"""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from veritune.storage import settings
from veritune.tuner.autotune import event_log
from veritune.tuner.autotune.main_thread import MainThreadCall

_WINDOW_S = 2.0  # The profiler's records are added up and dropped this often.
_LONGEST_WINDOW_S = 10.0  # The main thread may be waiting for others, which launch the kernels.


def watch_gpu(torch: ModuleType) -> None:
    """Profiles from the moment that the program starts to use CUDA, so that one which forks first can."""
    if event_log.is_enabled() and not settings.interpreting():
        torch.cuda._lazy_call(GpuProfiler(use_device="cuda", use_cpu=False).start)


def watch_loads(knobs: ModuleType) -> None:
    """Notes the kernels that Triton loads, because a profile shows only their names."""
    knobs.runtime.kernel_load_start_hook.add(lambda _module, _function, name, *_: _note_jit(name))


def watch_interpreter(interpreter: ModuleType) -> None:
    run = interpreter.InterpretedFunction.run

    @functools.wraps(run)
    def timed(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup") or not event_log.is_enabled():
            return run(self, *args, **kwargs)
        _note_jit(name := self.fn.__name__)
        interpreter.triton.runtime.jit.mangle_type(0)  # Its first call imports much of Triton.
        began = time.perf_counter_ns()
        result = run(self, *args, **kwargs)
        _count(name, time.perf_counter_ns() - began, is_interpreted=True)
        return result

    interpreter.InterpretedFunction.run = timed


class GpuProfiler:
    """Keeps torch's profiler running in short windows. `options` are those of `torch.autograd.profiler`.

    A profile must be stopped by the thread that started it, so a thread of its own does both. That thread
    never waits for the GPU, which would break a graph capture, so a kernel that is running as a window ends
    is not counted. A process can have only one profile. So this one stops while the program has its own,
    and then counts the kernels in that.

    The main thread waits in Python while a window ends. Stopping and starting torch's profiler during another
    thread's CUDA calls can crash the process, or spoil all later profiles.
    """

    def __init__(self, **options: Any) -> None:
        import torch

        self._options, self._main_thread_waits = options, MainThreadCall(self._wait_for_next_window)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        home, graph = torch.autograd.profiler, torch.cuda.CUDAGraph
        _wrap(home, "_prepare_profiler", before=self._pause)
        _wrap(home, "_disable_profiler", after=self._resume)
        _wrap(graph, "capture_begin", before=lambda: self._count_captures(1))
        _wrap(graph, "capture_end", after=lambda _: self._count_captures(-1))

    def start(self) -> None:
        """Returns once kernels are being recorded. It raises nothing, as it runs inside CUDA's start-up."""
        import torch

        with self._changed:
            try:
                self._profile = torch.autograd.profiler.profile(use_kineto=True, **self._options)
                if self._is_wanted:  # Kineto complains unless its first profile is on the program's thread.
                    self._begin()
                    torch._C._autograd._disable_profiler()
            except Exception as error:
                _note_failure(error)
                return
            self._is_alive = True
            threading.Thread(target=self._record, name="veritune-profiler", daemon=True).start()
            self._want(self._is_wanted)
        atexit.register(self._pause)
        # A child of multiprocessing exits without running atexit's functions.
        multiprocessing.util.Finalize(None, self._pause, exitpriority=0)

    def _reset(self) -> None:
        self._changed, self._captures = threading.Condition(), 0
        self._is_wanted, self._is_alive, self._is_recording, self._is_due = True, False, False, False

    def _pause(self) -> None:
        import torch

        if self._is_recording and not self._captures and torch.cuda.is_initialized():
            with contextlib.suppress(RuntimeError):  # The program may be ending on an error of the GPU's.
                for device in filter(torch.cuda.memory_reserved, range(torch.cuda.device_count())):
                    torch.cuda.synchronize(device)
        self._want(False)

    def _resume(self, programs_profile: Any) -> None:
        if not self._is_wanted:  # `emit_nvtx` also ends this way, and has no profile.
            self._want(True)
            _count_kernels(programs_profile)

    def _want(self, is_wanted: bool) -> None:
        with self._changed:
            self._is_wanted = is_wanted
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_recording == self._is_wanted or not self._is_alive)

    def _count_captures(self, change: int) -> None:
        with self._changed:
            self._captures = max(0, self._captures + change)

    def _record(self) -> None:
        from torch._C._autograd import _disable_profiler

        with self._changed:
            try:
                while self._changed.wait_for(lambda: self._is_wanted):
                    self._begin()
                    self._is_recording = True
                    self._changed.notify_all()
                    while self._is_wanted:
                        self._record_window()
                    _count_kernels(_disable_profiler())
                    self._is_recording = False
                    self._changed.notify_all()
            except Exception as error:
                _note_failure(error)
                self._is_alive = self._is_recording = False
                self._changed.notify_all()

    def _record_window(self) -> None:
        from torch._C._autograd import _disable_profiler

        def is_over() -> bool:
            return self._is_due or not self._is_wanted

        if not self._changed.wait_for(is_over, _WINDOW_S):
            self._main_thread_waits.request()
            self._changed.wait_for(is_over, _LONGEST_WINDOW_S - _WINDOW_S)
        if self._is_wanted and not self._captures:
            window = _disable_profiler()
            self._begin()  # First, so that few of other threads' kernels fall between two windows.
            _count_kernels(window)
        self._is_due = False
        self._changed.notify_all()

    def _wait_for_next_window(self) -> None:
        with self._changed:
            self._is_due = True
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: not (self._is_due and self._is_recording))
            finally:
                self._is_due = False

    def _begin(self) -> None:
        """Goes beneath `profile`, which waits for the GPU, and sets a flag that changes compiled code."""
        from torch._C._autograd import _enable_profiler, _prepare_profiler

        _prepare_profiler(self._profile.config(create_trace_id=True), self._profile.kineto_activities)
        _enable_profiler(self._profile.config(), self._profile.kineto_activities)


def _wrap(
    owner: Any,
    name: str,
    before: Callable[[], None] = lambda: None,
    after: Callable[[Any], None] = lambda _: None,
) -> None:
    """Replaces a function with one that first calls `before`, and gives its result to `after`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        before()
        after(result := original(*args, **kwargs))
        return result

    setattr(owner, name, wrapped)


def _count_kernels(profile: Any) -> None:
    from torch._C._autograd import DeviceType

    for event in profile.events():
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation():
            _count(event.name(), event.duration_ns())


def _count(name: str, nanoseconds: int, *, is_interpreted: bool = False) -> None:
    counts = _counts_of(name, is_interpreted, os.getpid())
    counts[0] += 1
    counts[1] += nanoseconds


@functools.cache
def _counts_of(name: str, is_interpreted: bool, _process: int) -> memoryview:
    tally = event_log.new_tally()
    event_log.record(name, "profiled", tally=tally.place, is_interpreted=is_interpreted)
    return tally.counts


def _note_failure(error: Exception) -> None:
    event_log.record("the profile", "note", f"torch's profiler failed, so kernels are missing: {error}")


def _note_jit(name: str) -> None:
    """Records a Triton kernel, and the `vt.tunable` kernel that is launching it, if one is."""
    plan_type = getattr(sys.modules.get("veritune.tuner.lookup.dispatch"), "LaunchPlan", None)
    for frame, _ in traceback.walk_stack(None) if plan_type else ():
        if frame.f_globals.get("__name__", "").startswith("veritune.tuner.lookup."):
            plan: Any = frame.f_locals.get("plan")
            if type(plan) is plan_type and not plan.query.declaration.is_autotuned:
                event_log.record(name, "jit", declared=plan.query.declaration.name, is_miss=plan.is_miss)
                return
    event_log.record(name, "jit")
