"""A cheap key for a launch, equal only for calls of one scope, one shape and one binary.

Which checks an argument needs follows from its name and its type. So, like Triton's own binder, this writes
one expression for each way of calling a kernel, and a launch only evaluates it.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend
from triton.runtime import driver
from triton.runtime.jit import JITFunction

_FORMS = 256
# A tensor's sizes are in no scope and no binary, so a new length finds the old key.
_LAYOUT = "{0}.is_contiguous() and {0}.numel() < 2**31 or layout({0})"
_Layout = Callable[[torch.Tensor], Hashable]
_Keyer = Callable[..., tuple[Hashable, tuple[Any, ...]]]


def current_device(jit: Any) -> Callable[[], Any]:
    """Gives the device that Triton would launch on. The interpreter has only one."""
    if not isinstance(jit, JITFunction):
        return int
    ask = driver.active.get_current_device
    if ask is not torch.cuda.current_device:
        return ask  # type: ignore[no-any-return]
    torch.cuda.init()
    return torch._C._cuda_getDevice


class Keys:
    """`exact` names the arguments whose values count. Of other numbers, only what Triton specialises on.

    `layout` tells apart tensors that are huge or not contiguous. A binary does not depend on that.
    """

    def __init__(self, jit: Any, exact: Iterable[str] = (), layout: _Layout = lambda _: None) -> None:
        self._jit, self._layout = jit, layout
        parameters = jit.fn.__annotations__.items()
        constant = {name for name, annotation in parameters if "constexpr" in str(annotation)}
        self._loose = set(jit.arg_names) - constant - set(exact)
        self._keyers: dict[tuple[Any, ...], _Keyer] = {}
        self._latest: dict[Hashable, _Keyer] = {}

    def of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, tuple[Any, ...]]:
        """The key, or None if there can be none; and the call's values, with addresses for tensors."""
        values = (*args, *kwargs.values()) if kwargs else args
        names = (len(args), *kwargs) if kwargs else len(args)
        try:
            # Calls that name the same arguments mostly have the same types too. A keyer checks those.
            if (keyer := self._latest.get(names)) is not None and (found := keyer(*values)):
                return found
            form = (*kwargs, *map(type, values))
            keyer = self._latest[names] = self._keyers.get(form) or self._add(form, len(args), len(kwargs))
            return keyer(*values)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            return None, values  # Triton's own launch says what is wrong, if anything is.

    def _add(self, form: tuple[Any, ...], positional: int, named: int) -> _Keyer:
        jit, device = self._jit, current_device(self._jit)
        backend = jit.device_caches[device()][3] if isinstance(jit, JITFunction) else BaseBackend
        is_by_alignment = getattr(backend, "supports_native_tensor_specialization", False)
        names = [*(jit.arg_names + [""] * positional)[:positional], *form[:named]]
        given, parts, raw = [], [], []
        for number, (name, kind) in enumerate(zip(names, form[named:], strict=True)):
            given.append(value := f"a{number}")
            raw.append(f"p{number}" if issubclass(kind, torch.Tensor) else value)
            specialised = f"specialise(backend, {value}, False, True, True)"
            if issubclass(kind, torch.Tensor):
                parts += [f"{value}.dtype", f"(p{number} := {value}.data_ptr()) & 15"]
                parts += [f"{value}.get_device()", _LAYOUT.format(value)]
                parts += [] if is_by_alignment else [specialised]
            elif kind in (int, float) and name in self._loose:
                parts.append(specialised)
            elif kind in (int, float, bool, str):
                parts.append(value)
            elif kind is not type(None):
                parts += [f"describe({value}, {name not in self._loose}, layout)"]
                parts += [specialised] if name in self._loose else []
        guard = "".join(f"type({value}) is type_{value} and " for value in given)
        source = f"lambda {', '.join(given)}: {guard}((form, device(), {_listed(parts)}), ({_listed(raw)}))"
        scope = {"form": object(), "device": device, "backend": backend, "describe": _describe}
        scope |= {f"type_{value}": kind for value, kind in zip(given, form[named:], strict=True)}
        if len(self._keyers) >= _FORMS:
            self._keyers.clear()
            self._latest.clear()
        # The text holds nothing of the caller's: only numbered names.
        keyer: _Keyer = eval(source, scope | {"specialise": native_specialize_impl, "layout": self._layout})
        return self._keyers.setdefault(form, keyer)


def _listed(parts: list[str]) -> str:
    return "".join(f"{part}, " for part in parts)


def _describe(value: Any, is_exact: bool, layout: _Layout) -> object:
    """What a scope or a shape can hold of a tuple, a tensor descriptor, a dtype or the like."""
    if isinstance(value, torch.Tensor):
        is_plain = value.is_contiguous() and value.numel() < 2**31
        return value.dtype, value.data_ptr() & 15, value.device, is_plain or layout(value)
    if isinstance(value, tuple | list):
        return type(value), *[_describe(part, is_exact, layout) for part in value]
    if isinstance(base := getattr(value, "base", None), torch.Tensor):
        padding = getattr(value, "padding", None) if dataclasses.is_dataclass(value) else value.dtype
        return _describe(base, is_exact, layout), padding
    if type(value) in (int, float) and not is_exact:
        return None
    hash(value)
    return type(value), value
