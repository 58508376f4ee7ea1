"""The first launch with a key: tune if asked to, then run what the kernel's own lookup gives."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch

from veritune.storage import settings
from veritune.storage.bucket import Bucket
from veritune.storage.values import Config, key_of
from veritune.tuner.autotune import journal, session, triton_autotuner
from veritune.tuner.autotune.declaring import Launch
from veritune.tuner.autotune.requests import Request
from veritune.tuner.declare.call import tensors_in
from veritune.tuner.declare.errors import NotApplicable

log = logging.getLogger("veritune")


def tune_if_asked(request: Request, grid: Any, *, may_leave: bool) -> session.Outcome | None:
    """Gives how this call's tune ended, now or earlier in the session. Triton may take it if `may_leave`."""
    if (current := session.current()) is None or not request.has_a_choice:
        return None
    if _is_due(request, current):
        if _is_capturing():
            log.warning("%s is not tuned while a CUDA graph is captured. Call it once before.", request.name)
            return None
        with session.turn(request.identity):
            if _is_due(request, current):  # Whoever had the turn before may have tuned it.
                from veritune.tuner.autotune.job import tune_launch

                if (outcome := tune_launch(request, grid, current, may_leave)) is not None:
                    current.add(request.identity, outcome)
    return current.outcomes.get(request.identity)


def is_put_off(request: Request) -> bool:
    """Whether a tune is still owed, as after a launch in a capture or one that wrote nothing."""
    current = session.current()
    return current is not None and request.has_a_choice and _is_due(request, current)


def _is_due(request: Request, current: session.Session) -> bool:
    if request.identity in current.outcomes:
        return False
    if (entry := request.entry()) is None or current.replaces(entry):
        return True
    return request.extras.reference is not None and entry.evidence != "reference"


def launch(request: Request, grid: Any, shunned: frozenset[str]) -> tuple[Any, Any]:
    """Runs the winner, else the first config that works. Gives the config and what its launch returned."""
    candidates, args, kwargs = request.candidates, request.args, request.kwargs
    ran: list[tuple[Any, Any]] = []
    errors: list[Exception] = []

    def run(config: Any) -> tuple[Any, Any]:
        return config, triton_autotuner.run(request.tuner.fn, config, grid, args, kwargs)

    def attempt(_fn: Any, config: Config, _arguments: object) -> None:
        if (key := key_of(config)) in shunned:
            raise NotApplicable("it failed while it was tuned")
        try:
            with _undone_on_failure([args, kwargs]):
                ran.append(run(candidates.allowed[key]))
        except triton_autotuner.CANNOT_RUN as error:
            errors.append(error)
            raise NotApplicable(type(error).__name__) from error
        _note(request, key)

    if not request.has_a_choice:
        journal.note(request.name, "single")
        return run(request.first)
    with contextlib.suppress(NotApplicable):
        request.call_kernel(Launch(attempt))
        return ran[0]
    if errors:
        raise errors[0]
    log.warning("Every config of %s has failed a check on this call. Running the first.", request.name)
    return run(request.first)


def for_a_graph(request: Request) -> tuple[Any, Bucket] | None:
    """The winner, with the keys that it holds for."""
    if not request.has_a_choice:
        return None
    if (entry := request.entry()) is None:
        journal.note(request.name, "left", "it has no entry, and is inside torch.compile")
        with contextlib.suppress(NotApplicable):
            request.call_kernel()  # A miss like any other, with nothing launched.
        return None
    _note(request, key := key_of(entry.config))
    return request.candidates.allowed[key], entry.bucket


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _note(request: Request, key: str) -> None:
    if journal.is_kept():
        is_served = (entry := request.entry()) is not None and key_of(entry.config) == key
        journal.note(request.name, "served" if is_served else "missed", request.words, request.identity)


@contextlib.contextmanager
def _undone_on_failure(arguments: object) -> Iterator[None]:
    """The interpreter finds that a config does not compile only after running the lines above the fault."""
    tensors = tensors_in(arguments) if settings.interpreting() else []
    saved = [(tensor.untyped_storage(), tensor.untyped_storage().clone()) for tensor in tensors]
    try:
        yield
    except triton_autotuner.CANNOT_RUN:
        for storage, contents in saved:
            storage.copy_(contents)
        raise
