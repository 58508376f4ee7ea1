"""A kernel's parameters, and calling an author's other functions with a call's arguments."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from veritune.tuner.declare.call import Call
from veritune.tuner.declare.errors import DeclarationError

Arguments = dict[str, Any]
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def declared_parameters(function: Callable[..., Any]) -> list[Parameter] | None:
    """None for a function that will not say, as torch's own do not."""
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None


def parameters_of(function: Callable[..., Any]) -> list[Parameter] | None:
    """A function's parameters; None if it takes `*args` or `**kwargs`, or will not say."""
    parameters = declared_parameters(function)
    return None if any(parameter.kind in _VARIADIC for parameter in parameters or ()) else parameters


def _by_name(parameters: list[Parameter], arguments: Arguments) -> Call:
    given = [parameter for parameter in parameters if parameter.name in arguments]
    return Call(
        *(arguments[p.name] for p in given if p.kind is Parameter.POSITIONAL_ONLY),
        **{p.name: arguments[p.name] for p in given if p.kind is not Parameter.POSITIONAL_ONLY},
    )


def call_by_name(function: Callable[..., Any], parameters: list[Parameter], arguments: Arguments) -> Any:
    call = _by_name(parameters, arguments)
    return function(*call.args, **call.kwargs)


class Signature:
    """The parameters of a kernel, less `config`."""

    def __init__(self, function: Callable[..., Any], kernel: str) -> None:
        parameters = list(inspect.signature(function).parameters.values())
        names = [parameter.name for parameter in parameters]
        if "config" not in names or parameters[names.index("config")].kind is Parameter.POSITIONAL_ONLY:
            raise DeclarationError(f'{kernel} has no parameter "config". Declare it as `(..., *, config)`.')
        if any(p.kind is not Parameter.KEYWORD_ONLY and p.kind is not Parameter.VAR_KEYWORD
               for p in parameters[names.index("config") + 1 :]):  # fmt: skip
            raise DeclarationError(f'{kernel} has positional parameters after "config". Move it to the end.')
        # Without annotations, which may not survive the trip to a job's child.
        plain = [p.replace(annotation=Parameter.empty) for p in parameters if p.name != "config"]
        self._signature, self._kernel = inspect.Signature(plain), kernel
        self.parameters = plain
        self.names = tuple(self._signature.parameters)

    def bind(self, call: Call) -> Arguments:
        """Every argument by name, defaults included, so that two spellings of a call are one."""
        try:
            bound = self._signature.bind(*call.args, **call.kwargs)
        except TypeError as error:
            raise TypeError(f"{self._kernel}{self._signature}: {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def unbind(self, arguments: Arguments) -> Call:
        bound = inspect.BoundArguments(self._signature, arguments)
        return Call(*bound.args, **bound.kwargs)

    def prepare(
        self, function: Callable[..., Any], arguments: Arguments, *, by_name: bool = False
    ) -> Callable[[], Any]:
        """A call of a function that takes the kernel's arguments: some by name, or all by position."""
        declared = declared_parameters(function)
        named = [p for p in declared or () if p.kind not in _VARIADIC]
        kinds = {parameter.kind for parameter in declared or ()}
        is_by_name = by_name or all(parameter.name in self.names for parameter in named)
        if declared is not None and Parameter.VAR_POSITIONAL not in kinds and is_by_name:
            call = _by_name(named, arguments)
            if Parameter.VAR_KEYWORD in kinds:
                taken = {parameter.name for parameter in named}
                for name, value in arguments.items():
                    is_keywords = self._signature.parameters[name].kind is Parameter.VAR_KEYWORD
                    call.kwargs |= {} if name in taken else value if is_keywords else {name: value}
        else:
            # Defaults that nobody changed are left out: `reference=torch.sum` does not know the kernel's own.
            given = dict(arguments)
            for name, parameter in reversed([*self._signature.parameters.items()]):
                if given[name] is not parameter.default or len(given) <= len(named):
                    break
                del given[name]
            call = self.unbind(given)
        return functools.partial(function, *call.args, **call.kwargs)

    @property
    def is_variadic(self) -> bool:
        return any(parameter.kind in _VARIADIC for parameter in self._signature.parameters.values())
