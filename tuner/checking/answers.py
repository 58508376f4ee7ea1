"""What a run gave, from its result and its written arguments, as named values that can be compared."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from veritune.tuner.checking.copies import placement, same_bits
from veritune.tuner.declare.call import label, leaves
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.signature import Arguments
from veritune.tuner.scope.arguments import tensors_in


@dataclass(frozen=True)
class Answer:
    result: Any
    written: Arguments

    @classmethod
    def of(cls, declaration: Declaration, result: Any, arguments: Arguments) -> "Answer":
        return cls(result, {name: arguments[name] for name in (*declaration.outputs, *declaration.mutates)})

    def parts(self, *, result: bool = True, but: object = None) -> dict[str, Any]:
        """Less the written arguments that are in `but`."""
        parts, left_out = {}, {id(tensor) for tensor in tensors_in(but)}
        if result and self.result is not None:
            for path, value in leaves(self.result):
                parts[f"output {label((repr(path[0]), *path[1:])) if path else 0}"] = _comparable(value)
        for path, value in leaves(self.written):
            if id(value) not in left_out:
                parts[f'argument "{label(path)}"'] = _comparable(value)
        return parts

    def versions(self) -> list[int]:
        """Torch counts each write to a tensor, even one that changes no value."""
        return [tensor._version for tensor in tensors_in(self.written)]

    def returns_its_arguments(self) -> bool:
        """Whether the result is nothing, or only the written arguments again."""
        written = {_identity(tensor) for tensor in tensors_in(self.written)}
        return bool(self.written) and all(
            leaf is None or _identity(leaf) in written for _, leaf in leaves(self.result)
        )

    def whole(self, has_result: bool) -> Any:
        """What a custom `compare` is given: the result, or the written arguments where there is none."""
        if has_result:
            return self.result
        values = tuple(self.written.values())
        return values[0] if len(values) == 1 else values


def only_returns(answer: Answer, before: Arguments) -> bool:
    """Whether a reference returned the values for the written arguments, in place of writing them."""
    returned, written = tensors_in(answer.result), tensors_in(answer.written)
    originals = tensors_in([before[name] for name in answer.written])
    return (
        bool(written)
        and [tensor.shape for tensor in returned] == [tensor.shape for tensor in written]
        and all(map(same_bits, written, originals))
    )


def _identity(value: object) -> object:
    """Equal for a tensor and its `.data`."""
    return placement(value) or id(value)


def _comparable(value: Any) -> Any:
    if isinstance(value, float | np.ndarray | np.floating):
        value = torch.as_tensor(np.array(value))
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach().resolve_conj().resolve_neg()
    value = value if value.layout is torch.strided else value.to_dense()
    return torch.view_as_real(value) if value.is_complex() else value
