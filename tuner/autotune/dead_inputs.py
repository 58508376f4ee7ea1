"""Serves a winner that uses an input as workspace, to the callers that never read that input again.

Such a winner is stored in a scope of its own, whose conditions name the dead inputs. Any other caller gets
the key's ordinary winner. docs/autotune-rules.md has the rules.
"""

import gc
from dataclasses import dataclass
from typing import Any

from veritune.storage.database import Database
from veritune.tuner.autotune.kernel import AutotunedCall, triton_parameter
from veritune.tuner.autotune.liveness import InputWatch
from veritune.tuner.lookup import serving
from veritune.tuner.scope.conditions import dead_inputs_in


@dataclass(frozen=True)
class DeadInputs:
    """The inputs that one key's configs may overwrite, by their `names` in its kernel. It holds no tensor."""

    kernel: str
    identity: str
    names: tuple[str, ...]
    parameters: tuple[str, ...]  # Those of the Triton function.

    @classmethod
    def of(cls, call: AutotunedCall, names: tuple[str, ...]) -> "DeadInputs":
        return cls(call.name, call.identity, names, tuple(call.tuner.arg_names))

    @classmethod
    def stored_for(cls, call: AutotunedCall) -> "DeadInputs | None":
        """Those under which the call has another entry. Its ordinary entry says if there may be any."""

        def in_any_scope(database: Database) -> list[tuple[str, ...]]:
            return sorted({dead_inputs_in(index.scope.conditions) for index in database.indexes(call.name)})

        entry = call.entry()
        for names in [entry.origin.disputed] if entry else serving.database().evaluate(in_any_scope):
            if names and call.assuming_dead(names).entry() is not None:
                return cls.of(call, names)
        return None

    def watch_after_job(self, call: AutotunedCall) -> InputWatch | None:
        """Like `watch`. What a job has left in cycles must not count as holding the inputs."""
        if (watch := self.watch(call.args, call.kwargs)) is None:
            gc.collect()
        return watch or self.watch(call.args, call.kwargs)

    def watch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> InputWatch | None:
        """A watch for a launch that is about to be made, or None if its inputs cannot be watched."""
        given = dict(zip(self.parameters, args, strict=False)) | kwargs
        inputs = {name: given.get(name) for name in map(triton_parameter, self.names)}
        return InputWatch.of(self.kernel, self.identity, inputs)
