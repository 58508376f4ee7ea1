"""`veritune::launch`, the custom op that stands for a whole call in a compiled graph.

Torch cannot see into the op, so it learns the sizes of the results from the kernel's reference.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

from veritune.storage.errors import VerituneError
from veritune.storage.values import digest
from veritune.tuner.declare.call import Call
from veritune.tuner.scope.symbols import SYMBOLS, pinned

log = logging.getLogger("veritune")

_SCHEMA = "launch(str name, Tensor[] tensors, SymInt[] ints, Scalar[] floats) -> Tensor[]"
_KINDS = (torch.Tensor, torch.SymInt, torch.SymFloat)
_CONSTANTS = (int, float, str, type(None), torch.dtype, torch.device)
_CHANNELS_LAST = (0, 2, 3, 1)
_ops: dict[str, "CustomOp"] = {}  # A graph can hold only the name.


@dataclass
class CustomOp:
    """One way of calling one kernel.

    Attributes:
        leaves: The flattened arguments, with one of `_KINDS` in place of each that the graph supplies.
        structure: How to unflatten them.
        nesting: How the results are nested: None for a tensor, else (class, is a namedtuple, parts).
        layouts: Each result's dtype, and its axes from the outermost in memory.
    """

    run: Callable[..., Any]
    reference: Callable[..., Any]
    leaves: list[Any]
    structure: Any
    device: str
    autocast: torch.dtype | None
    name: str = ""
    nesting: Any = None
    layouts: list[tuple[torch.dtype, tuple[int, ...]]] = field(default_factory=list)

    def apply(self, function: Callable[..., Any], *operands: Sequence[Any]) -> Any:
        """Calls `run` or `reference` on the graph's operands, under the autocast that was traced."""
        supplied: dict[type, Iterator[Any]] = dict(zip(_KINDS, map(iter, operands), strict=True))
        leaves = [next(supplied[leaf]) if isinstance(leaf, type) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        if _autocast(self.device) == self.autocast:
            return function(*args, **kwargs)
        with torch.autocast(self.device, self.autocast, enabled=self.autocast is not None):
            return function(*args, **kwargs)


def register(
    identity: tuple[str, ...], run: Callable[..., Any], reference: Callable[..., Any], call: Call
) -> tuple[CustomOp, list[Any]] | None:
    """Makes an op of a traced call, and returns it with the operands that the graph must pass.

    None if the call needs gradients, takes or returns other objects, or its reference cannot be traced.
    """
    leaves, structure = pytree.tree_flatten((call.args, call.kwargs))
    leaves = [leaf if isinstance(leaf, _KINDS) else pinned(leaf) for leaf in leaves]
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if not tensors or not all(isinstance(leaf, (*_KINDS, *_CONSTANTS)) for leaf in leaves):
        return None
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return None
    template = [next((kind for kind in _KINDS if isinstance(leaf, kind)), leaf) for leaf in leaves]
    device = tensors[0].device.type
    op = CustomOp(run, reference, template, structure, device, _autocast(device))
    try:
        with tensors[0].fake_mode:  # type: ignore[attr-defined]
            results = reference(*call.args, **call.kwargs)
        op.nesting = _nesting(results)
        op.layouts = [(result.dtype, _order(result)) for result in _flat(results)]
    except Exception as error:
        log.info("%s is traced, and not made one op: %r", identity[0], error)
        return None
    # The name is the same in every process, so that compiled graphs can be cached on disk.
    signature = repr((identity, template, structure, op.autocast, op.layouts))
    op.name = f"{identity[0]}:{digest(signature.encode())}"
    while _ops.setdefault(op.name, op).run is not run:
        op.name += "+"
    _library()
    return op, [leaf for leaf in leaves if isinstance(leaf, (torch.Tensor, *SYMBOLS))]


def launch(name: str, nesting: Any, operands: Sequence[Any]) -> Any:
    """Puts a registered op in the graph. Dynamo traces this."""
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    ints = [each for each in operands if isinstance(each, int)]
    floats = [each for each in operands if isinstance(each, float)]
    return _nested(nesting, iter(torch.ops.veritune.launch(name, tensors, ints, floats)))


def _nested(nesting: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if nesting is None:
        return next(tensors)
    kind, is_namedtuple, inner = nesting
    parts = [_nested(part, tensors) for part in inner]
    return kind(*parts) if is_namedtuple else kind(tuple(parts))


def _nesting(results: Any) -> Any:
    if isinstance(results, torch.Tensor):
        return None
    if not isinstance(results, tuple | list):
        raise TypeError(f"its reference returns a {type(results).__name__}")
    return type(results), hasattr(results, "_make"), tuple(map(_nesting, results))


def _flat(results: Any) -> list[Any]:
    return (
        [leaf for part in results for leaf in _flat(part)] if isinstance(results, tuple | list) else [results]
    )


def _order(result: torch.Tensor) -> tuple[int, ...]:
    """The axes from the outermost in memory. A result is either channels-last or contiguous."""
    if result.dim() == 4 and not result.is_contiguous():
        with contextlib.suppress(RuntimeError):
            if result.is_contiguous(memory_format=torch.channels_last):
                return _CHANNELS_LAST
    return tuple(range(result.dim()))


def _autocast(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _empty(like: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    return torch.empty_permuted(like.shape, order, dtype=like.dtype, device=like.device)


def _fake_launch(name: str, *operands: Sequence[Any]) -> list[torch.Tensor]:
    """The op while it is compiled: empty tensors like the reference's results."""
    op = _ops[name]
    results = _flat(op.apply(op.reference, *operands))
    return [_empty(result, order) for result, (_, order) in zip(results, op.layouts, strict=True)]


def _real_launch(name: str, *operands: Sequence[Any]) -> list[torch.Tensor]:
    """The op when the graph runs: an ordinary call of the kernel."""
    op = _ops[name]
    results = _flat(op.apply(op.run, *operands))
    promised = [(dtype, len(order)) for dtype, order in op.layouts]
    if [isinstance(each, torch.Tensor) and (each.dtype, each.dim()) for each in results] != promised:
        raise VerituneError(
            f"{name.rpartition(':')[0]} and its reference differ in the number, dtypes or ranks of their "
            "results. torch.compile goes by the reference, so have it return what the kernel does."
        )
    # The graph assumes that each result is new memory, laid out as the reference's was.
    taken = {tensor.untyped_storage().data_ptr() for tensor in operands[0]}
    for index, (result, (_, order)) in enumerate(zip(results, op.layouts, strict=True)):
        memory = result.untyped_storage().data_ptr()
        is_laid_out = (result.permute(order) if order == _CHANNELS_LAST else result).is_contiguous()
        if memory in taken or result.storage_offset() or not is_laid_out:
            results[index] = _empty(result, order).copy_(result)
        taken.add(memory)
    return results


@functools.cache
def _library() -> torch.library.Library:
    """Defines the op, once. The cache keeps the library alive: torch drops its ops when it is freed."""
    library = torch.library.Library("veritune", "FRAGMENT")
    library.define(_SCHEMA, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    library.impl("launch", _real_launch, "CompositeExplicitAutograd")
    torch.library.register_fake("veritune::launch", _fake_launch, lib=library)
    return library
