"""The first launch with a key: tune if asked to, then run what the kernel's own lookup gives."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from veritune.storage import settings
from veritune.storage.ranges import Bucket
from veritune.storage.records import Entry
from veritune.storage.values import Config, key_of, words
from veritune.tuner.autotune import journal, session
from veritune.tuner.autotune.configs import Table, table_of
from veritune.tuner.autotune.declaring import Extras, Launch, call_of, kernel_for
from veritune.tuner.declare.call import Call
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.lookup.scope import tensors_in
from veritune.tuner.platform import triton_autotuner

log = logging.getLogger("veritune")

_KERNELS = 64


class LeftToTriton(Exception):
    """A call cannot be taken over, and Triton's own tuner is to have it."""


@dataclass(frozen=True)
class Field:
    """The configs that pruning leaves for a call, and the kernel whose space they are."""

    allowed: Table
    timed: Table
    kernel: Kernel


class Chooser:
    def __init__(self, tuner: Any, extras: Extras, *, may_leave: bool) -> None:
        self.tuner, self.extras, self.may_leave = tuner, extras, may_leave
        self.name: str = extras.name or tuner.base_fn.__name__
        self._fields: dict[tuple[Any, ...], Field] = {}
        # By the call's identity: configs that a tune without a winner saw crash, hang or go wrong.
        self._shunned: dict[str, set[str]] = {}

    def field(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Field:
        allowed, timed = map(table_of, triton_autotuner.pruned(self.tuner, args, kwargs))
        if twice := sorted(kwargs.keys() & {name for config in timed.values() for name in config.kwargs}):
            raise ValueError(f"{self.name} is given {', '.join(twice)}, which its configs set. Leave it out.")
        if len(self._fields) >= _KERNELS:
            self._fields.clear()
        key = (*allowed, None, *timed)
        return self._fields.get(key) or self._fields.setdefault(
            key, Field(allowed, timed, kernel_for(self.tuner, self.extras, allowed, timed))
        )

    def peek(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        field, call = self.field(args, kwargs), call_of(_NO_LAUNCH, args, kwargs)
        entry = _entry(field, call) if self._has_a_choice(field) else None
        return field.allowed[key_of(entry.config)] if entry else next(iter(field.timed.values()))

    def for_a_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Bucket] | None:
        field, call = self.field(args, kwargs), call_of(_NO_LAUNCH, args, kwargs)
        if not self._has_a_choice(field):
            return None
        if (entry := _entry(field, call)) is None:
            journal.note(self.name, "left", "it has no entry, and is inside torch.compile")
            with contextlib.suppress(NotApplicable):
                field.kernel(*call.args, **call.kwargs)  # A miss like any other, with nothing launched.
            return None
        self._note(field, call, key := key_of(entry.config))
        return field.allowed[key], entry.bucket

    def tune_if_asked(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (current := session.current()) is None or not self._has_a_choice(
            field := self.field(args, kwargs)
        ):
            return
        call = call_of(_NO_LAUNCH, args, kwargs)

        identity = session.identity(field.kernel, call)

        def is_due() -> bool:
            entry = _entry(field, call)
            return identity not in current.outcomes and (entry is None or current.replaces(entry))

        if is_due():
            if _is_capturing():
                log.warning("%s is not tuned while a CUDA graph is captured. Call it once before.", self.name)
                return
            with session.turn(identity):
                if is_due():
                    from veritune.tuner.autotune.job import tune_launch

                    current.add(identity, tune_launch(self, field, grid, args, kwargs, current.options))
        if (outcome := current.outcomes.get(identity)) is not None:
            self._shunned[identity] = outcome.shunned
            if outcome.obstacle is not None and self.may_leave:
                raise LeftToTriton(outcome.obstacle)

    def launch(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, bool]:
        """Gives the config that ran, what its launch returned, and whether later calls may repeat it."""
        field = self.field(args, kwargs)
        if not self._has_a_choice(field):
            [config] = field.timed.values()
            journal.note(self.name, "single")
            return config, triton_autotuner.run(self.tuner.fn, config, grid, args, kwargs), True
        ran: list[tuple[Any, Any]] = []
        errors: list[Exception] = []

        def run(fn: Any, config: Config, _: object) -> None:
            if (key := key_of(config)) in shunned:
                raise NotApplicable("it failed while it was tuned")
            try:
                with _undone_on_failure(args, kwargs):
                    compiled = triton_autotuner.run(fn, field.allowed[key], grid, args, kwargs)
            except triton_autotuner.CANNOT_RUN as error:
                errors.append(error)
                raise NotApplicable(type(error).__name__) from error
            ran.append((key, compiled))

        call = call_of(Launch(run), args, kwargs)
        shunned = self._shunned.get(session.identity(field.kernel, call), set()) if self._shunned else set()
        try:
            field.kernel(*call.args, **call.kwargs)
        except NotApplicable:
            if errors:
                raise errors[0] from None
            log.warning("Every config of %s has failed a check on this call. Running the first.", self.name)
            key, config = next(iter(field.timed.items()))
            ran.append((key, triton_autotuner.run(self.tuner.fn, config, grid, args, kwargs)))
        [(key, compiled)] = ran
        if journal.is_kept():
            self._note(field, call, key)
        return field.allowed[key], compiled, session.current() is None or not _is_capturing()

    def _has_a_choice(self, field: Field) -> bool:
        return len(field.timed) > 1 or self.extras.reference is not None

    def _note(self, field: Field, call: Call, key: str) -> None:
        declaration, entry = field.kernel.declaration, _entry(field, call)
        is_served = entry is not None and key_of(entry.config) == key
        shape = words(declaration.shape_of(declaration.signature.bind(call)))
        identity = session.identity(field.kernel, call)
        journal.note(self.name, "served" if is_served else "missed", shape, identity)


_NO_LAUNCH = Launch(lambda *_: None)


def _entry(field: Field, call: Call) -> Entry | None:
    with contextlib.suppress(NotApplicable):
        return field.kernel.lookup(*call.args, **call.kwargs).entry
    return None


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def _undone_on_failure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """The interpreter finds that a config does not compile only after running the lines above the fault."""
    tensors = tensors_in([args, kwargs]) if settings.interpreting() else []
    saved = [(tensor.untyped_storage(), tensor.untyped_storage().clone()) for tensor in tensors]
    try:
        yield
    except triton_autotuner.CANNOT_RUN:
        for storage, contents in saved:
            storage.copy_(contents)
        raise
