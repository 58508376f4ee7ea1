"""A call as one op of a graph. The compiler learns the sizes of its results from a reference."""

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
from veritune.tuner.scope.symbols import SYMBOLS, pinned

log = logging.getLogger("veritune")

_SCHEMA = "launch(str name, Tensor[] tensors, SymInt[] ints, Scalar[] floats) -> Tensor[]"
_KINDS = (torch.Tensor, torch.SymInt, torch.SymFloat)
_CONSTANTS = (int, float, str, type(None), torch.dtype, torch.device)
_CHANNELS_LAST = (0, 2, 3, 1)
_ops: dict[str, "Op"] = {}


@dataclass
class Op:
    """`leaves` are the arguments, with one of `_KINDS` in place of each that the graph supplies."""

    run: Callable[..., Any]
    reference: Callable[..., Any]
    leaves: list[Any]
    structure: Any
    device: str
    autocast: torch.dtype | None
    name: str = ""
    results: Any = None  # None for a tensor; else a class, whether it is a namedtuple, and its parts
    layouts: list[tuple[torch.dtype, tuple[int, ...]]] = field(default_factory=list)

    def apply(self, function: Callable[..., Any], *operands: Sequence[Any]) -> Any:
        supplied: dict[type, Iterator[Any]] = dict(zip(_KINDS, map(iter, operands), strict=True))
        leaves = [next(supplied[leaf]) if isinstance(leaf, type) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        if _autocast(self.device) == self.autocast:
            return function(*args, **kwargs)
        with torch.autocast(self.device, self.autocast, enabled=self.autocast is not None):
            return function(*args, **kwargs)


@dataclass(frozen=True)
class Registered:
    name: str
    results: Any
    operands: list[Any]


def register(
    identity: tuple[str, ...],
    run: Callable[..., Any],
    reference: Callable[..., Any],
    args: Any,
    kwargs: Any,
) -> Registered | None:
    """None if the call needs gradients, takes or gives other objects, or the reference cannot be traced."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    leaves = [leaf if isinstance(leaf, _KINDS) else pinned(leaf) for leaf in leaves]
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if not tensors or not all(isinstance(leaf, (*_KINDS, *_CONSTANTS)) for leaf in leaves):
        return None
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return None
    blanks = [next((kind for kind in _KINDS if isinstance(leaf, kind)), leaf) for leaf in leaves]
    device = tensors[0].device.type
    op = Op(run, reference, blanks, structure, device, _autocast(device))
    try:
        with tensors[0].fake_mode:  # type: ignore[attr-defined]
            results = reference(*args, **kwargs)
        op.results = _outline(results)
        op.layouts = [(result.dtype, _order(result)) for result in _flat(results)]
    except Exception as error:
        log.info("%s is traced, and not made one op: %r", identity[0], error)
        return None
    # The same in every process, so that compiled graphs can be cached on disk.
    op.name = f"{identity[0]}:{digest(repr((identity, blanks, structure, op.autocast, op.layouts)).encode())}"
    while _ops.setdefault(op.name, op).run is not run:
        op.name += "+"
    _library()
    operands = [leaf for leaf in leaves if isinstance(leaf, (torch.Tensor, *SYMBOLS))]
    return Registered(op.name, op.results, operands)


def call(name: str, results: Any, operands: Sequence[Any]) -> Any:
    """Dynamo traces this."""
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    ints = [each for each in operands if isinstance(each, int)]
    floats = [each for each in operands if isinstance(each, float)]
    return _filled(results, iter(torch.ops.veritune.launch(name, tensors, ints, floats)))


def _filled(outline: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if outline is None:
        return next(tensors)
    kind, is_namedtuple, outlines = outline
    parts = [_filled(part, tensors) for part in outlines]
    return kind(*parts) if is_namedtuple else kind(tuple(parts))


def _outline(results: Any) -> Any:
    if isinstance(results, torch.Tensor):
        return None
    if not isinstance(results, tuple | list):
        raise TypeError(f"its reference returns a {type(results).__name__}")
    return type(results), hasattr(results, "_make"), tuple(map(_outline, results))


def _flat(results: Any) -> list[Any]:
    return (
        [leaf for part in results for leaf in _flat(part)] if isinstance(results, tuple | list) else [results]
    )


def _order(result: torch.Tensor) -> tuple[int, ...]:
    """Its axes from the outermost in memory."""
    if result.dim() == 4 and not result.is_contiguous():
        with contextlib.suppress(RuntimeError):
            if result.is_contiguous(memory_format=torch.channels_last):
                return _CHANNELS_LAST
    return tuple(range(result.dim()))


def _autocast(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _empty(like: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    return torch.empty_permuted(like.shape, order, dtype=like.dtype, device=like.device)


def _describe(name: str, *operands: Sequence[Any]) -> list[torch.Tensor]:
    op = _ops[name]
    results = _flat(op.apply(op.reference, *operands))
    return [_empty(result, order) for result, (_, order) in zip(results, op.layouts, strict=True)]


def _launch(name: str, *operands: Sequence[Any]) -> list[torch.Tensor]:
    op = _ops[name]
    results = _flat(op.apply(op.run, *operands))
    promised = [(dtype, len(order)) for dtype, order in op.layouts]
    if [isinstance(each, torch.Tensor) and (each.dtype, each.dim()) for each in results] != promised:
        raise VerituneError(
            f"{name.rpartition(':')[0]} and its reference differ in the number, dtypes or ranks of their "
            "results. torch.compile goes by the reference, so have it return what the kernel does."
        )
    # The graph takes each result for new memory, laid out as it was promised.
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
    library = torch.library.Library("veritune", "FRAGMENT")
    library.define(_SCHEMA, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    library.impl("launch", _launch, "CompositeExplicitAutograd")
    torch.library.register_fake("veritune::launch", _describe, lib=library)
    return library
