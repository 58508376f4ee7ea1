"""One call of an autotuned function, put in the terms of a kernel."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

from veritune.storage.bounded import Bounded
from veritune.storage.records import Entry
from veritune.storage.values import Shape, canonical, digest, words
from veritune.tuner.autotune import triton_autotuner
from veritune.tuner.autotune.configs import Table, table_of
from veritune.tuner.autotune.declaring import AutotunedKernel, Extras, Launch, call_of, kernel_for
from veritune.tuner.declare.buckets import rule_from_environment
from veritune.tuner.declare.call import Arguments
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.scope import devices
from veritune.tuner.scope.arguments import describe_arguments, device_of

_NO_LAUNCH = Launch(lambda *_: None)


@dataclass(frozen=True)
class Candidates:
    """The configs that pruning leaves for a call, and the kernel whose space they are."""

    allowed: Table
    timed: Table
    kernel: AutotunedKernel


class Request:
    """`kernels` is kept by the caller from one request to the next, by the configs that each has."""

    def __init__(
        self,
        tuner: Any,
        extras: Extras,
        kernels: Bounded[tuple[str, ...], AutotunedKernel],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.tuner, self.extras, self.args, self.kwargs = tuner, extras, args, kwargs
        self.name: str = extras.name or tuner.base_fn.__name__
        allowed, timed = triton_autotuner.pruned(tuner, args, kwargs)
        if twice := sorted(kwargs.keys() & {name for config in timed for name in config.kwargs}):
            raise ValueError(f"{self.name} is given {', '.join(twice)}, which its configs set. Leave it out.")
        tables = (table := table_of(allowed)), table if timed is allowed else table_of(timed)
        key = (*tables[0], "", *tables[1])
        kernel = kernels.get(key) or kernels.put(key, kernel_for(tuner, extras, *tables))
        self.candidates = Candidates(*tables, kernel)
        self.first = timed[0]
        self.has_a_choice = len(self.candidates.timed) > 1 or extras.reference is not None

    @functools.cached_property
    def arguments(self) -> Arguments:
        return self.candidates.kernel.declaration.signature.bind(call_of(_NO_LAUNCH, self.args, self.kwargs))

    @functools.cached_property
    def shape(self) -> Shape:
        return self.candidates.kernel.declaration.shape_of(self.arguments)

    @property
    def words(self) -> str:
        return words(self.shape) or "its one key"

    @functools.cached_property
    def identity(self) -> str:
        """Equal, in every process, for the calls that one tune is for."""
        kernel, arguments = self.candidates.kernel, self.arguments
        # Checks across a bucket may cut it back, and what they leave out is then tuned by itself.
        bucket = kernel.declaration.buckets.of(self.shape, rule_from_environment())
        place = self.shape if self.extras.inputs else bucket
        scope = [
            kernel.code.digest,
            devices.describe(device_of(arguments)).name,
            describe_arguments(arguments),
        ]
        return digest(canonical([self.name, scope, place, list(self.candidates.timed)]))

    def entry(self) -> Entry | None:
        call = call_of(_NO_LAUNCH, self.args, self.kwargs)
        with contextlib.suppress(NotApplicable):
            return self.candidates.kernel.lookup(*call.args, **call.kwargs).entry
        return None

    def call_kernel(self, launch: Launch = _NO_LAUNCH) -> None:
        call = call_of(launch, self.args, self.kwargs)
        self.candidates.kernel(*call.args, **call.kwargs)
