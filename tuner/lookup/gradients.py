"""The warning for a call that needs gradients from an entry whose backward pass was not checked."""

from collections.abc import Sequence

from veritune.storage.records import Entry
from veritune.storage.wording import listing
from veritune.tuner.declare.call import Arguments
from veritune.tuner.lookup.choice import Query
from veritune.tuner.scope.tensors import every_tensor


class GradientWarning(UserWarning):
    """A call needs gradients from a config whose backward pass was not checked."""


class UncheckedGradients:
    """The gradients that a call needs and its entry does not cover. It is false if there are none.

    It is made before the launch, to tell the history that the kernel adds from that which came with the call.
    """

    def __init__(self, entry: Entry | None, arguments: Arguments, needed: Sequence[str]) -> None:
        self._arguments = arguments
        self._labels = [each for each in needed if each not in entry.backward] if entry and needed else []
        self._before = _histories(arguments) if self._labels else set()

    def __bool__(self) -> bool:
        return bool(self._labels)

    def warning(self, call: Query, result: object) -> GradientWarning | None:
        """None if neither the result nor an argument that was written has a gradient."""
        if not self or _histories([result, self._arguments]) <= self._before:
            return None
        names = listing([f'"{label}"' for label in self._labels[:3]])
        return GradientWarning(
            f"{call} needs the gradient of {names}, and the backward pass of its stored config was not "
            "checked for that. Tune it on arguments that require grad."
        )


def _histories(tree: object) -> set[object]:
    return {tensor.grad_fn for _, tensor in every_tensor(tree) if tensor.grad_fn is not None}
