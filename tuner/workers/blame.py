"""From an exception in a child to a verdict: whose fault it was, and whether the child can go on."""

import sys

import torch

from veritune.storage.errors import InputError
from veritune.storage.values import words
from veritune.tuner import compilers
from veritune.tuner.checking.mismatch import Mismatch, Unchecked
from veritune.tuner.checking.reference import NoMajority
from veritune.tuner.compilers import one_line
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.workers.messages import Verdict, trace_of
from veritune.tuner.workers.watcher import Watcher


def verdict_on(error: BaseException, watch: Watcher) -> Verdict:
    shape, line, trace = watch.shape, one_line(error), trace_of(error)
    is_dead = _cuda_is_dead()
    if isinstance(error, Mismatch):
        cause = trace_of(error.__cause__) if error.__cause__ else None
        return Verdict("wrong", error.at(words(shape or {})), trace=cause, shape=shape, ends_child=is_dead)
    if isinstance(error, NotApplicable):
        return Verdict("skipped", str(error) or "it declined", shape=shape, is_certain=True)
    if isinstance(error, Unchecked | NoMajority):
        return Verdict("unchecked", str(error), shape=shape, is_certain=True, ends_child=is_dead)
    print(trace, file=sys.stderr, flush=True)
    if not watch.in_config:
        if isinstance(error, InputError):
            return Verdict("unchecked", str(error), value=error, shape=shape, is_certain=True)
        reason = f"the inputs or the reference raised {line}"
        return Verdict("unchecked", reason, raised=line, trace=trace, shape=shape, ends_child=is_dead)
    if is_dead:
        return Verdict("crashed", line, trace=trace, shape=shape, ends_child=True)
    return Verdict("failed", line, trace=trace, shape=shape, is_certain=compilers.did_not_compile(error))


def _cuda_is_dead() -> bool:
    """After an illegal access or a device-side assert, every later CUDA call of the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
