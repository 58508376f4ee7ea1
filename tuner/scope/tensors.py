"""The tensors of a call that are not plain: those inside wrapper subclasses, and those that need gradients.

A wrapper subclass, such as DTensor or a quantised weight, has no memory of its own. It holds other tensors.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module

from veritune.tuner.declare.call import PLAIN_LEAVES, Path, children, label, leaves
from veritune.tuner.scope.symbols import is_traced


def inner_tensors(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """The tensors that a wrapper subclass holds, by their attributes' names. Empty for any other tensor."""
    if hasattr(tensor, "__tensor_flatten__"):
        held = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    elif type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ or is_traced(tensor):
        return {}
    else:
        held = {} if tensor.data_ptr() else vars(tensor)
    return {name: value for name, value in held.items() if isinstance(value, torch.Tensor)}


def children_and_modules(value: object) -> Mapping[Any, Any] | None:
    """Like `children`, with the modules that an object holds. A scope leaves their parameters out."""
    if type(value) in PLAIN_LEAVES:
        return None
    if isinstance(value, Module):
        modules: dict[str, Any] = {"_modules": value._modules} if value._modules else {}
    elif isinstance(value, torch.Tensor | Mapping) or not isinstance(getattr(value, "__dict__", None), dict):
        modules = {}
    else:
        modules = {name: part for name, part in vars(value).items() if isinstance(part, Module)}
    return {**(children(value) or {}), **modules} if modules else children(value)


def every_tensor(value: object, path: Path = ()) -> Iterator[tuple[Path, torch.Tensor]]:
    """Each tensor with its path, also in submodules. A wrapper is followed by the tensors that it holds."""
    for at, leaf in leaves(value, path, children_and_modules):
        if isinstance(leaf, torch.Tensor):
            yield at, leaf
            yield from every_tensor(inner_tensors(leaf), at)


def needing_gradients(arguments: object) -> tuple[str, ...]:
    """The labels of the tensors whose gradients autograd would track in a call. None do under no_grad."""
    tensors = every_tensor(arguments) if torch.is_grad_enabled() else ()
    return tuple(label(path) for path, tensor in tensors if tensor.requires_grad)
